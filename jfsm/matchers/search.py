"""The search for some strings in a text, as an Aho-Corasick automaton."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm.automata import START, ByteDFA
from jfsm.tokens import Vocabulary, longest_token, token_classes

BYTES = 256  # Symbols from here on stand for special tokens.


def search_automaton(
    strings: Sequence[Sequence[int]], symbols: int = BYTES
) -> tuple[Int[np.ndarray, "nodes symbols"], Int[np.ndarray, "nodes"]]:
    """Each node's successors, and the bytes of the longest string that ends there, or -1."""
    _limits.check("max_work", symbols * sum(map(len, strings)), "The search for these stop strings")
    children: list[dict[int, int]] = [{}]
    ends = {}
    for string in strings:
        node = 0
        for symbol in string:
            node = children[node].setdefault(symbol, len(children))
            if node == len(children):
                children.append({})
        ends[node] = sum(symbol < BYTES for symbol in string)

    next_node = np.zeros((len(children), symbols), np.int32)
    found = np.full(len(children), -1, np.int32)
    queue = [(0, 0)]  # a node, and the node of its longest proper suffix
    for node, suffix in queue:
        next_node[node] = next_node[suffix]
        found[node] = ends.get(node, found[suffix])
        for symbol, child in children[node].items():
            queue.append((child, next_node[node, symbol]))
            next_node[node, symbol] = child
    return next_node, found


def search_by_tokens(
    strings: Sequence[bytes], counts_string: bool, vocabulary: Vocabulary
) -> tuple[Int[np.ndarray, "vocab"], Int[np.ndarray, "nodes classes"]]:
    """Each token's class, and the node that it leads to.

    Where it completes a string, that is the complement of the bytes past the string, or from its start.
    """
    next_node, found = search_automaton(strings)
    # Past a string the automaton only counts bytes: state `counting + n` has counted n.
    counting = START + len(next_node)
    searching = np.arange(START, counting)
    counts = int(found.max()) + longest_token(vocabulary) + 2
    state_of_node = np.where(found >= 0, counting + found * counts_string, searching)
    count_on = np.minimum(np.arange(1, counts + 1), counts - 1) + counting
    next_state = np.vstack([state_of_node[next_node], np.repeat(count_on[:, None], BYTES, axis=1)])
    token_class, targets = token_classes(as_edges(next_state), vocabulary, origins=counting)

    rows = targets[START:].astype(np.int32)
    rows[:, 0] = searching  # Tokens without bytes leave the search where it was.
    return token_class, np.where(rows >= counting, ~(rows - counting), rows - START)


def as_edges(next_state: Int[np.ndarray, "live_states 256"]) -> ByteDFA:
    """The automaton whose states, from `START` on, have these rows."""
    row, low = np.nonzero(np.diff(next_state, axis=1, prepend=-1))
    high = (np.roll(low, -1) - 1) % 256
    return ByteDFA(START + row, low, high, next_state[row, low], np.zeros(START + len(next_state), bool))
