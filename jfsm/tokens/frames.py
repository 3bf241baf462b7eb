"""The stack of a table on the device. `HostFrames` says what the arrays mean.

A token may pop and push several frames. The most that any does is known, so a step has no branch, and
unless that is many, no loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer

from jfsm._sizes import round_up
from jfsm._trees import where_rows
from jfsm.tokens.host_frames import FAR, NO_EXIT, HostFrames
from jfsm.tokens.host_table import DEAD, UNREACHABLE
from jfsm.tokens.items import ItemRules, Items
from jfsm.tokens.layouts import Layout
from jfsm.tokens.layouts.layout import padded
from jfsm.tokens.registers import Registers, fold

Carry = TypeVar("Carry")

# Floors for the shapes, so that ordinary grammars share a compiled program.
_MIN_FRAMES, _MIN_RETURNS, _MIN_RESTS, _MIN_COLUMNS, _MIN_STAGES, _LEVELS_AT_ONCE = 512, 64, 512, 512, 4, 16
_MAX_UNROLLED = 8  # XLA takes three times as long to compile twice as many.


class Stack(NamedTuple):
    """Each row's frames, from the bottom up. Those past `depth` mean nothing."""

    depth: Int[Array, "*batch"]
    frames: Int[Array, "*batch levels"]
    distances: Int[Array, "*batch levels exits"]  # to a match, once that frame is popped by each exit
    registers: Int[Array, "*batch levels registers"] | None = None
    items: Items | None = None  # of the top frame, if it is an array whose items must differ

    def shortened(self, levels: int) -> "Stack":
        """With room for only so many frames and items. A token that needs more leads to the dead state."""
        registers = None if self.registers is None else self.registers[..., : levels + 1, :]
        items = self.items and self.items._replace(earlier=self.items.earlier[..., :levels])
        return Stack(self.depth, self.frames[..., : levels + 1], self.distances[..., : levels + 1, :], registers, items)

    @property
    def room(self) -> "Room":
        registers = 0 if self.registers is None else self.registers.shape[-1]
        return Room(*self.distances.shape[-2:], registers, self.items.earlier.shape[-1] if self.items else 0)


class Room(NamedTuple):
    """The sizes of a stack's arrays."""

    levels: int
    exits: int
    registers: int
    items: int


def empty_stack(rows: int, room: Room) -> Stack:
    zeros = functools.partial(jnp.zeros, dtype=jnp.int32)
    return Stack(
        zeros(rows),
        zeros((rows, room.levels)),
        jnp.full((rows, room.levels, room.exits), FAR, jnp.int32).at[:, 0, 0].set(0),
        zeros((rows, room.levels, room.registers)) if room.registers else None,
        Items(zeros(rows), zeros(rows), zeros((rows, room.items))) if room.items else None,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """A stack that it is given may have more room than its own."""

    frame: Int[Array, "states"]
    inner: Int[Array, "states"]
    exit: Int[Array, "states"]
    rest: Int[Array, "states"]
    returns: Int[Array, "frames exits"]
    resumes: Int[Array, "returns rests"]
    exit_tokens: Int[Array, "states exits"]
    exit_levels: Int[Array, "states exits"]
    bounds: Int[Array, "3"]
    shape: Int[Array, "3"]  # frames, returns and rests without padding
    registers: Registers | None
    items: ItemRules | None
    levels: int = dataclasses.field(metadata={"static": True})
    pops: int = dataclasses.field(metadata={"static": True})
    pushes: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})  # no part has more classes

    @classmethod
    def from_host(cls, host: HostFrames, states: int, classes: int) -> "Frames":
        """Gives NumPy leaves."""
        (levels, pops, pushes), (returns, rests) = host.bounds.tolist(), host.resumes.shape
        resumes = np.pad(host.resumes, ((0, 0), (0, round_up(rests, _MIN_RESTS, per_doubling=4) - rests)))
        frames = round_up(len(host.returns), _MIN_FRAMES)
        return cls(
            frame=padded(host.frame, states, np.int32),
            inner=padded(host.inner, states, np.int32),
            exit=padded(host.exit, states, np.int32, NO_EXIT),
            rest=padded(host.rest, states, np.int32),
            returns=padded(host.returns, frames, np.int32),
            resumes=padded(resumes, round_up(returns, _MIN_RETURNS, per_doubling=4), np.int32),
            exit_tokens=padded(host.exit_tokens, states, np.int32, FAR),
            exit_levels=padded(host.exit_levels, states, np.int32),
            bounds=padded(host.bounds, 3, np.int32),
            shape=padded(np.array([len(host.returns), returns, rests]), 3, np.int32),
            registers=host.registers and Registers.from_host(host.registers, states, frames),
            items=host.items and ItemRules.from_host(host.items, states),
            levels=(levels // _LEVELS_AT_ONCE + 1) * _LEVELS_AT_ONCE,
            pops=round_up(pops, _MIN_STAGES),
            pushes=round_up(pushes, _MIN_STAGES),
            columns=round_up(classes, _MIN_COLUMNS, per_doubling=2),
        )

    def to_host(self, states: int) -> HostFrames:
        own = jax.device_get(self)
        frames, returns, rests = own.shape.tolist()
        return HostFrames(
            frame=own.frame[:states],
            inner=own.inner[:states],
            exit=own.exit[:states],
            rest=own.rest[:states],
            returns=own.returns[:frames],
            resumes=own.resumes[:returns, :rests],
            exit_tokens=own.exit_tokens[:states],
            exit_levels=own.exit_levels[:states],
            bounds=own.bounds,
            registers=own.registers and own.registers.to_host(states, frames),
            items=own.items and own.items.to_host(states),
        )

    @property
    def room(self) -> Room:
        registers, items = self.registers.width if self.registers else 0, self.items.capacity if self.items else 0
        return Room(self.levels, self.returns.shape[1], registers, items)

    def fits(self, stack: Stack) -> bool:
        """Whether it can step with this stack, which may have been shortened."""
        own, given = self.room, stack.room
        return given.exits >= own.exits and given.registers >= own.registers and bool(given.items) >= bool(own.items)

    def mask(
        self,
        layout: Layout,
        states: Int[Array, "batch"],
        stack: Stack,
        within: Integer[Array, "batch"] | None,
    ) -> Bool[Array, "batch vocab"]:
        targets = layout.targets(states, self.columns).astype(jnp.int32)
        landed = self._landed(targets, stack)
        distance = self._distance(landed)
        if self.items and stack.items:
            spread = functools.partial(layout.spread, states)
            return self.items.mask(stack.items, states, self._moves(targets, landed, stack), distance, within, spread)
        columns = (distance < FAR) & (within is None or distance < within[:, None])
        # Or XLA works a column out again for every token in it.
        return layout.spread(states, lax.optimization_barrier(columns))

    def entered(
        self, states: Int[Array, "batch"], tokens: Int[Array, "batch"], targets: Int[Array, "batch"], stack: Stack
    ) -> tuple[Int[Array, "batch"], Stack]:
        """The plain states and the stack that the targets of some moves stand for."""
        landed = self._landed(targets[:, None], stack)
        is_live, items = self._distance(landed) < FAR, stack.items
        if self.items and items:
            is_new, items = self.items.advance(items, states, tokens, self._moves(targets[:, None], landed, stack))
            is_live &= is_new[:, None]
        if self.registers:
            landed = landed._replace(state=self.registers.then(landed.state))
        level = jnp.arange(stack.frames.shape[1], dtype=jnp.int32)[None]

        def written(array: Array | None, values: Array | None, is_new: Bool[Array, "batch levels"]) -> Any:
            if array is None or values is None:
                return array
            values = jnp.pad(values, ((0, 0), (0, 0), (0, array.shape[2] - values.shape[2])))
            return jnp.where(is_new[..., None], values, array)

        def push(_: Any, carry: tuple[_Place, Stack]) -> tuple[_Place, Stack]:
            at, stack = carry
            frame = self.frame[at.state]
            returned = self._distance(at._replace(state=self.resumes[self.returns[frame[:, 0]], 0]), is_plain=True)
            fresh = self.registers.of_frame(frame) if self.registers else None
            pushed = _Place(self.inner[at.state], at.depth + 1, returned[:, None], fresh)
            at = where_rows(frame[:, 0] > 0, pushed, at)
            is_new = (frame > 0) & (level == at.depth)
            return at, stack._replace(
                frames=jnp.where(is_new, frame, stack.frames),
                distances=written(stack.distances, at.top, is_new),
                registers=written(stack.registers, at.registers, is_new),
            )

        stack = stack._replace(registers=written(stack.registers, landed.registers, level == landed.depth), items=items)
        at, stack = _repeated(self.pushes, push, (landed, stack))
        is_live &= at.depth < stack.frames.shape[1]
        return jnp.where(is_live, at.state, DEAD)[:, 0], stack._replace(depth=jnp.where(is_live, at.depth, 0)[:, 0])

    def distance(self, states: Int[Array, "batch"], stack: Stack) -> Int[Array, "batch"]:
        distance = self._distance(self._place(states[:, None], stack.depth[:, None], stack))[:, 0]
        reserve = self.items.reserve(stack.items.count) if self.items and stack.items else 0
        return jnp.where(distance < FAR, distance + reserve, UNREACHABLE)

    def _landed(self, targets: Int[Array, "batch n"], stack: Stack) -> "_Place":
        """Where each target leads once its pops and its effects are done. Its pushes are still to come."""
        rows, depth = jnp.arange(len(targets))[:, None], jnp.broadcast_to(stack.depth[:, None], targets.shape)

        def pop(stage: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            targets, depth = carry
            # All that still pop have popped alike, so one frame serves the row.
            level = jnp.maximum(stack.depth - stage, 0)
            returns = self.returns[stack.frames[rows[:, 0], level]]
            exit_, rest = self.exit[targets], self.rest[targets]
            resumed = self.resumes[returns[rows, exit_], rest]
            if self.registers and stack.registers is not None:
                resumed = jnp.where(self.registers.lets_pop(targets, stack.registers[rows, level[:, None]]), resumed, DEAD)
            return jnp.where(exit_ == NO_EXIT, targets, resumed), jnp.maximum(depth - (exit_ != NO_EXIT), 0)

        at = self._place(*_repeated(self.pops, pop, (targets, depth)), stack)
        if not self.registers or at.registers is None:
            return at
        is_allowed, registers = self.registers.updated(at.state, at.registers)
        return at._replace(state=jnp.where(is_allowed, at.state, DEAD), registers=registers)

    def _place(self, states: Int[Array, "batch n"], depth: Int[Array, "batch n"], stack: Stack) -> "_Place":
        rows, room = jnp.arange(len(depth))[:, None], self.room
        registers = stack.registers[rows, depth, : room.registers] if room.registers else None  # type: ignore[index]
        return _Place(states, depth, stack.distances[rows, depth, : room.exits], registers)

    def _moves(self, targets: Int[Array, "batch n"], landed: "_Place", stack: Stack) -> Int[Array, "batch n 2"]:
        """The states whose programs a token runs: its target, and after a pop, where it lands."""
        return jnp.stack([targets, jnp.where(landed.depth < stack.depth[:, None], landed.state, DEAD)], axis=2)

    def _distance(self, at: "_Place", is_plain: bool = False) -> Int[Array, "batch n"]:
        """By the best way for which the stack has room. If it `is_plain`, the state is not inside a key."""

        def within_room(tokens: Array, levels: Array, depth: Array) -> Array:
            return jnp.where(depth + levels <= self.bounds[0], jnp.minimum(tokens, FAR), FAR)

        def by_exits(states: Int[Array, "batch n"]) -> Int[Array, "batch n"]:
            tokens = within_room(self.exit_tokens[states] + at.top, self.exit_levels[states], at.depth[..., None])
            return fold(jnp.minimum, tokens)

        if not self.registers or at.registers is None:
            return by_exits(at.state)
        distances = []
        for states, owed in self.registers.ways(at.state, at.registers)[: 1 if is_plain else 2]:
            tokens, levels = self.registers.to_key_start(states)
            by_keys = within_room(jnp.minimum(tokens + owed, FAR) + at.top[..., 0], levels, at.depth)
            distances.append(jnp.where(owed > 0, by_keys, by_exits(states)))
        return functools.reduce(jnp.minimum, distances)


class _Place(NamedTuple):
    """A state, with the frame that is on top there."""

    state: Int[Array, "batch n"]
    depth: Int[Array, "batch #n"]
    top: Int[Array, "batch #n exits"]  # its distances
    registers: Int[Array, "batch #n registers"] | None


def _repeated(
    times: int, stage: Callable[[Any, Carry], Carry], carry: Carry
) -> Carry:
    if times > _MAX_UNROLLED:
        return lax.fori_loop(np.int32(0), np.int32(times), stage, carry)
    for index in range(times):
        carry = stage(index, carry)
    return carry
