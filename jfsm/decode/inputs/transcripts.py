"""Lays the turns of episodes end to end, on the host, or under `jit` if the turns are traced.

If a turn's prompt begins with the previous turn's prompt and completion, the model reads both turns in one
pass. Any other turn begins a new pass, as when a template has dropped earlier thinking. An episode's
transcript is its passes, one after another.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm._sizes import round_up
from jfsm._tracing import arrays_for, is_traced
from jfsm.decode.engine.episodes import Passes, Places
from jfsm.decode.engine.measuring import Completions
from jfsm.decode.prompts import Prompts

_MIN_WIDTH = 16


class Transcripts(NamedTuple):
    tokens: Int[Array | np.ndarray, "episodes width"]
    lengths: Int[Array | np.ndarray, "episodes"]
    is_written: Bool[Array | np.ndarray, "episodes width"]
    turn: Int[Array | np.ndarray, "episodes width"]  # among all the turns
    column: Int[Array | np.ndarray, "episodes width"]  # in that turn's completion


class TurnLayout:
    """Works out which turns share a pass.

    The turns must be sorted by episode, and then by time. In each episode, those that are not `present` come
    last.
    """

    def __init__(
        self,
        prompts: Prompts,
        completions: Completions,
        present: Bool[Array | np.ndarray, "turns"],
        counts: Int[np.ndarray, "episodes"],
    ) -> None:
        self.is_traced = is_traced((prompts.tokens, prompts.mask, completions, present))
        xp = self._xp = arrays_for((prompts.tokens, prompts.mask, completions, present))
        self._counts, self._firsts = counts, counts.cumsum() - counts
        self._starts = xp.where(present, prompts.mask.sum(axis=1, dtype=np.int32), 0)
        self._sizes = xp.where(present, self._starts + completions.lengths, 0)
        both = xp.hstack([prompts.tokens, completions.tokens])
        self._whole = _windows(both, prompts.tokens.shape[1] - self._starts, both.shape[1])

        whole, earlier = self._whole, xp.roll(self._sizes, 1)
        agrees = (whole == xp.roll(whole, 1, axis=0)) | (np.arange(whole.shape[1])[None] >= earlier[:, None])
        is_first = np.isin(np.arange(len(whole)), self._firsts)
        goes_on = present & ~is_first & (self._starts >= earlier) & agrees.all(axis=1)
        self._opens, self._closes = present & ~goes_on, present & ~xp.roll(goes_on, -1)

    def transcripts(self) -> Transcripts:
        xp, closed = self._xp, self._sizes * self._closes
        offsets = closed.cumsum() - closed  # of each turn's pass, with all the episodes end to end
        lengths = self._by_episode(closed)
        most = int(self._counts.max() * self._whole.shape[1] if self.is_traced else lengths.max())
        columns = np.arange(most if self.is_traced else round_up(most, _MIN_WIDTH), dtype=np.int32)[None]
        places, is_real = offsets[self._firsts][:, None] + columns, columns < lengths[:, None]
        turn = xp.where(is_real, xp.searchsorted(offsets + self._sizes, places, side="right"), 0)
        places = xp.where(is_real, places - offsets[turn], 0)
        is_written = is_real & (places >= self._starts[turn])
        tokens = xp.where(is_real, self._whole[turn, places], 0)
        return Transcripts(tokens, lengths, is_written, turn, (places - self._starts[turn]) * is_written)

    def passes(self, keeps_prompts: bool, is_exact: bool) -> tuple[Passes, Places]:
        """Returns the passes, and where each turn lies in them.

        On the host, all the passes run in one round. Under `jit` their number is unknown, so round n has the
        nth pass of each episode that has one.

        Args:
            keeps_prompts: Whether each pass's first prompt is kept separate, so that other passes can share
                it.
            is_exact: Whether the shapes must not be rounded up.
        """
        xp, episodes = self._xp, len(self._counts)
        own = (self._opens.cumsum() - 1).clip(0)  # each turn's pass
        if self.is_traced:
            first, rounds = (self._opens.cumsum() - self._opens)[self._firsts], np.arange(self._counts.max())
            wanted, exists = (
                first[None] + rounds[:, None],
                rounds[:, None] < self._by_episode(self._opens)[None],
            )
            row = np.arange(episodes).repeat(self._counts)
            round_ = own - first[row]
        else:
            count = self._opens.sum()
            rows = episodes if count <= episodes else count if is_exact else round_up(count, per_doubling=4)
            wanted, exists = np.arange(rows)[None], np.arange(rows)[None] < count
            row, round_ = own, np.zeros_like(own)
        opening, closing = (
            xp.searchsorted(marks.cumsum(), wanted * exists, side="right").clip(max=len(own) - 1)
            for marks in (self._opens, self._closes)
        )
        # A later pass's separate prompt is cut to the longest first prompt. Otherwise both the prompts and
        # the rest would be padded to the later pass's length.
        most = int(self._starts[self._firsts].max()) if keeps_prompts else 1
        split, width = self._starts[opening].clip(1, max(most, 1)), round_up(most, per_doubling=2)
        lengths = (self._sizes[closing] - split) * exists
        longest = self._whole.shape[1] - 1 if self.is_traced else max(lengths.max(), 1)
        room = longest if self.is_traced or is_exact else round_up(longest, _MIN_WIDTH, per_doubling=8)
        mask = np.arange(width, 0, -1)[None, None] <= split[..., None]
        tokens = _windows(self._whole[closing], split - width, width) * mask
        rest = Completions(_windows(self._whole[closing], split, room), lengths.astype(np.int32))
        places = Places(round_, row, self._starts - split[round_.clip(0), row])
        return Passes(Prompts(tokens, mask, np.zeros(split.shape, bool)), rest), places

    def _by_episode(self, values: Any) -> Int[Array | np.ndarray, "episodes"]:
        totals = values.cumsum(dtype=np.int32)
        return totals[self._firsts + self._counts - 1] - (totals - values)[self._firsts]


def _windows(
    rows: Int[Array | np.ndarray, "*batch given"], firsts: Int[Array | np.ndarray, "*batch"], width: int
) -> Int[Array | np.ndarray, "*batch width"]:
    """`width` tokens of each row. Places outside the row hold its nearest token."""
    places = firsts[..., None] + np.arange(width, dtype=np.int32).reshape(*[1] * firsts.ndim, -1)
    return arrays_for((rows, firsts)).take_along_axis(rows, places.clip(0, rows.shape[-1] - 1), axis=-1)
