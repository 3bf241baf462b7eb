"""Adapters in the files of Hugging Face's PEFT."""

from jfsm.models.peft.loading import load
from jfsm.models.peft.saving import save

__all__ = ["load", "save"]
