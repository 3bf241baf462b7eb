"""`compile`, and its cache."""

import collections
import threading
from typing import Any

import jax

from jfsm import _limits
from jfsm.automata import to_automaton
from jfsm.tokens.layouts import ClassRows
from jfsm.tokens.lower import lower
from jfsm.tokens.token_fsm import TokenFSM
from jfsm.tokens.vocabulary import to_vocabulary


class _TableCache:
    """Drops the tables used longest ago once they pass `max_bytes`, but always keeps the latest."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: collections.OrderedDict[Any, tuple[TokenFSM, int]] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any) -> TokenFSM | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            table, nbytes = self._entries[key]
        _limits.check("max_table_bytes", nbytes, "The token table")
        # A caller may have donated the table to a jitted function, which deletes the arrays it can reuse.
        return None if any(leaf.is_deleted() for leaf in jax.tree.leaves(table)) else table

    def put(self, key: Any, table: TokenFSM) -> None:
        with self._lock:
            self._entries[key] = table, table.nbytes
            held = sum(nbytes for _, nbytes in self._entries.values())
            while held > self.max_bytes and len(self._entries) > 1:
                _, (_, nbytes) = self._entries.popitem(last=False)
                held -= nbytes

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


cache = _TableCache(max_bytes=256 << 20)


def compile(constraint: Any, vocabulary: Any) -> TokenFSM:
    """Turns a constraint into device tables for one vocabulary. Recent results are cached.

    Args:
        constraint: An `Automaton` or an `interegular.FSM`. A `TokenFSM` is checked and returned.
        vocabulary: A `Vocabulary`, a tokenizer or `params`.

    Raises:
        UnsatisfiableError: Nothing matches, or the vocabulary cannot spell any match.
        LimitError: The table would be past `max_table_bytes`.
    """
    vocabulary = to_vocabulary(vocabulary)
    if isinstance(constraint, TokenFSM):
        constraint._check_fits(vocabulary)
        return constraint
    automaton = to_automaton(constraint)
    key = automaton.fingerprint, vocabulary._token_digest, vocabulary.eos_ids
    table = cache.get(key)
    if table is None:
        lowered = lower(automaton._byte_dfa(), vocabulary)
        table = TokenFSM._from_host(lowered, ClassRows, vocabulary._token_digest, vocabulary.eos_ids)
        cache.put(key, table)
    return table
