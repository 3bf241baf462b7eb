"""Makes syntax trees in which equal parts are one node, so that a node can serve as a state of a DFA.

Trees are made from the end backwards: most methods take `then`, the node that follows. So every `Concat` is
a pair, of what comes first and all the rest, and alternatives share the rest.
"""

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import EMPTY_TEXT, NOTHING, Both, Concat, DFAState, Either, Node, Without

_LEAVES = (str, DFAState)


class TreeBuilder:
    """Its methods take only nodes that it made, `Ref`s to those, `NOTHING`, `EMPTY_TEXT` and `TEXT_END`.

    No text of a node may be a prefix of another of its texts.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.characters: set[str] = set()  # those in any `text`
        self.dfa_states: dict[DFA, list[Node]] = {}  # for each DFA in use, the node of each state
        self.pieces: set[Node] = set()  # the nodes given to `piece`
        self._pairs: dict[tuple[Node, Node], Node] = {}
        self._products: dict[tuple[type, Node, Node], Node] = {}
        self._unions: dict[frozenset[Node], Node] = {}
        self._options: dict[Node, frozenset[Node]] = {}  # of each union, with nested ones flattened

    def text(self, text: str, then: Node = EMPTY_TEXT) -> Node:
        if then is not NOTHING:
            self.budget.spend(3 * len(text))
            self.characters.update(text)
            pairs = self._pairs
            for character in reversed(text):
                items = (character, then)
                then = pairs.get(items) or pairs.setdefault(items, Concat(items))
        return then

    def dfa(self, dfa: DFA, then: Node = EMPTY_TEXT, state: int = 0) -> Node:
        """What `dfa` accepts from `state` on. `then` must not start with a character that could extend it."""
        if not dfa.states or then is NOTHING:
            return NOTHING
        if dfa not in self.dfa_states:
            self.budget.spend(len(dfa.target))
            has_edges = (dfa.offsets[1:] > dfa.offsets[:-1]).tolist()
            self.dfa_states[dfa] = [
                DFAState(dfa, index) if goes_on else EMPTY_TEXT for index, goes_on in enumerate(has_edges)
            ]
        return self.concat(self.dfa_states[dfa][state], then)

    def piece(self, node: Node, then: Node) -> Node:
        """As `concat`, for a node that stands in many places. Its DFA is built once, and copied to each."""
        self.pieces.add(node)
        return self.concat(node, then)

    def concat(self, first: Node, then: Node) -> Node:
        if first is NOTHING or then is NOTHING:
            return NOTHING
        if first is EMPTY_TEXT:
            return then
        if type(first) is Concat and type(first.items[0]) not in _LEAVES:
            # Keep the innermost piece in front, where it can be copied.
            return self.concat(first.items[0], self.concat(first.items[1], then))
        items = (first, then)
        return self._pairs.get(items) or self._pairs.setdefault(items, Concat(items))

    def either(self, left: Node, right: Node) -> Node:
        if left is NOTHING or left is right:
            return right
        if right is NOTHING:
            return left
        if type(left) is Concat and type(right) is Concat and left.items and right.items:
            (first, rest), (other_first, other_rest) = left.items, right.items
            if first is other_first and type(first) not in _LEAVES:
                return self.concat(first, self.either(rest, other_rest))
            if rest is other_rest and first in self.pieces and other_first in self.pieces:
                return self.piece(self.either(first, other_first), rest)
        # Known by its set of options, or a union inside a loop would be a new node at every turn.
        options = (self._options.get(left) or frozenset((left,))).union(self._options.get(right) or (right,))
        node = self._unions.get(options)
        if node is None:
            self.budget.spend(12 + len(options) // 2)
            node = self._unions[options] = Either((left, right))
            self._options[node] = options
        return node

    def both(self, left: Node, right: Node) -> Node:
        if left is NOTHING or right is NOTHING:
            return NOTHING
        return left if left is right else self._product(Both, left, right)

    def without(self, left: Node, right: Node) -> Node:
        if left is NOTHING or left is right:
            return NOTHING
        return left if right is NOTHING else self._product(Without, left, right)

    def _product(self, kind: type[Both | Without], left: Node, right: Node) -> Node:
        key = (kind, left, right)
        return self._products.get(key) or self._products.setdefault(key, kind(left, right))
