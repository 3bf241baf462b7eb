"""Pydantic's JSON Schemas, with the rules that only its core schemas hold. Importing this needs Pydantic."""
