"""The reader behind `h100_check.py` and `tpu_check.py`, on a program small enough to count by hand."""

from scripts.bench.hlo import Program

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
