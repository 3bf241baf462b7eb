"""A generated row as the answer that a task reads."""

from collections.abc import Callable, Sequence
from typing import Any

from jfsm.decode.model import Model


def free_text(
    params: Model, tokenizer: Any, last: int | None, ids: list[int], text: str, marker: str | int | None
) -> str:
    """A free row's text as `hf` decodes it, which may drop a first space.

    Args:
        last: The prompt's last token, or None if healing is off.
        text: The row's `Generation.text`.
        marker: If it is an id, only what follows its last use is the answer.
    """
    if isinstance(marker, int) and marker in ids:
        answer = ids[len(ids) - ids[::-1].index(marker) :]
        return tokenizer.decode(answer, skip_special_tokens=True).lstrip()
    tokens = params.vocabulary.tokens
    spelled, again = b"".join(tokens[id_] or b"" for id_ in ids), None if last is None else tokens[last]
    if (
        again
        and spelled.startswith(again)
        and spelled[len(again) :].decode(errors="replace").startswith(text)
    ):
        return text  # The row was healed, so its ids begin inside the prompt.
    return tokenizer.decode(ids, skip_special_tokens=True)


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
