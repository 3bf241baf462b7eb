"""The stack of a table on the device. `HostFrames` says what the arrays mean.

A token may pop and push several frames. The most that any does is known, so a step has no branch, and
unless that is many, no loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer

from jfsm._sizes import round_up
from jfsm.tokens.host_frames import FAR, NO_EXIT, HostFrames
from jfsm.tokens.host_table import DEAD, UNREACHABLE
from jfsm.tokens.layouts import Layout
from jfsm.tokens.layouts.layout import padded

# Floors for the shapes, so that ordinary grammars share a compiled program.
_MIN_FRAMES, _MIN_RESTS, _MIN_COLUMNS, _MIN_STAGES, _LEVELS_AT_ONCE = 64, 512, 512, 4, 16
_MAX_UNROLLED = 8  # XLA takes three times as long to compile twice as many.


class Stack(NamedTuple):
    """Each row's frames, from the bottom up. Those past `depth` mean nothing."""

    depth: Int[Array, "*batch"]
    frames: Int[Array, "*batch levels"]
    distances: Int[Array, "*batch levels exits"]  # to a match, once that frame is popped by each exit

    def shortened(self, levels: int) -> "Stack":
        """With room for only so many frames. A token that needs more leads to the dead state."""
        return Stack(self.depth, self.frames[..., : levels + 1], self.distances[..., : levels + 1, :])


def empty_stack(rows: int, levels: int, exits: int) -> Stack:
    distances = jnp.full((rows, levels, exits), FAR, jnp.int32).at[:, 0, 0].set(0)
    return Stack(jnp.zeros(rows, jnp.int32), jnp.zeros((rows, levels), jnp.int32), distances)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Frames:
    """A stack that it is given may have more levels or exits than its own."""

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
    levels: int = dataclasses.field(metadata={"static": True})
    pops: int = dataclasses.field(metadata={"static": True})
    pushes: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})  # no part has more classes

    @classmethod
    def from_host(cls, host: HostFrames, states: int, classes: int) -> "Frames":
        """Gives NumPy leaves."""
        (levels, pops, pushes), (returns, rests) = host.bounds.tolist(), host.resumes.shape
        resumes = np.pad(host.resumes, ((0, 0), (0, round_up(rests, _MIN_RESTS, per_doubling=4) - rests)))
        return cls(
            frame=padded(host.frame, states, np.int32),
            inner=padded(host.inner, states, np.int32),
            exit=padded(host.exit, states, np.int32, NO_EXIT),
            rest=padded(host.rest, states, np.int32),
            returns=padded(host.returns, round_up(len(host.returns), _MIN_FRAMES), np.int32),
            resumes=padded(resumes, round_up(returns, _MIN_FRAMES, per_doubling=4), np.int32),
            exit_tokens=padded(host.exit_tokens, states, np.int32, FAR),
            exit_levels=padded(host.exit_levels, states, np.int32),
            bounds=padded(host.bounds, 3, np.int32),
            shape=padded(np.array([len(host.returns), returns, rests]), 3, np.int32),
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
        )

    @property
    def room(self) -> tuple[int, int]:
        """The levels and exits of its stacks."""
        return self.levels, self.returns.shape[1]

    def mask(
        self,
        layout: Layout,
        states: Int[Array, "batch"],
        stack: Stack,
        within: Integer[Array, "batch"] | None,
    ) -> Bool[Array, "batch vocab"]:
        targets, depth = self._popped(layout.targets(states, self.columns).astype(jnp.int32), stack)
        distance = self._distance(targets, depth, self._distances_at(stack, depth))
        columns = (distance < FAR) & (within is None or distance < within[:, None])
        # Or XLA works a column out again for every token in it.
        return layout.spread(states, lax.optimization_barrier(columns))

    def entered(self, targets: Int[Array, "batch"], stack: Stack) -> tuple[Int[Array, "batch"], Stack]:
        """The plain states and the stack that the targets of some moves stand for."""
        states, depth = self._popped(targets[:, None], stack)
        top = self._distances_at(stack, depth)
        is_live = self._distance(states, depth, top) < FAR
        level = jnp.arange(stack.frames.shape[1], dtype=jnp.int32)[None]

        def push(_: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            states, depth, top, frames, distances = carry
            frame, inner = self.frame[states], self.inner[states]
            returned = self._distance(self.resumes[self.returns[frame[:, 0]], 0], depth, top)[:, None]
            states, depth = jnp.where(frame > 0, inner, states), depth + (frame > 0)
            top = jnp.where(frame[..., None] > 0, returned, top)
            is_new = (frame > 0) & (level == depth)
            written = jnp.pad(top, ((0, 0), (0, 0), (0, distances.shape[2] - top.shape[2])))
            distances = jnp.where(is_new[..., None], written, distances)
            return states, depth, top, jnp.where(is_new, frame, frames), distances

        states, depth, _, frames, distances = _repeated(self.pushes, push, (states, depth, top, *stack[1:]))
        is_live &= depth < frames.shape[1]
        return jnp.where(is_live, states, DEAD)[:, 0], Stack(
            jnp.where(is_live, depth, 0)[:, 0], frames, distances
        )

    def distance(self, states: Int[Array, "batch"], stack: Stack) -> Int[Array, "batch"]:
        depth = stack.depth[:, None]
        distance = self._distance(states[:, None], depth, self._distances_at(stack, depth))[:, 0]
        return jnp.where(distance < FAR, distance, UNREACHABLE)

    def _popped(
        self, targets: Int[Array, "batch n"], stack: Stack
    ) -> tuple[Int[Array, "batch n"], Int[Array, "batch n"]]:
        """Where each target leads once its pops are done, and the depth that they leave."""
        rows, depth = jnp.arange(len(targets))[:, None], jnp.broadcast_to(stack.depth[:, None], targets.shape)

        def pop(stage: Any, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            targets, depth = carry
            # All that still pop have popped alike, so one frame serves the row.
            returns = self.returns[stack.frames[rows[:, 0], jnp.maximum(stack.depth - stage, 0)]]
            exit_, rest = self.exit[targets], self.rest[targets]
            targets = jnp.where(exit_ == NO_EXIT, targets, self.resumes[returns[rows, exit_], rest])
            return targets, jnp.maximum(depth - (exit_ != NO_EXIT), 0)

        targets, depth = _repeated(self.pops, pop, (targets, depth))
        return targets, depth

    def _distances_at(self, stack: Stack, depth: Int[Array, "batch n"]) -> Int[Array, "batch n exits"]:
        return stack.distances[jnp.arange(len(depth))[:, None], depth, : self.returns.shape[1]]

    def _distance(
        self, states: Int[Array, "batch n"], depth: Int[Array, "batch #n"], top: Int[Array, "batch #n exits"]
    ) -> Int[Array, "batch n"]:
        """By the best exit for which the stack has room, given the distances of its top frame."""
        fits = depth[..., None] + self.exit_levels[states] <= self.bounds[0]
        return jnp.where(fits, jnp.minimum(self.exit_tokens[states] + top, FAR), FAR).min(axis=2)


def _repeated(
    times: int, stage: Callable[[Any, tuple[Array, ...]], tuple[Array, ...]], carry: tuple[Array, ...]
) -> tuple[Array, ...]:
    if times > _MAX_UNROLLED:
        return lax.fori_loop(np.int32(0), np.int32(times), stage, carry)
    for index in range(times):
        carry = stage(index, carry)
    return carry
