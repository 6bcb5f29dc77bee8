"""Bytes to waveforms: containers, decoders, mixing and cutting."""
