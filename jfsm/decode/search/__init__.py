"""Beam search and sequential Monte Carlo, as loops that the engine runs."""
