"""Pydantic's JSON Schemas, narrowed where they allow text that Pydantic itself would reject."""

import re
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from jfsm._errors import UnsupportedError


def json_schema_of(adapter: pydantic.TypeAdapter[Any], ref_template: str) -> dict[str, Any]:
    try:
        return adapter.json_schema(ref_template=ref_template, schema_generator=_Narrowed)
    except pydantic.PydanticUserError as error:
        raise UnsupportedError(f"This type has no JSON Schema. Pydantic says: {error.message}") from None


class _Narrowed(GenerateJsonSchema):
    def url_schema(self, schema: Any) -> dict[str, Any]:
        narrowed = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            narrowed["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://"
        if narrowed.get("maxLength") == 2083:  # the default of HttpUrl, which takes a large table to count to
            narrowed["maxLength"] = 200
        return narrowed

    def uuid_schema(self, schema: Any) -> dict[str, Any]:
        narrowed = {**super().uuid_schema(schema), "format": "uuid"}
        if version := schema.get("version"):
            narrowed["pattern"] = f"^.{{14}}{version}.{{4}}[89abAB]"
        return narrowed

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        narrowed = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            narrowed["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        if "patternProperties" in narrowed:
            narrowed.setdefault("additionalProperties", False)
        return narrowed

    def set_schema(self, schema: Any) -> dict[str, Any]:
        return _with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> dict[str, Any]:
        return _with_repeats(super().frozenset_schema(schema))


def _with_repeats(array: dict[str, Any]) -> dict[str, Any]:
    """Parsing a set drops repeated items, which does no harm unless it must keep several."""
    if array.get("minItems", 0) <= 1:
        del array["uniqueItems"]
    return array
