"""Reads XLA's thunks: what the host launches on a GPU. It calls a CUDA graph a command buffer."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_GRAPH = "kCommandBuffer"
_CHOICES = ("kWhile", "kConditional")  # Outside a graph, the host reads their predicate back from the device.


@dataclasses.dataclass
class _Thunk:
    kind: str
    kernel: str | None = None
    inside: list["_Thunk"] = dataclasses.field(default_factory=list)

    def outside_graphs(self) -> Iterator["_Thunk"]:
        for each in self.inside:
            yield each
            yield from each.outside_graphs() if each.kind != _GRAPH else ()


class Launches(NamedTuple):
    """What the host does for each step of a loop. It does nothing if the loop is itself inside a graph."""

    graphs: int
    others: int  # kernels and copies
    waits: int


def launches(text: str, kernels: Collection[str]) -> Launches:
    """For the innermost loop around the first of these kernels."""
    path = [(-1, _Thunk("program"))]
    found: list[_Thunk] = []
    for indent, kind, rest in re.findall(r"^( *)\d+: (k\w+)(.*)$", text, re.M):
        name = re.search(r"profile_annotation=([\w.-]+)", rest)
        while path[-1][0] >= len(indent):
            path.pop()
        path[-1][1].inside.append(thunk := _Thunk(kind, name and name[1]))
        path.append((len(indent), thunk))
        if not found and thunk.kernel in kernels:
            found = [each for _, each in path]
    depth = max(index for index, each in enumerate(found) if each.kind == "kWhile")
    if any(each.kind == _GRAPH for each in found[:depth]):
        return Launches(0, 0, 0)
    kinds = [each.kind for each in found[depth].outside_graphs()]
    graphs, waits = kinds.count(_GRAPH), sum(map(kinds.count, _CHOICES))
    return Launches(graphs, len(kinds) - graphs - waits, waits + 1)
