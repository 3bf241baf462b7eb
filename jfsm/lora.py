"""Low-rank adapters for the models that `jfsm.load` gives, and their files in PEFT's format."""

from jfsm.models.adapters import add, merge
from jfsm.models.peft import load, save

__all__ = ["add", "load", "merge", "save"]
