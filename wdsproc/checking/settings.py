"""The choices of `check`. Importing this module does not import torch."""

LEVELS = ("structure", "decode")
