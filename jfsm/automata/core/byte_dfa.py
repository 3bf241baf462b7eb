"""Automata over bytes, and the numbering of states that they share with token tables.

From here to the device, in byte automata, host tables, layouts and files alike:

- `DEAD` is where every missing edge leads. It has no edges, and never accepts.
- `ENDED` is where a table goes on end-of-text. No edge or move touches it, and byte automata leave it unused.
- `START` is the start, and all other states come after it.

Lowering drops the states from which the vocabulary cannot reach a match, and keeps the order of the rest.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

DEAD = 0
ENDED = 1
START = 2


@dataclasses.dataclass(frozen=True)
class ByteDFA:
    """A DFA over bytes, as edges that each carry a range of bytes.

    Edges are sorted by source, then by byte, and do not overlap. The empty language has no `START`.
    """

    source: Int[np.ndarray, "edges"]
    low: Int[np.ndarray, "edges"]
    high: Int[np.ndarray, "edges"]  # inclusive
    target: Int[np.ndarray, "edges"]
    accepting: Bool[np.ndarray, "states"]
    # By a special token's name: the sources and the targets of its edges.
    specials: dict[str, Int[np.ndarray, "2 _"]] = dataclasses.field(default_factory=dict)

    @property
    def states(self) -> int:
        return len(self.accepting)
