"""Runs a `Pushdown` over a text, on the host."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.display.describe import single_character
from jfsm.grammars.machine.pushdown import NO_STATE, EndItem, Enter, Exit, Push, Pushdown, Update

OWN = -1  # the value of `Configuration.copy` in the automaton's own states, outside any piece
_MOST_SEARCHED = 5000  # the most configurations that `some_texts` visits


class OpenFrame(NamedTuple):
    call: Push
    budget: int
    keys: int
    below: "OpenFrame | None"


class Configuration(NamedTuple):
    """The whole state of a run: the current state, the stack, and the items of a `uniqueItems` array."""

    copy: int
    state: int
    top: OpenFrame | None = None
    items: frozenset[tuple[int, ...]] = frozenset()  # the array's finished items, as code points
    item: tuple[int, ...] = ()  # the item that is being read


class Runner:
    """A `Recogniser` for a `Pushdown`.

    It may reject a text a few characters late. For example, it notices a repeated key only at the key's end.
    """

    def __init__(self, pushdown: Pushdown) -> None:
        self._pushdown = pushdown

    def start(self) -> Configuration | None:
        return Configuration(OWN, 0) if self._pushdown.dfa.states else None

    def after(self, at: Configuration, point: int) -> Configuration | None:
        target = self._dfa(at).after(at.state, [point])
        return None if target is None else self.moved(at, target, point)

    def after_text(self, at: Configuration | None, text: str) -> Configuration | None:
        for character in text:
            at = at and self.after(at, ord(character))
        return at

    def accepts(self, at: Configuration) -> bool:
        return at.copy == OWN and bool(self._pushdown.dfa.accepting[at.state])

    def allowed(self, at: Configuration) -> Iterable[CharSet]:
        return (chars for chars, _ in self.edges(at) if self.after(at, min(chars)[0]))

    def edges(self, at: Configuration) -> list[tuple[CharSet, int]]:
        dfa = self._dfa(at)
        return [(dfa.charsets[label], target) for label, target in dfa.edges(at.state)]

    def moved(self, at: Configuration, state: int, point: int) -> Configuration | None:
        """Follows the edge for the character `point` to `state`, and takes the actions that it meets.

        Returns None if an action rejects the text.
        """
        (copy, _, top, items, item), copies = at, self._pushdown.copies
        if copy != OWN:
            piece, exits = copies[copy]
            if piece.counts and top:
                top = top._replace(budget=top.budget - piece.counts[state])
            if state in exits:
                copy, state = OWN, exits[state]
        while state != NO_STATE and not (top and top.budget < 0):
            match action := self._pushdown.actions.get(state) if copy == OWN else None:
                case None:
                    is_in_item = copy != OWN and copies[copy].piece.capacity
                    return Configuration(copy, state, top, items, (*item, point) if is_in_item else item)
                case Enter():
                    copy, state = action
                case Push():
                    state, top = action.then, OpenFrame(action, action.budget, action.keys, top)
                case Exit() if top and not top.keys & top.call.required:
                    state, top = top.call.returns[action.number], top.below
                case Update() if top and top.keys & action.key == action.key:
                    keys = top.keys & ~action.key | action.opens
                    state, top = action.then, OpenFrame(top.call, top.budget - action.spends, keys, top.below)
                case EndItem() if item not in items:
                    state, items, item = action.then, frozenset() if action.is_last else items | {item}, ()
                case _:
                    break
        return None

    def _dfa(self, at: Configuration) -> DFA:
        return self._pushdown.dfa if at.copy == OWN else self._pushdown.copies[at.copy].piece.dfa


class CarefulRunner(Runner):
    """Looks ahead, to reject a repeated key or item, or a long string, at its first wrong character."""

    def after(self, at: Configuration, point: int) -> Configuration | None:
        following = super().after(at, point)
        return following if following and self._can_continue(following) else None

    def _can_continue(self, start: Configuration) -> bool:
        """Whether some text leads to the end of the current piece, a change of the top frame, or a match."""
        if start.copy != OWN and not (start.item or self._pushdown.copies[start.copy].piece.counts):
            return True
        order, seen = [start], set()
        for at in order:
            if at.copy != start.copy or (at.copy == OWN and at.top is not start.top) or self.accepts(at):
                return True
            for chars, target in self.edges(at):
                if at.item and not single_character(chars):
                    return True  # With a choice of characters, some item is almost surely new.
                if (target, at.item) not in seen and (following := self.moved(at, target, min(chars)[0])):
                    seen.add((target, at.item))
                    order.append(following)
        return False


def some_texts(pushdown: Pushdown) -> Iterator[str]:
    """Yields a few texts that the automaton accepts.

    The search is breadth first and brief. It takes each edge once for each number of keys left in the top
    frame.
    """
    runner = Runner(pushdown)
    order = [(start, "") for start in [runner.start()] if start]
    seen = set()
    for at, text in itertools.islice(order, _MOST_SEARCHED):
        if runner.accepts(at):
            yield text
        for chars, target in runner.edges(at):
            following = runner.moved(at, target, point := min(chars)[0])
            place = following and (
                at.copy,
                at.state,
                target,
                following.top and following.top.keys.bit_count(),
            )
            if following and place not in seen:
                seen.add(place)
                order.append((following, text + chr(point)))
