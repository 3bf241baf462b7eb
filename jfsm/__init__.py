"""Constrained decoding for JAX, in one compiled loop."""
