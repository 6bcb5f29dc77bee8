"""The sample and its events, its captions, and conditions on it."""
