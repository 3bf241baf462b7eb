"""Finds the members and items that a schema declares, but that no document can have."""

from jfsm.schema.read.document import Demands, SchemaNode
from jfsm.schema.shapes.shape import ShapeContext


class DeclaredParts:
    """Records whether each declared member or item can be written.

    A part that is impossible in one branch of a schema may be possible in another, so it is reported only if
    no branch can write it.
    """

    def __init__(self) -> None:
        self._written: set[SchemaNode] = set()
        self._missing: dict[SchemaNode, tuple[Demands, bool]] = {}

    def written(self, declared: list[SchemaNode]) -> None:
        self._written.update(declared)

    def missing(self, declared: list[SchemaNode], demands: Demands, *, is_sure: bool) -> None:
        """Records a part that has no value.

        If `is_sure` is false, the cause may instead be a depth bound or an omission, which are reported
        elsewhere.
        """
        if declared and not any(map(_forbids, declared)):
            self._missing.setdefault(declared[0], (demands, is_sure))

    def impossible(self, context: ShapeContext) -> list[str]:
        """A sentence for each part that no document can have."""
        return [
            f"No value meets all that is asked at {node.pointer}{_cause(demands)}."
            for node, (demands, is_sure) in self._missing.items()
            if node not in self._written and (is_sure or context.is_empty(demands))
        ]


def _forbids(node: SchemaNode) -> bool:
    """Whether a schema rules out every value on purpose."""
    return node.raw is False or ("not" in node.keywords and not node["not"].keywords)


def _cause(demands: Demands) -> str:
    is_closed = any(node.raw is False for node, passes in demands if passes)
    return ", since another schema of the same object or array rules it out" if is_closed else ""
