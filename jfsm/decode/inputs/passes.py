"""Plans a call's passes of the model: what is read ahead, in which chunks, with what drafts and slots."""

import numpy as np

from jfsm._errors import Error
from jfsm._tracing import is_traced
from jfsm.decode.engine.programs import read_ahead
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.inputs import tuning
from jfsm.decode.inputs.options import Options
from jfsm.decode.inputs.shapes import MIN_PROMPT_WIDTH, bucket
from jfsm.decode.model import Model, Past, Prompts, cursors_of, optional_members


def with_past(request: Request, past: Past | None) -> Request:
    if past is None:
        return request
    has_unread = request.prompts.mask.sum(axis=1) > past.length
    if not (is_traced(has_unread) or has_unread.all()):
        raise Error(
            "`heal` takes a token from the prompt, which is empty. It cannot take one that the model sampled "
            "from the context, so leave `heal` out."
        )
    return request._replace(prompts=request.prompts.requiring(has_unread), past=past)


def with_shared_prefix(params: Model, request: Request) -> Request:
    """Reads a long prefix that all the prompts share, once."""
    prompts, past = request.prompts, request.past
    if not (prompts.on_host and cursors_of(params)) or optional_members(params).needs_exact_shapes:
        return request
    if past is not None and (past.row != past.row[0]).any():
        return request
    (count, width), lengths = prompts.tokens.shape, np.asarray(prompts.mask).sum(axis=1)
    # Each prompt keeps a token of its own, for its logits.
    starts = np.take_along_axis(
        prompts.tokens, (width - lengths)[:, None] + np.arange(int(lengths.min()) - 1)[None], 1
    )
    shared = int((starts == starts[0]).all(axis=0).cumprod().sum())
    unread = shared - (0 if past is None else int(past.length[0]))
    if not tuning.is_worth_sharing(unread, count):
        return request
    prefix = Prompts(starts[:1, :shared], np.ones((1, shared), bool), np.zeros(1, bool)).widened(width)
    chunks = tuning.chunk_sizes(params, 1, bucket(unread, MIN_PROMPT_WIDTH))
    cache = read_ahead(params, prefix, past and past.take(np.zeros(1, int)), width, chunks, False)
    return request._replace(past=Past(cache, np.zeros(count, np.int32), np.full(count, shared, np.int32)))


def unread_width(params: Model, request: Request, given_width: int) -> int:
    """At least the most tokens that any prompt has left to read. `given_width` is without any context."""
    prompts, past = request.prompts, request.past
    if past is None:
        return prompts.tokens.shape[1]
    if not prompts.on_host:
        return given_width + 2  # A context's cache lacks up to two tokens.
    return bucket(int((prompts.mask.sum(axis=1) - past.length).max()), MIN_PROMPT_WIDTH)


def plan(params: Model, request: Request, sizes: Sizes, options: Options, unread: int) -> Sizes:
    count, copies = len(request.prompts.tokens), sizes.samples or 1
    has_cursors = cursors_of(params) is not None
    sizes = sizes._replace(keep_cache=has_cursors and options.keep_context)
    if options.batch_size is not None and (options.batch_size < count * copies or request.real is not None):
        slots = min(options.batch_size, count * copies)
        prompts = -(-slots // copies)
        sizes = sizes._replace(
            slots=slots, staged=tuning.staged_prompts(prompts, unread) if has_cursors else prompts
        )
    rows = sizes.slots or count * copies
    sizes = sizes._replace(drafting=tuning.drafting(params, rows, options.draft_tokens, sizes.capacity))
    return with_chunks(params, request, sizes, unread)


def with_chunks(params: Model, request: Request, sizes: Sizes, unread: int) -> Sizes:
    """And with the stages of its cache."""
    if cursors_of(params) is None:
        return sizes
    chunks = tuning.chunk_sizes(params, sizes.staged or len(request.prompts.tokens), unread)
    # The width of traced prompts is not rounded up, so chunks would save nothing.
    saves = chunks[-1] < unread and (request.prompts.on_host or sizes.slots is not None)
    rows, width = (
        sizes.slots or len(request.prompts.tokens) * (sizes.samples or 1),
        request.prompts.tokens.shape[1],
    )
    sizes = sizes._replace(stages=tuning.stages(params, rows, width, sizes.cache_length(request.prompts)))
    return sizes._replace(chunks=chunks) if saves or request.past is not None or sizes.keep_cache else sizes
