"""Reads the text of a compiled `generate`, for the checks that compile for a device that is not there."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Iterator

# These name or rearrange what is already in memory.
VIEWS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATES = {
    "dynamic-update-slice": 1,
    "scatter": 2,
}  # They write in place. The number is the update's operand.
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start)?")
_RAGGED_TILE = 64  # rows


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

    @property
    def nbytes(self) -> int:
        bits = (
            int((re.findall(r"\d+", dtype) or [8])[0]) * math.prod(shape) for dtype, shape, _ in self.arrays
        )
        return sum(bits) // 8

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.rest.partition(")")[0])

    def callee(self, role: str) -> str:
        return re.findall(rf"\b{role}=%([\w.-]+)", self.rest)[0]


class Program:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for name, body in re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S):
            lines = re.findall(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", body, re.M)
            self.computations[name] = [Instruction(*line) for line in lines]
        self.named = {each.name: each for each in itertools.chain(*self.computations.values())}
        # The engine names the scope of a pass.
        self.loop = max(filter(self._runs_a_pass, self.named.values()), key=self.bytes_moved)

    def _runs_a_pass(self, loop: Instruction) -> bool:
        if loop.opcode != "while" or "/pass/" in loop.rest:
            return False
        return any(re.search("/pass/.*dot_general", each.rest) for each in self.body(loop))

    def body(self, loop: Instruction | None = None) -> list[Instruction]:
        return self.computations[(loop or self.loop).callee("body")]

    def step(self, loop: Instruction | None = None) -> Iterator[tuple[Instruction, int]]:
        """The instructions of one step of the decoding loop, with how many times each runs.

        A branch takes its last way, which on a TPU is the one that reads the whole cache.
        """
        return self._run(self.body(loop), 1)

    def _run(self, instructions: list[Instruction], times: int) -> Iterator[tuple[Instruction, int]]:
        for instruction in instructions:
            if instruction.opcode == "while":
                yield from self._run(self.body(instruction), times * self.trips(instruction))
            elif instruction.opcode == "conditional":
                way = re.findall(
                    r"(?:branch_computations=\{[^}]*|true_computation=)%([\w.-]+)", instruction.rest
                )
                yield from self._run(self.computations[way[0]], times)
            else:
                yield instruction, times

    def kernels(self, loop: Instruction | None = None) -> list[tuple[Instruction, int]]:
        return [(each, times) for each, times in self.step(loop) if each.opcode not in VIEWS]

    def trips(self, loop: Instruction) -> int:
        """An inner loop says its count, or counts up to the one constant in its condition."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.rest):
            return int(known[1])
        (limit,) = (each for each in self.computations[loop.callee("condition")] if each.opcode == "constant")
        return int(limit.rest.partition(")")[0])

    def with_fused(self, instruction: Instruction) -> list[Instruction]:
        if instruction.opcode not in ("fusion", "async-start"):
            return [instruction]
        inside = self.computations[instruction.callee("calls")]
        return [instruction, *itertools.chain(*map(self.with_fused, inside))]

    def collectives(self) -> list[tuple[str, Instruction]]:
        """Those of one step, each with its kind."""
        return [
            (found[1], each)
            for instruction, times in self.step()
            for each in self.with_fused(instruction) * times
            if (found := _COLLECTIVE.fullmatch(each.opcode))
        ]

    def bytes_moved(self, loop: Instruction | None = None, filled: float = 1) -> float:
        """In one step, if each kernel reads once what it needs of its operands, and writes its results.

        `filled` is the share of the rows' own cache that holds tokens.
        """
        return sum(times * self._bytes_of(kernel, filled) for kernel, times in self.kernels(loop))

    def _read_by_pallas(self, kernel: Instruction, filled: float) -> float:
        operands = [self.named[name] for name in kernel.operands]
        if "flash_attention" in kernel.rest:  # It stops at the last filled slot. A prefix is full.
            return sum(each.nbytes * (filled if self._is_updated(each) else 1) for each in operands)
        if "ragged_product" in kernel.rest:  # Each tile reads one matrix, and every run may start a tile.
            _, rows, matrices = operands
            count, height = matrices.arrays[0][1][0], rows.arrays[0][1][0]
            tiles = -(-height // _RAGGED_TILE) + count - 1
            return tiles * (matrices.nbytes / count + _RAGGED_TILE * rows.nbytes / height)
        raise ValueError(f"It is not known what this kernel reads: {kernel.name} {kernel.rest[:300]}")

    def _is_updated(self, array: Instruction) -> bool:
        """Whether it is one that the step writes to in place."""
        if array.opcode in ("bitcast", "get-tuple-element"):
            return self._is_updated(self.named[array.operands[0]])
        return any(each.opcode in _UPDATES for each in self.with_fused(array))

    def _bytes_of(self, kernel: Instruction, filled: float) -> float:
        if 'custom_call_target="mosaic_gpu' in kernel.rest:
            return kernel.nbytes + self._read_by_pallas(kernel, filled)
        if kernel.opcode == "fusion":
            inside = self.computations[kernel.callee("calls")]
            operands = [each for each in inside if each.opcode == "parameter"]
        else:
            inside, operands = [kernel], [self.named[name] for name in kernel.operands]
        updates = [each for each in inside if each.opcode in _UPDATES]
        kept = sum(each.nbytes - self.named[each.operands[_UPDATES[each.opcode]]].nbytes for each in updates)
        return kernel.nbytes - kept + sum(_bytes_read(operand, inside) for operand in operands)

    def copies(self, elements: int) -> list[Instruction]:
        """What writes a new array of bfloat16 or int8, of at least this size, to main memory in each step.

        Updates in place do not count, and nor do prefetches into on-chip memory, whose layouts say `S(n)`.
        """
        return [
            instruction
            for instruction, _ in self.kernels()
            if not instruction.opcode.endswith("-start")
            and not any(each.opcode in _UPDATES for each in self.with_fused(instruction))
            and any(
                dtype in ("bf16", "s8") and math.prod(shape) >= elements and "S(" not in layout
                for dtype, shape, layout in instruction.arrays
            )
        ]

    def widened(self, weights: Collection[tuple[str, tuple[int, ...]]]) -> list[Instruction]:
        """What holds a matrix of a weight's shape in another dtype: the loop itself, or a kernel."""
        shapes = {shape for _, shape in weights}
        return [
            each
            for each in (self.loop, *(kernel for kernel, _ in self.kernels()))
            if any(shape in shapes and (dtype, shape) not in weights for dtype, shape, _ in each.arrays)
        ]


def _bytes_read(array: Instruction, kernel: list[Instruction]) -> int:
    def by(user: Instruction) -> int:
        if user.operands[0] != array.name:
            return array.nbytes
        if user.opcode == "bitcast":
            return _bytes_read(user, kernel)
        return 0 if user.opcode in _UPDATES else user.nbytes if user.opcode in _READS_A_PART else array.nbytes

    return min(array.nbytes, sum(by(user) for user in kernel if array.name in user.operands))
