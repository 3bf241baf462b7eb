"""Searches that pick many tokens at each step."""
