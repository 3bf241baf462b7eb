"""`prefill`: reads text once, for many calls to go on from."""

from collections.abc import Mapping

from jfsm._errors import LimitError, raised_by
from jfsm._values import read_count
from jfsm.decode.engine.programs import read_ahead
from jfsm.decode.engine.request import Sizes
from jfsm.decode.inputs.contexts import context_of
from jfsm.decode.inputs.memory import check_memory
from jfsm.decode.inputs.options import Prompt, PromptMask
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.inputs.shapes import MIN_PROMPT_WIDTH, bucket
from jfsm.decode.inputs.tuning import chunk_sizes
from jfsm.decode.model import Model, cursors_of, optional_members
from jfsm.decode.results.context import Context


def prefill(
    params: Model,
    prompt: Prompt,
    *,
    max_len: int,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
) -> Context:
    """Reads prompts into a `Context`, which later calls take as `context=`.

    Args:
        params: The model.
        prompt: As in `generate`. The context has a row for each.
        max_len: The most tokens that a row will ever hold: these, and all later prompts and `max_tokens`.
        prompt_mask: As in `generate`.
        chat_options: As in `generate`.

    Example:
        >>> context = jfsm.prefill(params, "The Moon is 384,400 km away.", max_len=64)
        >>> questions, answer = [" Is it far?", " Is it near?"], jfsm.choice([" Yes", " No"])
        >>> jfsm.generate(params, answer, questions, context=context, max_tokens=4).matched.tolist()
        [True, True]
    """
    with raised_by("prefill"):
        max_len = read_count("max_len", max_len)
        prompts, _ = read_prompts(params, prompt, prompt_mask, chat_options)
        count, width = prompts.tokens.shape
        if max_len > (most := optional_members(params).context_length or max_len):
            raise LimitError(f"max_len={max_len} is past the model's context_length of {most}.")
        if width > max_len:
            raise LimitError(f"The prompt's {width} tokens are past max_len={max_len}.")
        if prompts.on_host:
            prompts, width = prompts.widened(max_len), min(bucket(width, MIN_PROMPT_WIDTH), max_len)
        cache = None
        if cursors_of(params) is not None:
            chunks = chunk_sizes(params, count, width)
            check_memory(params, prompts, Sizes(0, chunks=chunks, max_len=max_len), "Lower `max_len`.")
            shorter = prompts.without_last(prompts.mask.sum(axis=1) > 1)  # See `Context._unread`.
            cache = read_ahead(params, shorter, None, max_len, chunks, True)
        return context_of(params, prompts, None, cache, max_len, grows=False)
