"""The syntaxes that grammars are written in. Each gives a `Syntax`."""
