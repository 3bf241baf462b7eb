"""A row's text while the row is still being written."""

import bisect
import codecs

from jfsm.decode.results.generation import RUNNING, Generation, token_bytes


class GrowingText:
    """One row's text. It holds back an unfinished character, and what may yet become a stop string."""

    def __init__(self, stop_beginnings: list[bytes]) -> None:
        """`stop_beginnings` must be sorted."""
        self._beginnings = stop_beginnings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._data = bytearray()
        self._tokens_read = self._bytes_given = 0

    def grow(self, so_far: Generation, row: int) -> str:
        length = int(so_far.lengths[row])
        self._data += token_bytes(so_far._vocabulary, so_far.tokens[row, self._tokens_read : length])
        first = max(self._bytes_given, int(so_far._text_start[row]))
        new = bytes(self._data[first:])
        if so_far.finish_reason[row] == RUNNING:
            sure = next((n for n in range(len(new)) if self._may_be_cut(new[n:])), len(new))
        else:
            sure = max(len(new) - int(so_far._cut[row]), 0)
        self._tokens_read, self._bytes_given = length, first + sure
        return self._decoder.decode(new[:sure])

    def _may_be_cut(self, ending: bytes) -> bool:
        index = bisect.bisect_left(self._beginnings, ending)
        return index < len(self._beginnings) and self._beginnings[index].startswith(ending)
