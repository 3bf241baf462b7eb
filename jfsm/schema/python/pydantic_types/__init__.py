"""Builds the JSON Schemas of Pydantic's types. Importing these modules needs Pydantic.

Pydantic validates by a *core schema*, and its own JSON Schema leaves out some of those rules, such as the
bounds of a date. These modules restate such rules as keywords and patterns, and warn of any that they cannot
restate. Start reading at `generator.py`.
"""
