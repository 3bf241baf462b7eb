"""Finds every move of a `ByteMachine`, and groups the tokens into classes for each part of the table.

A *wide* state allows many tokens, as inside a string, and `regions.py` handles those a class at a time. A
*narrow* state allows few, as inside a key, and `walk.py` follows those one by one. This module chooses
between the two, and merges their results.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jfsm import _limits
from jfsm.automata import START
from jfsm.grammars.machine.pushdown import EndItem, Exit, Push, Update
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.lowering.byte_machine import ByteMachine
from jfsm.tokens.lowering.classes import TokenMoves, ranges
from jfsm.tokens.lowering.graphs import distinct_columns, scrambled
from jfsm.tokens.lowering.outcomes import Outcomes
from jfsm.tokens.lowering.regions import Region, joint_classes, own_regions, regions_of_piece
from jfsm.tokens.lowering.remainders import Forest, byte_shares, forest_of
from jfsm.tokens.lowering.special_edges import SpecialEdges, special_edges
from jfsm.tokens.lowering.walk import Walk, Walked
from jfsm.tokens.vocabulary import Vocabulary

_WIDE = 0.025  # A state is wide if this share of the tokens are still alive three bytes after it.
# If the narrow states together allow more tokens than this, as in a programming language, all count as wide.
_MOST_NARROW_TOKENS = 2_000_000
# Regions share a part with the narrow states only if that gives them at most this many moves.
_MOST_SHARED_MOVES = 1 << 19
_MOST_IN_A_PART = 16  # regions in one part, since their numbers of classes may multiply
_JSON_CLOSING_BYTES = b'"]}'


class Copies(NamedTuple):
    region: Region
    shifts: Int[np.ndarray, "copies 1"]  # what to add to its states


class SortedMoves(NamedTuple):
    part: Int[np.ndarray, "states"]
    moves: list[TokenMoves]
    walked: Walked


def parts_of(
    machine: ByteMachine, outcomes: Outcomes, places: Int[np.ndarray, "places"], vocabulary: Vocabulary
) -> SortedMoves:
    """Returns each state's part and each part's moves. `places` are the states that frames return to."""
    forest = forest_of(vocabulary, _closing_bytes(machine))
    walk, placed = Walk(machine, outcomes, forest, vocabulary), _regions(machine, outcomes, vocabulary)
    is_narrow = np.arange(machine.states) >= START
    sizes, members = [np.ones(machine.states, np.intp)], [np.arange(machine.states)]
    for region, shifts in placed:
        is_narrow[region.origins + shifts] = False
        (group, node, stop, change, cost), groups, copies = region.stops, len(region.group_size), len(shifts)
        origin = region.group_members.take((region.group_size.cumsum() - 1).take(group))
        first_groups = sum(map(len, sizes)) + groups * np.arange(copies)[:, None]
        stops = machine.resolved.take(stop + shifts).ravel()
        walk.start_at_stops(
            (group + first_groups).ravel(),
            (origin + shifts).ravel(),
            np.tile(node, copies),
            stops,
            np.tile([change, cost], copies),
        )
        sizes.append(np.tile(region.group_size, copies))
        members.append((region.group_members + shifts).ravel())
    walk.start_at(is_narrow.nonzero()[0], are_remainders=False)
    walk.start_at(places, are_remainders=True)
    named = special_edges(machine.dfa, vocabulary)
    for tokens, (source, target) in named.groups:
        walk.take_named(tokens, source, target)
    walked = walk.finish(named)

    builder = _ClassBuilder(
        machine, outcomes, forest, vocabulary, np.concatenate(sizes), np.concatenate(members), named
    )
    shared = _shared_parts(placed, walked.moves[1], len(vocabulary))
    part = np.zeros(machine.states, np.uint16)
    for number, together in enumerate(shared):
        for region, shifts in together if number else ():
            part[region.origins + shifts] = number
    if len(shared) == 1:
        return SortedMoves(part, [builder.sorted(shared[0], walked.moves)], walked)
    part_of_move = part.take(builder.members.take(builder.first_member.take(walked.moves[0])))
    moves = [
        builder.sorted(each, walked.moves.compress(part_of_move == n, axis=1))
        for n, each in enumerate(shared)
    ]
    return SortedMoves(part, moves, walked)


def _closing_bytes(machine: ByteMachine) -> bytes:
    """Returns the bytes that may pop a frame. JSON's are always included, so all schemas share a forest."""
    may_pop = np.zeros(machine.states, bool)
    for state, action in machine.actions.items():
        while isinstance(action, Push | EndItem | Update):
            action = machine.actions.get(machine.state_of(action.then))  # type: ignore[assignment]
        may_pop[state] = isinstance(action, Exit)
    edges = may_pop.take(machine.dfa.target).nonzero()[0]
    spans = set(zip(machine.dfa.low.take(edges).tolist(), machine.dfa.high.take(edges).tolist(), strict=True))
    return bytes(
        sorted({*_JSON_CLOSING_BYTES, *(byte for low, high in spans for byte in range(low, high + 1))})
    )


def _regions(machine: ByteMachine, outcomes: Outcomes, vocabulary: Vocabulary) -> list[Copies]:
    found = [
        Copies(region, shifts[:, None])
        for piece, shifts in machine.shifts.items()
        for region in regions_of_piece(piece, vocabulary)
    ]
    found.sort(key=lambda each: (-len(each.region.source), each.region.key))
    is_stop = machine.is_action
    if machine.has_items:  # Only the walk numbers the first byte of an item.
        is_stop = is_stop.copy()
        is_stop[machine.dfa.source[machine.is_item[machine.dfa.target]]] = True
    if len(wide := (_is_wide(machine, vocabulary) & ~is_stop)[: machine.own_states].nonzero()[0]):
        own = own_regions(machine, outcomes, wide, is_stop, vocabulary)
        found += [Copies(region, np.zeros((1, 1), np.intp)) for region in own]
    return found


def _is_wide(machine: ByteMachine, vocabulary: Vocabulary) -> Bool[np.ndarray, "states"]:
    """Estimates which states are wide, from how common each edge's bytes are. An error costs only time."""
    dfa, (first, later) = machine.dfa, byte_shares(vocabulary)
    alive, target = np.ones(machine.states), np.arange(machine.states)
    pushes = {state: action.then for state, action in machine.actions.items() if type(action) is Push}
    target[list(pushes)] = list(map(machine.state_of, pushes.values()))
    target = target.take(dfa.target)
    for shares in later, later, first:
        share = shares[1:].take(dfa.high) - shares.take(dfa.low)
        alive = np.bincount(dfa.source, share * alive.take(target), machine.states)
    own = alive[: machine.own_states]
    return alive > (0 if own.compress(own <= _WIDE).sum() * len(vocabulary) > _MOST_NARROW_TOKENS else _WIDE)


def _shared_parts(
    placed: list[Copies], tokens: Int[np.ndarray, "moves"], vocab_size: int
) -> list[list[Copies]]:
    """Returns the regions of each part. Part 0 also has the narrow states, whose moves use `tokens`.

    A table with one part has the quickest step. But the keys of a large schema split the tokens into
    thousands of classes, and each state inside a string would need a move for nearly all of them.
    """
    light = [each for each in placed if each.region.is_light]
    heavy = [[each] for each in placed if not each.region.is_light]
    heavy += [light[at : at + _MOST_IN_A_PART] for at in range(_MOST_IN_A_PART, len(light), _MOST_IN_A_PART)]
    del light[_MOST_IN_A_PART:]
    moves_per_class = sum(
        len(shifts) * len(region.source) / len(region.first_move) for region, shifts in light
    )
    if moves_per_class * len(tokens) > _MOST_SHARED_MOVES:
        is_taken = np.zeros(vocab_size, bool)
        is_taken[tokens] = True
        if moves_per_class * np.count_nonzero(is_taken) > _MOST_SHARED_MOVES:
            return [[], light, *heavy]
    return [light, *heavy]


class _ClassBuilder:
    """Merges the moves of regions and of the walk into one part's classes."""

    def __init__(
        self,
        machine: ByteMachine,
        outcomes: Outcomes,
        forest: Forest,
        vocabulary: Vocabulary,
        group_size: Int[np.ndarray, "groups"],
        members: Int[np.ndarray, "members"],
        named: SpecialEdges,
    ) -> None:
        self._machine, self._outcomes, self._vocabulary, self._named = (
            machine,
            outcomes,
            vocabulary,
            named.reserved,
        )
        self._size, self.members, self.first_member = group_size, members, group_size.cumsum() - group_size
        self._duplicates = forest.duplicates.compress(~named.tells_apart(forest.duplicates), axis=1)
        self._held = 0

    def sorted(self, together: list[Copies], walked: Int[np.ndarray, "3 moves"]) -> TokenMoves:
        """Puts tokens in one class if every region does, and if the walk found the same moves for them."""
        (group, token, target), joint = (
            walked,
            joint_classes([each.region for each in together], self._vocabulary),
        )
        signature = np.zeros(len(self._vocabulary), np.int64)
        np.add.at(signature, token, scrambled(group * self._outcomes.states + target))
        signature[self._named] += 1
        touched = (signature != 0).nonzero()[0]
        first, number = distinct_columns(np.stack([signature.take(touched), joint.token_class.take(touched)]))
        example = np.concatenate([joint.example, touched.take(first)])
        token_class = joint.token_class.astype(index_dtype(len(example)))
        token_class[touched] = len(joint.example) + number
        token_class[self._duplicates[0]] = token_class[self._duplicates[1]]
        # A class that has lost all its tokens only wastes a column. But empty classes must go if a special
        # symbol has taken a token's moves away, or if there are more classes than tokens.
        if self._named or len(example) > len(token_class):
            is_used = np.bincount(token_class, minlength=len(example)) > 0
            token_class, example = (
                (is_used.cumsum() - 1).astype(token_class.dtype).take(token_class),
                example[is_used],
            )

        column = token_class.take(token)
        at = (example.take(column) == token).nonzero()[0]
        counts = self._size.take(group := group.take(at))
        self._charge(int(counts.sum()))
        moves = [
            (
                self.members.take(ranges(self.first_member.take(group), counts)),
                column.take(at).repeat(counts),
                target.take(at).repeat(counts),
            )
        ]
        has_bytes = np.ones(len(example), bool)
        has_bytes[token_class[self._named]] = False
        moves += [self._of_region(region, shifts, example, has_bytes) for region, shifts in together]
        source, move_class, target = (np.concatenate(each, axis=None) for each in zip(*moves, strict=True))
        return TokenMoves(token_class, len(example), move_class, source, target)

    def _of_region(
        self,
        region: Region,
        shifts: Int[np.ndarray, "copies 1"],
        example: Int[np.ndarray, "classes"],
        has_bytes: Bool[np.ndarray, "classes"],
    ) -> tuple[
        Int[np.ndarray, "copies moves"], Int[np.ndarray, "all_moves"], Int[np.ndarray, "copies moves"]
    ]:
        machine, own = self._machine, region.token_class.take(example).astype(np.intp)
        counts = (region.first_move.take(own + 1) - region.first_move.take(own)) * has_bytes
        self._charge(len(shifts) * int(counts.sum()))
        at, shifts = ranges(region.first_move.take(own), counts), shifts.astype(np.int32)
        source, target = region.source.take(at) + shifts, region.target.take(at) + shifts
        if machine.has_counters and (region.cost is not None or region.key is None):
            spent = -machine.need.take(source) + (0 if region.cost is None else region.cost.take(at))
            paying = (spent + machine.need.take(target)).ravel().nonzero()[0]
            keys = np.stack([target.take(paying), spent.take(paying)])
            first, number = distinct_columns(keys)
            states = [self._outcomes.outcome(state, 0, cost) for state, cost in keys.T[first].tolist()]
            target.ravel()[paying] = np.array(states, np.int32).take(number)
        column = np.arange(len(example), dtype=index_dtype(len(example))).repeat(counts)
        return source, np.tile(column, len(shifts)), target

    def _charge(self, moves: int) -> None:
        self._held += 20 * moves
        _limits.check("max_table_bytes", self._held // 2, "The memory to build the token table")
