"""A call's prompts, joined to the context that they follow."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jfsm._tracing import arrays_for
from jfsm.decode.inputs.contexts import after, read_context
from jfsm.decode.inputs.options import Options, Prompt
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.model import Model, Past, Prompts
from jfsm.decode.results.context import Context


class Given(NamedTuple):
    prompts: Prompts  # with their context's tokens before them
    single: bool
    width: int  # without the context
    unread: Int[Array | np.ndarray, "prompts"]  # the tokens at each one's end that no cache holds
    context: Context | None = None
    past: Past | None = None
    context_lengths: Int[Array | np.ndarray, "prompts"] | None = None
    taken: Int[Array | np.ndarray, "prompts"] | None = None  # what healing took from `prompts`, if anything

    def take(self, rows: Int[np.ndarray, "rows"]) -> "Given":
        each = {name: getattr(self, name) for name in ("unread", "context_lengths", "taken")}
        each = {name: value[rows] for name, value in each.items() if value is not None}
        return self._replace(prompts=self.prompts.take(rows), past=self.past and self.past.take(rows), **each)


def read_given(
    params: Model, prompt: Prompt, options: Options, max_tokens: int | None, may_be_empty: bool = False
) -> Given:
    """Without `max_tokens` nothing is to be generated, and a context gives only its tokens."""
    uses_cache = max_tokens is not None
    context = None if options.context is None else read_context(params, options.context, uses_cache)
    prompts, single = read_prompts(
        params, prompt, options.prompt_mask, options.chat_options, context, may_be_empty
    )
    (count, width), own = prompts.tokens.shape, prompts.mask.sum(axis=1, dtype=np.int32)
    if context is None:
        return Given(prompts, single, width, own)
    prompts, past = after(params, context, prompts, max_tokens or 0)
    xp, row = arrays_for((prompts, context._unread)), np.arange(count) % len(context.lengths)
    unread, lengths = (xp.asarray(field)[row] for field in (context._unread, context.lengths))
    return Given(prompts, single, width, own + unread, context, past, lengths)
