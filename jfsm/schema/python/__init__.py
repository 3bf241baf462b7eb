"""Python types and Pydantic models to JSON Schemas, and generated texts back to their objects."""
