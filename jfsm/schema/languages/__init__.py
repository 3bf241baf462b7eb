"""The DFAs of single values: patterns, formats, numbers and quoted strings."""
