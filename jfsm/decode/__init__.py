"""Decoding and scoring. They know the `Model` protocol, and no model."""

from jfsm.decode.batches import generate_batches
from jfsm.decode.beam_search import beam_search
from jfsm.decode.consistency import check_model
from jfsm.decode.generate import generate
from jfsm.decode.model import Model
from jfsm.decode.prefill import prefill
from jfsm.decode.ranking import rank_choices
from jfsm.decode.results.context import Context
from jfsm.decode.results.generation import Finish, Generation
from jfsm.decode.results.scores import Ranking, Scores
from jfsm.decode.scoring import score
from jfsm.decode.smc import smc
from jfsm.decode.streaming import Stream, stream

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
