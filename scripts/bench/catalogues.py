"""Very large sets: building their tables, and stepping through them."""

import functools
import random
import string
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, Timer, compare, timer
from jfsm.tokens import encode

IDS, LENGTH, ROWS = 2048, 8, 2 * 70
REPEATS = 20  # of all the steps within one timed program, so that launching it does not count


def names(count: int, vocabulary: jfsm.Vocabulary) -> list[str]:
    """Two of the vocabulary's own words, and a random one, in about 20 bytes."""
    words = [
        t.decode() for t in vocabulary.tokens if t and t[1:].isalpha() and t[:1] == b" " and 4 < len(t) < 9
    ]
    rng = random.Random(0)
    return [
        "".join(rng.choices(words, k=2)).title()[1:] + " " + "".join(rng.choices(string.ascii_lowercase, k=6))
        for _ in range(count)
    ]


def run(rounds: int) -> Iterator[Comparison]:
    text, ids = subjects.smollm().vocabulary, jfsm.Vocabulary([None] * (IDS + 1), eos_ids=IDS)
    all_names, sequences = (
        names(100_000, text),
        np.random.default_rng(0).integers(0, IDS, (1_000_000, LENGTH)),
    )
    long_enough = [row[:4] for row in encode(text, all_names[:ROWS], add_special_tokens=False)]
    sets: dict[str, tuple[Any, Callable[[Any], jfsm.TokenFSM], Any]] = {
        "names by choice": (all_names, lambda items: jfsm.compile(jfsm.choice(items), text), long_enough),
        "names as tokens": (all_names, lambda items: jfsm.from_token_sequences(items, text), long_enough),
        "id sequences": (sequences, lambda items: jfsm.from_token_sequences(items, ids), sequences[:ROWS]),
    }
    for name, (items, build, walks) in sets.items():

        def rebuild(items: Any = items, build: Any = build) -> jfsm.TokenFSM:
            peers.clear_caches()
            return build(items)

        table = rebuild()
        title = f"{len(items):,} {name}, a table of {table.nbytes / 1e6:.0f} MB"
        yield compare(title, "s", {"building": timer(rebuild, 1)}, min(rounds, 2), warm=False)
        step = {"mask and transition": step_timer(table, np.array(walks))}
        yield compare(f"{ROWS} rows of them", "µs", step, 3 * rounds)


def step_timer(table: jfsm.TokenFSM, walks: np.ndarray) -> Timer:
    @jax.jit
    def walk(table: jfsm.TokenFSM, walks: jax.Array) -> jax.Array:
        start = table.init(len(walks))

        def step(index: jax.Array, carry: Any) -> Any:
            column = index % walks.shape[1]
            state = jax.tree.map(functools.partial(jnp.where, column == 0), start, carry[0])
            state = table.advance(state, walks[:, column])
            return state, table.allowed(state)

        return jax.lax.fori_loop(0, REPEATS * walks.shape[1], step, (start, table.allowed(start)))[1]

    return timer(functools.partial(walk, table, jnp.asarray(walks)), 1e6 / (REPEATS * walks.shape[1]))
