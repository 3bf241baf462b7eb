"""Builds the Aho-Corasick automata that search a row's text for stop strings and markers."""

import itertools
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm.automata import START, ByteDFA
from jfsm.tokens import Vocabulary, longest_token, special_ids, token_classes

BYTES = 256  # Symbols from here on stand for special tokens.

Symbols: TypeAlias = bytes | tuple[int, ...]  # bytes, and `BYTES + id` for each special token


def as_symbols(texts: Sequence[bytes], vocabulary: Vocabulary) -> Sequence[Symbols]:
    """Returns the texts, with each special token's name replaced by that token's symbol."""
    whole = b"".join(texts)
    ids = {name: id_ for name, id_ in special_ids(vocabulary).items() if name in whole} if whole else {}
    if not ids:
        return texts
    symbol = re.compile(b"|".join([*map(re.escape, sorted(ids, key=len, reverse=True)), b"."]), re.DOTALL)
    return [tuple(BYTES + ids[x] if x in ids else x[0] for x in symbol.findall(text)) for text in texts]


def special_tokens_in(strings: Sequence[Symbols]) -> list[int]:
    return sorted({symbol - BYTES for string in strings for symbol in string if symbol >= BYTES})


def search_automaton(
    *lists: Sequence[Symbols],
) -> tuple[Int[np.ndarray, "nodes symbols"], Int[np.ndarray, "nodes"]]:
    """Returns each node's successors, and the size in bytes of the longest string that ends there, or -1.

    Each list of strings has a search of its own, and that of list n starts at node n. The columns are the 256
    bytes, and then the special tokens that the strings hold.
    """
    strings = list(itertools.chain(*lists))
    columns = {BYTES + id_: column for column, id_ in enumerate(special_tokens_in(strings), BYTES)}
    symbols = BYTES + len(columns)
    _limits.check("max_work", symbols * sum(map(len, strings)), "The search for these stop strings")
    children: list[dict[int, int]] = [{} for _ in lists]
    ends = {}
    for node, string in ((root, string) for root, own in enumerate(lists) for string in own):
        for symbol in string:
            node = children[node].setdefault(columns.get(symbol, symbol), len(children))
            if node == len(children):
                children.append({})
        ends[node] = sum(symbol < BYTES for symbol in string)

    next_node = np.zeros((len(children), symbols), np.int32)
    next_node[: len(lists)] = np.arange(len(lists))[:, None]
    found = np.full(len(children), -1, np.int32)
    queue = [(root, root) for root in range(len(lists))]  # a node, and the node of its longest proper suffix
    for node, suffix in queue:
        next_node[node] = next_node[suffix]
        found[node] = ends.get(node, found[suffix])
        for symbol, child in children[node].items():
            queue.append((child, next_node.item(node, symbol)))
            next_node[node, symbol] = child
    return next_node, found


def search_by_tokens(
    lists: Sequence[Sequence[Symbols]], counts_string: bool, vocabulary: Vocabulary
) -> tuple[Int[np.ndarray, "vocab"], Int[np.ndarray, "nodes classes"]]:
    """Returns each token's class, and the node that each class leads to from each node.

    Where a token completes a string, the entry is `~n` in place of a node. `n` counts the token's bytes past
    the string, and with `counts_string` also the string's own. For the string "." and the token ".ab", `n` is
    2, or 3 with `counts_string`.
    """
    next_node, found = search_automaton(*lists)
    # Past a string the automaton only counts bytes: state `counting + n` has counted n.
    counting = START + len(next_node)
    searching = np.arange(START, counting)
    counts = int(found.max()) + longest_token(vocabulary) + 2
    state_of_node = np.where(found >= 0, counting + found * counts_string, searching)
    count_on = np.minimum(np.arange(1, counts + 1), counts - 1) + counting
    next_state = np.vstack([state_of_node[next_node[:, :BYTES]], np.repeat(count_on[:, None], BYTES, axis=1)])
    token_class, targets = token_classes(as_edges(next_state), vocabulary, origins=counting)

    rows = targets[START:].astype(np.int32)
    rows[:, 0] = searching  # Tokens without bytes leave the search where it was.
    return token_class, np.where(rows >= counting, ~(rows - counting), rows - START)


def as_edges(next_state: Int[np.ndarray, "live_states 256"]) -> ByteDFA:
    """Turns a dense table of next states into a `ByteDFA`. Row 0 of the table is the state `START`."""
    row, low = np.nonzero(np.diff(next_state, axis=1, prepend=-1))
    high = (np.roll(low, -1) - 1) % 256
    return ByteDFA(START + row, low, high, next_state[row, low], np.zeros(START + len(next_state), bool))
