"""Parsers for GBNF, Lark and llguidance's dialect of Lark. Each produces a `Syntax`."""
