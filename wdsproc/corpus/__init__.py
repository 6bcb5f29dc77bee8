"""What a source says: its tables, its layout, its utterances and their splits."""
