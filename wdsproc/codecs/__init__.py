"""Waveforms to arrays. Nothing here knows of tars."""
