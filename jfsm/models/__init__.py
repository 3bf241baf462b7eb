"""Flax NNX decoders, their checkpoints, and an adapter for plain functions."""

from jfsm.models.bound import bind
from jfsm.models.loading import load
from jfsm.models.saving import save

__all__ = ["bind", "load", "save"]
