"""What a table with a stack has on the host beside its moves."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jfsm.automata import DEAD, START

FAR = (1 << 30) - 1  # stands for no way at all, and two of it still add up in 32 bits
NO_EXIT = -1
HEAD = -1  # in place of the size of a tail
ENDS_ITEM, ENDS_ARRAY = 1, 2


@dataclasses.dataclass(frozen=True)
class HostRegisters:
    """Each frame on a row's stack has a budget, a number of tokens that it owes, and a set of keys.

    A state whose `then` is another state stands for an effect on the top frame, and then for that state,
    whose `exit`, `rest`, distances and candidates it repeats. The effect is allowed if the budget has
    `spend`, and the set has all of `need`. A frame may be popped only once it owes nothing.

    A frame that owes tokens is that many from its exit 0 once it is at the start of a key, which is
    `key_tokens` away. A state with `candidates` has another way on: by the first of them that is in the set.
    If that is the n-th, the state `plan + n` has the distances of that way, and its `credit` is what the
    frame then owes less.
    """

    then: Int[np.ndarray, "states"]
    spend: Int[np.ndarray, "states"]
    credit: Int[np.ndarray, "states"]  # what the frame owes less
    need: Int[np.ndarray, "states"]  # a row of `key_sets`, like the next two
    flip: Int[np.ndarray, "states"]  # the keys that leave the set or join it
    candidates: Int[np.ndarray, "states"]
    plan: Int[np.ndarray, "states"]
    key_tokens: Int[np.ndarray, "states"]
    key_levels: Int[np.ndarray, "states"]
    key_sets: Int[np.ndarray, "sets words"]  # as bits. Row 0 is empty.
    # What a frame has when it is pushed:
    budget: Int[np.ndarray, "frames"]
    owed: Int[np.ndarray, "frames"]
    keys: Int[np.ndarray, "frames words"]


@dataclasses.dataclass(frozen=True)
class HostItems:
    """For arrays whose items must differ. A row has a number for each earlier item, and for this one.

    A target's `program` is a row of steps, each of four numbers: the factor less 1 and the term that change
    the item's number; how many numbers from there on must not all be taken; and 0, `ENDS_ITEM` or
    `ENDS_ARRAY`. If a row is in a `HEAD`, and the target has no program or one step whose third number is
    `HEAD`, then the token's `token_hash` comes first, and the target's `tail` says how many numbers to test.
    """

    program: Int[np.ndarray, "states"]
    tail: Int[np.ndarray, "states"]
    detour: Int[np.ndarray, "states"]  # the tokens that each earlier item may add to a distance
    steps: Int[np.ndarray, "programs 4*steps"]  # Program 0 changes nothing.
    token_hash: Int[np.ndarray, "vocab 2"]  # a factor and a term
    # The most items, and 1 if such a test can fail.
    item_bounds: Int[np.ndarray, "2"]


@dataclasses.dataclass(frozen=True)
class HostFrames:
    """Some states of such a table stand for what the token that leads to them does to the stack.

    - A *push* puts `frame` on the stack, and goes on to `inner`: a plain state or another push.
    - A *pop* takes the top frame off by `exit`, and goes on to `resumes[returns[frame, exit], rest]`. That is
      where the rest of the token leads, and it may be a pop or a push again.

    Frame 0 is the bottom of every stack. It is never popped, and a match counts as its exit 0.
    """

    frame: Int[np.ndarray, "states"]  # 0 unless it is a push
    inner: Int[np.ndarray, "states"]
    exit: Int[np.ndarray, "states"]  # `NO_EXIT` unless it is a pop
    rest: Int[np.ndarray, "states"]
    returns: Int[np.ndarray, "frames exits"]
    resumes: Int[np.ndarray, "returns remainders"]  # Row 0 is dead, and rest 0 is empty.
    exit_tokens: Int[np.ndarray, "states exits"]  # the fewest, with every pop at a token's end, or `FAR`
    exit_levels: Int[np.ndarray, "states exits"]  # the free levels that the stack needs for that
    bounds: Int[np.ndarray, "3"]  # the stack's levels, and the most pops and pushes of one token
    registers: HostRegisters | None = None
    items: HostItems | None = None

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes for part in (self, self.registers, self.items) for array in arrays_of(part).values()
        )


def array_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]


def arrays_of(part: HostFrames | HostRegisters | HostItems | None) -> dict[str, np.ndarray]:
    return {} if part is None else {name: getattr(part, name) for name in array_names(type(part))}


def without_frames(distance: Int[np.ndarray, "states"]) -> HostFrames:
    """For a table that never uses the stack."""
    zeros, nowhere = np.zeros(len(distance), np.int32), np.zeros((1, 1), np.int32)
    tokens = distance.clip(max=FAR)[:, None]
    return HostFrames(
        zeros, zeros, zeros + NO_EXIT, zeros, nowhere, nowhere, tokens, zeros[:, None], zeros[:3]
    )


def concatenate_frames(parts: Sequence[HostFrames]) -> HostFrames:
    """They share the reserved states, and row 0 of all else. Exits and rests keep their numbers."""
    states = [len(part.frame) - START for part in parts]
    frames, returns = ([len(getattr(part, name)) - 1 for part in parts] for name in ("returns", "resumes"))
    return HostFrames(
        frame=_joined(parts, "frame", START, frames),
        inner=_joined(parts, "inner", START, states),
        exit=_joined(parts, "exit", START),
        rest=_joined(parts, "rest", START),
        returns=_joined(parts, "returns", 1, returns),
        resumes=_joined(parts, "resumes", 1, states),
        exit_tokens=_joined(parts, "exit_tokens", START, fill=FAR),
        exit_levels=_joined(parts, "exit_levels", START),
        bounds=np.max([part.bounds for part in parts], axis=0),
        registers=_joined_registers(parts, states) if any(part.registers for part in parts) else None,
        items=_joined_items(parts) if any(part.items for part in parts) else None,
    )


def _joined_registers(frames: Sequence[HostFrames], states: list[int]) -> HostRegisters:
    def idle(part: HostFrames) -> HostRegisters:
        zeros, by_frame = np.zeros(len(part.frame), np.int32), np.zeros(len(part.returns), np.int32)
        return HostRegisters(
            np.arange(len(zeros)),
            zeros,
            zeros,
            zeros,
            zeros,
            zeros,
            zeros,
            zeros + FAR,
            zeros,
            zeros[:1, None],
            by_frame,
            by_frame,
            by_frame[:, None],
        )

    parts = [each.registers or idle(each) for each in frames]
    sets = [len(part.key_sets) - 1 for part in parts]
    counts = {"then": states, "plan": states, "need": sets, "flip": sets, "candidates": sets}
    shared = dict.fromkeys(("key_sets", "budget", "owed", "keys"), 1)
    return HostRegisters(
        *(
            _joined(parts, name, shared.get(name, START), counts.get(name))
            for name in array_names(HostRegisters)
        )
    )


def _joined_items(frames: Sequence[HostFrames]) -> HostItems:
    token_hash = next(each.items.token_hash for each in frames if each.items)
    nothing, bounds = np.zeros((1, 4), np.int32), np.zeros(2, np.int32)
    parts = [
        each.items or HostItems(0 * each.frame, 0 * each.frame, 0 * each.frame, nothing, token_hash, bounds)
        for each in frames
    ]
    return HostItems(
        program=_joined(parts, "program", START, [len(part.steps) - 1 for part in parts]),
        tail=_joined(parts, "tail", START),
        detour=_joined(parts, "detour", START),
        steps=_joined(parts, "steps", 1),
        token_hash=token_hash,
        item_bounds=np.max([part.item_bounds for part in parts], axis=0),
    )


def _joined(
    parts: Sequence[object], name: str, shared: int, counts: list[int] | None = None, fill: int = 0
) -> np.ndarray:
    """The first `shared` rows are held once. A value other than 0 is shifted by the earlier `counts`."""
    arrays = [getattr(part, name).astype(np.int32) for part in parts]
    if arrays[0].ndim > 1:
        width = max(array.shape[1] for array in arrays)
        arrays = [
            np.pad(array, ((0, 0), (0, width - array.shape[1])), constant_values=fill) for array in arrays
        ]
    if counts:
        shifts = np.cumsum([0, *counts], dtype=np.int32)
        arrays = [
            np.where(array == DEAD, DEAD, array + shift) for array, shift in zip(arrays, shifts, strict=False)
        ]
    return np.concatenate([arrays[0], *(array[shared:] for array in arrays[1:])])
