"""Expands a DFA over code points to one over UTF-8 bytes.

The new states lie in the middle of multi-byte characters. Each is identified by a pair:

- Its *kind* is the structure of the bytes still to come: which sequences lead to its first target, which to
  its second, and so on. An example is "any one continuation byte, to the first target".
- Its *binding* says which states of the original DFA those targets are.

Two new states are equivalent only if both parts agree, so one state for each pair keeps the automaton
minimal. States whose edges have the same character sets share a *template* of byte edges. A template has a
*slot* in place of each target, and NumPy fills in the slots for all those states at once.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import Int

from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.byte_dfa import START, ByteDFA
from jfsm.automata.core.charset import LAST
from jfsm.automata.core.dfa import DFA

Ranges = tuple[tuple[int, int, int], ...]  # (low, high, slot) in order, where a slot is a place in a row
Place = tuple[int, int]  # a kind, and an index into the template's groups of slots
_Column: TypeAlias = Int[np.ndarray, "rows"]

_BETWEEN_CHARACTERS = 0  # the kind of the original states
# For each length of encoding: its code points, the bits of the first byte, and the bits that come after it.
_ENCODINGS = [(0x80, 0x7FF, 0xC0, 6), (0x800, 0xFFFF, 0xE0, 12), (0x10000, 0x10FFFF, 0xF0, 18)]


class _Template:
    """The edges that spell the non-ASCII characters of one row."""

    def __init__(self, ranges: Ranges, kinds: dict[tuple[int, Ranges], int]) -> None:
        self.groups: dict[tuple[int, ...], int] = {}  # the slots that make up each binding
        self.first: list[tuple[int, ...]] = []  # low, high, *target
        self.later: list[tuple[int, ...]] = []  # low, high, *target, *source
        self._kinds = kinds
        self._places: dict[tuple[int, Ranges], Place] = {}
        for start, end, marker, bits in _ENCODINGS:
            inside = [
                (max(lo, start), min(hi, end), slot) for lo, hi, slot in ranges if lo <= end and hi >= start
            ]
            for low, high, rest in _by_byte(inside, bits):
                self.first.append((marker | low, marker | high, *self._place(bits, rest)))

    def _place(self, bits: int, ranges: Ranges) -> Place:
        """The state that reads the last `bits` bits of a character."""
        if (bits, ranges) not in self._places:
            order: dict[int, int] = {}
            renumbered = tuple(
                [(low, high, order.setdefault(slot, len(order))) for low, high, slot in ranges]
            )
            kind = (
                self._kinds.setdefault((bits, renumbered), len(self._kinds) + 1)
                if bits
                else _BETWEEN_CHARACTERS
            )
            place = self._places[bits, ranges] = (
                kind,
                self.groups.setdefault(tuple(order), len(self.groups)),
            )
            if bits:
                for low, high, rest in _by_byte(ranges, bits - 6):
                    self.later.append((0x80 | low, 0x80 | high, *self._place(bits - 6, rest), *place))
        return self._places[bits, ranges]


def _by_byte(ranges: Sequence[tuple[int, int, int]], bits: int) -> Iterator[tuple[int, int, Ranges]]:
    """Groups ranges of code points by their value without the low `bits` bits.

    Yields the first and the last such value of each group, and the group's ranges of low bits.
    """
    full = (1 << bits) - 1
    runs: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for low, high, slot in ranges:
        while low <= high:
            fills_block = low & full == 0 and high - low >= full
            end = ((high + 1) & ~full) - 1 if fills_block else min(high, low | full)
            runs.setdefault((low >> bits, end >> bits), []).append((low & full, end & full, slot))
            low = end + 1
    return ((low, high, tuple(rest)) for (low, high), rest in runs.items())


def _expand(
    tables: Sequence[Sequence[tuple[int, ...]]],
    columns: int,
    chosen: Int[np.ndarray, "choices"],
    budget: Budget,
) -> tuple[Int[np.ndarray, "rows"], Int[np.ndarray, "columns rows"]]:
    """Concatenates `tables[i]` for each `i` in `chosen`.

    Returns each row's index in `chosen`, and the columns.
    """
    sizes = np.array([len(table) for table in tables], np.int64)
    counts = sizes[chosen]
    budget.spend(2 * int(counts.sum()))
    flat = np.array(list(itertools.chain.from_iterable(tables)), np.int32).reshape(-1, columns)
    place = np.repeat(np.arange(len(chosen)), counts)
    shift = (np.cumsum(sizes) - sizes)[chosen] - (np.cumsum(counts) - counts)
    return place, flat.T.take(np.arange(len(place)) + shift.repeat(counts), axis=1)


def to_bytes(dfa: DFA, budget: Budget) -> ByteDFA:
    """State s of `dfa` becomes `START + s`, and the states inside characters follow those."""
    ordered = [sorted(pair for pair in chars if pair[0] <= LAST) for chars in dfa.charsets]
    ascii_ranges = [[(low, min(high, 0x7F)) for low, high in ranges if low < 0x80] for ranges in ordered]
    non_ascii = [
        tuple([(max(low, 0x80), high) for low, high in ranges if high >= 0x80]) for ranges in ordered
    ]
    source = np.repeat(np.arange(dfa.states), np.diff(dfa.offsets))

    edge, (low, high) = _expand(ascii_ranges, 2, dfa.label, budget)
    parts = [(source[edge], low, high, dfa.target[edge])]
    if any(non_ascii):
        parts += _non_ascii_edges(dfa, source, non_ascii, budget)
    sources, lows, highs, targets = (np.concatenate(column) for column in zip(*parts, strict=True))
    del parts

    # Templates that meet in a state each bring its edges, so keep one copy.
    _, kept = np.unique(sources * 256 + lows, return_index=True)
    sources = sources[kept]
    inner = sources[np.searchsorted(sources, dfa.states) :]
    names = np.concatenate([np.arange(dfa.states), inner[np.diff(inner, prepend=-1) > 0]])
    budget.check_states(len(names))

    def numbered(named: _Column) -> _Column:
        """Only the states inside characters need a search."""
        is_inner = np.flatnonzero(named >= dfa.states)
        named[is_inner] = dfa.states + names[dfa.states :].searchsorted(named[is_inner])
        return START + named.astype(np.int32)

    accepting = np.zeros(START + len(names), bool)
    accepting[START : START + dfa.states] = dfa.accepting
    return ByteDFA(
        source=numbered(sources),
        low=lows[kept],
        high=highs[kept],
        target=numbered(targets[kept]),
        accepting=accepting,
        specials={
            specials.name_of(symbol): START + np.stack([source, dfa.target])[:, _edges_with(symbol, dfa)]
            for symbol in dfa.specials
        },
    )


def _edges_with(symbol: int, dfa: DFA) -> Int[np.ndarray, "edges"]:
    return np.flatnonzero(np.array([(symbol, symbol) in chars for chars in dfa.charsets])[dfa.label])


def _non_ascii_edges(
    dfa: DFA, source: Int[np.ndarray, "edges"], non_ascii: list[tuple[tuple[int, int], ...]], budget: Budget
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """The sources, lows, highs and targets of the edges for non-ASCII characters.

    The first part has the leading bytes, and the second the continuation bytes. A state is given as `kind *
    bindings + binding`, so the original states keep their numbers.
    """
    first_label: dict[
        tuple[tuple[int, int], ...], int
    ] = {}  # labels that differ in ASCII alone share templates
    shared_label = np.array(
        [first_label.setdefault(ranges, label) if ranges else -1 for label, ranges in enumerate(non_ascii)]
    )
    is_non_ascii = shared_label[dfa.label] >= 0
    labels, targets = shared_label[dfa.label[is_non_ascii]].tolist(), dfa.target[is_non_ascii].tolist()
    states, starts = np.unique(source[is_non_ascii], return_index=True)

    kinds: dict[tuple[int, Ranges], int] = {}
    shapes: dict[tuple[int, ...], int] = {}
    templates: list[_Template] = []
    uses: dict[tuple[int, tuple[int, ...]], int] = {}  # a template, with the targets that fill its slots
    use_of_state = []
    for start, end in itertools.pairwise([*starts.tolist(), len(labels)]):
        row = tuple(labels[start:end])
        shape = shapes.setdefault(row, len(shapes))
        if shape == len(templates):
            ranges = [(low, high, slot) for slot, label in enumerate(row) for low, high in non_ascii[label]]
            budget.spend(10 * len(ranges))
            templates.append(_Template(tuple(sorted(ranges)), kinds))
        use_of_state.append(uses.setdefault((shape, tuple(targets[start:end])), len(uses)))

    multi_bindings: dict[tuple[int, ...], int] = {}  # a binding to one state is that state; the others follow
    bindings: list[int] = []
    first_binding = []
    for shape, filling in uses:
        first_binding.append(len(bindings))
        for slots in templates[shape].groups:
            if len(slots) == 1:
                bindings.append(filling[slots[0]])
            else:
                budget.spend(3 + len(slots) // 2)
                bound = tuple([filling[slot] for slot in slots])
                bindings.append(multi_bindings.setdefault(bound, dfa.states + len(multi_bindings)))
    binding, offset = np.array(bindings), np.array(first_binding)

    def name(use: _Column, kind: _Column, group: _Column) -> _Column:
        return kind.astype(np.int64) * (dfa.states + len(multi_bindings)) + binding[offset[use] + group]

    shape_of_use, use = np.array([shape for shape, _ in uses]), np.array(use_of_state)
    state, first = _expand([template.first for template in templates], 4, shape_of_use[use], budget)
    owner, later = _expand([template.later for template in templates], 6, shape_of_use, budget)
    return [
        (states[state], first[0], first[1], name(use[state], first[2], first[3])),
        (name(owner, later[4], later[5]), later[0], later[1], name(owner, later[2], later[3])),
    ]
