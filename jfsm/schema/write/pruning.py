"""Removes the unproductive parts of a graph of values: those that no finite document can have.

An example is an object with a required member whose schema is that same object.
"""

import collections
from collections.abc import Iterable

from jfsm.grammars.values.forms import ArrayForm, ObjectForm, Position, Value


def users_of(values: Iterable[Value]) -> dict[Value, dict[Value, None]]:
    """For each value, the values whose arrays or objects may contain it."""
    users = collections.defaultdict[Value, dict[Value, None]](dict)
    for value in values:
        parts = [item for form in value.arrays for position in form.positions for item, _ in position.items]
        parts += [part for form in value.objects for _, part, _ in (*form.members, *form.undeclared)]
        for part in parts:
            users[part][value] = None
    return users


def prune(values: list[Value]) -> None:
    """Prunes in place, by finding a least fixed point.

    It first removes all arrays and objects, and then restores each one as soon as it is known to have a text.
    """
    users, waiting = users_of(values), [value for value in values if value.arrays or value.objects]
    forms = {value: (value.arrays, value.objects) for value in waiting}
    for value in waiting:
        value.arrays = value.objects = ()
    while waiting:
        had_text, (arrays, objects) = bool(value := waiting.pop()), forms[value]
        value.arrays = tuple(form for form in arrays if 0 in _live_positions(form))
        value.objects = tuple(filter(_has_text, objects))
        waiting += users[value] if value and not had_text else ()
    for value in forms:
        for array in value.arrays:
            live = _live_positions(array)
            array.positions = [
                Position(may_end, tuple((item, to) for item, to in items if item and to in live))
                for may_end, items in array.positions
            ]
        for form in value.objects:
            form.members = [member for member in form.members if member.value]
            form.undeclared = [each for each in form.undeclared if each.value]


def _live_positions(form: ArrayForm) -> set[int]:
    """The positions from which the array can end. One pass is enough, as no item leads backwards."""
    live: set[int] = set()
    for number, (may_end, items) in reversed(list(enumerate(form.positions))):
        if may_end or any(item and to in live for item, to in items):
            live.add(number)
    return live


def _has_text(form: ObjectForm) -> bool:
    if any(member.is_required and not member.value for member in form.members):
        return False
    required = sum(member.is_required for member in form.members)
    room = len(form.names) + form.conditions.bit_count() + 1 if form.most is None else form.most - required
    undeclared = [each.meets for each in form.undeclared if each.value]
    met = {0}  # the sets of conditions that the undeclared members so far can meet
    for _ in range(min(room, form.conditions.bit_count())):
        met |= {before | meets for before in met for meets in undeclared}
    size = sum(bool(member.value) for member in form.members) + bool(undeclared)
    return room >= 0 and form.conditions in met and size >= form.least
