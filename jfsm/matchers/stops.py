"""Stop strings: an Aho-Corasick automaton over bytes, lowered to a table over tokens."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jfsm import _limits
from jfsm.automata import START, ByteDFA
from jfsm.matchers.matcher import Status
from jfsm.tokens import Vocabulary, longest_token, token_classes

_MIN_ENTRIES = 1 << 16


class Stops(NamedTuple):
    """Allows everything, and stops a row at the first token that completes a stop string.

    A state is the offset of its row in `entries`, and the search starts at 0. A negative entry says that
    the token completes a stop string: its complement is the number of bytes to cut from the text's end.
    """

    token_class: Int[Array, "vocab"]
    entries: Int[Array, "entries"]

    def init(self, prompts: int) -> Int[Array, "prompts"]:
        return jnp.zeros(prompts, jnp.int32)

    def allowed(self, state: Int[Array, "batch"], tokens_left: Int[Array, "batch"] | None) -> None:
        return None

    def advance(self, state: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return jnp.where(state < 0, state, self.entries[state + self.token_class[tokens]])

    def status(self, state: Int[Array, "batch"]) -> Status:
        return Status(stopped=state < 0, cut_bytes=jnp.maximum(~state, 0))

    def take(self, prompts: Int[np.ndarray, "prompts"]) -> "Stops":
        return self


@functools.lru_cache(maxsize=64)
def stop_matcher(stops: tuple[bytes, ...], include_stop: bool, vocabulary: Vocabulary) -> Stops:
    next_node, stop_length = search_automaton(stops)
    nodes = len(next_node)
    # Past a stop string the automaton only counts bytes: state `counting + n` has n bytes to cut.
    counting = START + nodes
    searching = np.arange(START, counting)
    counts = int(stop_length.max()) + longest_token(vocabulary) + 1
    state_of_node = np.where(stop_length > 0, counting + stop_length * (not include_stop), searching)
    count_on = np.minimum(np.arange(1, counts + 1), counts - 1) + counting
    next_state = np.vstack([state_of_node[next_node], np.repeat(count_on[:, None], 256, axis=1)])
    token_class, targets = token_classes(as_edges(next_state), vocabulary, origins=counting)

    rows = targets[START:].astype(np.int32)
    rows[:, 0] = searching  # tokens without bytes leave the search where it was
    entries = np.where(rows >= counting, ~(rows - counting), (rows - START) * rows.shape[1]).ravel()
    size = _MIN_ENTRIES
    while size < len(entries):
        size *= 4
    with jax.ensure_compile_time_eval():
        arrays = token_class.astype(np.int32), np.pad(entries, (0, size - len(entries)))
        return Stops(*jax.device_put(arrays))


def search_automaton(
    stops: tuple[bytes, ...],
) -> tuple[Int[np.ndarray, "nodes 256"], Int[np.ndarray, "nodes"]]:
    """Each node's successors, and the length of the longest stop string that ends there, or 0."""
    _limits.check("max_work", 256 * sum(map(len, stops)), "The search for these stop strings")
    children: list[dict[int, int]] = [{}]
    ends = {}
    for stop in stops:
        node = 0
        for byte in stop:
            node = children[node].setdefault(byte, len(children))
            if node == len(children):
                children.append({})
        ends[node] = len(stop)

    next_node = np.zeros((len(children), 256), np.int32)
    stop_length = np.zeros(len(children), np.int32)
    queue = [(0, 0)]  # a node, and the node of its longest proper suffix
    for node, suffix in queue:
        next_node[node] = next_node[suffix]
        stop_length[node] = ends.get(node, stop_length[suffix])
        for byte, child in children[node].items():
            queue.append((child, next_node[node, byte]))
            next_node[node, byte] = child
    return next_node, stop_length


def as_edges(next_state: Int[np.ndarray, "live_states 256"]) -> ByteDFA:
    """The automaton whose states, from `START` on, have these rows."""
    row, low = np.nonzero(np.diff(next_state, axis=1, prepend=-1))
    high = (np.roll(low, -1) - 1) % 256
    return ByteDFA(START + row, low, high, next_state[row, low], np.zeros(START + len(next_state), bool))
