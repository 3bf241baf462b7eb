"""DFAs over code points, and their canonical form."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from jfsm.automata.core import specials
from jfsm.automata.core.charset import LAST, CharSet

Label = TypeVar("Label", bound=Hashable)


@dataclasses.dataclass(frozen=True, eq=False)
class DFA:
    """A DFA over code points and `specials`. State 0 is the start, and a symbol without an edge is rejected.

    In canonical form, equal languages have equal fields:

    - It is minimal. Every state can reach an accepting one, so the empty language has no state.
    - States are numbered breadth first.
    - A state has one edge per target, in order of their lowest characters.

    `spliced` and grammars make DFAs that are not canonical. `minimized` converts them.
    """

    charsets: tuple[CharSet, ...]  # in order of first use
    offsets: Int[np.ndarray, "states+1"]  # state s has the edges from offsets[s] up to offsets[s + 1]
    label: Int[np.ndarray, "edges"]  # an index into charsets
    target: Int[np.ndarray, "edges"]
    accepting: Bool[np.ndarray, "states"]

    @property
    def states(self) -> int:
        return len(self.accepting)

    def edges(self, state: int) -> Iterable[tuple[int, int]]:
        """The (label, target) pairs of one state."""
        first, end = self.offsets[state : state + 2].tolist()
        return zip(self.label[first:end].tolist(), self.target[first:end].tolist(), strict=True)

    def rows(self) -> list[list[tuple[CharSet, int]]]:
        """The (characters, target) pairs of every state."""
        charsets = map(self.charsets.__getitem__, self.label.tolist())
        edges = list(zip(charsets, self.target.tolist(), strict=True))
        return [edges[first:end] for first, end in itertools.pairwise(self.offsets.tolist())]

    @functools.cached_property
    def bounds(self) -> list[list[int]]:
        """For each label, the code points at which its ranges start and end, in order and ends exclusive."""
        return [[cut for low, high in sorted(chars) for cut in (low, high + 1)] for chars in self.charsets]

    @functools.cached_property
    def specials(self) -> list[int]:
        """The symbols of the special tokens on its edges."""
        return sorted({symbol for chars in self.charsets for symbol in specials.among(chars)})

    def after(self, state: int | None, text: str | Iterable[int]) -> int | None:
        """Where a text leads from a state, or None if it is rejected on the way."""
        for point in map(ord, text) if isinstance(text, str) else text:
            if state is None:
                break
            for label, target in self.edges(state):
                if bisect.bisect(self.bounds[label], point) % 2:
                    state = target
                    break
            else:
                return None
        return state

    def accepts(self, text: str | Iterable[int]) -> bool:
        state = self.after(0, text) if self.states else None
        return state is not None and bool(self.accepting[state])

    @functools.cached_property
    def fingerprint(self) -> str:
        sizes = [len(bounds) for bounds in self.bounds]
        cuts = list(itertools.chain.from_iterable(self.bounds))
        digest = hashlib.sha256()
        if self.specials:  # They do not fit 32 bits.
            digest.update(",".join(hex(cut) for cut in cuts if cut > LAST + 1).encode())
            cuts = [min(cut, LAST + 2) for cut in cuts]
        for part in (sizes, cuts, self.offsets, self.label, self.target, self.accepting):
            digest.update(len(part).to_bytes(8, "little"))
            digest.update(np.asarray(part, dtype="<i4").tobytes())
        return digest.hexdigest()


def packed_dfa(
    charsets: Iterable[CharSet],
    offsets: ArrayLike,
    label: ArrayLike,
    target: ArrayLike,
    accepting: ArrayLike,
) -> DFA:
    arrays = [np.array(part, np.int32) for part in (offsets, label, target)] + [np.array(accepting, bool)]
    for array in arrays:
        array.flags.writeable = False
    return DFA(tuple(charsets), *arrays)


EMPTY = packed_dfa([], [0], [], [], [])


def canonical_dfa(
    start: int,
    row: Callable[[int], tuple[bool, Iterable[tuple[Label, int]]]],
    charset: Callable[[Label], CharSet],
) -> DFA:
    """Puts an automaton that is already minimal into canonical form.

    Args:
        start: The start state.
        row: Whether a state accepts, and its (label, target) pairs, one per target, by lowest character.
        charset: The characters of a label. Different labels have different ones.
    """
    order, numbers = [start], {start: 0}
    labels: dict[Label, int] = {}
    offsets, edge_labels, targets, accepting = [0], [], [], []
    for state in order:
        accepts, edges = row(state)
        for label, target in edges:
            index = numbers.setdefault(target, len(order))
            if index == len(order):
                order.append(target)
            edge_labels.append(labels.setdefault(label, len(labels)))
            targets.append(index)
        offsets.append(len(targets))
        accepting.append(accepts)
    return packed_dfa(map(charset, labels), offsets, edge_labels, targets, accepting)
