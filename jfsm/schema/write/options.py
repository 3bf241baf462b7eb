"""The options of `json_schema`."""

import dataclasses
import math

from jfsm._errors import Error
from jfsm.automata import Automaton
from jfsm.schema.read import dialects

_DEPTHS = ("max_depth", "max_free_depth")
_CHOICES = {
    "dialect": dialects.NAMES,
    "key_order": ("required", "any", "declared"),
    "whitespace": ("default", "compact", "indented"),
}


@dataclasses.dataclass(frozen=True)
class SchemaOptions:
    dialect: dialects.DialectName
    additional_properties: bool
    key_order: str
    whitespace: str
    max_depth: float | None
    max_free_depth: float | None
    max_length: int | None
    max_items: int | None
    _: dataclasses.KW_ONLY
    is_python_type: bool = False  # see `Dialect`
    automata: tuple[Automaton, ...] = ()  # those that stand in the schema, by number
    sorts_keys: bool = False  # for a chat template that declares them as Jinja's `dictsort` does

    def __post_init__(self) -> None:
        if not isinstance(self.additional_properties, bool):
            raise Error(f"additional_properties must be True or False, not {self.additional_properties!r}.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name in (*_DEPTHS, "max_length", "max_items"):
            value = getattr(self, name)
            is_endless = name in _DEPTHS and isinstance(value, float) and value == math.inf
            if not (value is None or is_endless or (type(value) is int and value >= 0)):
                kinds = "None, math.inf" if name in _DEPTHS else "None"
                raise Error(f"{name} must be {kinds} or an integer from 0 up, not {value!r}.")
