"""Draws a small DFA as SVG, from left to right.

States stand in the even columns. An edge takes a slot of its own in every column that it crosses, and its
label stands in one of those, so no line runs through a state or a label.
"""

import dataclasses
import html
import itertools
import statistics
import unicodedata
from typing import NamedTuple

from jfsm.automata.core.dfa import DFA
from jfsm.automata.display import describe

_MAX_STATES, _MAX_EDGES, _MAX_WIDTH = 32, 64, 1500
_MAX_LITERAL = 24
_RADIUS, _GAP, _MARGIN, _LETTER, _LINE, _LOOP = 11, 15, 14, 7.9, 24, 36
# Notebooks show an SVG as an image, which cannot see their theme. So it brings its own background.
_PAPER, _INK, _STROKE, _CLASS, _ACCEPT = "#f6f8fa", "#1f2328", "#6e7781", "#0550ae", "#c6efce"


class _Edge(NamedTuple):
    source: int
    target: int
    label: str
    is_literal: bool

    @property
    def width(self) -> float:
        return _LETTER * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in self.label)


@dataclasses.dataclass(eq=False)
class _Slot:
    """The room that a state or an edge takes in one column."""

    column: int
    width: float = 0
    above: float = _LINE / 4
    below: float = _LINE / 4
    x: float = 0
    y: float = 0
    neighbours: list["_Slot"] = dataclasses.field(default_factory=list)


def as_svg(dfa: DFA) -> str | None:
    """The picture of a minimal DFA, or None if it would be too large to read."""
    edges = _joined_edges(dfa) if dfa.states else []
    if not dfa.states or len(edges) > _MAX_EDGES:
        return None
    ranks = _ranks(edges)
    if len(ranks) > _MAX_STATES:
        return None
    states = {state: _Slot(2 * rank, 2 * _RADIUS, _RADIUS + 4, _RADIUS + 4) for state, rank in ranks.items()}
    routes = {edge: _route(edge, states) for edge in edges}
    width, height = _place(list(dict.fromkeys(itertools.chain(states.values(), *routes.values()))))
    if width > _MAX_WIDTH:
        return None
    start = states[0].x - _RADIUS, states[0].y
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" style="max-width:100%;height:auto" role="img" '
        'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="13" text-anchor="middle">',
        f'<rect width="100%" height="100%" rx="6" fill="{_PAPER}"/>',
        _arrow(f"M{_point(complex(*start) - 18)}", complex(*start), 1),
        *(_draw_edge(route) for route in routes.values()),
        *(_draw_label(edge, route) for edge, route in routes.items()),
        *(_draw_state(slot, bool(dfa.accepting[state])) for state, slot in states.items()),
        "</svg>",
    ]
    return "\n".join(parts)


def _joined_edges(dfa: DFA) -> list[_Edge]:
    """The edges. A chain of single characters without branches becomes one edge."""
    rows = dfa.rows()
    entered_by: list[list[str | None]] = [[] for _ in rows]
    for chars, target in itertools.chain(*rows):
        entered_by[target].append(describe.single_character(chars))
    inner = {
        state: character
        for state, (row, entries) in enumerate(zip(rows, entered_by, strict=True))
        if state and not dfa.accepting[state] and len(row) == len(entries) == 1 and entries[0]
        if (character := describe.single_character(row[0][0]))
    }
    edges = []
    for source in sorted(set(range(dfa.states)) - set(inner)):
        for chars, target in rows[source]:
            if literal := describe.single_character(chars):
                while target in inner:
                    literal, target = literal + inner[target], rows[target][0][1]
                label = "".join(map(describe.visible, literal[:_MAX_LITERAL]))
                label += "…" * (len(literal) > _MAX_LITERAL)
            else:
                label = describe.as_class(chars, max_ranges=7)
            edges.append(_Edge(source, target, label.replace(" ", "␣"), bool(literal)))
    return edges


def _ranks(edges: list[_Edge]) -> dict[int, int]:
    """The length of the longest path from the start to each state, ignoring the edges that close a cycle."""
    seen, finished = set(), []

    def visit(state: int) -> None:
        seen.add(state)
        for edge in edges:
            if edge.source == state and edge.target not in seen:
                visit(edge.target)
        finished.append(state)

    visit(0)
    ranks: dict[int, int] = {}
    for state in reversed(finished):
        earlier = [ranks[edge.source] for edge in edges if edge.target == state and edge.source in ranks]
        ranks[state] = max(earlier, default=-1) + 1
    return ranks


def _route(edge: _Edge, states: dict[int, _Slot]) -> list[_Slot]:
    """The slots that an edge passes, its ends included. The second holds the label."""
    source, target = states[edge.source], states[edge.target]
    if edge.source == edge.target:
        source.above, source.width = _RADIUS + _LOOP + 4, max(source.width, edge.width - _GAP)
        return [source]
    step = 1 if source.column < target.column else -1
    route = [source, *map(_Slot, range(source.column + step, target.column, step)), target]
    route[1].width, route[1].above = edge.width, _LINE - 2
    for first, second in itertools.pairwise(route):
        first.neighbours.append(second)
        second.neighbours.append(first)
    return route


def _place(slots: list[_Slot]) -> tuple[float, float]:
    """Gives every slot its place, and returns the picture's size."""
    count = max(slot.column for slot in slots) + 1
    columns = [[slot for slot in slots if slot.column == index] for index in range(count)]
    x = _MARGIN + 18.0
    for column in columns:
        width = max(slot.width for slot in column)
        for slot in column:
            slot.x, slot.width = x + width / 2, width
        x += width + _GAP + 2 * (len(column) - 1)
    # Sweeps pull each slot level with its neighbours on one side, and in the end with those on both.
    for side in (-1, 1, -1, 1, -1, 0, 0, 0, 0):
        for column in columns[:: -1 if side == 1 else 1]:
            for slot in column:
                pulls = [other.y for other in slot.neighbours if side in (0, other.column - slot.column)]
                slot.y = statistics.fmean(pulls or [slot.y])
            _separate(column)
    top = min(slot.y - slot.above for slot in slots) - _MARGIN / 2
    for slot in slots:
        slot.y -= top
    return x - _GAP + _MARGIN, max(slot.y + slot.below for slot in slots) + _MARGIN / 2


def _separate(column: list[_Slot]) -> None:
    """Moves the slots apart, as little as possible: those that touch move as one."""
    column.sort(key=lambda slot: slot.y)
    offsets = [0, *itertools.accumulate(a.below + b.above for a, b in itertools.pairwise(column))]
    groups: list[list[float]] = []
    for slot, offset in zip(column, offsets, strict=True):
        groups.append([slot.y - offset])
        while len(groups) > 1 and statistics.fmean(groups[-2]) > statistics.fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    levels = [statistics.fmean(group) for group in groups for _ in group]
    for slot, level, offset in zip(column, levels, offsets, strict=True):
        slot.y = level + offset


def _draw_edge(route: list[_Slot]) -> str:
    source, target = complex(route[0].x, route[0].y), complex(route[-1].x, route[-1].y)
    if len(route) == 1:
        leave, heading = -0.5 - 0.866j, -0.5 + 0.866j
        curve = " ".join(_point(source + offset) for offset in (-20 - 38j, 20 - 38j))
        tip = source - _RADIUS * heading
        return _arrow(
            f"M{_point(source + _RADIUS * leave)} C{curve} {_point(tip - 6 * heading)}", tip, heading
        )
    way = 1 if source.real < target.real else -1
    # It runs level through each slot, and bends in the gaps between them.
    ends = [complex(slot.x + side * slot.width / 2, slot.y) for slot in route[1:-1] for side in (-way, way)]
    leave, heading = _unit(ends[0] - source), _unit(target - ends[-1])
    first, tip = source + _RADIUS * leave, target - _RADIUS * heading
    path = f"M{_point(first)}"
    points = [(first, leave), *((end, way + 0j) for end in ends), (tip - 6 * heading, heading)]
    for (here, out), (there, into) in itertools.pairwise(points):
        reach = abs(there.real - here.real) / 2
        path += f" C{_point(here + reach * out)} {_point(there - reach * into)} {_point(there)}"
    return _arrow(path, tip, heading)


def _arrow(path: str, tip: complex, heading: complex) -> str:
    head = " ".join(_point(tip + corner * heading) for corner in (0, -7 + 3.5j, -7 - 3.5j))
    return (
        f'<path d="{path} L{_point(tip - 5 * heading)}" fill="none" stroke="{_STROKE}" stroke-width="1.2"/>'
        f'<polygon points="{head}" fill="{_STROKE}"/>'
    )


def _draw_label(edge: _Edge, route: list[_Slot]) -> str:
    x, y = (route[0].x, route[0].y - _LOOP) if len(route) == 1 else (route[1].x, route[1].y - 6)
    look = f'fill="{_INK}" font-weight="bold"' if edge.is_literal else f'fill="{_CLASS}"'
    halo = f'stroke="{_PAPER}" stroke-width="4" paint-order="stroke"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {look} {halo}>{html.escape(edge.label)}</text>'


def _draw_state(slot: _Slot, accepts: bool) -> str:
    return "".join(
        f'<circle cx="{slot.x:.1f}" cy="{slot.y:.1f}" r="{radius}" fill="{_ACCEPT if accepts else "#fff"}" '
        f'stroke="{_INK}" stroke-width="1.2"/>'
        for radius in (_RADIUS, _RADIUS - 3)[: 1 + accepts]
    )


def _unit(vector: complex) -> complex:
    return vector / abs(vector)


def _point(point: complex) -> str:
    return f"{point.real:.1f},{point.imag:.1f}"
