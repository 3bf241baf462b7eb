"""Finds the members and items that a schema declares, but that no document can have."""

from jfsm.schema.read.document import Demands, SchemaNode
from jfsm.schema.shapes.shape import ShapeContext


class Parts:
    """A part that is missing from one branch of a schema may be written in another, so all are recorded."""

    def __init__(self) -> None:
        self._written: set[SchemaNode] = set()
        self._missing: dict[SchemaNode, tuple[Demands, bool]] = {}

    def written(self, declared: list[SchemaNode]) -> None:
        self._written.update(declared)

    def missing(self, declared: list[SchemaNode], demands: Demands, *, is_sure: bool) -> None:
        """Unless it `is_sure`, the cause may be a bound or an omission, which are reported elsewhere."""
        if declared and not any(map(_forbids, declared)):
            self._missing.setdefault(declared[0], (demands, is_sure))

    def impossible(self, context: ShapeContext) -> list[str]:
        """A sentence on each."""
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
