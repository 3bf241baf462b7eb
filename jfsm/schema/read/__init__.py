"""The text of a schema as a graph of checked subschemas."""
