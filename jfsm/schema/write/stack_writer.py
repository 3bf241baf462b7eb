"""Writes a schema for the stack: each array, object and long string is a box, wherever it stands."""

from typing import Any

from jfsm.automata.algorithms.derivatives import determinize_each
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import NOTHING, TEXT_END, Node
from jfsm.grammars import Network, Rule, call_of
from jfsm.schema.read.document import SchemaNode
from jfsm.schema.shapes.shape import Shape
from jfsm.schema.shapes.solver import Solver
from jfsm.schema.write.attempt import Attempt
from jfsm.schema.write.writer import OPENERS, Nesting, Value, Writer

_LONG_STRING = 64  # states


class StackWriter(Writer):
    def __init__(self, solver: Solver, attempt: Attempt, scalar_dfas: dict[Any, DFA]) -> None:
        super().__init__(solver, attempt, scalar_dfas)
        self._boxes: list[Node] = []
        self._calls: dict[tuple[str, Node], DFA] = {}

    def network(self, root: SchemaNode) -> Network:
        """Raises `TooLarge` if one box is large, and a smaller attempt can be made."""
        start = self._start(root)
        dfas = determinize_each([*self._boxes, start], self.builder, self.attempt.max_states)
        rules = {number: Rule("value", dfa, number < len(self._boxes)) for number, dfa in enumerate(dfas)}
        return Network(len(self._boxes), rules, {})

    def _add_containers(self, value: Value, containers: list[tuple[Shape, Nesting]]) -> None:
        """The value gets its calls first, so that it is whole if it turns up inside itself."""
        if value.states > _LONG_STRING and '"' in value.bodies:
            value.bare_values.append(self._call('"', value.bodies.pop('"'), self._new_box()))
            value.states = 0
        boxes = {opener: self._new_box() for opener in dict.fromkeys(OPENERS[s.type] for s, _ in containers)}
        scalars = value.bare_values
        value.bare_values = scalars + [call_of(box) for box in boxes.values()]
        bodies = Value({}, [])
        self._write_containers(bodies, containers)
        value.bare_values = scalars + [self._call(o, body, boxes[o]) for o, body in bodies.bodies.items()]

    def _new_box(self) -> int:
        self._boxes.append(NOTHING)
        return len(self._boxes) - 1

    def _call(self, opener: str, body: Node, box: int) -> DFA:
        """Fills a box. An earlier one with the same body is called in its place."""
        self._boxes[box] = self.builder.text(opener, self.builder.concat(body, TEXT_END))
        return self._calls.setdefault((opener, body), call_of(box))
