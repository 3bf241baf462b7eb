"""The drafts, their keywords, and the check that a schema uses them properly."""

import math
import re
from collections.abc import Callable
from typing import Any

from jfsm._errors import Error, UnsupportedError

NEWEST = 2020
UNDECLARED = 2021  # a schema without `$schema` is read as the newest draft, with older spellings allowed
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

# Keywords of jfsm's own, for the schemas that it makes from other forms.
DECIMAL_STEP = "x-jfsm-decimal-step"  # as `multipleOf` in exact arithmetic, with no further decimals
AUTOMATON = "x-jfsm-automaton"  # the index of the `Automaton` that was given in place of this schema
UNENFORCED = "x-jfsm-unenforced"  # warnings about the rules that the conversion could not express

# In lower case, as function declarations spell them: Gemini's, Cohere's, and those made from Python or Java.
_TYPE_NAMES = {name: name for name in (*TYPES, "any")} | {
    name: kind
    for kind, names in {
        "object": "dict hashmap hashtable",
        "array": "list tuple arraylist",
        "string": "str",
        "number": "float double",
        "integer": "int long bigint",
        "boolean": "bool",
        "null": "none",
    }.items()
    for name in names.split()
}
DEFINITIONS = ("$defs", "definitions", "components")
_ANNOTATIONS = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"}
    | {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "example", "externalDocs", "xml"}
)
_DRAFTS = {"draft-04": 4, "draft-06": 6, "draft-07": 7, "draft/2019-09": 2019, "draft/2020-12": 2020}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_type(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(isinstance(name, str) and name.lower() in _TYPE_NAMES for name in names)


def _standard_type(value: str | list[str]) -> str | list[str]:
    names = [_TYPE_NAMES[name.lower()] for name in (value if isinstance(value, list) else [value])]
    return list(TYPES) if "any" in names else names if isinstance(value, list) else names[0]


def _is_step(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(?=.*[1-9])[0-9]+(\.[0-9]+)?", value))


def _is(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _map_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _is_digits(value: Any) -> bool:
    return isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20


_SIZES = "minLength maxLength minItems maxItems minProperties maxProperties"
_are_schemas, _are_names = _list_of(_is_schema), _list_of(_is(str))

# Every keyword that asserts something: the first and last drafts that define it, and a test of its value.
_KEYWORDS: dict[str, tuple[int, int, Callable[[Any], bool]]] = {
    keyword: (first, last, test)
    for keywords, first, last, test in [
        ("type", 4, UNDECLARED, _is_type),
        ("enum", 4, UNDECLARED, _is(list)),
        ("const", 6, UNDECLARED, _is(object)),
        ("minimum maximum", 4, UNDECLARED, _is_number),
        ("exclusiveMinimum exclusiveMaximum", 4, UNDECLARED, lambda v: _is_number(v) or isinstance(v, bool)),
        ("multipleOf", 4, UNDECLARED, lambda value: _is_number(value) and value > 0),
        (_SIZES, 4, UNDECLARED, _is_count),
        ("pattern format $ref", 4, UNDECLARED, _is(str)),
        ("items", 4, UNDECLARED, lambda value: _is_schema(value) or _are_schemas(value)),
        ("additionalItems additionalProperties not", 4, UNDECLARED, _is_schema),
        ("prefixItems", 2020, UNDECLARED, _are_schemas),
        ("uniqueItems", 4, UNDECLARED, _is(bool)),
        ("contains propertyNames", 6, UNDECLARED, _is_schema),
        ("minContains maxContains", 2019, UNDECLARED, _is_count),
        ("properties patternProperties", 4, UNDECLARED, _map_of(_is_schema)),
        ("required", 4, UNDECLARED, _are_names),
        ("dependencies", 4, 7, _map_of(lambda value: _is_schema(value) or _are_names(value))),
        ("dependentRequired", 2019, UNDECLARED, _map_of(_are_names)),
        ("dependentSchemas", 2019, UNDECLARED, _map_of(_is_schema)),
        ("unevaluatedItems unevaluatedProperties", 2019, UNDECLARED, _is_schema),
        ("allOf anyOf oneOf", 4, UNDECLARED, lambda value: _are_schemas(value) and bool(value)),
        ("if then else", 7, UNDECLARED, _is_schema),
        ("$recursiveRef", 2019, 2019, _is(str)),
        ("$dynamicRef", 2020, UNDECLARED, _is(str)),
        (AUTOMATON, 4, UNDECLARED, _is(int)),
        (DECIMAL_STEP, 0, 0, _is_step),
    ]
    for keyword in keywords.split()
}
NAMES = _KEYWORDS.keys()
_KNOWN = frozenset({*NAMES, *DEFINITIONS, *_ANNOTATIONS})


def draft_of(schema: Any, inherited: int) -> int:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    if not isinstance(uri, str) or "json-schema.org/" not in uri:
        return inherited
    if any(f"draft-0{old}" in uri for old in range(4)):
        raise UnsupportedError(f"`$schema` {uri!r} is not supported: jfsm reads drafts 4 to 2020-12.")
    return next((draft for name, draft in _DRAFTS.items() if name in uri), inherited)


def is_annotation(key: str) -> bool:
    """Whether a key is ignored on purpose. People disable a keyword with a leading underscore."""
    return key in _ANNOTATIONS or key.lower().startswith(("x-", "_"))


def unknown_keys(schema: dict[str, Any]) -> list[str]:
    return [key for key in schema if key not in _KNOWN and not is_annotation(key)]


def types_of(schema: dict[str, Any]) -> set[str]:
    """The types that a schema names, or else all."""
    given: Any = schema["type"] if _is_type(schema.get("type")) else "any"
    return set(_standard_type(given if isinstance(given, list) else [given]))


def only_type(schema: dict[str, Any]) -> str | None:
    """The one type besides null that a schema names, if there is one."""
    names = types_of(schema) - {"null"}
    return names.pop() if len(names) == 1 else None


def defines(draft: int, keyword: str) -> bool:
    first, last, _ = _KEYWORDS[keyword]
    return first <= draft <= last


def asserts(keyword: str, value: Any) -> bool:
    """Whether this is a keyword of any draft, with a value that it may have."""
    return keyword in _KEYWORDS and _KEYWORDS[keyword][2](value)


def assertions(schema: dict[str, Any], draft: int, pointer: Callable[[], str]) -> dict[str, Any]:
    """The keywords of one schema that assert something, after a check of their values.

    A metaschema takes longer to check than most schemas take to compile, so it sees only suspect values.
    """
    if draft <= 7 and "$ref" in schema:  # these drafts ignore all beside a reference
        schema = {"$ref": schema["$ref"]}
    found = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS:
            if draft == UNDECLARED and keyword in _SIZES.split() and _is_digits(value):
                value = int(value)  # Gemini's schemas are protobuf, whose JSON puts these in quotes.
            if asserts(keyword, value) and not (
                draft == NEWEST and keyword == "items" and _are_schemas(value)
            ):
                found[keyword] = _standard_type(value) if keyword == "type" else value
            elif defines(draft, keyword):
                raise Error(
                    f"The schema is not valid at {pointer()}/{keyword}: {_fault(keyword, value, draft)}."
                )
    return found


def _fault(keyword: str, value: Any, draft: int) -> str:
    import jsonschema  # slow to import, and needed only here

    name = {2019: "201909", NEWEST: "202012", UNDECLARED: "202012"}.get(draft, draft)
    try:
        getattr(jsonschema, f"Draft{name}Validator").check_schema({keyword: value})
    except jsonschema.SchemaError as error:
        return error.message[:300]
    return f"{value!r:.100} is no value for `{keyword}`"
