"""The arithmetic of a decoder: its layer, attention, cache and matrix products."""
