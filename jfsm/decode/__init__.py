"""Decoding and scoring. They know the `Model` protocol, and no model."""

from jfsm.decode.consistency import check_model
from jfsm.decode.generating import Stream, generate, generate_batches, prefill, stream
from jfsm.decode.model import Model
from jfsm.decode.results.context import Context
from jfsm.decode.results.generation import Finish, Generation
from jfsm.decode.results.scores import Ranking, Scores
from jfsm.decode.scoring import rank_choices, score
from jfsm.decode.searching import beam_search, smc

__all__ = [
    "Context",
    "Finish",
    "Generation",
    "Model",
    "Ranking",
    "Scores",
    "Stream",
    "beam_search",
    "check_model",
    "generate",
    "generate_batches",
    "prefill",
    "rank_choices",
    "score",
    "smc",
    "stream",
]
