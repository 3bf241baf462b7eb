"""Reads the text of a compiled `generate`, for the checks that compile for a device that is not there."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

# These name or rearrange what is already in memory.
VIEWS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of the compiled program's text."""

    name: str
    result: str
    opcode: str
    rest: str

    @property
    def arrays(self) -> list[tuple[str, tuple[int, ...], str]]:
        """The dtype, shape and layout of each array in the result."""
        found = re.findall(r"(\w+)\[([\d,]*)\](\{[^}]*\})?", self.result)
        return [(dtype, tuple(map(int, re.findall(r"\d+", shape))), layout) for dtype, shape, layout in found]

    def callee(self, role: str) -> str:
        return re.findall(rf"\b{role}=%([\w.-]+)", self.rest)[0]


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for name, body in re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
            lines = re.findall(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", body, re.M)
            self.computations[name] = [Instruction(*line) for line in lines]
        loops = [each for each in itertools.chain(*self.computations.values()) if each.opcode == "while"]
        self.loop = max(loops, key=lambda loop: len(loop.arrays))  # It carries all the weights.

    def body(self, loop: Instruction | None = None) -> list[Instruction]:
        return self.computations[(loop or self.loop).callee("body")]

    def step(self, loop: Instruction | None = None, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        """The instructions of one step of the decoding loop, with how many times each runs."""
        for instruction in self.body(loop):
            if instruction.opcode == "while":
                yield from self.step(instruction, times * self.trips(instruction))
            else:
                yield instruction, times

    def trips(self, loop: Instruction) -> int:
        """An inner loop says its count, or counts up to the one constant in its condition."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        (limit,) = (each for each in self.computations[loop.callee("condition")] if each.opcode == "constant")
        return int(limit.rest.partition(")")[0])

    def with_fused(self, instruction: Instruction) -> list[Instruction]:
        if instruction.opcode != "fusion":
            return [instruction]
        inside = self.computations[instruction.callee("calls")]
        return [instruction, *itertools.chain(*map(self.with_fused, inside))]

    def copies(self, elements: int) -> list[Instruction]:
        """What writes a new bfloat16 array of at least this size to main memory in each step.

        Updates in place do not count, and nor do prefetches into on-chip memory, whose layouts say `S(n)`.
        """
        return [
            instruction
            for instruction, _ in self.step()
            if instruction.opcode not in VIEWS
            and not instruction.opcode.endswith("-start")
            and not any(
                each.opcode in ("dynamic-update-slice", "scatter") for each in self.with_fused(instruction)
            )
            and any(
                dtype == "bf16" and math.prod(shape) >= elements and "S(" not in layout
                for dtype, shape, layout in instruction.arrays
            )
        ]
