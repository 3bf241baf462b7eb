"""The runtime checker that jaxtyping's import hook applies to the device side of jfsm."""

import inspect
import types
import typing

import beartype
import jaxtyping

PACKAGES = [
    "jfsm._trees",
    "jfsm.decode.engine",
    "jfsm.decode.search",
    "jfsm.decode.results",
    "jfsm.decode.model",
    "jfsm.matchers",
    "jfsm.models.layers",
    "jfsm.processors",
    "jfsm.tokens.frames",
    "jfsm.tokens.layouts",
    "jfsm.tokens.token_fsm",
]


def names_a_shape(hint):
    """Not in a union with other types: that is what a user gives, which jfsm refuses in its own words."""
    parts = [part for part in typing.get_args(hint) if part is not type(None)]
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return all(map(names_a_shape, parts))
    if typing.get_origin(hint) is tuple:
        return any(map(names_a_shape, parts))
    return isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)


def checked(function):
    """Checks arrays against their named shapes. JAX fills dataclasses with placeholders, so not theirs."""
    if function.__name__ == "__init__":
        return function
    function.__annotations__ = {
        name: hint for name, hint in inspect.get_annotations(function).items() if names_a_shape(hint)
    }
    return beartype.beartype(function) if function.__annotations__ else function
