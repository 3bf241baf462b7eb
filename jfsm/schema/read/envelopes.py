"""Takes a schema out of what providers' APIs wrap it in: a response format, or the declaration of a tool."""

import json
from typing import Any

from jfsm._errors import Error
from jfsm.schema.read import keywords

_ENVELOPE_TYPES = ("json_schema", "json_object", "function", "custom")
# The keys that hold the schema, or a further envelope. A tool's input comes first, as that is what a model
# writes: its `outputSchema` or `response` is the tool's own answer.
_INPUTS = (
    "parameters",
    "parametersJsonSchema",
    "parameters_json_schema",
    "input_schema",
    "inputSchema",
)
_HOLDERS = (
    *_INPUTS,
    "schema",
    "json_schema",
    "jsonSchema",
    "function",
    "toolSpec",
    "json",
    "format",
    "response_format",
    "responseSchema",
    "response_schema",
    "responseJsonSchema",
    "response_json_schema",
)
# A request's settings. These are also common names of properties, so they count only around an envelope.
_SETTINGS = ("output_format", "output_config", "text", "generationConfig", "generation_config", "config")
_OUTPUTS = ("outputSchema", "output_schema", "response", "returns")
_LISTS = ("tools", "functions", "functionDeclarations", "function_declarations")


def unwrapped(value: Any, is_tool: bool = False) -> Any:
    """The schema in an envelope. Anything else is returned as it is."""
    if not isinstance(value, dict) or _is_schema(value):
        return value
    for key in _HOLDERS:
        inner = value.get(key)
        if key == "schema" and isinstance(inner, str) and inner.lstrip().startswith("{"):
            return _from_text(inner)
        if isinstance(inner, dict):
            if key in _INPUTS and not inner:
                return _arguments({})
            if key == "json_schema" and "name" in inner and inner.keys() <= {"name", "description", "strict"}:
                raise Error(f"The response format {inner['name']!r} holds no schema.")
            return unwrapped(inner, is_tool=key in ("function", "toolSpec"))
    for key in _SETTINGS:
        if key in value and (inner := unwrapped(value[key])) is not value[key]:
            return inner
    for key in _LISTS:
        if isinstance(tools := value.get(key), list) and all(isinstance(tool, dict) for tool in tools):
            if len(tools) != 1:
                raise Error(f"`{key}` lists {len(tools)} tools, and a schema is that of one. Pick it out.")
            return unwrapped(tools[0], is_tool=True)
    if isinstance(definitions := value.get("parameter_definitions"), dict):
        return _arguments(definitions)
    if (is_tool or value.get("type") == "function") and "name" in value:
        if key := next((key for key in _INPUTS if value.get(key) is not None), ""):
            raise Error(f"`{key}` of the tool {value['name']!r} must be a schema, as a JSON object.")
        return _arguments({})
    return {"type": "object"} if value == {"type": "json_object"} else value


def _is_schema(value: dict[str, Any]) -> bool:
    """Tells a schema from an envelope.

    A schema may have a key such as `parameters`, but also has keywords.
    """
    if "$schema" in value or value.get("type") not in (None, *_ENVELOPE_TYPES):
        return True
    # An envelope also has no schemas under other keys, unlike a `properties` map that is given by itself.
    others = [part for key, part in value.items() if key not in (*_HOLDERS, *_OUTPUTS)]
    has_members = any(isinstance(part, dict) and part.get("type") in keywords.TYPES for part in others)
    return has_members or any(keywords.asserts(key, part) for key, part in value.items())


def _from_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise Error(f"The text in `schema` is not valid JSON: {error}.") from None


def _arguments(definitions: dict[str, Any]) -> dict[str, Any]:
    """The schema of a tool's arguments, each of which says whether it is required."""
    properties, required = dict(definitions), []
    for name, definition in definitions.items():
        if isinstance(definition, dict) and not isinstance(definition.get("required"), list):
            properties[name] = {key: part for key, part in definition.items() if key != "required"}
            required += [name] if definition.get("required") else []
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
