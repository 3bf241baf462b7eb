"""What jfsm generates for a type, Pydantic validates, unless jfsm has warned."""

import collections
import dataclasses
import datetime
import itertools
import json
import random
import re
import warnings
import zoneinfo
from decimal import Decimal
from typing import Annotated, Any, Final, Literal, NotRequired

import annotated_types
import pydantic
import pytest
from pydantic import AfterValidator, AliasChoices, AliasPath, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import ReadOnly, TypedDict

import jfsm
from jfsm.automata import to_dfa
from jfsm.schema.python.pydantic_types import ranges
from tests.schema.random_types import PATTERNS, Colour, Floor, Size, random_type, same
from tests.schema.samples import samples

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*ReadOnly")


needs_recent_pydantic = pytest.mark.skipif(
    tuple(map(int, pydantic.VERSION.split(".")[:2])) < (2, 14), reason="An older one cannot make these types."
)


def model(hint, default=..., **config):
    return pydantic.create_model("Model", __config__=pydantic.ConfigDict(**config), x=(hint, default))


@needs_recent_pydantic
def test_random_types():
    checked = 0
    for seed in range(600):
        hint = pydantic.RootModel[random_type(random.Random(seed), depth=2)]
        with warnings.catch_warnings(record=True, action="always") as caught:
            # Distinct items would take too many states to draw texts from.
            most = 1 if "uniqueItems" in jfsm.schema_text(hint) else None
            options = {"max_items": most, "additional_properties": seed % 5 == 0}
            automaton = jfsm.json_schema(hint, max_free_depth=1, key_order="declared", **options)
        if any("not enforced" in str(warning.message) for warning in caught):
            continue
        texts = list(samples(to_dfa(automaton), 40, lengths=(4, 20, 60)))
        checked += bool(texts)
        for text in texts:
            try:
                hint.model_validate_json(text)
            except pydantic.ValidationError as error:
                pytest.fail(f"Seed {seed}, {text!a}: {error}")
    assert checked > 450  # to warn of everything is no way to pass


@pytest.mark.parametrize("step", [0.01, 0.1, 0.07, 1.1, 1e-6, 0.75, 3])
def test_every_float_multiple_that_is_allowed_is_parsed(step):
    hint = Annotated[float, Field(multiple_of=step)]
    automaton, adapter = jfsm.json_schema(hint), pydantic.TypeAdapter(hint)
    small = [f"{Decimal(repr(step)) * count:f}" for count in range(-300, 300)]
    refused = []
    for text in *small, *samples(to_dfa(automaton), 300, lengths=(4, 9, 14, 25)):
        try:
            adapter.validate_json(text)
        except pydantic.ValidationError:
            refused.append(text)
    assert not any(map(automaton.accepts, refused))
    # An older Pydantic refuses most negative multiples.
    assert all(map(automaton.accepts, small[300:] if refused else small))


class Film(TypedDict):
    title: ReadOnly[str]
    year: ReadOnly[NotRequired[Annotated[int, Field(ge=1888)]]]


@dataclasses.dataclass
class Rating:
    stars: int = Field(le=5)
    scale: Final[int] = 5


@dataclasses.dataclass
class Renamed:
    name: Annotated[str, Field(alias="fullName")]


class Name(pydantic.BaseModel, extra="allow"):
    first: str = Field(validation_alias=AliasPath("names", 0))
    last: str = Field(validation_alias=AliasPath("names", -1))
    age: int = Field(0, validation_alias=AliasChoices("age", "years"))


NEW_YEAR = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    ("hint", "accepted", "rejected"),
    [
        (Annotated[str, Field(pattern=re.compile(r"^a \d$", re.X))], ["a1"], ["a 1"]),
        (Annotated[str, Field(pattern=r"(?i)^[[:alpha:]]\W$")], ["A-"], ["aé", ":]"]),
        (Annotated[str, AfterValidator(same), Field(pattern="^a+$")], ["aa"], ["b"]),
        (pydantic.constr(strip_whitespace=True, min_length=2), ["a b"], ["a "]),
        (
            Annotated[
                pydantic.constr(pattern="^a$", to_upper=True), AfterValidator(same), Field(max_length=1)
            ],
            ["a"],
            ["A"],
        ),
        (Annotated[int | float, Field(ge=1, le=5)], [1, 4.5], [9, 0.5]),
        (Annotated[int, AfterValidator(abs), Field(le=5)], [5], [9]),
        (Annotated[str | list[int], Field(max_length=1)], ["a", [1]], ["ab", [1, 2]]),
        (Annotated[Floor, Field(gt=0)], [1, 12], [-1]),
        (Annotated[tuple[int, int], Field(min_length=1)], [[1, 2]], [[1]]),
        (Annotated[float, Field(multiple_of=0.01)], [0.07, 19.99, 5_000_000], [0.075]),
        (
            pydantic.condecimal(max_digits=4, decimal_places=2, ge=0),
            [1.25, 0.07, 99],
            [1.255, 123456, 100, -1],
        ),
        (pydantic.condecimal(max_digits=3), [1.25, 12.5, 125, 0.125], [12.55, 1250]),
        (pydantic.condecimal(multiple_of=Decimal("0.1")), [0.3], [0.35]),
        (model(Decimal, json_schema_mode_override="serialization"), [{"x": 1.5}], [{"x": "a"}]),
        (collections.Counter[int], [{"-1": 2}], [{"z": 2}]),
        (dict[Annotated[int, Field(gt=0, le=12)], int], [{"12": 0}], [{"0": 0}, {"13": 0}]),
        (dict[Size | Floor, int], [{"xl": 0, "12": 0}], [{"z": 0}]),
        (pydantic.condate(gt=datetime.date(2020, 2, 28)), ["2020-02-29", "2101-01-01"], ["2020-02-28"]),
        (
            Annotated[datetime.datetime, Field(ge=NEW_YEAR)],
            ["2020-01-01T00:00:00Z", "2020-06-01T00:00:00+02:00"],
            ["2020-01-01T01:00:00+02:00"],
        ),
        (Annotated[datetime.time, Field(lt=datetime.time(9))], ["08:59:59Z"], ["09:00:00Z"]),
        (Annotated[datetime.timedelta, Field(le=datetime.timedelta(hours=2))], ["PT2H", "PT90M"], ["PT121M"]),
        (pydantic.PostgresDsn, ["postgres://ana:pw@db:5432/app"], ["http://db", "z"]),
        (pydantic.NameEmail, ["Ana Paz <ana@example.org>"], ["Ana"]),
        (pydantic.IPvAnyAddress, ["10.0.0.1", "::1"], ["10.0.0"]),
        (pydantic.ByteSize, [12, "1.5 GiB"], ["1 cow"]),
        (pydantic.conbytes(max_length=2), ["ab"], ["éé"]),
        (zoneinfo.ZoneInfo, ["Europe/Oslo"], ["Europe/Lima"]),
        (set[Any], [[1, "a"]], [[[1]]]),
        (model(Literal[Size.S]), [{"x": "s"}], [{"x": "m"}]),
        (model(Annotated[int, Field(gt=0)], 0, validate_default=True), [{"x": 1}], [{}]),
        (
            Name,
            [{"names": ["Ana", "Paz"], "age": 3}],
            [{"first": "", "last": ""}, {"names": ["", ""], "years": ""}],
        ),
        pytest.param(
            Film,
            [{"title": "Up"}, {"title": "Up", "year": 2009}],
            [{}, {"title": "Up", "year": 9}],
            marks=needs_recent_pydantic,
        ),
        (Rating, [{"stars": 5}], [{}, {"stars": 6}]),
        (Renamed, [{"fullName": "Ana"}], [{"name": "Ana"}]),
    ],
)
def test_a_rule_is_enforced(hint, accepted, rejected):
    automaton, adapter = jfsm.json_schema(hint, max_free_depth=1), pydantic.TypeAdapter(hint)
    for text in (json.dumps(value, ensure_ascii=False) for value in accepted):
        assert automaton.accepts(text)
        adapter.validate_json(text)
    for text in (json.dumps(value, ensure_ascii=False) for value in rejected):
        assert not automaton.accepts(text)
        with pytest.raises((pydantic.ValidationError, TypeError)):
            adapter.validate_json(text)


@pytest.mark.parametrize(
    ("hint", "named"),
    [
        (pydantic.PastDate, "At #/properties/x, only `parse` checks `PastDate`"),
        (pydantic.FilePath, "validate_file"),
        (pydantic.Json[int], "`Json`"),
        (Literal[Colour.RED], "cannot read <Colour.RED: 'red'> from JSON"),
        (dict[Literal[1, 2], int], "rejects the key '1'"),
        (dict[tuple[int, int], int], "no array from a key"),
        (dict[pydantic.PositiveFloat, int], "of the keys"),
        (set[list[int]], "cannot hash"),
        (type[int], "cannot read a class"),
        (Annotated[int | str, Field(ge=0)], "cannot meet `ge`"),
        (Annotated[pydantic.AnyUrl, AfterValidator(same), Field(max_length=30)], "`max_length=30`"),
        (Annotated[str, annotated_types.Predicate(str.islower)], "`Predicate`"),
        (Annotated[int, Field(le=5), pydantic.WithJsonSchema({"type": "integer"})], "own `maximum`"),
        (SkipJsonSchema[int], "hides the required field 'x'"),
    ],
)
def test_a_rule_that_is_lost_is_named(hint, named):
    with pytest.warns(UserWarning, match=re.escape(named)):
        jfsm.json_schema(model(hint))


def test_keys_follow_their_type_even_where_pydantic_cannot_read_them():
    with pytest.warns(UserWarning, match="IntEnum"):
        automaton = jfsm.json_schema(dict[Literal[1, 2], int])
    assert [automaton.accepts(f'{{"{key}": 0}}') for key in "12z"] == [True, True, False]


@pytest.mark.parametrize(
    "hint",
    [
        Annotated[int, AfterValidator(abs)],
        Annotated[Literal[Colour.RED], pydantic.BeforeValidator(lambda value: Colour(value))],
        Annotated[int, pydantic.PlainValidator(int), pydantic.WithJsonSchema({"type": "string"})],
        Annotated[int, Field(le=5, json_schema_extra={"examples": [1], "enum": [1, 2]})],
    ],
)
def test_a_users_own_functions_and_keywords_bring_no_warning(hint):
    assert jfsm.json_schema(model(hint)) != jfsm.json_schema(False)


@pytest.mark.parametrize(
    "pattern", [*PATTERNS, r"(?m)^a$", r"(?x: a | [ x] )\B", r"(?s:.)(?i)[^k]|\x41"], ids=str
)
def test_a_pattern_means_what_it_does_to_pydantic(pattern):
    hint = Annotated[str, Field(pattern=pattern)]
    automaton, validator = jfsm.json_schema(hint), pydantic.TypeAdapter(hint).validator
    for text in ("".join(each) for size in range(4) for each in itertools.product("aAkxé1 -\n", repeat=size)):
        is_valid = validator.isinstance_python(text)
        is_accepted = automaton.accepts(json.dumps(text, ensure_ascii=False))
        assert is_accepted == is_valid or (is_valid and text.endswith("\n")), text


def test_ranges_of_integers():
    ends = [None, -101, -10, -1, 0, 1, 9, 10, 99, 120]
    for low, high in itertools.product(ends, ends):
        pattern = re.compile(ranges.integers(low, high).replace("[]", "(?!)"))
        found = [number for number in range(-130, 131) if pattern.fullmatch(str(number))]
        assert found == list(range(-130 if low is None else low, 131 if high is None else high + 1))
