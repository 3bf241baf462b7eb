"""Runs a table's stack on the device. `HostFrames` says what the arrays mean.

One token may pop and push several frames. The most that any token does is known in advance, so a step is a
fixed number of stages. It has no branch, and on an accelerator no loop unless there are many stages. Values
that a step reads together are columns of one array, since each gather adds compile time and a kernel.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer, Shaped

from jfsm._sizes import round_up
from jfsm._trees import where_rows
from jfsm.tokens.host_frames import FAR, NO_EXIT, HostFrames
from jfsm.tokens.host_table import DEAD, UNREACHABLE
from jfsm.tokens.items import ItemRules, Items
from jfsm.tokens.layouts import Layout
from jfsm.tokens.layouts.layout import padded, rows_at, side_by_side
from jfsm.tokens.registers import Registers, RegisterValues, fold

Carry = TypeVar("Carry")

# Floors for the shapes, so that ordinary grammars and schemas share a compiled program.
_MIN_FRAMES, _MIN_RETURNS, _MIN_REMAINDERS, _MIN_COLUMNS, _MIN_POPS, _MIN_PUSHES = 512, 64, 512, 512, 4, 2
_LEVELS_AT_ONCE = 16
_MAX_UNROLLED = 8  # XLA takes three times as long to compile twice as many.
_EXIT, _REST, _FRAME, _INNER, _TOKENS = range(5)  # the columns of `by_state`


class Stack(NamedTuple):
    """Each row's frames, from the bottom up. The bottom frame is all zeros, and any past `depth` is unused.

    A frame is a row of integers. It holds, in order, the return for each exit, the distance to a match after
    each exit, and its registers.
    """

    depth: Int[Array, "*batch"]
    distance: Int[Array, "*batch"]  # to a match, or `FAR`
    frames: Int[Array, "*batch levels width"]
    items: Items | None = None  # of the top frame, if it is an array whose items must differ

    def shortened(self, levels: int) -> "Stack":
        """Cuts the stack to this many frames and items. A token that needs more leads to the dead state."""
        items = self.items and self.items._replace(earlier=self.items.earlier[..., :levels])
        return self._replace(frames=self.frames[..., : levels + 1, :], items=items)


class Room(NamedTuple):
    """The sizes of a stack's arrays."""

    levels: int
    width: int
    items: int


def empty_stack(distance: Int[Array, "batch"], room: Room) -> Stack:
    zeros, rows = functools.partial(jnp.zeros, dtype=jnp.int32), len(distance)
    items = Items(zeros(rows), zeros(rows), zeros((rows, room.items))) if room.items else None
    return Stack(zeros(rows), jnp.minimum(distance, FAR), zeros((rows, room.levels, room.width)), items)


class _Place(NamedTuple):
    """A state, with the frame that is on top there."""

    state: Int[Array, "batch n"]
    depth: Int[Array, "batch #n"]
    returns: Int[Array, "batch #n exits"]
    after_exits: Int[Array, "batch #n exits"]
    held: RegisterValues | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """The arrays by which a table pushes and pops. It can step a `Stack` that is larger than its `room`."""

    # The columns are `exit`, `rest`, `frame`, `inner`, `exit_tokens` and `exit_levels` of `HostFrames`.
    by_state: Int[Array, "states 4+2*exits"]
    # Each frame as it is pushed. In place of the distance after each exit, it has the state that the exit
    # returns to.
    by_frame: Int[Array, "frames width"]
    resumes: Int[Array, "returns remainders"]
    sizes: Int[Array, "6"]  # `bounds`, then the numbers of frames, returns and remainders without padding.
    registers: Registers | None
    items: ItemRules | None
    levels: int = dataclasses.field(metadata={"static": True})
    pops: int = dataclasses.field(metadata={"static": True})
    pushes: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})  # no part has more classes

    @classmethod
    def from_host(cls, host: HostFrames, states: int, classes: int) -> "Frames":
        """Pads and packs the host's arrays. The leaves are still NumPy arrays."""
        (levels, pops, pushes), (returns, remainders) = host.bounds.tolist(), host.resumes.shape
        registers = Registers.from_host(host.registers, states) if host.registers else None
        by_frame = [host.returns, host.resumes[host.returns, 0]]
        by_frame += registers.of_frames(host.registers) if registers and host.registers else []
        shape = (
            round_up(returns, _MIN_RETURNS, per_doubling=4),
            round_up(remainders, _MIN_REMAINDERS, per_doubling=4),
        )
        resumes: Any = np.zeros(shape, np.int32)
        resumes[:returns, :remainders] = host.resumes
        return cls(
            by_state=side_by_side(
                [host.exit, host.rest, host.frame, host.inner, host.exit_tokens, host.exit_levels], states
            ),
            by_frame=side_by_side(by_frame, round_up(len(host.returns), _MIN_FRAMES)),
            resumes=resumes,
            sizes=padded(
                np.array([levels, pops, pushes, len(host.returns), returns, remainders]), 6, np.int32
            ),
            registers=registers,
            items=ItemRules.from_host(host.items, states) if host.items else None,
            levels=(levels // _LEVELS_AT_ONCE + 1) * _LEVELS_AT_ONCE,
            pops=round_up(pops, _MIN_POPS),
            pushes=round_up(pushes, _MIN_PUSHES),
            columns=round_up(classes, _MIN_COLUMNS, per_doubling=2),
        )

    def to_host(self, states: int) -> HostFrames:
        own, exits = jax.device_get(self), self._exits
        frames, returns, remainders = own.sizes[3:].tolist()
        by_state, by_frame = own.by_state[:states], own.by_frame[:frames]
        return HostFrames(
            frame=by_state[:, _FRAME],
            inner=by_state[:, _INNER],
            exit=by_state[:, _EXIT],
            rest=by_state[:, _REST],
            returns=by_frame[:, :exits],
            resumes=own.resumes[:returns, :remainders],
            exit_tokens=by_state[:, _TOKENS:-exits],
            exit_levels=by_state[:, -exits:],
            bounds=own.sizes[:3],
            registers=own.registers and own.registers.to_host(states, by_frame[:, 2 * exits :]),
            items=own.items and own.items.to_host(states),
        )

    @property
    def room(self) -> Room:
        return Room(self.levels, self.by_frame.shape[1], self.items.capacity if self.items else 0)

    def fits(self, stack: Stack) -> bool:
        """Whether it can step with this stack, which may have been shortened."""
        return stack.frames.shape[-1] >= self.room.width and bool(stack.items or not self.items)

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

        def spread(columns: Shaped[Array, "batch columns"]) -> Shaped[Array, "batch vocab"]:
            return layout.spread(states, _stored(columns, stack.depth))

        if self.items and stack.items:
            return self.items.mask(
                stack.items, states, _moves(targets, landed, stack), distance, within, spread
            )
        columns = distance < (FAR if within is None else jnp.minimum(within, FAR)[:, None])
        return spread(columns)

    def entered(
        self,
        states: Int[Array, "batch"],
        tokens: Int[Array, "batch"],
        targets: Int[Array, "batch"],
        stack: Stack,
    ) -> tuple[Int[Array, "batch"], Stack]:
        """Does the pops, effects and pushes that the targets stand for. Returns the new states and stack."""
        landed, items = self._landed(targets[:, None], stack), stack.items
        distance = self._distance(landed)[:, 0]
        if self.items and items:
            is_new, items = self.items.advance(items, states, tokens, _moves(targets[:, None], landed, stack))
            distance = jnp.where(is_new, distance, FAR)
        if self.registers:
            landed = landed._replace(state=self.registers.then(landed.state))
        level = jnp.arange(stack.frames.shape[1], dtype=jnp.int32)[None]

        def written(at: _Place, frames: Int[Array, "batch levels width"]) -> tuple[_Place, Array]:
            top = jnp.dstack(jax.tree.leaves(at[2:]))
            top = jnp.pad(top, ((0, 0), (0, 0), (0, frames.shape[2] - top.shape[2])))
            return at, jnp.where((level == at.depth)[..., None], top, frames)

        def push(_: Any, carry: tuple[_Place, Array]) -> tuple[_Place, Array]:
            at, frames = carry
            own = rows_at(self.by_state, at.state)
            new = self._place(own[..., _INNER], at.depth + 1, rows_at(self.by_frame, own[..., _FRAME]))
            returned = self._distance(at._replace(state=new.after_exits[:, 0]), is_in_key=False)
            return written(
                where_rows(own[:, 0, _FRAME] > 0, new._replace(after_exits=returned[:, None]), at), frames
            )

        at, frames = _repeated(self.pushes, push, written(landed, stack.frames))
        is_live = (distance < FAR) & (at.depth[:, 0] < frames.shape[1])
        depth, distance = jnp.where(is_live, at.depth[:, 0], 0), jnp.where(is_live, distance, FAR)
        return jnp.where(is_live, at.state[:, 0], DEAD), Stack(depth, distance, frames, items)

    def distance(self, states: Int[Array, "*batch"], stack: Stack) -> Int[Array, "*batch"]:
        reserve = stack.items.length * self.items.detour[states] if self.items and stack.items else 0
        return jnp.where(stack.distance < FAR, stack.distance + reserve, UNREACHABLE)

    @property
    def _exits(self) -> int:
        return (self.by_state.shape[1] - _TOKENS) // 2

    def _landed(self, targets: Int[Array, "batch n"], stack: Stack) -> _Place:
        """Applies each target's pops and its effect, but not yet its pushes."""
        rows, exits = jnp.arange(len(targets), dtype=jnp.int32)[:, None], self._exits
        frames = stack.frames[..., : self.room.width]

        def pop(stage: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            targets, depth = carry
            # Every target that is still popping has popped `stage` frames, so they all see the same top
            # frame.
            top = self._place(
                targets, depth, rows_at(frames, rows, jnp.maximum(stack.depth - stage, 0)[:, None])
            )
            own = rows_at(self.by_state, targets)
            exit_, is_pop = jnp.maximum(own[..., _EXIT], 0), own[..., _EXIT] != NO_EXIT
            returned = top.returns[..., 0] if exits == 1 else rows_at(top.returns[:, 0], rows, exit_)
            resumed = rows_at(self.resumes, returned, own[..., _REST])
            if self.registers and top.held:
                resumed = jnp.where(self.registers.lets_pop(targets, top.held), resumed, DEAD)
            return jnp.where(is_pop, resumed, targets), jnp.maximum(depth - is_pop, 0)

        state, depth = _repeated(
            self.pops, pop, (targets, jnp.broadcast_to(stack.depth[:, None], targets.shape))
        )
        at = self._place(state, depth, rows_at(frames, rows, depth))
        if not self.registers or not at.held:
            return at
        is_allowed, held = self.registers.updated(state, at.held)
        return at._replace(state=jnp.where(is_allowed, state, DEAD), held=held)

    def _place(
        self, state: Int[Array, "batch n"], depth: Int[Array, "batch n"], top: Int[Array, "batch #n width"]
    ) -> _Place:
        exits = self._exits
        held = (
            RegisterValues(top[..., 2 * exits], top[..., 2 * exits + 1], top[..., 2 * exits + 2 :])
            if self.registers
            else None
        )
        return _Place(state, depth, top[..., :exits], top[..., exits : 2 * exits], held)

    def _distance(self, at: _Place, is_in_key: bool = True) -> Int[Array, "batch n"]:
        """Returns the distance to a match, by the shortest way for which the stack has enough free levels."""
        exits, after_exits = self._exits, at.after_exits

        def within_room(tokens: Array, levels: Array, depth: Array) -> Array:
            return jnp.where(depth + levels <= self.sizes[0], jnp.minimum(tokens, FAR), FAR)

        def by_exits(states: Int[Array, "batch n"]) -> Int[Array, "batch n"]:
            own = rows_at(self.by_state, states)
            return fold(
                jnp.minimum,
                within_room(own[..., _TOKENS:-exits] + after_exits, own[..., -exits:], at.depth[..., None]),
            )

        if not self.registers or not at.held:
            return by_exits(at.state)
        distances = []
        for states, owed in self.registers.ways(at.state, at.held, is_in_key):
            tokens, levels = self.registers.to_key_start(states)
            by_keys = within_room(jnp.minimum(tokens + owed, FAR) + after_exits[..., 0], levels, at.depth)
            distances.append(jnp.where(owed > 0, by_keys, by_exits(states)))
        return functools.reduce(jnp.minimum, distances)


def _stored(
    columns: Shaped[Array, "batch columns"], depth: Int[Array, "batch"]
) -> Shaped[Array, "batch columns"]:
    """Returns `columns`, but makes XLA store them, and not compute a column again for each of its tokens.

    On a CPU, JAX 0.10 fuses across an optimisation barrier. It does not fuse across a loop, so this uses a
    loop that never runs, in a way that the compiler cannot prove.
    """

    def by_loop(same: Array) -> Array:
        return lax.fori_loop(np.int32(0), depth.min(initial=0), lambda _, each: ~each, same)

    return lax.platform_dependent(columns, cpu=by_loop, default=lax.optimization_barrier)


def _moves(targets: Int[Array, "batch n"], landed: _Place, stack: Stack) -> Int[Array, "batch n 2"]:
    """Returns the states whose item programs a token runs: its target, and after a pop, where it lands."""
    return jnp.stack([targets, jnp.where(landed.depth < stack.depth[:, None], landed.state, DEAD)], axis=2)


def _repeated(times: int, stage: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
    """Applies `stage` a fixed number of times.

    On an accelerator the stages are unrolled, since a loop would wait for the host. A CPU gets the loop,
    which compiles much sooner.
    """

    def in_loop(carry: Carry) -> Carry:
        return lax.fori_loop(np.int32(0), np.int32(times), stage, carry)

    def unrolled(carry: Carry) -> Carry:
        return lax.fori_loop(0, times, stage, carry, unroll=True)

    return (
        in_loop(carry)
        if times > _MAX_UNROLLED
        else lax.platform_dependent(carry, cpu=in_loop, default=unrolled)
    )
