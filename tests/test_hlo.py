"""The reader behind `h100_check.py` and `tpu_check.py`, on a program small enough to count by hand."""

import textwrap

import pytest

from scripts.bench.hlo import Program
from scripts.bench.thunks import launches

TEXT = """
%sliced (cache: bf16[64,8], query: bf16[8]) -> f32[16] {
  %cache = bf16[64,8]{1,0} parameter(0)
  %query = bf16[8]{0} parameter(1)
  %prefix = bf16[16,8]{1,0} slice(%cache), slice={[0:16], [0:8]}
  ROOT %scores = f32[16]{0} dot(%prefix, %query)
}

%body (state: (bf16[64,8], bf16[8])) -> (bf16[64,8], bf16[8]) {
  %state = (bf16[64,8]{1,0}, bf16[8]{0}) parameter(0)
  %keys = bf16[64,8]{1,0} get-tuple-element(%state), index=0
  %token = bf16[8]{0} get-tuple-element(%state), index=1
  %written = bf16[64,8]{1,0} dynamic-update-slice(%keys, %token)
  %product = f32[16]{0} fusion(%written, %token), calls=%sliced, metadata={op_name="a/pass/dot_general"}
FAULT
  ROOT %next = (bf16[64,8]{1,0}, bf16[8]{0}) tuple(%written, %token)
}

ENTRY %main (start: (bf16[64,8], bf16[8])) -> (bf16[64,8], bf16[8]) {
  %start = (bf16[64,8]{1,0}, bf16[8]{0}) parameter(0)
  ROOT %loop = (bf16[64,8]{1,0}, bf16[8]{0}) while(%start), condition=%test, body=%body
}
"""
WEIGHTS = {("bf16", (64, 8))}


def test_slices_and_updates_move_only_their_own_bytes():
    program = Program(TEXT)
    assert [kernel.name for kernel, _ in program.kernels()] == ["written", "product"]
    assert program.bytes_moved(program.loop) == (16 + 16) + (16 * 16 + 16 + 64)
    assert not program.copies(512) + program.widened(WEIGHTS)


def test_copies_are_found_in_either_width():
    faults = "  %copied = bf16[8,64]{1,0} transpose(%keys)\n  %wide = f32[64,8]{1,0} convert(%keys)"
    program = Program(TEXT.replace("FAULT", faults))
    assert [each.name for each in program.copies(512)] == ["copied"]
    assert [each.name for each in program.widened(WEIGHTS)] == ["wide"]


def test_a_branch_counts_as_its_last_way():
    branch = "  %chosen = f32[16]{0} conditional(%token, %keys), branch_computations={%other, %sliced}"
    names = [kernel.name for kernel, _ in Program(TEXT.replace("FAULT", branch)).kernels()]
    assert names == ["written", "product", "prefix", "scores"]


def test_an_attention_kernel_reads_only_the_filled_part_of_the_cache_that_the_step_writes():
    kernel = (
        '  %attended = bf16[8]{0} custom-call(%token, %written, %keys), custom_call_target="mosaic_gpu_v2", '
        'metadata={op_name="a/pass/NAME"}'
    )
    program = Program(TEXT.replace("FAULT", kernel.replace("NAME", "flash_attention_sm90")))
    assert program.bytes_moved(filled=0.25) - Program(TEXT).bytes_moved() == 16 + 16 + 256 + 1024
    with pytest.raises(ValueError, match="not known what this kernel reads"):
        Program(TEXT.replace("FAULT", kernel))


THUNKS = """
001: kCopy  [source | next=002 (1)] kCopy
002: kWhile [prev=001 (1) | sink]
condition:
    003: kCustomKernel [source | sink] kernel=test, profile_annotation=test.1, shmem_bytes=0
  body:
    000: kCommandBuffer [source | sink]
        004: kCustomKernel [source | sink] kernel=product, profile_annotation=product.2, shmem_bytes=0
    005: kConditional [source | sink]
        006: kCopy [source | sink] kCopy
007: kCopy  [source | sink] kCopy
"""


def test_thunks_give_what_the_host_does_in_each_step():
    assert launches(THUNKS, {"product.2"}) == (1, 2, 2)
    assert launches(
        "000: kCommandBuffer [source | sink]" + textwrap.indent(THUNKS, "    "), {"product.2"}
    ) == (0, 0, 0)
