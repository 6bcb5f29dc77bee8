"""The targets of `tools/fuzz.py`. Each has valid inputs, a way to mutate them, and what must hold."""
