"""Codes and text to a language model's ids, and back."""
