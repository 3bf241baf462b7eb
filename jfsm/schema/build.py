"""`json_schema` and `schema_text`. This module runs the stages that turn a schema into a constraint."""

import contextlib
import dataclasses
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from jfsm import _limits
from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm.automata import Automaton, special_names, to_automaton
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.grammars import Grammar, of_value
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import json_notation
from jfsm.schema.python.type_hints import SchemaLike, is_type, to_schema
from jfsm.schema.read import dialects
from jfsm.schema.read.document import Document, Place, SchemaNode
from jfsm.schema.read.keywords import AUTOMATON
from jfsm.schema.read.mistakes import invalid_values, misspellings, mistakes
from jfsm.schema.shapes.solver import Solver
from jfsm.schema.write.options import SchemaOptions
from jfsm.schema.write.writer import Writer

_MAX_VIOLATING_MEMBERS = 4
_SPACES = {"default": ("", " "), "compact": ("",), "indented": (" ",)}


class Documents(NamedTuple):
    """The values that are valid under a schema."""

    value: Value
    is_recursive: bool
    notices: list[str]  # The warnings to give to the caller.


def json_schema(
    schema: SchemaLike,
    *,
    dialect: Literal["json-schema", "openapi"] | None = None,
    additional_properties: bool = False,
    key_order: Literal["required", "any", "declared"] = "required",
    whitespace: Literal["default", "compact", "indented"] = "default",
    max_depth: float | None = None,
    max_free_depth: float | None = None,
    max_length: int | None = None,
    max_items: int | None = None,
) -> Automaton | Grammar:
    r"""Returns a constraint that accepts only JSON texts that are valid under a schema.

    Every accepted text is valid, but some valid texts are not accepted. For example, white space is bounded
    and each string has one spelling. The sections after the example list all such cases.

    The result is a `Grammar` if documents can nest to any depth, as they can under a recursive reference or
    where any JSON is allowed. Otherwise it is an `Automaton`. If no document is valid, the result accepts
    nothing and `compile` refuses it. A build that takes over two seconds shows a progress bar.

    Args:
        schema: A JSON Schema of draft 4 to 2020-12, as a dict, a boolean or JSON text. It may also be a
            Python type, a Pydantic model, or a provider's response format or tool declaration.
        dialect: None reads the schema as its author most likely meant it. "openapi" follows OpenAPI 3.0.3,
            and "json-schema" follows the JSON Schema standard strictly.
        additional_properties: Whether to allow undeclared keys wherever the schema permits them. True also
            allows every valid type where a schema has no `type`.
        key_order: "required" keeps the required keys in their declared order, and allows the other keys
            anywhere. "any" allows every order. "declared" keeps all keys in order, with undeclared keys last.
            A declared key never appears twice.
        whitespace: "default" allows at most one space after `:` and `,`. "compact" allows none. "indented"
            requires the layout of `json.dumps(indent=2)`.
        max_depth: How many arrays and objects may nest through recursive references. Other nesting is not
            counted. With None, only the limit `stack_depth` applies.
        max_free_depth: How deep a value may nest if the schema does not constrain it. With None, only the
            limit `stack_depth` applies.
        max_length: Lowers any greater `maxLength` to this. A string without `maxLength` stays unbounded.
        max_items: Lowers any greater `maxItems` to this, and also the number of undeclared keys under
            `maxProperties`. It also bounds an array that has `uniqueItems` and no `maxItems`.

    Raises:
        UnsupportedError: Every document needs a keyword that cannot be enforced. The message gives the
            keyword and its JSON pointer.
        LimitError: The automaton is too large, the schema nests too deeply, or no document fits in
            `max_depth`.
        Error: The schema is example data, a keyword has a malformed value, or a reference leads nowhere or
            only to itself.

    Example:
        >>> grade = jfsm.json_schema({"type": "integer", "minimum": 1, "maximum": 5})
        >>> grade.accepts("4"), grade.accepts("6")
        (True, False)
        >>> jfsm.json_schema(list[bool]).accepts("[true, false]")
        True

    Keywords:
        A keyword is fully supported unless this list or a later section says otherwise.

        - `enum` and `const` allow a value only as the schema spells it, so `1` does not allow `1.0`.
        - The declared order of keys is their order in the schema's text, also through `allOf` and `$ref`. The
          keys from `if` come next, and then those that are only listed in `required`.
        - Undeclared keys together count as one key towards `minProperties`, since they may repeat.
        - `unevaluatedProperties` and `unevaluatedItems` treat a member as unevaluated if only `if`, `then`,
          `else`, `contains`, `dependencies` or a second passing branch of `anyOf` evaluates it.
        - `oneOf`, `not`, `if` and `maxContains` have the limits that are listed under Negation.
        - `$ref` can refer only to the same document. Nothing is fetched.
        - `$dynamicRef` and `$recursiveRef` work if the document has only one anchor of that name.

        `$schema` selects the draft. A schema without it is read as 2020-12, but may also have a list as
        `items`, and a boolean as `exclusiveMinimum` or `exclusiveMaximum`. Up to draft 7, keywords beside
        `$ref` are ignored. A keyword from another draft, such as `const` in draft 4, is enforced. jfsm never
        relies on such a keyword to make a value fail a `not` or a `oneOf`, so documents are valid whether or
        not a validator knows it.

    Objects:
        A key is declared if `properties` or `required` names it in any schema that applies to the object. By
        default, an undeclared key is allowed only in these cases:

        - It matches `patternProperties`.
        - The object has `additionalProperties`, `unevaluatedProperties` or `propertyNames` that allow it.
        - The object has neither `properties` nor `patternProperties`.
        - The object needs it to reach `minProperties`.

        An undeclared key is never another spelling of a declared one. It may appear twice, and the document
        is then valid whichever of the two values a parser keeps.

    Arrays:
        `uniqueItems` is enforced for strings, numbers, booleans and null, in any order. jfsm remembers a hash
        of each item, so it never allows a repeat, but it mistakes about one new item in 100 million for a
        repeat and masks it. These limits apply:

        - The array holds as many items as `maxItems` or `max_items` says, up to 1,024. With neither, it holds
          up to 64, or all the values of an `enum`.
        - Each number has one spelling: it has no exponent, no trailing 0 after a decimal point, and at most
          15 digits if it has a point.
        - A string under a `maxLength` has at most 512 characters. jfsm warns if the schema allows more.
        - An item that is an array or an object must be the only item, and jfsm warns of that. An array also
          holds at most one item beside `prefixItems` or `contains`. The same is true in a union with another
          array that can begin with the same kind of item, unless the items come from a list of at most 7
          values.
        - For each item that is still needed, `close_in_budget` reserves a token or a few for every earlier
          item. So `minItems: 32` needs a `max_tokens` of about 600.
        - `compile` refuses a vocabulary that lacks a token for a byte that the last few items need.

    Strings:
        A string has one spelling, that of `json.dumps(s, ensure_ascii=False)`, which escapes only `"`, `\`
        and control characters. Lengths count code points, and patterns and formats apply to the decoded
        string. Unicode is not normalised.

        An `Automaton` can be used in place of a subschema, and means a string whose decoded value it accepts.
        In a Python type, write `Annotated[str, automaton]`, which needs Pydantic and which `parse` checks
        too. `schema_text` and a tool's declaration show such a field as a plain string.

    Patterns:
        A `pattern` may match anywhere in the string, so `on|off` allows `"ion"`. Write `^(on|off)$` to match
        the whole string. Patterns follow ECMA-262 with the `u` flag.

        - `\d`, `\w` and `\b` are ASCII only. `\s` matches Unicode spaces, line ends and U+FEFF. Python's
          `jsonschema` uses the Unicode classes of `re`, so it can reject a character that `\D` or `\W` allows
          here.
        - `.` matches anything but `\n`, `\r`, U+2028 and U+2029, and `[^]` matches any character. `$` matches
          only at the very end, and not before a final newline.
        - `\p{...}` and `\P{...}` take categories, scripts and binary properties, in the Unicode version of
          the `regex` package.
        - `\xHH`, `\uHHHH`, `\u{H...}`, `\cX` and `\0` each match one character. A surrogate pair counts as
          one character, and a lone surrogate matches nothing.
        - A group may be named as `(?<name>...)` or `(?P<name>...)`. Lookaheads and lookbehinds may have any
          width, and may nest.
        - The flags are `i` (simple case folding), `m`, `s` and `x`, which skips spaces and `#` comments
          outside brackets. `(?i:...)` and `(?-i:...)` apply to their group, and `(?i)` applies up to the end
          of the group or pattern around it.
        - Any punctuation may be escaped. A stray `{`, `}` or `]` matches itself, and so does the dash in
          `[\w-.]`.
        - Back references, other flags and groups nested more than 100 deep are not supported. Nor is syntax
          whose meaning depends on the dialect: `{,3}`, `a++`, and other escaped letters such as `\A` and
          `\Z`.

    Formats:
        Every `format` of drafts 4 to 2020-12 is enforced, and unknown names such as `password` are ignored.
        `ipv4`, `uuid` and `json-pointer` allow every valid string. The others leave out some rare ones:

        - `date` leaves out the year 0000. Month lengths and leap years are exact.
        - `time` and `date-time` leave out leap seconds. They require an offset or `Z`, as RFC 3339 does.
        - `duration` leaves out counts of more than 6 digits.
        - `email` and `idn-email` leave out quoted or non-ASCII names, address literals, Punycode, and domains
          that end in `arpa`, `invalid`, `local`, `localhost`, `onion` or `test`. A domain has one label of up
          to 40 characters, up to three more of 24, and an ending of 2 to 14 letters.
        - `hostname` and `idn-hostname` leave out non-ASCII labels, and labels such as Punycode whose third
          and fourth characters are `--`. A name has one label of up to 63 characters, and up to six more of
          30.
        - `ipv6` allows a dotted IPv4 ending only after `::` or `::ffff:`.
        - `uri` and `uri-reference` leave out hosts that are IPv6, Punycode, percent-encoded or empty (except
          in `file:///`), and host names whose last label starts with a digit. They also leave out ports above
          65535, a bare scheme, and web schemes without `//`.
        - `iri` and `iri-reference` leave out the same, and also private-use characters and those beyond
          U+FFFF.
        - `uri-template` leaves out percent escapes in names, prefixes above 999, reserved operators and `'`.
        - `relative-json-pointer` leaves out index offsets, and pointers that go up more than 99 levels.
        - `regex` allows only a core that ECMA-262 and Python share: text, common escapes, brackets with
          ranges such as `a-z`, small counts, anchors, alternatives, and groups up to two deep.

        A string that `enum` or `const` lists is tested against the format's whole grammar instead, so
        `{"format": "email", "enum": ["root@localhost"]}` allows its value. That test skips IDNA's rules on
        which letters a host name may combine, and reads a listed `regex` as the `regex` package does.

    Numbers:
        Bounds hold both in exact arithmetic and after Python's `json` has parsed the text. With
        `exclusiveMaximum: 1`, for example, `0.99999999999999999` is not allowed, because it is parsed as 1.

        - Only bounds limit the number of digits. Give a `maximum` to keep a model from writing digits without
          end.
        - An integer has no decimal point and no exponent.
        - A number with an exponent has one nonzero digit before the point, as in `1e-05` or `2.5E3`. Its
          magnitude is from 1e-307 to below 1e308, unless a bound goes further.
        - Under bounds, the part before the exponent must itself be in range, so that a model cannot start on
          a number that looks too large. Between 0 and 1, `1e-05` is allowed, but 8.5e-05 must be written
          `0.000085`. This rule does not apply to a range that lies wholly below 1e-4 or above 1e16.
        - Under a bound above 1e40, a number without an exponent has at most 21 digits, or one more than
          the other bound has. Under a bound just off zero, such as `exclusiveMinimum: 0`, the smallest such
          number is 1e-12.
        - `multipleOf` holds in exact decimals, and multiples are written without an exponent. Unless the step
          is 1, 0.1, 0.01 and so on, a multiple with a decimal point has at most 15 digits, since `json.loads`
          would round a longer one.
        - A fractional step whose numerator in lowest terms is above 2,500, such as 3.14159, is supported only
          if the bounds leave at most 20,001 multiples.
        - Python's `jsonschema` divides floats, and so finds that 19.99 is not a multiple of 0.01. It agrees
          with jfsm if you read both the schema and the document with
          `json.loads(text, parse_float=decimal.Decimal)`.

    Negation:
        Under `not`, `oneOf` and `if`, a value may have to fail a subschema. jfsm then allows only values that
        are certain to break one of its keywords. This loses nothing if the branches of a `oneOf` differ in
        type, in a required key, or in a tag such as a `const`. Otherwise, what is left out depends on the
        keyword that has to be broken:

        - For `required` with an undeclared key that is not a tag, jfsm leaves out the objects that have the
          key and fail in another way. It does not warn of this.
        - For `additionalProperties` and `patternProperties`, it leaves out objects in which only an
          undeclared key breaks the keyword.
        - For `maxProperties`, it leaves out objects that need more than one undeclared key to break it.
        - For `propertyNames`, `uniqueItems`, `unevaluatedProperties` and `unevaluatedItems`, it leaves out
          all the values that break no other keyword.
        - For `type: integer`, it leaves out numbers that have an exponent, a trailing 0, more than 8 digits
          before the point or more than 7 after it. It does not warn of this.
        - For `multipleOf`, it leaves out the same numbers. If the step divides 1e-7, it leaves out all the
          numbers that break no other keyword.
        - For `format`, it leaves out strings that look like the format, such as `2023-02-30`, and does not
          warn. A string can break only `date`, `time`, `date-time`, `duration`, `email`, `hostname`, `ipv4`,
          `ipv6`, `uri` and `uuid`. No value breaks one of OpenAPI's formats.

        If that leaves no document at all, an object may also break `patternProperties` and `propertyNames`
        with up to four undeclared keys. Negations, conditions and dependencies can split one value into at
        most 48 cases, and any further cases are left out.

    Dialects:
        Unless `dialect` is "json-schema", jfsm departs from the standard in four ways.

        - It enforces OpenAPI's keywords and formats, as the next section describes.
        - It takes a keyword to imply its type. For example, `required` implies an object, `items` an array,
          `pattern` or `"format": "date"` a string, and `minimum` a number. Other types remain if a `type`,
          `enum` or `const` on the same value names them, or if no type would be left. A keyword that asks for
          nothing, such as `"required": []`, implies no type, and neither does one of OpenAPI's formats. Under
          "json-schema", only `properties`, `items` and `prefixItems` imply a type.
        - It refuses example data, such as `{"name": "Ana"}`, which as a schema would allow any JSON. An
          object counts as data if it has no keyword, no `$schema` that names a draft, and an unknown key that
          is not a plain misspelling. "json-schema" only warns of it. `Generation.parse` always refuses it.
        - It enforces a keyword that is plainly misspelt, and warns. A plain misspelling has the wrong case or
          punctuation (`maxlength`, `any_of`, or the format `datetime`), or two letters swapped (`requried`).
          In a keyword of six letters or more, it may also have one letter added, lost or changed (`mininum`).

        A corrected keyword only ever rules texts out, so every text is still valid under the schema as
        written. Under `not`, `oneOf` and `if`, jfsm leaves out the values that would fail a subschema only by
        a misspelt keyword. In these cases it ignores the misspelt key, and warns:

        - The correction would allow more, as `propertes` would beside `"additionalProperties": false`.
        - The keyword cannot be enforced in full, as with `"patern": "*.py"`.
        - The correction would leave no valid value, as `"Enum": ["a"]` would on an array.
        - It is the name of a format, and the same schema has `pattern`, `enum` or `const`.
        - It is in a Python type's `json_schema_extra`, since the type's own rules decide what parses.

    OpenAPI:
        To use a schema from an API's description, pass
        `{"$ref": "#/components/schemas/Pet", "components": api["components"]}`. By default, `nullable` and
        `discriminator` are enforced unless `$schema` names a draft or the schema is a Python type. "openapi"
        always enforces them, and "json-schema" ignores them with a warning.

        - `nullable` allows `null`. By default it also does so beside `enum`, `$ref` or `allOf`, and in a
          branch of `oneOf` even if another branch allows `null` too. Under "openapi" it has no effect without
          a `type`, or beside an `enum` that lacks `null`, and jfsm warns of that.
        - `discriminator` makes its tag required, and the tag chooses the branch, by `mapping` or else by the
          name at the end of the branch's `$ref`. The branches are those of `oneOf` or `anyOf`, or else the
          schemas that `mapping` names or that extend this one with `allOf`. If a branch's own rules for the
          tag reject that name, those rules apply instead. A branch that cannot have a tag, such as
          `{"type": "null"}`, is unchanged. Since the tag decides, a document may also fit another branch of a
          `oneOf`, which a plain JSON Schema validator would reject.
        - The formats `int8` to `int64` and `uint8` to `uint64` allow the integers of that type. `int64` and
          `uint64` also constrain a string to hold such an integer. `double-int` allows integers up to 2⁵³ − 1
          in magnitude. `float` and `double` allow numbers that do not overflow float32 and float64, and
          `byte` allows Base64 with its padding.
        - These formats are ignored beside `enum` or `const`, and a `pattern` replaces their rule for strings.
          A bound in the same schema replaces the format's bound on that side, so `int8` with `"maximum": 255`
          allows 255. The format's other bound still holds, unless the schema's bound lies beyond it.

    Providers:
        If `schema` is a response format or a tool's declaration, jfsm uses the schema inside it. For a tool,
        that is the schema of its arguments. References, and the pointers in messages, start at that inner
        schema. jfsm looks under these keys:

        - For OpenAI and Mistral: `schema`, `json_schema`, `response_format`, `parameters` and `function`.
        - For Anthropic and MCP: `schema`, `format`, `input_schema` and `inputSchema`.
        - For Gemini: `responseSchema`, `responseJsonSchema`, `parameters` and `parametersJsonSchema`, also in
          snake case.
        - For Bedrock: `jsonSchema`, `toolSpec`, `inputSchema` and `json`.
        - For Cohere: `json_schema` and `parameter_definitions`.

        These wrappers may nest, also under a request's `text`, `output_format`, `output_config`,
        `generationConfig` or `config`. A list under `tools`, `functions` or `functionDeclarations` must have
        exactly one entry. A function without parameters takes `{}`, and `{"type": "json_object"}` allows any
        object. An object that has a JSON Schema keyword is never treated as a wrapper.

        In a schema without `$schema`, a size may be in quotes, as in Gemini's `"maxItems": "3"`. Type names
        may be in any case, and these other names are accepted:

        - `dict`, `hashmap` and `hashtable` mean an object, and `list`, `tuple` and `arraylist` mean an array.
        - `int`, `long` and `bigint` mean an integer, and `float` and `double` mean a number.
        - `str`, `bool` and `none` mean a string, a boolean and null, and `any` means every type.

    Pydantic:
        jfsm starts from the JSON Schema that Pydantic gives for a type, and adds the rules that only
        Pydantic's core schema holds. A dataclass or a `TypedDict` is also read by Pydantic if it has a
        Pydantic config, an alias, or a `Field` as a default. Your own validators do not constrain the model,
        and they run only in `Generation.parse`.

        - Bounds, lengths and patterns are also enforced on unions and after validators. A bound that follows
          a validator applies to the text as the model writes it.
        - A `pattern` is read as Pydantic's engine reads it, with its flags. With the default engine, jfsm
          allows only ASCII for `\d` and `\w`.
        - Under `strip_whitespace`, a string with a pattern or a minimum length has no space at either end.
        - `bytes` are ASCII if they have a `max_length`, and hex or Base64 if `val_json_bytes` asks for that.
        - An `int` without bounds can have any number of digits, although Pydantic rejects one that has
          thousands.
        - A `float` with a `multiple_of` takes the multiples below 10¹⁵ that are certain to pass Pydantic's
          floating-point check. If the step is inexact in binary, those are all the multiples within
          ±4,000,000, and for 0.1 or 0.01 also the whole numbers beyond. Pydantic 2.10 rejects most negative
          multiples, so they are left out under that version.
        - A `Decimal` is a number with up to 21 digits before the point, unless its bounds allow more. It is a
          string if it has `decimal_places` and no bounds or step. `max_digits`, `decimal_places` and
          `multiple_of` are exact.
        - A `date`, `time` or `datetime` stays within its bounds. Within a day of a bound that has an offset,
          a `datetime` is written in UTC. A `NaiveDatetime` has no offset, and a plain `datetime` or `time`
          always has one.
        - A `timedelta` with bounds is a whole number of days, hours, minutes or seconds, as in `PT90M`.
        - A URL or a DSN has one of its type's schemes, and one host.
        - `UUID4`, `IPvAnyAddress`, `NameEmail`, `ByteSize`, `Base64Bytes`, `ZoneInfo`, `Fraction` and
          `complex` have their usual spellings.
        - The keys of a `dict`, a `Counter` or another mapping are values of the key's type, in quotes.
        - A `set` or `frozenset` has distinct items if they are strings, integers, booleans, literals, enums,
          UUIDs or dates. Other items may repeat, and `parse` drops the repeats, unless `min_length` is above
          1.
        - A field with `AliasChoices` uses the shortest choice, and an `AliasPath` gives nested objects and
          arrays.
        - The tag of a discriminated union is required even if it has a default. So is a field whose default
          fails `validate_default`.

        jfsm warns of these rules, which it cannot enforce and which only `parse` checks:

        - Rules that depend on the time or the machine, such as `PastDate`, `FilePath` and `ImportString`.
        - Rules for which jfsm has no automaton: `Json`, `Base64Str`, IP networks, `Predicate`, bounds on
          `float` keys, and most of `pydantic_extra_types`.
        - Values that Pydantic cannot read from JSON, such as a plain `Enum`'s member in a `Literal`,
          `dict[Literal[1, 2], T]` or a set of lists.
        - Rules that your own schema hides, with `WithJsonSchema`, `json_schema_extra`, or `SkipJsonSchema` on
          a required field.

        jfsm does not foresee one failure. A bound after a validator can make Pydantic raise `TypeError` while
        it tries the members of a union, as when it reads a number as a `time`.

    Warnings:
        A `UserWarning` names each part of a schema that jfsm leaves out. That is an optional property, an
        item or a branch that needs an unsupported keyword, or a listed string that breaks the `format` beside
        it. jfsm also warns if no value fits an optional property or an array's items, unless their schema is
        `false` or `{"not": {}}`.

        Where the author's meaning is in doubt, jfsm ignores what the standard ignores, and warns of these
        likely mistakes:

        - A word from another validator, such as `min`, `max`, `regex`, `choices` or `unique`.
        - A word that resembles a keyword but could be a note, such as `constant`, `patterns` or `cost`.
        - An unknown key that holds a schema and that no `$ref` uses, such as a property outside `properties`.
        - A keyword for another type, such as `maxLength` on an array.
        - A keyword that has no effect, such as `then` without `if`, or one beside `$ref` up to draft 7.
        - Another name for a format, such as `url`, `guid`, `timestamp` or `ip_address`.
        - A pattern in another syntax, such as `/^a$/i` or `[[:alpha:]]`.
        - One of OpenAPI's keywords, where `$schema` names a draft.
        - A schema that has no keyword and so allows any JSON, such as one with only `definitions`.
        - A key that appears twice in the schema's JSON text. Only its last value counts.

        Annotations, keys that start with `x-` or `_`, other unknown keys and unused definitions give no
        warning.

    Size:
        The compiled table counts characters and items, and remembers which keys it has seen, on a stack. So
        neither a large upper bound nor a free order of keys makes it larger. The cases below do need a state
        for each count or each set of keys, and can exceed the `limits`.

        - `==`, `&`, `-`, `^`, `~`, `.fingerprint` and `TokenFSM.dense` expand the whole schema into states.
          The error names the options that make it finite and small: `max_depth`, `max_free_depth`,
          `max_length`, `key_order="declared"`, and `max_items=1` for `uniqueItems`.
        - A join does the same if other text can begin as the document does, as in `regex("(?s).*") + schema`,
          or in a union of schemas with different `whitespace`.
        - `minLength`, `minItems`, `maxItems` beside `contains`, and bounds that differ between the branches
          of a union raise `LimitError` from some tens of thousands. `max_length` and `max_items` lower the
          upper bounds.
        - States track the required keys of a union of objects or of an object under `maxProperties`, and the
          keys that make up `minProperties`. If they are too many, that object gets the next stricter
          `key_order`, and a warning names it. Under "any", this happens from about eight required keys.
        - Under `key_order="declared"`, about 1,200 optional keys in one object raise `LimitError`.
    """
    options = SchemaOptions(
        dialect,
        additional_properties,
        key_order,
        whitespace,
        max_depth,
        max_free_depth,
        max_length,
        max_items,
    )
    with _reading():
        constraint, notices = _constraint(*_source(schema, options), _limits.current())
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return constraint


def documents_of(schema: SchemaLike, options: SchemaOptions) -> Documents:
    with _reading():
        return _documents(*_source(schema, options), _limits.current())


def _source(schema: SchemaLike, options: SchemaOptions) -> tuple[str, SchemaOptions]:
    """Returns everything that the result depends on, in a hashable form for the caches below."""
    automata: list[Automaton] = []

    def numbered(automaton: Automaton) -> dict[str, Any]:
        if names := special_names(automaton):
            raise UnsupportedError(f"A JSON string cannot hold the special token {names[0]!r}.")
        automata.append(automaton)
        return {"type": "string", AUTOMATON: len(automata) - 1}

    text = _text(to_schema(schema, options.dialect), numbered)
    return text, dataclasses.replace(options, is_python_type=is_type(schema), automata=tuple(automata))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    with _deep_nests_refused(), showing_progress("reading the schema"), collector_paused():
        yield


def schema_text(
    schema: SchemaLike, *, indent: int | None = None, dialect: Literal["json-schema", "openapi"] | None = None
) -> str:
    """Returns a schema as JSON text, to put in a prompt.

    A model never sees the constraint, and it fills in a schema badly unless the prompt describes it.

    Args:
        schema: Anything that `json_schema` takes. Descriptions are kept, and a provider's wrapper around the
            schema is removed. An `Automaton` inside the schema is shown as a plain string.
        indent: As in `json.dumps`. None gives one line, which takes the fewest tokens.
        dialect: As in `json_schema`. An object that looks like data, and not like a schema, is refused unless
            this is "json-schema".

    Example:
        >>> print(jfsm.schema_text(list[int]))
        {"type": "array", "items": {"type": "integer"}}
    """
    if indent is not None and (type(indent) is not int or indent < 0):
        raise Error(f"indent must be None or an integer from 0 up, not {indent!r}.")
    if dialect not in dialects.NAMES:
        raise Error(f"dialect must be one of {dialects.NAMES}, not {dialect!r}.")
    with _deep_nests_refused():
        text = _text(to_schema(schema, dialect, readable=True), _as_string, indent=indent, ensure_ascii=False)
    return text.encode("utf-8", "backslashreplace").decode()  # Tokenizers reject lone surrogates.


@contextlib.contextmanager
def _deep_nests_refused() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitError(
            f"The schema is nested too deeply for Python's recursion limit of {sys.getrecursionlimit():,}. "
            "Flatten it, or raise the limit with `sys.setrecursionlimit`."
        ) from None


def _as_string(_: Automaton) -> dict[str, Any]:
    return {"type": "string"}


def _text(schema: dict[str, Any] | bool, restate: Callable[[Automaton], Any], **style: Any) -> str:
    """Writes a schema as JSON. `restate` gives the JSON for an automaton that is used as a subschema."""

    def other(value: object) -> Any:
        if not isinstance(value, Automaton | Grammar):
            raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
        return restate(to_automaton(value))

    try:
        return json.dumps(schema, default=other, **style)
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise Error(f"The schema is not JSON: {error}.") from None


@functools.lru_cache(maxsize=32)
def _constraint(
    text: str, options: SchemaOptions, limits: _limits.Limits
) -> tuple[Automaton | Grammar, list[str]]:
    """`limits` is part of the cache's key, so a schema that is too large is refused even if cached."""
    value, is_recursive, notices = _documents(text, options, limits)
    constraint, omissions = of_value(
        value, json_notation(_SPACES[options.whitespace]), is_recursive, Budget()
    )
    return constraint, notices + left_out(omissions)


@functools.lru_cache(maxsize=32)
def _documents(text: str, options: SchemaOptions, limits: _limits.Limits) -> Documents:
    """Works out the valid values of a schema.

    If correcting a misspelt keyword leads to an error or leaves no valid value, the author cannot have meant
    that correction. The schema is then read again without it.
    """
    rejected: frozenset[Place] = frozenset()
    violating_members = 0
    while True:
        document = Document(text, dialects.Dialect(options.dialect, options.is_python_type), rejected)
        solver = Solver(Budget(), options.additional_properties, violating_members, options.automata)
        writer = Writer(solver, options)
        try:
            value = writer.document(document.root)
        except Error as error:
            if isinstance(error, LimitError) or not document.newly_rejected:
                raise
        # Undo corrections one schema at a time, innermost first, as an empty schema can empty its parents.
        emptied = (node for node in reversed(document.nodes()) if _is_emptied(node, writer))
        if not document.newly_rejected and (node := next(emptied, None)):
            node.reject_corrections(*node.keywords)
        if document.newly_rejected:
            rejected |= document.newly_rejected
        elif not value and writer.omissions and not violating_members:
            violating_members = (
                _MAX_VIOLATING_MEMBERS  # They multiply the cases of a negation, so they are the last resort.
            )
        else:
            if not value:
                _refuse_if_cut(writer, options)
            return Documents(value, writer.is_recursive, _notices(document, solver, writer))


def _is_emptied(node: SchemaNode, writer: Writer) -> bool:
    return bool(node.corrected) and writer.is_empty(node) and not writer.is_empty(node.as_written)


def _refuse_if_cut(writer: Writer, options: SchemaOptions) -> None:
    """Raises an error if a schema has no documents only because jfsm had to leave some out."""
    if writer.omissions:
        raise UnsupportedError(f"No document of this schema can be enforced. {_summary(writer.omissions)}")
    if writer.has_hit_max_depth:
        raise LimitError(
            f"No document of this schema fits in max_depth={options.max_depth}. "
            "Raise it, or give the recursion a way to end."
        )


def left_out(omissions: Iterable[str]) -> list[str]:
    """Returns a list with one warning about these omissions, or an empty list if there are none."""
    return [f"Some valid documents are left out. {summary}" for summary in [_summary(omissions)] if summary]


def _notices(document: Document, solver: Solver, writer: Writer) -> list[str]:
    findings = {
        "Some of the schema is misspelt.": misspellings(document),
        "Some of the schema is not enforced.": mistakes(document),
        "Some of the schema can never be written.": invalid_values(document)
        + writer.parts.impossible(solver),
    }
    notices = [f"{heading} {_summary(found)}" for heading, found in findings.items() if found]
    return notices + left_out(writer.omissions)


def _summary(reasons: Iterable[str]) -> str:
    listed = list(reasons)
    return " ".join(listed[:10]) + (f" And {len(listed) - 10:,} more." if len(listed) > 10 else "")
