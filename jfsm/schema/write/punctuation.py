"""The punctuation of arrays and objects, and the orders in which their entries may come."""

from collections.abc import Callable
from typing import NamedTuple

from jfsm.automata.core.tree import NOTHING, Node
from jfsm.automata.core.tree_builder import TreeBuilder


class EntrySlot(NamedTuple):
    """An entry that may come once."""

    followed_by: Callable[[Node], Node]  # the entry, and then the given node
    required: bool


Tail = Callable[[int], Node]  # by the number of slots used: the undeclared entries, and the closing bracket


class Punctuation(NamedTuple):
    """The inside of one array or object, from after its opening bracket to its closing one."""

    builder: TreeBuilder
    whitespace: str
    closer: str
    indent: int
    needs_tail: bool = False  # whether only the `Tail` may close it

    def first(self, may_close: bool, entry: Node) -> Node:
        """What follows the opening bracket."""
        close = self.builder.text(self.closer) if may_close and not self.needs_tail else NOTHING
        return self.builder.either(close, self._line(self.indent, entry))

    def next(self, may_close: bool, entry: Node) -> Node:
        """What follows an entry."""
        may_close &= not self.needs_tail
        close = self._line(self.indent - 2, self.builder.text(self.closer)) if may_close else NOTHING
        return self.builder.either(close, self.builder.text(",", self._space(self._line(self.indent, entry))))

    def colon(self, value: Node) -> Node:
        return self.builder.text(": " if self.whitespace == "indented" else ":", self._space(value))

    def _space(self, then: Node) -> Node:
        if self.whitespace == "spaced":
            return self.builder.text(" ", then)
        return (
            self.builder.either(then, self.builder.text(" ", then)) if self.whitespace == "default" else then
        )

    def _line(self, indent: int, then: Node) -> Node:
        return self.builder.text("\n" + " " * indent, then) if self.whitespace == "indented" else then

    def in_order(self, slots: list[EntrySlot], least: int, most: int | None, tail: Tail) -> Node:
        top = min(least if most is None else most, len(slots))  # entries are counted up to here
        self.builder.budget.spend(20 * len(slots) * (top + 1))
        # What may come at one slot is that slot and all that may come at the next, so time is linear.
        entries, complete = [tail(size) for size in range(top + 1)], True
        for followed_by, required in reversed(slots):
            after = [self.next(complete and size >= least, entry) for size, entry in enumerate(entries)]
            after.append(after[-1] if most is None else NOTHING)
            entries = [
                self.builder.either(followed_by(then), NOTHING if required else skipped)
                for then, skipped in zip(after[1:], entries, strict=True)
            ]
            complete &= not required
        return self.first(complete and not least, entries[0])

    def in_any_order(self, slots: list[EntrySlot], least: int, most: int | None, tail: Tail) -> Node:
        """Makes a node for each set of slots that may have been used so far. A set is a mask of bits."""
        self.builder.budget.check_ahead(50 * len(slots) << len(slots))
        needed = sum(slot.required << index for index, slot in enumerate(slots))
        after: dict[int, Node] = {}
        for used in reversed(range(1 << len(slots))):
            size, complete = used.bit_count(), used & needed == needed
            entry = tail(size if most is not None else min(size, least)) if complete else NOTHING
            for index, slot in enumerate(slots if most is None or size < most else ()):
                if not used >> index & 1:
                    entry = self.builder.either(entry, slot.followed_by(after[used | 1 << index]))
            after[used] = (self.next if used else self.first)(complete and size >= least, entry)
        return after[0]
