"""The form in which an automaton is handed to lowering."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int


@dataclasses.dataclass(frozen=True)
class ByteDFA:
    """A DFA over bytes, as edges that each carry a range of bytes.

    State 0 is dead and has no edges, and a byte without an edge leads there. State 1 is the start; the
    empty language has state 0 alone. Edges are sorted by source, then by byte, and do not overlap.
    """

    source: Int[np.ndarray, "edges"]
    low: Int[np.ndarray, "edges"]
    high: Int[np.ndarray, "edges"]  # inclusive
    target: Int[np.ndarray, "edges"]
    accepting: Bool[np.ndarray, "states"]
