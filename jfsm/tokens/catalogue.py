"""`from_token_sequences`, which builds the table of a catalogue: a list of items, each a fixed run of ids."""

import itertools
from collections.abc import Iterable, Sequence, Set
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm import _limits
from jfsm._errors import Error, UnsatisfiableError, raised_by
from jfsm._progress import building, track
from jfsm._tracing import is_traced
from jfsm.tokens.host_table import NO_ITEM, START, UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.text.continuations import encode_continuations
from jfsm.tokens.token_fsm import TokenFSM
from jfsm.tokens.trie import Trie, build_trie
from jfsm.tokens.vocabulary import Vocabulary, VocabularyLike, to_vocabulary

Item: TypeAlias = str | Sequence[int] | Int[np.ndarray | Array, "_length"]
Sequences: TypeAlias = Int[np.ndarray | Array, "items length"] | Iterable[Item]

_BYTES_PER_NODE = 21  # The size of a trie node in the packed layout, before padding.
_STRINGS_AT_ONCE = 10_000


def from_token_sequences(sequences: Sequences, vocabulary: VocabularyLike) -> TokenFSM:
    """Returns a table that allows exactly the given sequences of tokens, such as the items of a catalogue.

    Unlike `choice`, which allows every tokenisation of its strings, this allows each item only in the tokens
    that you give. `Generation.item` is the index of the item that a row wrote. If an item is listed twice,
    that is the index of its first occurrence.

    Args:
        sequences: An `Int[N, L]` array, lists of ids of any lengths, or strings. The tokenizer encodes a
            string to tokens that spell exactly its bytes. The ids need not stand for text, but none may be an
            end-of-text id.
        vocabulary: A `Vocabulary`, a tokenizer or `params`.

    Example:
        >>> vocabulary = jfsm.Vocabulary([None, b"a", b"b", b"ab"], eos_ids=0)
        >>> table = jfsm.from_token_sequences([[1, 2], [2]], vocabulary)
        >>> table.allowed(table.init(1)).tolist()  # "ab" is spelled only as it was given
        [[False, True, True, False]]
    """
    vocabulary = to_vocabulary(vocabulary)

    def check_nodes(nodes: int) -> None:
        _limits.check("max_table_bytes", nodes * _BYTES_PER_NODE, "The table of these sequences")

    with raised_by("from_token_sequences"), building():
        ids, lengths = _read(sequences, vocabulary)
        _check_ids(ids, lengths, vocabulary)
        trie = build_trie(ids.astype(np.int32), lengths, len(vocabulary), check_nodes)
        return TokenFSM._from_host(
            _as_table(trie, len(vocabulary)), vocabulary._token_digest, vocabulary.eos_ids
        )


def _read(
    sequences: Sequences, vocabulary: Vocabulary
) -> tuple[Int[np.ndarray, "ids"], Int[np.ndarray, "items"]]:
    """Returns the ids of all the items, concatenated, and the length of each item."""
    wrong = "`sequences` takes an Int[N, L], a list of lists of ids, or a list of strings"
    if isinstance(sequences, str | bytes | Set) or not isinstance(sequences, Iterable):
        raise Error(f"{wrong}, not {type(sequences).__name__}.")
    if getattr(sequences, "ndim", None) == 2:
        if is_traced(sequences):
            raise Error("The sequences must be known on the host. Build the table outside `jit`.")
        rows = np.asarray(sequences)
        ids, lengths = rows.ravel(), np.full(len(rows), rows.shape[1])
    else:
        items = _encoded(list(sequences), vocabulary)
        if any(issubclass(kind, bytes | bytearray | Set) for kind in set(map(type, items))):
            raise Error(f"{wrong}, but some item is a set or bytes.")
        try:
            lengths = np.fromiter(map(len, items), np.intp, len(items))
            ids = np.array(list(itertools.chain.from_iterable(items)))
        except (TypeError, ValueError):
            raise Error(f"{wrong}, and some item is none of those.") from None
    if not len(lengths):
        raise UnsatisfiableError("`sequences` needs at least one sequence.")
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise Error(f"{wrong}, but its items hold {ids.dtype if ids.ndim == 1 else 'lists'}.")
    return ids, lengths


def _encoded(items: list[Any], vocabulary: Vocabulary) -> list[Any]:
    strings = [index for index, item in enumerate(items) if isinstance(item, str)]
    for first in track(range(0, len(strings), _STRINGS_AT_ONCE), "encoding"):
        indices = strings[first : first + _STRINGS_AT_ONCE]
        encoded = encode_continuations(vocabulary, [items[index] for index in indices])
        for index, ids in zip(indices, encoded, strict=True):
            items[index] = ids
    return items


def _check_ids(
    ids: Int[np.ndarray, "ids"], lengths: Int[np.ndarray, "items"], vocabulary: Vocabulary
) -> None:
    def refuse(found: Bool[np.ndarray, "ids"], fault: str) -> None:
        if found.any():
            item = np.cumsum(lengths).searchsorted(found.argmax(), "right")
            raise Error(f"`sequences`: Item {item} holds the id {ids[found.argmax()]}, which {fault}.")

    refuse((ids < 0) | (ids >= len(vocabulary)), f"is out of range: ids are 0 to {len(vocabulary) - 1}")
    refuse(np.isin(ids, vocabulary.eos_ids), "is end-of-text. Leave it out: it follows every item")


def _as_table(trie: Trie, vocab_size: int) -> HostTable:
    """Trie node n becomes state `START + n`. States are not merged, so each item ends in its own state."""
    nodes = len(trie.parent)
    item = np.full(nodes, NO_ITEM, np.int32)
    item[trie.end_node] = UNREACHABLE
    np.minimum.at(item, trie.end_node, np.arange(len(trie.end_node), dtype=np.int32))
    distance = np.where(item == NO_ITEM, UNREACHABLE, 0).astype(np.int32)
    for level in reversed(trie.levels):
        np.minimum.at(distance, trie.parent[level], distance[level] + 1)
    return HostTable(
        token_class=np.arange(vocab_size)[None],
        part=np.zeros(START + nodes, np.uint16),
        distance=np.concatenate([[UNREACHABLE, 0], distance], dtype=np.int32),
        source=(START + trie.parent[1:]).astype(np.int32),
        move_class=trie.symbol[1:].astype(index_dtype(vocab_size)),
        target=np.arange(START + 1, START + nodes, dtype=np.int32),
        item=np.concatenate([[NO_ITEM, NO_ITEM], item], dtype=np.int32),
    )
