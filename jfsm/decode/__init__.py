"""The decoding loop. It knows the `Model` protocol, and no model."""

from jfsm.decode.generate import generate
from jfsm.decode.generation import Finish, Generation
from jfsm.decode.protocol import Model

__all__ = ["Finish", "Generation", "Model", "generate"]
