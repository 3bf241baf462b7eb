"""Pydantic's JSON Schemas, narrowed where they allow text that Pydantic itself would reject."""

import re
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from jfsm._errors import UnsupportedError
from jfsm.schema.languages.formats import LOCAL_DATE_TIME

_INTEGER = "(0|-?[1-9][0-9]*)"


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
        narrowed = super().uuid_schema(schema)
        if version := schema.get("version"):  # Pydantic goes on to rename the format, as in "uuid4"
            narrowed["allOf"] = [{"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89abAB]"}]
        return narrowed

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("tz_constraint") == "naive":  # the format "date-time" needs an offset
            return {"type": "string", "pattern": f"^{LOCAL_DATE_TIME}$"}
        return super().datetime_schema(schema)

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Pydantic allows a number or a string. Only a number takes bounds, and only a string a pattern."""
        number = super().decimal_schema(schema)["anyOf"][0]
        places, digits = schema.get("decimal_places"), schema.get("max_digits")
        if number.keys() != {"type"} or places is None:
            return number
        whole = "[1-9][0-9]*" if digits is None else f"[1-9][0-9]{{0,{digits - places - 1}}}"
        whole = "0" if digits is not None and digits <= places else f"(0|{whole})"
        decimals = rf"(\.[0-9]{{1,{places}}})" + ("" if whole == "0" else "?") if places else ""
        return {"type": "string", "pattern": f"^-?{whole}{decimals}$"}

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        narrowed = super().dict_schema(schema)
        if names := _quoted_keys(schema.get("keys_schema", {})):
            narrowed["propertyNames"] = names
        if "patternProperties" in narrowed:
            narrowed.setdefault("additionalProperties", False)
        return narrowed

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """Pydantic needs the tag to choose a model, even if each model has a default for it."""
        narrowed = super().tagged_union_schema(schema)
        if "discriminator" in narrowed:
            narrowed["required"] = [narrowed["discriminator"]["propertyName"]]
        return narrowed

    def set_schema(self, schema: Any) -> dict[str, Any]:
        return _with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> dict[str, Any]:
        return _with_repeats(super().frozenset_schema(schema))


def _quoted_keys(keys: Any) -> dict[str, Any] | None:
    """The names that parse as keys which are not strings. Pydantic's own schema allows any name."""
    match keys.get("type"):
        case "int":
            return {"pattern": f"^{_INTEGER}$"}
        case "float":
            return {"pattern": rf"^{_INTEGER}(\.[0-9]+)?$"}
        case "bool":
            return {"enum": ["true", "false"]}
        case "enum" if keys.get("sub_type") == "int":
            return {"enum": [str(member.value) for member in keys["members"]]}
    return None


def _with_repeats(array: dict[str, Any]) -> dict[str, Any]:
    """Parsing a set drops repeated items, which does no harm unless it must keep several."""
    if array.get("minItems", 0) <= 1:
        del array["uniqueItems"]
    return array
