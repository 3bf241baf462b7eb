"""Seeded types, made of Pydantic's constraints, containers, unions, validators and aliases."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import typing
from typing import Annotated, Any, Literal

import annotated_types
import pydantic
import typing_extensions
from pydantic import AliasChoices, AliasPath, Field, StringConstraints

Decimal = decimal.Decimal
EAST = datetime.timezone(datetime.timedelta(hours=5, minutes=30))

Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Size = enum.StrEnum("Size", "S M XL")
Floor = enum.IntEnum("Floor", {"CELLAR": -1, "FIRST": 1, "TOP": 12})

PATTERNS = [
    r"^[a-c]{2,4}$",
    r"^\W\D$",
    r"^[^\w]\S?$",
    r"(?i)^k[^s]$",
    r"^[[:upper:]][a-z&&[^aeiou]]+$",
    r"^\p{Ll}\s?$",
    r"^.\b.$",
    r"\Aa.?\z",
    r"^ ?x ?$",
    re.compile(r"^a \d  # a digit" + "\n$", re.VERBOSE),
    re.compile(r"^[^k]{1,2}$", re.IGNORECASE),
    re.compile(r"^(?!\d)\w\W$", re.ASCII),
]
PLAIN = [
    *(bool, int, float, str, bytes, complex, Decimal, fractions.Fraction, Colour, Size, Floor),
    *(Literal[1, 2], Literal["a", True], Literal[Colour.RED], Literal[Size.S, Floor.TOP]),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, pathlib.Path),
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress),
    *(pydantic.NaiveDatetime, pydantic.PastDate, pydantic.UUID4, pydantic.FiniteFloat, pydantic.SecretStr),
    *(pydantic.PostgresDsn, pydantic.RedisDsn, pydantic.AnyHttpUrl, pydantic.ByteSize, pydantic.Base64Bytes),
    *(pydantic.StrictInt, pydantic.StrictFloat, pydantic.Json[int]),
]
# Each kind of value, and two of its bounds in order.
ORDERED = [
    (int, -12, 105),
    (int, 1, 5),
    (float, -0.5, 2.25),
    (int | float, 1, 5),
    (int | None, 0, 9),
    (int | str, 0, 9),
    (Floor, 0, 5),
    (Literal[1, 5, 9], 2, 7),
    (Decimal, Decimal("0.1"), Decimal("99.5")),
    (fractions.Fraction, fractions.Fraction(1, 3), 2),
    (datetime.date, datetime.date(1999, 12, 31), datetime.date(2000, 3, 1)),
    (datetime.time, datetime.time(8, 30), datetime.time(8, 30, 2, 500)),
    (datetime.datetime, datetime.datetime(2020, 1, 1, 0, 0, 0, 5), datetime.datetime(2020, 1, 1, 0, 0, 3)),
    (
        datetime.datetime,
        datetime.datetime(2020, 1, 1, tzinfo=EAST),
        datetime.datetime(2020, 1, 4, tzinfo=EAST),
    ),
    (datetime.timedelta, datetime.timedelta(seconds=1.5), datetime.timedelta(days=2)),
]
CONFIGS = [
    {},
    {},
    {"extra": "forbid"},
    {"extra": "allow", "populate_by_name": True},
    {"strict": True},
    {"str_strip_whitespace": True, "str_min_length": 1, "str_max_length": 6},
    {"str_to_lower": True},
    {"val_json_bytes": "base64"},
    {"val_json_bytes": "hex", "allow_inf_nan": False},
    {"json_schema_mode_override": "serialization"},
]


def same(value):
    return value


def annotated(rng, hint, *rules):
    """A validator before the rules makes Pydantic check them in functions of its own."""
    validators = rng.choice([[], [], [pydantic.AfterValidator(same)]])
    return Annotated[hint, *validators, *rules]


def some(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.6}


def scalar(rng):
    match rng.randrange(7):
        case 0 | 1:
            return rng.choice(PLAIN)
        case 2 | 3:
            hint, low, high = rng.choice(ORDERED)
            bounds = some(rng, **{rng.choice(["gt", "ge"]): low, rng.choice(["lt", "le"]): high})
            steps = {int: [2, 3], float: [2, 0.25, 0.01], int | float: [3]}.get(hint)
            step = some(rng, multiple_of=rng.choice(steps)) if steps else {}
            return annotated(rng, hint, Field(**bounds, **step))
        case 4:
            digits = some(rng, max_digits=rng.randint(2, 5), decimal_places=rng.randint(0, 2))
            return annotated(rng, Decimal, Field(**digits, **some(rng, ge=0, multiple_of=Decimal("0.05"))))
        case 5:
            rules = some(
                rng, pattern=rng.choice(PATTERNS), strip_whitespace=True, to_upper=rng.random() < 0.3
            )
            return annotated(rng, str, StringConstraints(**rules, **some(rng, min_length=2, max_length=4)))
    hint = rng.choice([str, bytes, pydantic.SecretStr, str | list[bool], Literal["a", "abc"], Size])
    return annotated(rng, hint, Field(**some(rng, min_length=2, max_length=3)))


def alias(rng, name):
    return rng.choice(
        [
            None,
            None,
            name.upper(),
            "a",
            AliasPath("in", name),
            AliasPath(f"{name}s", rng.choice([0, 1, -1])),
            AliasChoices(f"{name}1", "b"),
            AliasChoices(AliasPath("in", "deep", name), AliasPath(f"{name}2", 0)),
        ]
    )


def record(rng, depth, **more):
    hints = {name: random_type(rng, depth) for name in "abc"[: rng.randint(1, 3)]}
    hints = {name: Annotated[hint, Field(validation_alias=alias(rng, name))] for name, hint in hints.items()}
    config = pydantic.ConfigDict(**rng.choice(CONFIGS))
    match "model" if more else rng.choice(["model", "model", "dataclass", "typed"]):
        case "dataclass":
            return pydantic.with_config(config)(dataclasses.make_dataclass("Data", hints.items()))
        case "typed":
            return pydantic.with_config(config)(
                typing_extensions.TypedDict("Typed", hints, total=rng.random() < 0.5)
            )
    fields = {name: (hint, rng.choice([..., None])) for name, hint in hints.items()}
    return pydantic.create_model("Model", __config__=config, **fields, **more)


def random_type(rng, depth):
    if not depth or rng.random() < 0.3:
        return scalar(rng)
    depth -= 1
    match rng.randrange(8):
        case 0:
            kind = rng.choice([list, set, frozenset, collections.deque, typing.Sequence])
            sizes = some(rng, min_length=1, max_length=2)
            return annotated(rng, kind[random_type(rng, depth)], annotated_types.Len(**sizes))
        case 1:
            return annotated(
                rng, tuple[random_type(rng, depth), scalar(rng)], Field(**some(rng, min_length=1))
            )
        case 2:
            kind = rng.choice([dict, dict, collections.OrderedDict, typing.Mapping])
            return annotated(
                rng, kind[scalar(rng), random_type(rng, depth)], Field(**some(rng, max_length=2))
            )
        case 3:
            return rng.choice(
                [collections.Counter[scalar(rng)], set[Any], typing.NamedTuple("Pair", [("x", scalar(rng))])]
            )
        case 4:
            return typing.Union[random_type(rng, depth), scalar(rng), None]  # noqa: UP007
        case 5:
            first, second = (record(rng, 0, kind=(Literal[tag], tag)) for tag in ("cat", "dog"))
            return Annotated[first | second, Field(discriminator="kind")]
    return record(rng, depth)
