"""`compile` and `stack`, which turn constraints into token tables and cache the results."""

import warnings
from collections.abc import Hashable, Iterable

from jfsm import _limits
from jfsm._errors import Error, raised_by
from jfsm._progress import track
from jfsm.automata import (
    Automaton,
    AutomatonLike,
    cache_key,
    for_tokens,
    special_names,
    to_automaton,
    to_byte_dfa,
)
from jfsm.automata.core import specials
from jfsm.grammars import Grammar, Pushdown, pushdown_of
from jfsm.tokens.cache import TableCache
from jfsm.tokens.host_table import HostTable, concatenate, free_table
from jfsm.tokens.lowering.lower import lower
from jfsm.tokens.lowering.lower_pushdown import lower_pushdown, unsplittable
from jfsm.tokens.text.special_tokens import named_ids
from jfsm.tokens.token_fsm import TokenFSM
from jfsm.tokens.vocabulary import Vocabulary, VocabularyLike, to_vocabulary

cache = TableCache(max_bytes=256 << 20)


def compile(constraint: AutomatonLike | Grammar | TokenFSM, vocabulary: VocabularyLike) -> TokenFSM:
    """Compiles a constraint for one vocabulary, into a table of device arrays.

    `generate` does this for you. Call it yourself to pass a constraint into a jitted function, to save it, or
    to use it in your own decoding loop. The table follows these rules:

    - A token is allowed if the text so far, followed by that token, can still be completed to a match with
      this vocabulary. Every tokenisation of a match is allowed, even one that splits a character.
    - An end-of-text id is allowed when the text is a match. After it, only end-of-text ids are allowed.
    - Any other special token is allowed only where the constraint names it with `special`. A token with no
      bytes is never allowed.

    A table works with any vocabulary whose tokens have the same bytes. The table's own methods use the
    end-of-text ids that it was compiled with, while `generate` uses those of `params`.

    Args:
        constraint: An `Automaton`, a `Grammar` or an `interegular.FSM`. If it is already a `TokenFSM`, it is
            checked against the vocabulary and returned unchanged.
        vocabulary: A `Vocabulary`, a tokenizer or `params`.

    Raises:
        UnsatisfiableError: No text matches, or the vocabulary cannot spell any match.
        LimitError: The table, or the memory to build it, would exceed the limit `max_table_bytes`.
        Error: The vocabulary lacks a token that `special` names, or the `TokenFSM` was compiled for another
            vocabulary.

    Example:
        >>> vocabulary = jfsm.Vocabulary([None, b"a", b"b", b"ab"], eos_ids=0)
        >>> table = jfsm.compile(jfsm.regex("ab+"), vocabulary)
        >>> table.allowed(table.init(1)).tolist()
        [[False, True, False, True]]

    Caching:
        jfsm keeps the most recently used 256 MiB of tables. It looks a constraint up by how it was built, so
        equal constraints that are written differently may each be compiled. A second cache of the same size
        holds what each token does inside JSON strings, numbers, formats and patterns, so a new schema costs
        only the work for its keys and punctuation.
    """
    vocabulary = to_vocabulary(vocabulary)
    if isinstance(constraint, TokenFSM):
        constraint._check_fits(vocabulary)
        return constraint
    language = _read_language(constraint, vocabulary)
    key = "table", _constraint_key(language, vocabulary), _vocabulary_key(vocabulary)
    return cache.get(key, lambda: _to_device(_lowered(language, vocabulary), vocabulary))


def stack(
    constraints: Iterable[AutomatonLike | Grammar | TokenFSM | None], vocabulary: VocabularyLike
) -> TokenFSM:
    """Compiles a list of constraints into one table, so that each row of a batch can have its own.

    Row `i` follows `constraints[i]`. `table[indices]` selects or reorders the rows without copying the table,
    and the indices may be traced. A constraint that appears several times is stored once.

    Args:
        constraints: Each entry is anything that `compile` takes, or `None` for unconstrained text.
        vocabulary: A `Vocabulary`, a tokenizer or `params`.

    Example:
        >>> vocabulary = jfsm.Vocabulary([None, b"a", b"b"], eos_ids=0)
        >>> table = jfsm.stack([jfsm.regex("a+"), jfsm.regex("b+")], vocabulary)
        >>> table.allowed(table.init(2)).tolist()
        [[False, True, False], [False, False, True]]
    """
    return stack_from(0, constraints, to_vocabulary(vocabulary))


def free_text(vocabulary: Vocabulary) -> TokenFSM:
    """Returns a table that allows every token, and whose arrays have the shapes of an ordinary table's."""
    key = "free", _vocabulary_key(vocabulary)
    return cache.get(key, lambda: _to_device(free_table(len(vocabulary)), vocabulary))


def stack_from(
    first: int, constraints: Iterable[AutomatonLike | Grammar | TokenFSM | None], vocabulary: Vocabulary
) -> TokenFSM:
    """Does the work of `stack` for part of a longer list. Errors number the constraints from `first`."""
    if isinstance(constraints, str) or not isinstance(constraints, Iterable):
        raise Error(f"`stack` takes a list of constraints, not {type(constraints).__name__}.")
    listed = [_read_row(each, vocabulary) for each in constraints]
    distinct: dict[Hashable, int] = {}
    rows = [distinct.setdefault(_constraint_key(each, vocabulary), len(distinct)) for each in listed]
    if not rows:
        raise Error("The list of constraints is empty.")
    what = f"A stack of {len(distinct):,} different constraints"
    _limits.check("max_table_bytes", 2 * len(distinct) * len(vocabulary), what)

    def build() -> TokenFSM:
        tables: list[HostTable] = []
        for index, constraint in enumerate(track(listed, "stacking")):
            if rows[index] == len(tables):
                with raised_by(f"Constraint {first + index}"):
                    tables.append(_host_table(constraint, vocabulary))
        return _to_device(concatenate(tables, rows), vocabulary)

    return cache.get(("stack", tuple(distinct), tuple(rows), _vocabulary_key(vocabulary)), build)


def _read_row(
    constraint: AutomatonLike | Grammar | TokenFSM | None, vocabulary: Vocabulary
) -> Automaton | Pushdown | TokenFSM | None:
    if not isinstance(constraint, TokenFSM):
        return None if constraint is None else _read_language(constraint, vocabulary)
    constraint._check_fits(vocabulary)
    if constraint._rows is not None:
        raise Error("A row takes one constraint, not a stack of them. Pick one with `table[index]`.")
    return constraint


def _read_language(constraint: object, vocabulary: Vocabulary) -> Automaton | Pushdown:
    if not isinstance(constraint, Grammar):
        constraint = for_tokens(to_automaton(constraint), lambda name: name in named_ids(vocabulary))
    if (pushdown := pushdown_of(constraint)) is None:
        return to_automaton(constraint)
    if characters := unsplittable(pushdown, vocabulary):
        warnings.warn(
            f"The vocabulary has {characters[:20]!r} only inside longer tokens, so the table may allow less "
            "than the grammar: it keeps to texts that can be finished with a token for each bracket.",
            stacklevel=3,
        )
    return pushdown


def _constraint_key(constraint: Automaton | Pushdown | TokenFSM | None, vocabulary: Vocabulary) -> Hashable:
    if isinstance(constraint, Pushdown):
        names = map(specials.name_of, constraint.specials)
        return constraint.fingerprint, _limits.current().stack_depth, *_tokens_key(names, vocabulary)
    if isinstance(constraint, Automaton):  # Equal vocabularies may name their tokens differently.
        return cache_key(constraint), *_tokens_key(special_names(constraint), vocabulary)
    return None if constraint is None else constraint._identity


def _tokens_key(names: Iterable[str], vocabulary: Vocabulary) -> Iterable[Hashable]:
    """Returns the ids of named tokens. A set such as `!</think>` depends on all the vocabulary's names."""
    ids = named_ids(vocabulary)
    return (tuple(ids.items()) if specials.token_set(name) else ids.get(name) for name in names)


def _host_table(constraint: Automaton | Pushdown | TokenFSM | None, vocabulary: Vocabulary) -> HostTable:
    if constraint is None:
        return free_table(len(vocabulary))
    if isinstance(constraint, TokenFSM):
        return constraint._to_host("stack")
    key = "host", _constraint_key(constraint, vocabulary), _vocabulary_key(vocabulary)
    return cache.get(key, lambda: _lowered(constraint, vocabulary))


def _lowered(language: Automaton | Pushdown, vocabulary: Vocabulary) -> HostTable:
    if isinstance(language, Pushdown):
        return lower_pushdown(language, vocabulary)
    return lower(to_byte_dfa(language), vocabulary)


def _to_device(table: HostTable, vocabulary: Vocabulary) -> TokenFSM:
    return TokenFSM._from_host(table, vocabulary._token_digest, vocabulary.eos_ids)


def _vocabulary_key(vocabulary: Vocabulary) -> Hashable:
    return vocabulary._token_digest, vocabulary.eos_ids
