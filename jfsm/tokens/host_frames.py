"""The arrays that a table with a stack has beside its moves, on the host.

The fields' names are also the arrays' names in a saved table, so they cannot change. `docs/file-format.md`
describes that format.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jfsm.automata import DEAD, START

FAR = (1 << 30) - 1  # the distance of what cannot be reached. The sum of two still fits in 32 bits.
NO_EXIT = -1
HEAD = -1  # stands in place of a tail's size for a state in the head of an item
ENDS_ITEM, ENDS_ARRAY = 1, 2


@dataclasses.dataclass(frozen=True)
class HostRegisters:
    """The arrays for the registers of frames, which enforce a schema's bounds and keys.

    Each frame on a row's stack has three registers. Its *budget* is the characters, items or members that may
    still come. Its *keys* are the set of keys that may still come. It also *owes* a number of tokens: those
    that its missing required members will take.

    A state whose `then` is another state stands for an effect on the top frame, followed by that other state.
    It repeats that state's `exit`, `rest`, distances and candidates. The effect is allowed if the budget is
    at least `spend`, and the keys include all of `need`. A frame may be popped only once it owes nothing.

    While a frame owes tokens, its distance to exit 0 is `key_tokens`, the distance to the start of a key,
    plus what it owes. A state with `candidates` is inside a key, and may also go on with the first candidate
    that is among the frame's keys. If that is the n-th candidate, the state `plan + n` holds the distances by
    that way, and its `credit` comes off what the frame owes.
    """

    then: Int[np.ndarray, "states"]
    spend: Int[np.ndarray, "states"]
    credit: Int[np.ndarray, "states"]  # comes off what the frame owes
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
    """The arrays for `uniqueItems`. A row holds a number for each earlier item, and for the current one.

    A move runs the `program` of its target, which is a row of `steps`. A step has four numbers. The first two
    are a factor minus 1 and a term, which change the current item's number. The third says how many numbers,
    from the new one on, must not all belong to earlier items. The last is 0, `ENDS_ITEM` or `ENDS_ARRAY`.

    One case differs: the row's state is in an item's head, and the target has no program, or a single step
    whose third number is `HEAD`. Then the token's `token_hash` is applied first, and the target's `tail` says
    how many numbers to test.
    """

    program: Int[np.ndarray, "states"]
    tail: Int[np.ndarray, "states"]
    detour: Int[np.ndarray, "states"]  # the tokens that each earlier item may add to a distance
    steps: Int[np.ndarray, "programs 4*steps"]  # Program 0 changes nothing.
    token_hash: Int[np.ndarray, "vocab 2"]  # a factor and a term
    # The most items in an array, and 1 if a test by `tail` can fail.
    item_bounds: Int[np.ndarray, "2"]


@dataclasses.dataclass(frozen=True)
class HostFrames:
    """The arrays for pushes and pops.

    Some states of a table with a stack are not places in the text. They stand for what the token that leads
    to them does to the stack:

    - A *push* puts `frame` on the stack, and goes on to `inner`, which is a plain state or another push.
    - A *pop* takes the top frame off by `exit`, and goes on to `resumes[returns[frame, exit], rest]`. Here
      `rest` numbers the token's remainder, its bytes after the pop. The result may be a pop or a push again.

    Frame 0 is the bottom of every stack. It is never popped, and a match counts as its exit 0.
    """

    frame: Int[np.ndarray, "states"]  # 0 unless it is a push
    inner: Int[np.ndarray, "states"]
    exit: Int[np.ndarray, "states"]  # `NO_EXIT` unless it is a pop
    rest: Int[np.ndarray, "states"]
    returns: Int[np.ndarray, "frames exits"]
    resumes: Int[np.ndarray, "returns remainders"]  # Row 0 is dead, and remainder 0 is empty.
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
    """Makes frames that do nothing, so that a table without a stack can be joined to one that has one."""
    zeros, nowhere = np.zeros(len(distance), np.int32), np.zeros((1, 1), np.int32)
    tokens = distance.clip(max=FAR)[:, None]
    return HostFrames(
        zeros, zeros, zeros + NO_EXIT, zeros, nowhere, nowhere, tokens, zeros[:, None], zeros[:3]
    )


def concatenate_frames(parts: Sequence[HostFrames]) -> HostFrames:
    """Joins the frames of several tables.

    They share the states `DEAD` and `ENDED`, and row 0 of the arrays that are not by state. Exits and
    remainders keep their numbers.
    """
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
    """Concatenates the parts' arrays of this name, and keeps their first `shared` rows only once.

    With `counts`, the values are indices. Each but 0 is then shifted by the counts of the earlier parts.
    """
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
