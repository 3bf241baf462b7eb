"""Readers of what users write: Python's patterns, lists of strings, and the FSMs of interegular."""
