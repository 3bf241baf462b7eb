"""Processors change the logits before the mask is applied. Pass a list of them as `processors=`."""

from jfsm.processors.bias import logit_bias, min_tokens
from jfsm.processors.chain import Chain, chain
from jfsm.processors.penalties import frequency_penalty, presence_penalty, repetition_penalty
from jfsm.processors.processor import Processor, Step

__all__ = [
    "Chain",
    "Processor",
    "Step",
    "chain",
    "frequency_penalty",
    "logit_bias",
    "min_tokens",
    "presence_penalty",
    "repetition_penalty",
]
