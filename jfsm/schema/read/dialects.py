"""What jfsm reads into a schema beyond the letter of the standard."""

from typing import Any, Literal, NamedTuple, TypeAlias

from jfsm.schema.read import keywords, spelling

DialectName: TypeAlias = Literal["json-schema", "openapi"] | None

NAMES = (None, "json-schema", "openapi")

_EVALUATING = frozenset(
    {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "dependentSchemas"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "dependencies"}
    | {"allOf", "anyOf", "oneOf", "if", "then", "else", "$ref", "$dynamicRef", "$recursiveRef"}
)
# Each of these keywords exempts some members or items from another keyword, and so may allow more.
_EXEMPTS_FROM = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


class Dialect(NamedTuple):
    name: DialectName = None
    # A type is parsed by its own rules, whatever its `json_schema_extra` says.
    is_python_type: bool = False

    @property
    def is_literal(self) -> bool:
        """Whether to ignore misspellings, OpenAPI's formats and hints of a type, as validators do."""
        return self.name == "json-schema"

    def reads_openapi(self, draft: int) -> bool:
        """Whether `nullable` and `discriminator` count in a schema of this draft."""
        if self.name is None:
            return draft == keywords.UNDECLARED and not self.is_python_type
        return self.name == "openapi"


def corrections(schema: dict[str, Any], draft: int, *, has_unevaluated: bool) -> dict[str, str]:
    """Maps each clearly misspelt key to its keyword, if enforcing that keyword can only narrow the schema.

    Args:
        schema: One schema. Its subschemas are not looked at.
        draft: Its draft.
        has_unevaluated: Whether the document has `unevaluatedProperties` or `unevaluatedItems`. A keyword
            that evaluates more members or items then exempts them from those, and so may allow more.
    """
    if draft <= 7 and "$ref" in schema:
        return {}
    found: dict[str, str] = {}
    for key in keywords.unknown_keys(schema):
        guess = spelling.keyword_for(key, schema)
        if not guess or not guess.is_certain or guess.meant in found.values():
            continue
        widens = (
            (has_unevaluated and guess.meant in _EVALUATING)
            or schema.get(_EXEMPTS_FROM.get(guess.meant, ""), True) not in (True, {})
            or (guess.meant == "minContains" and schema[key] == 0)
        )
        if not widens:
            found[key] = guess.meant
    return found
