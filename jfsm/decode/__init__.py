"""Decoding and scoring. They know the `Model` protocol, and no model."""

from jfsm.decode.beam_search import beam_search
from jfsm.decode.consistency import check_model
from jfsm.decode.generate import generate
from jfsm.decode.generation import Finish, Generation
from jfsm.decode.protocol import Model
from jfsm.decode.ranking import Ranking, rank_choices
from jfsm.decode.scoring import Scores, score
from jfsm.decode.streaming import Stream, generate_batches, stream

__all__ = [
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
    "rank_choices",
    "score",
    "stream",
]
