"""What members mean: audio, captions and filters."""
