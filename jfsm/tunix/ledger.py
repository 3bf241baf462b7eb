"""Records the prompt and the constraint of each recent row, because tunix gives a learner only its ids."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from jfsm._errors import Error, UnsupportedError
from jfsm.decode.inputs.options import Constraint

# A model may sample its tokenizer's pad token, which a learner would then mistake for padding.
PAD_ID = -1

Row: TypeAlias = Int[np.ndarray, "_length"]


class Conditions(NamedTuple):
    prompt: tuple[int, ...]  # before healing
    fsm: Constraint
    max_tokens: int

    def has_masks_of(self, other: "Conditions") -> bool:
        return self.prompt == other.prompt and (self.fsm is other.fsm or self.fsm == other.fsm)


class Ledger:
    """The rows of the last two steps. A rollout on its own devices may be one step ahead of the trainer."""

    def __init__(self) -> None:
        self._step, self._calls = 0, 0
        self._constraints: dict[str, Constraint] = {}
        # Keyed by a row's ids and then its `max_tokens`. None marks ids sampled under different masks.
        self._rows: list[dict[tuple[bytes, bytes], dict[int, Conditions | None]]] = [{}, {}]

    def begin_call(self, step: int) -> int:
        """Starts a call of the rollout, and returns the number of earlier calls in this step."""
        if step != self._step:
            self._step, self._calls, self._constraints, self._rows = step, 0, {}, [{}, self._rows[0]]
        self._calls += 1
        return self._calls - 1

    def constraint(self, text: str, choose: Callable[[str], Constraint]) -> Constraint:
        """Returns a prompt's constraint. `choose` runs once in a step, so all the prompt's rows share it."""
        if text not in self._constraints:
            self._constraints[text] = choose(text)
        return self._constraints[text]

    def add(self, prompt: Row, completion: Row, conditions: Conditions) -> None:
        known = self._rows[0].setdefault(_key(prompt, completion), {})
        earlier = known.setdefault(conditions.max_tokens, conditions)
        if earlier is not None and not earlier.has_masks_of(conditions):
            known[conditions.max_tokens] = None

    def find(self, prompts: Any, completions: Any) -> list[Conditions]:
        """Returns what each row was sampled under. The rows must be padded with `PAD_ID`."""
        found = []
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            key = _key(prompt, completion)
            known = next((rows[key] for rows in self._rows if key in rows), None)
            if known is None:
                raise UnsupportedError(
                    f"Row {row} is not one that the Rollout has sampled in its last two steps, so its masks "
                    f"are unknown. Give its prompt and completion ids unchanged, padded with {PAD_ID}. Rows "
                    "of several turns, as tunix's agentic learners make, are not supported: use "
                    "`jfsm.score_turns` in a loop of your own."
                )
            # Training and evaluation may sample the same ids, and each pads them to its own limit.
            conditions = known.get(len(completion), next(iter(known.values())))
            if conditions is None:
                raise Error(
                    f"The ids of row {row} were sampled twice in one step under different masks, as after "
                    "two prompts that differ only in a last space. Make those alike, or pass `heal=False`."
                )
            found.append(conditions)
        return found


def _key(*rows: Row) -> Any:
    return tuple(row[row != PAD_ID].astype(np.int32).tobytes() for row in rows)
