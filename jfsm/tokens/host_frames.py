"""What a table with a stack has on the host beside its moves."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jfsm.automata import DEAD, START

FAR = (1 << 30) - 1  # stands for no way at all, and two of it still add up in 32 bits
NO_EXIT = -1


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
    resumes: Int[np.ndarray, "returns rests"]  # Row 0 is dead, and rest 0 is empty.
    exit_tokens: Int[np.ndarray, "states exits"]  # the fewest, with every pop at a token's end, or `FAR`
    exit_levels: Int[np.ndarray, "states exits"]  # the free levels that the stack needs for that
    bounds: Int[np.ndarray, "3"]  # the stack's levels, and the most pops and pushes of one token

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in dataclasses.fields(self))


def without_frames(distance: Int[np.ndarray, "states"]) -> HostFrames:
    """For a table that never uses the stack."""
    zeros, nowhere = np.zeros(len(distance), np.int32), np.zeros((1, 1), np.int32)
    tokens = distance.clip(max=FAR)[:, None]
    return HostFrames(
        zeros, zeros, zeros + NO_EXIT, zeros, nowhere, nowhere, tokens, zeros[:, None], zeros[:3]
    )


def concatenate_frames(parts: Sequence[HostFrames]) -> HostFrames:
    """They share the reserved states, frame 0 and the dead return. Exits and rests keep their numbers."""

    def joined(name: str, shared: int, fill: int = 0, counted_in: str = "", reserved: int = 1) -> np.ndarray:
        """`counted_in` names the array whose rows the values are. Its first `reserved` are shared."""
        arrays, shift = list[np.ndarray](), 0
        for part in parts:
            array = getattr(part, name).astype(np.int32)
            if array.ndim > 1:
                missing = max(getattr(each, name).shape[1] for each in parts) - array.shape[1]
                array = np.pad(array, ((0, 0), (0, missing)), constant_values=fill)
            if counted_in:
                array = np.where(array == DEAD, DEAD, array + shift)
                shift += len(getattr(part, counted_in)) - reserved
            arrays.append(array[shared if arrays else 0 :])
        return np.concatenate(arrays)

    return HostFrames(
        frame=joined("frame", START, counted_in="returns"),
        inner=joined("inner", START, counted_in="inner", reserved=START),
        exit=joined("exit", START),
        rest=joined("rest", START),
        returns=joined("returns", 1, counted_in="resumes"),
        resumes=joined("resumes", 1, counted_in="inner", reserved=START),
        exit_tokens=joined("exit_tokens", START, FAR),
        exit_levels=joined("exit_levels", START),
        bounds=np.max([part.bounds for part in parts], axis=0),
    )
