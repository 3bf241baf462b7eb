"""Prompts as rows of ids."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int

from jfsm._tracing import arrays_for


class Prompts(NamedTuple):
    """NumPy arrays when the prompts are known on the host, and traced arrays when they are not."""

    tokens: Int[Array | np.ndarray, "batch width"]  # padded on the left with 0
    mask: Bool[Array | np.ndarray, "batch width"]
    invalid: Bool[Array | np.ndarray, "batch"]  # marks rows whose bad input could not raise, being traced

    @property
    def on_host(self) -> bool:
        return isinstance(self.tokens, np.ndarray)

    def requiring(self, *conditions: Bool[ArrayLike, "..."]) -> "Prompts":
        """Marks the prompts for which a condition is false as invalid. A condition may be a scalar."""
        invalid: Any = self.invalid
        for holds in conditions:
            invalid = invalid | arrays_for(holds).logical_not(holds)
        return self._replace(invalid=invalid)

    def widened(self, width: int) -> "Prompts":
        if width == self.tokens.shape[1]:
            return self
        xp, padding = arrays_for(self.tokens), ((0, 0), (width - self.tokens.shape[1], 0))
        return Prompts(xp.pad(self.tokens, padding), xp.pad(self.mask, padding), self.invalid)

    def where(self, chosen: Bool[Array | np.ndarray, "batch"], others: "Prompts") -> "Prompts":
        """These prompts in the chosen rows, and `others` in the rest."""
        width = max(self.tokens.shape[1], others.tokens.shape[1])
        xp = arrays_for((chosen, self.tokens, others.tokens))
        pairs = zip(self.widened(width)[:2], others.widened(width)[:2], strict=True)
        tokens, mask = (xp.where(chosen[:, None], *pair) for pair in pairs)
        return Prompts(tokens, mask, self.invalid)

    def without_last(self, rows: Bool[Array | np.ndarray, "batch"]) -> "Prompts":
        """With the last token of these rows taken away."""
        shorter = Prompts(self.tokens[:, :-1], self.mask[:, :-1], self.invalid)
        return shorter.where(rows, self)

    def take(self, rows: Int[Array | np.ndarray, "rows"]) -> "Prompts":
        return Prompts(self.tokens[rows], self.mask[rows], self.invalid[rows])

    def trimmed(self) -> "Prompts":
        """Removes the padding that all the rows have. The prompts must be on the host."""
        width = self.mask.sum(axis=1).max()
        return Prompts(self.tokens[:, -width:], self.mask[:, -width:], self.invalid)
