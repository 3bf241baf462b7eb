"""What is left of a token after a pop. Rests are sorted into classes by what they do where frames return."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm.automata import DEAD
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.lowering.classes import TokenMoves, token_moves
from jfsm.tokens.lowering.stack_steps import StackSteps
from jfsm.tokens.trie import trie_of_tokens
from jfsm.tokens.vocabulary import Vocabulary

Moves = tuple[Int[np.ndarray, "moves"], Int[np.ndarray, "moves"]]  # the sources and the targets of one class


class RestClasses:
    """Replaces the pops of `StackSteps`, which only count their bytes, by pops that know the rest's class.

    Those are numbered after its states, so it must take no more steps.
    """

    def __init__(self, steps: StackSteps, parts: list[TokenMoves], vocabulary: Vocabulary) -> None:
        self._steps, self._tokens = steps, vocabulary.tokens
        self.places = np.union1d(steps.returns, [DEAD])  # the states that frames return to
        self.returns = self.places.searchsorted(steps.returns)
        self._popping = [_popping(moves, steps) for moves in parts]
        texts = sorted(self._texts(parts), key=lambda text: (len(text), text))
        moves = token_moves(steps, trie_of_tokens([b"", *texts]), self.places[1:])
        self.pops: dict[tuple[int, int], int] = {}  # by exit and rest
        self.resumes = [self.places.astype(np.int32)]
        self.most_pops = 1
        self._pops_in = [0]
        self._rest_of: dict[bytes, int | None] = {b"": 0}
        self._is_live = [np.count_nonzero(self.returns, axis=0)]  # for each rest, after each exit
        self._classify(texts, moves)

    def resolved(self, part: int, moves: TokenMoves) -> TokenMoves:
        """Splits a part's classes that pop by their tokens' rests."""
        popping = self._popping[part]
        is_kept = np.ones(moves.classes, bool)
        is_kept[list(popping)] = False
        renumbered, classes = is_kept.cumsum() - 1, int(is_kept.sum())
        token_class, kept = renumbered.take(moves.token_class), is_kept[moves.move_class]
        split: dict[tuple[int, ...], int] = {}
        added: dict[tuple[bytes, bytes], int] = {}
        for token in np.flatnonzero(~is_kept[moves.token_class]).tolist():
            own = int(moves.token_class[token])
            pops = self._pops_of(self._tokens[token] or b"", popping[own])
            if (own, *pops) not in split:
                source, target = _replaced(_moves_of(moves, own), popping[own], pops)
                split[own, *pops] = added.setdefault(
                    (source.tobytes(), target.tobytes()), classes + len(added)
                )
            token_class[token] = split[own, *pops]
        dtype = index_dtype(classes + len(added))
        sources, targets = ([np.frombuffer(pair[side], np.int32) for pair in added] for side in range(2))
        new_class = np.arange(classes, classes + len(added), dtype=dtype).repeat(
            [len(each) for each in sources]
        )
        return TokenMoves(
            token_class=token_class,
            classes=classes + len(added),
            move_class=np.concatenate([renumbered.astype(dtype).take(moves.move_class[kept]), new_class]),
            source=np.concatenate([moves.source[kept], *sources]),
            target=np.concatenate([moves.target[kept], *targets]),
        )

    def pop(self, exit_: int, rest: int) -> int:
        return self.pops.setdefault((exit_, rest), self._steps.states + len(self.pops))

    def _texts(self, parts: list[TokenMoves]) -> set[bytes]:
        """Every rest, and every end of one, since a rest may pop again."""
        longest = np.zeros(len(self._tokens), int)
        for moves, popping in zip(parts, self._popping, strict=True):
            sizes = np.zeros(moves.classes, int)
            for own, pops in popping.items():
                sizes[own] = max(self._steps.pops[pop][1] for pop in pops)
            longest = np.maximum(longest, sizes[moves.token_class])
        tokens = np.flatnonzero(longest).tolist()
        return {
            (self._tokens[token] or b"")[-size:] for token in tokens for size in range(1, longest[token] + 1)
        }

    def _classify(self, texts: list[bytes], moves: TokenMoves) -> None:
        """Short texts come first, so that the rests of each are known."""
        popping = _popping(moves, self._steps)
        known: dict[tuple[int, ...], int | None] = {}
        columns: dict[bytes, int] = {}
        for text, own in zip(texts, moves.token_class[1:].tolist(), strict=True):
            counted = popping.get(own, [])
            if (key := (own, *self._pops_of(text, counted))) not in known:
                source, target = _replaced(_moves_of(moves, own), counted, key[1:])
                column = np.zeros(len(self.places), np.int32)
                column[self.places.searchsorted(source)] = target
                known[key] = columns.setdefault(column.tobytes(), len(self.resumes)) if len(source) else None
                if known[key] == len(self.resumes):
                    self._add(column, (self._rest_in(text, pop) for pop in counted))
            self._rest_of[text] = known[key]

    def _add(self, column: Int[np.ndarray, "places"], later: Iterable[int | None]) -> None:
        self.resumes.append(column)
        self._is_live.append(np.count_nonzero(column[self.returns], axis=0))
        self._pops_in.append(max((1 + self._pops_in[rest] for rest in later if rest is not None), default=0))
        self.most_pops = max(self.most_pops, 1 + self._pops_in[-1])
        _limits.check("max_table_bytes", 2 * len(self.resumes) * column.nbytes, "The token table")

    def _rest_in(self, text: bytes, counted: int) -> int | None:
        exit_, size = self._steps.pops[counted]
        rest = self._rest_of[text[len(text) - size :]]
        return rest if rest is not None and self._is_live[rest][exit_] else None

    def _pops_of(self, text: bytes, counted: list[int]) -> list[int]:
        rests = ((self._steps.pops[pop][0], self._rest_in(text, pop)) for pop in counted)
        return [DEAD if rest is None else self.pop(exit_, rest) for exit_, rest in rests]


def _popping(moves: TokenMoves, steps: StackSteps) -> dict[int, list[int]]:
    """The pops among the targets of each class that has any, in order."""
    is_pop = np.zeros(steps.states, bool)
    is_pop[list(steps.pops)] = True
    at = np.flatnonzero(is_pop[moves.target])
    pairs = np.unique(moves.move_class[at].astype(np.int64) * steps.states + moves.target[at])
    popping: dict[int, list[int]] = {}
    for pair in pairs.tolist():
        popping.setdefault(pair // steps.states, []).append(pair % steps.states)
    return popping


def _moves_of(moves: TokenMoves, own: int) -> Moves:
    wanted = moves.move_class.dtype.type(own)
    span = slice(moves.move_class.searchsorted(wanted), moves.move_class.searchsorted(wanted, "right"))
    return moves.source[span], moves.target[span]


def _replaced(moves: Moves, old: list[int], new: Iterable[int]) -> Moves:
    source, target = moves[0], moves[1].copy()
    for before, after in zip(old, new, strict=True):
        target[moves[1] == before] = after
    return source[target != DEAD], target[target != DEAD]
