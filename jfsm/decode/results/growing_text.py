"""A row's text while the row is still being written."""

import codecs

from jfsm.decode.results.generation import RUNNING, Generation, token_bytes


class GrowingText:
    """One row's text. It holds back an unfinished character, and what may yet become a stop string."""

    def __init__(self, removed_stops: tuple[bytes, ...]) -> None:
        self._stops = removed_stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = b""
        self._tokens_read = 0

    def grow(self, so_far: Generation, row: int) -> str:
        first, length = max(self._tokens_read, int(so_far._thought[row])), int(so_far.lengths[row])
        data = self._held + token_bytes(so_far._vocabulary, so_far.tokens[row, first:length])
        if so_far.finish_reason[row] == RUNNING:
            sure = len(data) - self._unsure(data)
            self._held = data[sure:]
        else:
            sure = max(len(data) - int(so_far._cut[row]), 0)
            self._held = b""
        self._tokens_read = length
        return self._decoder.decode(data[:sure])

    def _unsure(self, data: bytes) -> int:
        """The length of the longest ending that a stop string begins with."""
        return max(
            (n for stop in self._stops for n in range(len(stop)) if data.endswith(stop[:n])), default=0
        )
