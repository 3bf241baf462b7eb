"""Subclasses of Pydantic's JSON Schema generator.

`_Readable` gives the schema for a prompt. `_Exact` gives the schema for the automaton, which allows only what
Pydantic validates, or else has a warning.
"""

import json
from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from jfsm._errors import UnsupportedError
from jfsm.automata import Automaton
from jfsm.schema.python.pydantic_types import aliases, keys, late_rules, numbers, strings, times
from jfsm.schema.python.pydantic_types.core import (
    Core,
    Schema,
    converts_input,
    has_users_function,
    is_from_pydantic,
    is_hashable,
    isolated_validator,
    left_to_parse,
    narrowed,
    pydantic_function_name,
    unenforced,
)
from jfsm.schema.read import keywords

_BOUNDS = "gt ge lt le"
# For each type of scalar: the function that builds its schema, and the core schema's keys that it handles.
_SCALARS: dict[str, tuple[Callable[[Core, Core], Schema], str]] = {
    "int": (numbers.integer, f"{_BOUNDS} multiple_of"),
    "float": (numbers.real, f"{_BOUNDS} multiple_of allow_inf_nan"),
    "decimal": (numbers.decimal_number, f"{_BOUNDS} multiple_of allow_inf_nan max_digits decimal_places"),
    "fraction": (numbers.fraction, f"{_BOUNDS} multiple_of"),
    "complex": (numbers.complex_number, ""),
    "str": (
        strings.text,
        "min_length max_length pattern regex_engine strip_whitespace to_lower to_upper ascii_only "
        f"coerce_numbers_to_str {late_rules.CHECKED_LATE}",
    ),
    "bytes": (strings.binary, "min_length max_length"),
    "uuid": (strings.uuid, "version"),
    "date": (times.date, f"{_BOUNDS} now_op now_utc_offset"),
    "time": (times.time, f"{_BOUNDS} tz_constraint microseconds_precision"),
    "datetime": (times.date_time, f"{_BOUNDS} now_op now_utc_offset tz_constraint microseconds_precision"),
    "timedelta": (times.duration, f"{_BOUNDS} microseconds_precision"),
    **dict.fromkeys(
        ("url", "multi-host-url"),
        (
            strings.url,
            "max_length allowed_schemes host_required default_host default_port default_path "
            "preserve_empty_path",
        ),
    ),
}
_NO_RULES = ("type", "ref", "metadata", "serialization", "strict")
_LATE_KEYS = (*numbers.BOUNDS, "multiple_of", "max_digits", "decimal_places")
_LENGTHS = {"min_length": ("minLength", "minItems"), "max_length": ("maxLength", "maxItems")}
# the types that a set can keep distinct
_DISTINCT = {"any", "bool", "int", "str", "literal", "enum", "uuid", "date"}
_SCALAR_TYPES = {"type": ["string", "number", "boolean", "null"]}


def json_schema_of(adapter: pydantic.TypeAdapter[Any], ref_template: str, *, readable: bool) -> Schema:
    try:
        return adapter.json_schema(
            ref_template=ref_template, schema_generator=_Readable if readable else _Exact
        )
    except pydantic.PydanticUserError as error:
        raise UnsupportedError(f"This type has no JSON Schema. Pydantic says: {error.message}") from None


def _users_hook(hooks: list[Any]) -> str | None:
    for hook in hooks:
        if isinstance(getattr(hook, "__self__", None), pydantic.WithJsonSchema):
            return "WithJsonSchema"
        if not is_from_pydantic(hook):
            return "__get_pydantic_json_schema__"
    return None


class _Readable(GenerateJsonSchema):
    """Pydantic's own schema, but with each field under its validation alias and each bound as a keyword."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.config: Core = {}
        self.cores: dict[str, Core] = {}  # the core schemas that have names

    @property
    def mode(self) -> JsonSchemaMode:
        return "validation"  # whatever `json_schema_mode_override` says, the text is validated

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def unenforced(self, schema: Schema, sentence: str) -> Schema:
        return schema

    def generate_inner(self, schema: Any) -> Schema:
        if rule := late_rules.rule_of(schema):
            metadata, dropped = schema.get("metadata", {}), (*_LATE_KEYS, *_LENGTHS.get(rule.name, ()))
            updates = {k: v for k, v in metadata.get("pydantic_js_updates", {}).items() if k not in dropped}
            schema = {**schema, "metadata": {**metadata, "pydantic_js_updates": updates}}
        outer = self.config
        if schema["type"] in ("model", "dataclass", "typed-dict"):
            self.config = schema.get("config", {})
        try:
            return super().generate_inner(schema)
        finally:
            self.config = outer

    def definitions_schema(self, schema: Any) -> Schema:
        self.cores |= {definition["ref"]: definition for definition in schema["definitions"]}
        return super().definitions_schema(schema)

    def int_schema(self, schema: Any) -> Schema:
        return numbers.plain(schema)

    def float_schema(self, schema: Any) -> Schema:
        return numbers.plain(schema)

    def function_after_schema(self, schema: Any) -> Schema:
        if not (rule := late_rules.rule_of(schema)):
            return self.generate_inner(schema["schema"])
        try:
            moved = late_rules.with_rule(schema["schema"], rule, self.cores)
        except late_rules.CannotMove:
            # The length of the text is then the best guess at that of the value.
            inner = self.generate_inner(schema["schema"])
            if rule.name in _LENGTHS:
                inner = narrowed(inner, dict.fromkeys(_LENGTHS[rule.name], rule.value))
            return self.unenforced(inner, f"only `parse` checks `{rule.name}={rule.value}`")
        return self.generate_inner(moved)

    def model_fields_schema(self, schema: Any) -> Schema:
        return self.record(schema, schema["fields"], super().model_fields_schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self.record(schema, schema["fields"], super().typed_dict_schema)

    def dataclass_args_schema(self, schema: Any) -> Schema:
        fields = {field["name"]: field for field in schema["fields"] if field.get("init", True)}
        generate: Callable[[Any], Schema] = super().dataclass_args_schema
        return self.record(
            schema, fields, lambda core: generate({**core, "fields": [*core["fields"].values()]})
        )

    def record(self, core: Core, fields: dict[str, Core], generate: Callable[[Any], Schema]) -> Schema:
        bare = {
            name: {key: part for key, part in field.items() if key != "validation_alias"}
            for name, field in fields.items()
        }
        record = generate({**core, "fields": bare})
        for name, field in fields.items():
            if self.is_needed(field) and name not in record.get("required", ()):
                if name in record["properties"]:
                    record["required"] = [*record.get("required", ()), name]
                else:
                    record = self.unenforced(record, f"`SkipJsonSchema` hides the required field {name!r}")
        if bare == fields:
            return record
        paths = {name: aliases.paths_of(name, field, self.config) for name, field in fields.items()}
        return aliases.relocated(record, paths, closes_others=isinstance(self, _Exact))

    def is_needed(self, field: Core) -> bool:
        """Whether a field is required. That includes one whose default is validated, and fails."""
        core = field["schema"]
        if core["type"] != "default":
            return field.get("required", True)
        if "default" not in core or not core.get("validate_default", self.config.get("validate_default")):
            return False
        passes = isolated_validator(core["schema"], self.config, self.cores)
        return passes is not None and not passes("validate_python", core["default"])

    def tagged_union_schema(self, schema: Any) -> Schema:
        """Pydantic needs the tag to choose a model, even if each model has a default for it."""
        union = super().tagged_union_schema(schema)
        if tag := union.pop("discriminator", None):
            union["required"] = [tag["propertyName"]]
        return union


class _Exact(_Readable):
    """Also restates the rules that need patterns, and adds a warning for each rule that it cannot restate."""

    is_converted = False  # whether a user's function has seen the input first

    def unenforced(self, schema: Schema, sentence: str) -> Schema:
        return unenforced(schema, sentence)

    def build_schema_type_to_method(self) -> Any:
        methods: dict[Any, Any] = super().build_schema_type_to_method()
        mappings = dict.fromkeys(late_rules.MAPPINGS, self.mapping)
        return methods | dict.fromkeys(_SCALARS, self.scalar) | mappings

    def generate_inner(self, schema: Any) -> Schema:
        outer = self.is_converted
        self.is_converted |= converts_input(schema)
        try:
            generated = super().generate_inner(schema)
            return self.with_overridden_rules(self.checked(generated, schema), schema)
        finally:
            self.is_converted = outer

    def with_overridden_rules(self, generated: Schema, core: Core) -> Schema:
        """Handles the keywords that a schema hook has replaced, though Pydantic still checks their rules.

        If the hook is Pydantic's own, the keywords are restored. If it is a user's, there is a warning.
        """
        metadata = core.get("metadata", {})
        hooks = list(metadata.get("pydantic_js_annotation_functions", ()))
        if core["type"] not in ("model", "dataclass", "enum"):  # theirs only add titles
            hooks += metadata.get("pydantic_js_functions", ())
        if self.is_converted or not (hooks or metadata.get("pydantic_js_extra")):
            return generated
        cause = "json_schema_extra" if metadata.get("pydantic_js_extra") else _users_hook(hooks)
        try:
            own = self.generate_inner({k: part for k, part in core.items() if k not in ("ref", "metadata")})
        except pydantic.PydanticInvalidForJsonSchema:
            inner = core.get("lax_schema", core)
            if inner["type"] == "function-plain":
                return generated if inner is core else self.checked(generated, inner)
            should_warn = cause and not has_users_function(core)
            return (
                unenforced(generated, f"`{cause}` hides that the type has no JSON form")
                if should_warn
                else generated
            )
        given, own = self.resolved(generated), self.resolved(own)
        if lost := {k: part for k, part in own.items() if keywords.asserts(k, part) and given.get(k) != part}:
            if not cause:
                generated = narrowed(generated, lost)
            elif not has_users_function(core):
                generated = unenforced(generated, f"`{cause}` replaces the type's own `{next(iter(lost))}`")
        sentences = own.get(keywords.UNENFORCED, ())
        return unenforced(generated, *(s for s in sentences if s not in given.get(keywords.UNENFORCED, ())))

    def checked(self, generated: Schema, core: Core) -> Schema:
        is_function = core["type"].startswith("function-") and not late_rules.rule_of(core)
        if is_function and (name := pydantic_function_name(core)):
            return strings.checked_by(generated, name, core["function"]["function"])
        automaton = is_function and getattr(core["function"]["function"], "__self__", None)
        return narrowed(generated, automaton) if isinstance(automaton, Automaton) else generated

    def resolved(self, schema: Schema) -> Schema:
        try:
            return self.resolve_ref_schema(schema) | {k: v for k, v in schema.items() if k != "$ref"}
        except RuntimeError:  # it refers to a definition that is still being made
            return schema

    def scalar(self, core: Core) -> Schema:
        write, known = _SCALARS[core["type"]]
        try:
            schema = write(core, self.config)
        except OverflowError:  # a bound is the first or the last date that Python has
            schema, known = write({k: v for k, v in core.items() if k not in numbers.BOUNDS}, self.config), ""
        for key, value in core.items():  # a later Pydantic may have more rules
            if key not in (*_NO_RULES, *known.split()):
                schema = left_to_parse(schema, f"{key}={value}")
        return schema

    def literal_schema(self, schema: Any) -> Schema:
        return self.listed(schema, "expected", super().literal_schema)

    def enum_schema(self, schema: Any) -> Schema:
        return self.listed(schema, "members", super().enum_schema)

    def listed(self, core: Core, key: str, generate: Callable[[Any], Schema]) -> Schema:
        """The schema of a Literal or an Enum, without the values that Pydantic cannot read from JSON.

        An example is a member of a plain Enum inside a Literal.
        """
        passes = isolated_validator(core, self.config, self.cores)
        if self.is_converted or not passes:
            return generate(core)
        read, lost = list[Any](), list[Any]()
        for value in core[key]:
            text = pydantic_core.to_json(getattr(value, "value", value))
            (read if passes("validate_json", text) else lost).append(value)
        schema = generate({**core, key: read or lost})
        return unenforced(schema, f"Pydantic cannot read {lost[0]!r} from JSON") if lost else schema

    def union_schema(self, schema: Any) -> Schema:
        union = super().union_schema(schema)
        if name := schema.get(late_rules.LEFT_OUT_BY):
            return unenforced(union, f"a choice of the union cannot meet `{name}`, and is left out")
        return union

    def chain_schema(self, schema: Any) -> Schema:
        first, lost = schema["steps"][0], []
        for step in schema["steps"][1:]:
            if step["type"].startswith("function-") and not pydantic_function_name(step):
                continue
            check = step.get("schema", step)
            if check["type"] != "str":
                lost.append(getattr(check.get("cls"), "__name__", check["type"]))
                continue
            for name in (name for name in check if name not in (*_NO_RULES, "coerce_numbers_to_str")):
                try:
                    first = late_rules.with_rule(first, late_rules.LateRule(name, check[name]), self.cores)
                except late_rules.CannotMove:
                    lost.append(f"{name}={check[name]!r}")
        return unenforced(self.generate_inner(first), *(f"only `parse` checks `{rule}`" for rule in lost))

    def json_schema(self, schema: Any) -> Schema:
        return left_to_parse({"type": "string"}, "Json")

    def is_subclass_schema(self, schema: Any) -> Schema:
        return {} if self.is_converted else unenforced({}, "Pydantic cannot read a class from JSON")

    def tuple_schema(self, schema: Any) -> Schema:
        """Keeps both a tuple's number of items and its length bounds. Pydantic's keeps only the bounds."""
        unsized: Any = {key: part for key, part in schema.items() if key not in _LENGTHS}
        array = super().tuple_schema(unsized)
        return narrowed(
            array, *({pair[1]: schema[name]} for name, pair in _LENGTHS.items() if name in schema)
        )

    def set_schema(self, schema: Any) -> Schema:
        array, item = super().set_schema(schema), schema.get("items_schema", {"type": "any"})
        # Only scalars can be kept distinct. Parsing drops other repeats, which does no harm without a least
        # size.
        if (
            self.cores.get(item.get("schema_ref"), item)["type"] not in _DISTINCT
            and array.get("minItems", 0) <= 1
        ):
            del array["uniqueItems"]
        if item["type"] == "any":
            return narrowed(array, {"items": _SCALAR_TYPES})
        return (
            array
            if is_hashable(item, self.cores)
            else unenforced(array, "Pydantic cannot hash the items of the set")
        )

    frozenset_schema = set_schema

    def mapping(self, core: Core) -> Schema:
        values = self.generate_inner(core["values_schema"]) if "values_schema" in core else {}
        schema = {"type": "object", "additionalProperties": values or True}
        self.update_with_validations(schema, core, self.ValidationsMapping.object)  # type: ignore[arg-type]
        names = self.names(core["keys_schema"]) if "keys_schema" in core else {}
        return schema if names in ({}, {"type": "string"}) else schema | {"propertyNames": names}

    def names(self, core: Core) -> Schema:
        mapping = {"type": "dict", "keys_schema": core}
        passes = None if self.is_converted else isolated_validator(mapping, self.config, self.cores)

        def is_read(name: str) -> bool:
            return not passes or passes("validate_json", json.dumps({name: 0}))

        return keys.names_of(self.generate_inner(core), self.resolved, is_read)

    def model_fields_schema(self, schema: Any) -> Schema:
        record = super().model_fields_schema(schema)
        if "extras_keys_schema" in schema:
            declared = {"enum": list(record["properties"])}
            record["propertyNames"] = {"anyOf": [declared, self.names(schema["extras_keys_schema"])]}
        return record
