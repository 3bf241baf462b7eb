import dataclasses
import datetime
import decimal
import enum
import json
import subprocess
import sys
import uuid
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

import jsonschema
import numpy as np
import pydantic
import pytest

import jfsm
from jfsm.automata import to_dfa
from jfsm.schema.python.parsing import parser_for
from jfsm.schema.python.type_hints import to_schema
from tests.schema.samples import samples


class Colour(enum.Enum):
    RED = "red"
    NONE = 0


@dataclasses.dataclass
class Tree:
    kind: ClassVar[str] = "tree"
    colour: Colour
    children: list["Tree"] = dataclasses.field(default_factory=list)
    height: int = dataclasses.field(default=0, init=False)


class Film(TypedDict):
    title: str
    year: NotRequired[int]


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    country: Literal["France", "Japan", "Peru"]


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    age: int = pydantic.Field(ge=0, le=120)
    address: Address


class Exotic(pydantic.BaseModel):
    home: pydantic.HttpUrl
    key: pydantic.UUID4
    tags: set[bool]
    counts: dict[int, bool]
    price: decimal.Decimal
    cost: decimal.Decimal = pydantic.Field(max_digits=5, decimal_places=2)
    when: datetime.datetime
    local: pydantic.NaiveDatetime


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    by_size: dict[float, bool]
    by_answer: dict[bool, bool]
    by_floor: dict[enum.IntEnum("Floor", "FIRST SECOND"), bool]


PERSON = {"name": "Ana", "age": 31, "address": {"city": "Lima", "country": "Peru"}}
CASES = [
    (int, 3, 3, [3.5, "3", True]),
    (float, 3, 3.0, [True, None]),
    (bool, False, False, [0]),
    (str, "é", "é", [1]),
    (Colour, 0, Colour.NONE, ["RED", False]),
    (Literal[1, True, None, Colour.RED], True, True, [2]),
    (Literal[Colour.RED], "red", Colour.RED, [0]),
    (float | int | None, 2, 2, ["2"]),
    (list[Colour | None], ["red", None], [Colour.RED, None], [["blue"], {}]),
    (tuple[int, str], [1, "a"], (1, "a"), [[1], [1, "a", 2], ["a", 1]]),
    (tuple[float, ...], [1, 2], (1.0, 2.0), [["a"]]),
    (dict[str, Colour], {"a": "red"}, {"a": Colour.RED}, [{"a": 1}]),
    (dict[str, Any], {"a": [1]}, {"a": [1]}, [[]]),
    (Film, {"title": "Up"}, {"title": "Up"}, [{}, {"title": "Up", "cast": 1}]),
    (Tree, {"colour": 0, "children": [{"colour": "red"}]}, Tree(Colour.NONE, [Tree(Colour.RED)]), [{}]),
    (Film | Tree, {"colour": 0}, Tree(Colour.NONE), [{"colour": 0, "height": 1}]),
    (Person, PERSON, Person(**PERSON), [{**PERSON, "age": 121}]),
    (
        tuple[Tree, Person],
        [{"colour": 0}, PERSON],
        (Tree(Colour.NONE), Person(**PERSON)),
        [[{"colour": 0}, {}]],
    ),
    (list[Annotated[int, pydantic.Field(gt=1)]], [2], [2], [[1]]),
    (list[uuid.UUID], [str(uuid.UUID(int=1))], [uuid.UUID(int=1)], [[1]]),
]


def parse(hint, text):
    return parser_for(hint)(text)


@pytest.mark.parametrize(("hint", "data", "value", "invalid"), CASES)
def test_a_type_gives_a_schema_and_takes_its_documents_back(hint, data, value, invalid):
    validator = jsonschema.Draft202012Validator(to_schema(hint))
    validator.validate(data)
    assert jfsm.json_schema(hint).accepts(json.dumps(data, ensure_ascii=False))
    assert repr(parse(hint, json.dumps(data))) == repr(value)
    for each in invalid:
        assert not validator.is_valid(each)
        with pytest.raises(ValueError, match=r"not a valid|validation error"):
            parse(hint, json.dumps(each))


@pytest.mark.parametrize("hint", [Tree, Person, Exotic, Home])
def test_every_document_parses(hint):
    for text in samples(to_dfa(jfsm.json_schema(hint, max_depth=3)), 100, lengths=(20, 100, 300)):
        assert isinstance(parse(hint, text), hint)


def test_an_enum_parses_from_a_choice_too():
    answer = enum.Enum("Answer", {"YES": "yes", "ONE": "1"})
    assert jfsm.choice(answer) == jfsm.choice([answer.YES, "1"]) == jfsm.regex("yes|1")
    assert [parse(answer, text) for text in ("yes", '"yes"', "1")] == [answer.YES, answer.YES, answer.ONE]
    with pytest.raises(ValueError, match=r"not a valid|validation error"):
        parse(answer, "no")


def test_records_with_one_name_stay_apart():
    first, second = (dataclasses.make_dataclass("Item", [("x", hint)]) for hint in (int, str))
    validator = jsonschema.Draft202012Validator(to_schema(tuple[first, second]))
    assert validator.is_valid([{"x": 1}, {"x": "a"}])
    assert not validator.is_valid([{"x": 1}, {"x": 1}])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (dataclasses.make_dataclass("Typo", [("a", "list[int")]), "annotations of Typo"),
        (Annotated[str, pydantic.Field(pattern="(")], "is not valid"),
        (dict[str], "The type dict"),
        ("{'type': 'string'}", "not valid JSON.*line 1 column 2"),
        ('{"maximum": NaN}', "NaN"),
        ("[]", "not list"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        (Tree(Colour.RED), "not a value of type Tree"),
        (None, "NoneType"),
        (Literal[b"x"], "JSON cannot hold"),
        (list[np.ndarray], "no JSON form"),
        (dataclasses.make_dataclass("Lost", [("x", "Nowhere")]), "Nowhere"),
    ],
)
def test_bad_schemas(schema, message):
    with pytest.raises(jfsm.Error, match=message):
        to_schema(schema)


def test_plain_types_need_no_pydantic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)
    assert parse(list[Tree | Film], '[{"colour": 0}]') == [Tree(Colour.NONE)]
    assert jfsm.json_schema(list[Tree | Film]).accepts('[{"title": "Up"}]')
    with pytest.raises(jfsm.UnsupportedError, match="pip install pydantic"):
        to_schema(list[datetime.date])


def test_importing_jfsm_leaves_pydantic_out():
    subprocess.run(
        [sys.executable, "-c", "import jfsm, sys; assert 'pydantic' not in sys.modules"], check=True
    )


@pytest.mark.hub
@pytest.mark.slow
def test_smollm_fills_a_nested_model(smollm):
    chat = [{"role": "user", "content": "Ana is 31 years old and lives in Lima, Peru. Describe her as JSON."}]
    person = jfsm.generate(smollm, jfsm.json_schema(Person), chat, max_tokens=64).parse(Person)
    assert person == Person(**PERSON)
