"""A generated row as the answer that a task reads."""

from collections.abc import Callable, Sequence
from typing import Any


def free_text(tokenizer: Any, ids: list[int], healed_text: str | None, marker: str | int | None) -> str:
    """A free row's text as `hf` decodes it, which may drop a first space.

    Args:
        healed_text: `Generation.text` if the row was healed, since its ids then begin inside the prompt.
        marker: If it is an id, only what follows its last use is the answer.
    """
    if isinstance(marker, int) and marker in ids:
        answer = ids[len(ids) - ids[::-1].index(marker) :]
        return tokenizer.decode(answer, skip_special_tokens=True).lstrip()
    return tokenizer.decode(ids, skip_special_tokens=True) if healed_text is None else healed_text


def before_stop(
    text: str, stops: Sequence[str], table: Any, encode: Callable[[list[str]], list[list[int]]]
) -> str:
    """Cuts a constrained text at the first stop string that completes a match of the `TokenFSM`.

    Any other is inside the answer, as a line break is in JSON, or the "." in "3.14".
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
