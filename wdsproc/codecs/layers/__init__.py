"""The packed, tiled layers that the fast engine's models share."""
