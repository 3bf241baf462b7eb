"""Small vocabularies, and ways to step through a table."""

import numpy as np

import jfsm


def vocabulary_of(*pieces):
    """End-of-text is id 0, and the pieces follow."""
    return jfsm.Vocabulary([None, *(p.encode() if isinstance(p, str) else p for p in pieces)], 0)


def state_after(table, ids):
    state = table.init(1)
    for id_ in ids:
        state = table.advance(state, [id_])
    return state


def allowed_after(table, *ids, width=None):
    return np.flatnonzero(table.allowed(state_after(table, ids), width)[0]).tolist()


ABC = vocabulary_of("a", "b", "c")
END, A, B, C = range(4)
