"""Parses a schema into a graph of subschemas, checks their keywords, and finds the author's mistakes."""
