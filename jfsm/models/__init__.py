"""Flax NNX decoders, the loading of their checkpoints, and an adapter for plain functions."""

from jfsm.models.bound import bind
from jfsm.models.loading import load

__all__ = ["bind", "load"]
