"""Very large sets: building their tables, and stepping through them beside a Python trie."""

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
        tables: dict[str, jfsm.TokenFSM] = {}
        sizes = {f"{count:,}": items[:count] for count in (len(items) // 10, len(items))}

        def rebuild(size: str, build: Any = build, sizes: Any = sizes, tables: Any = tables) -> jfsm.TokenFSM:
            peers.clear_caches()
            tables[size] = build(sizes[size])
            return tables[size]

        sides = {size: timer(functools.partial(rebuild, size), 1) for size in sizes}
        yield compare(f"Building {name}", "s", sides, min(rounds, 2), warm=False)
        yield Comparison(f"Size of {name}", "MB", {size: [t.nbytes / 1e6] for size, t in tables.items()})
        moves = {size: [len(table._to_host("count").source)] for size, table in tables.items()}
        yield Comparison(f"Moves of {name}, before padding", "moves", moves)
        steps = {size: step_timer(table, np.array(walks)) for size, table in tables.items()}
        yield compare(f"Mask and transition for {name}, {ROWS} rows", "µs", steps, 3 * rounds)

    walks = sequences[:ROWS]
    sides = {
        "jfsm": step_timer(tables["1,000,000"], walks),
        "Python trie in a callback": step_timer(HostTrie(sequences), walks),
    }
    yield compare(f"Mask and transition for 1,000,000 id sequences, {ROWS} rows", "µs", sides, 3 * rounds)


def step_timer(table: Any, walks: np.ndarray) -> Timer:
    @jax.jit
    def walk(table: Any, walks: jax.Array) -> jax.Array:
        start = table.init(len(walks))

        def step(index: jax.Array, carry: Any) -> Any:
            column = index % walks.shape[1]
            state = jax.tree.map(functools.partial(jnp.where, column == 0), start, carry[0])
            return advance_and_mask(table, state, walks[:, column])

        first = advance_and_mask(table, start, walks[:, 0])
        return jax.lax.fori_loop(1, REPEATS * walks.shape[1], step, first)[1]

    return timer(functools.partial(walk, table, jnp.asarray(walks)), 1e6 / (REPEATS * walks.shape[1]))


def advance_and_mask(table: Any, state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    if isinstance(table, HostTrie):
        shapes = state, jax.ShapeDtypeStruct((len(state), IDS + 1), bool)
        return jax.pure_callback(table.step, shapes, state, tokens)
    state = table.advance(state, tokens)
    return state, table.allowed(state)


@jax.tree_util.register_static
class HostTrie:
    """A dict for each node. Rows keep their node, so a step does not walk down from the root."""

    def __init__(self, sequences: np.ndarray) -> None:
        self.nodes: list[dict[int, int]] = [{}]
        for sequence in sequences.tolist():
            node = 0
            for token in (*sequence, IDS):
                node = self.nodes[node].setdefault(token, len(self.nodes))
                if node == len(self.nodes):
                    self.nodes.append({})

    def init(self, rows: int) -> jax.Array:
        return jnp.zeros(rows, jnp.int32)

    def step(self, states: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        following = [
            self.nodes[state][token] for state, token in zip(states.tolist(), tokens.tolist(), strict=True)
        ]
        mask = np.zeros((len(following), IDS + 1), bool)
        for row, node in zip(mask, following, strict=True):
            row[list(self.nodes[node])] = True
        return np.array(following, np.int32), mask
