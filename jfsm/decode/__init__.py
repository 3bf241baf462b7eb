"""Decoding and scoring. They know the `Model` protocol, and no model."""

from jfsm.decode.consistency import check_model
from jfsm.decode.engine.episodes import Episodes
from jfsm.decode.generating import Stream, generate, generate_batches, prefill, stream
from jfsm.decode.model import Model
from jfsm.decode.results.context import Context
from jfsm.decode.results.generation import Finish, Generation
from jfsm.decode.results.scores import Ranking, Scores, TurnScores
from jfsm.decode.scoring import pack_turns, rank_choices, score, score_turns
from jfsm.decode.searching import beam_search, smc

__all__ = [
    "Context",
    "Episodes",
    "Finish",
    "Generation",
    "Model",
    "Ranking",
    "Scores",
    "Stream",
    "TurnScores",
    "beam_search",
    "check_model",
    "generate",
    "generate_batches",
    "pack_turns",
    "prefill",
    "rank_choices",
    "score",
    "score_turns",
    "smc",
    "stream",
]
