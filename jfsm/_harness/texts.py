"""Converts a generated row to the answer that a task reads."""

from collections.abc import Callable, Sequence
from typing import Any


def free_text(tokenizer: Any, ids: list[int], healed_text: str | None, marker: str | int | None) -> str:
    """Decodes an unconstrained row as the `hf` back end does, which may drop a leading space.

    Args:
        healed_text: The row's `Generation.text` if it was healed, because its ids then begin inside the
            prompt.
        marker: The end of the thinking. If it is an id, the answer is what follows its last occurrence.
    """
    if isinstance(marker, int) and marker in ids:
        answer = ids[len(ids) - ids[::-1].index(marker) :]
        return tokenizer.decode(answer, skip_special_tokens=True).lstrip()
    return tokenizer.decode(ids, skip_special_tokens=True) if healed_text is None else healed_text


def before_stop(
    text: str, stops: Sequence[str], table: Any, encode: Callable[[list[str]], list[list[int]]]
) -> str:
    """Cuts a constrained text at the first stop string that completes a match of the `TokenFSM`.

    An earlier stop string is part of the answer, like a line break in JSON or the "." in "3.14".
    """
    state, done = table.init(1), 0
    for end in range(1, len(text) + 1):
        if sizes := [len(stop) for stop in stops if text.endswith(stop, 0, end)]:
            for token in encode([text[done:end]])[0]:
                state = table.advance(state, [token])
            if table.accepting(state)[0]:
                return text[: end - max(sizes)]
            done = end
    return text
