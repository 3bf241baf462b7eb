"""`generate`, the two functions that give its results as they come, and `prefill`."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, Unpack

import jax
import numpy as np
from tqdm.auto import tqdm

from jfsm._errors import Error, LimitError, raised_by
from jfsm._progress import quietly, showing
from jfsm._tracing import is_traced
from jfsm._trees import Tree
from jfsm._values import read_count
from jfsm.decode.engine.driver import read_ahead
from jfsm.decode.engine.reading import Level, Past
from jfsm.decode.inputs import memory, tuning
from jfsm.decode.inputs.call import Call, read_call
from jfsm.decode.inputs.contexts import context_of, with_chats
from jfsm.decode.inputs.options import Constraints, GenerateOptions, PrefillOptions, Prompt, public
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.model import Model, adapt
from jfsm.decode.results.context import Context
from jfsm.decode.results.generation import RUNNING, Generation
from jfsm.decode.results.growing_text import GrowingText
from jfsm.decode.results.unpad import result_shape
from jfsm.decode.running import results, rows_so_far, windows
from jfsm.matchers import stop_beginnings

_BATCH_SIZE = 16
_PASSES_BETWEEN_BATCHES = 8


@public()
def generate(
    params: Model, fsm: Constraints, prompt: Prompt, **options: Unpack[GenerateOptions]
) -> Generation:
    """Continues the prompts under a constraint, in one compiled loop.

    Args:
        params: A model from `load` or `bind`, or any `Model`.
        fsm: A constraint, a `TokenFSM`, `None` for free text, or a list with one of those for each prompt.
        prompt: A string, chat messages, token ids, a tokenizer's output, or any sequence of those.
        max_tokens: The most tokens that a row may sample: one number, or one for each prompt. By default 256,
            but in an eager call a row with a constraint goes on until it ends, for up to 4,096.
        stop_at: Strings that end a row when the generated text first holds one, or a list of them for
            each prompt.
        include_stop: Whether `.text` keeps the stop string. By default it does.
        prompt_mask: With ids, which of them are real. Padding may be on either side.
        chat_options: Arguments for the chat template, such as `tools` or `enable_thinking`: one dict, or
            one for each prompt.
        key: One random key, or one for each row. Without it, decoding is greedy.
        temperature: 1 by default when there is a key. 0 is greedy. This and the next three are one value,
            or one for each prompt.
        top_k: Keeps the k likeliest allowed tokens, and any that tie with the last.
        top_p: Then keeps the fewest likeliest tokens that hold this share of the probability, and any ties.
        min_p: Then keeps the tokens that are at least this fraction as likely as the likeliest.
        processors: Change the logits in order, before the mask. See `jfsm.processors`.
        top_logprobs: Also reports this many of the likeliest tokens at each place.
        num_samples: Adds an axis of this many samples after the batch axis. Each prompt is read once.
        close_in_budget: Masks every token after which no match fits in `max_tokens`.
        think_until: A string, or a special token's name or id. Rows write freely up to this marker, and
            `fsm` and `stop_at` apply after it.
        think_tokens: Forces the marker after this many tokens. They count towards `max_tokens`.
        heal: Takes the prompt's last token back and has the row spell it again, so that a token may span the
            boundary. `.text` is still what follows the prompt as given. By default only the rows that need
            it are healed, such as those whose prompt ends in a space before a word.
        draft_tokens: How many guessed tokens a pass of the model checks. It changes the time, and not the
            result. 0 is none, and by default jfsm chooses by the model, the batch and the device.
        draft_model: A smaller model with the same vocabulary, which guesses under the same mask and with the
            same random numbers. It too changes the time, and not the result.
        batch_size: Runs at most this many rows at once. A finished row's place goes to the next.
        context: What the prompts follow, from `prefill` or `keep_context`: one row for all, or one for each.
        keep_context: Whether `.context` is to hold each row's prompt and tokens, for a later call.

    Example:
        >>> out = jfsm.generate(params, jfsm.regex("[0-9]{4}"), ["Born in ", "Died in "], max_tokens=8)
        >>> [len(text) for text in out.text], out.matched.tolist()
        ([4, 4], [True, True])
    """
    call = read_call(params, fsm, prompt, options)
    each = windows(call)
    parts = [[*rows_so_far(call, prompts, len(each[0]))][-1] for prompts in each]
    return results(call, call.given.single)(parts, np.arange(call.size))


class Stream(Iterator[Any]):
    """Pieces of text that add up to the `.text` of `generate`: strings, or lists of them for a batch.

    Attributes:
        generation: The `Generation`, once the stream has been read to its end. None before that.
    """

    def __init__(self, call: Call, chunk_tokens: int) -> None:
        self.generation: Generation | None = None
        self._pieces = _as_asked("stream", self._read(call, chunk_tokens))

    def __next__(self) -> Any:
        return next(self._pieces)

    def _read(self, call: Call, chunk_tokens: int) -> Iterator[Any]:
        stops, samples, prompts = call.given.stops, call.options.get("num_samples"), np.arange(call.size)
        cut = [() if call.options.get("include_stop", True) else own for own in stops.lists]
        beginnings = [sorted(stop_beginnings(own, call.model.vocabulary)) for own in cut]
        texts = [GrowingText(beginnings[own]) for own in stops.chosen.repeat(samples or 1)]
        shape = result_shape(call.size, call.given.single, samples)
        for so_far in rows_so_far(call, prompts, call.size, chunk_tokens):
            if any(pieces := [text.grow(so_far, row) for row, text in enumerate(texts)]):
                yield np.array(pieces, object).reshape(shape).tolist()
        self.generation = results(call, call.given.single)([so_far], prompts)


@public()
def stream(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    chunk_tokens: int = 4,
    **options: Unpack[GenerateOptions],
) -> Stream:
    """As `generate`, with the same options and tokens, but yields the text as it comes.

    A piece never ends in half a character, or in text that a stop string later removes.

    Args:
        chunk_tokens: The most passes of the model between two pieces. Each writes at least one token.

    Example:
        >>> pieces = jfsm.stream(params, jfsm.regex("[0-9]{6}"), "Pi is 3.", max_tokens=8, chunk_tokens=2)
        >>> "".join(pieces) == pieces.generation.text
        True
    """
    chunk_tokens = read_count("chunk_tokens", chunk_tokens)
    return Stream(_eager(read_call(params, fsm, prompt, options)), chunk_tokens)


@public()
def generate_batches(
    params: Model,
    fsm: Constraints,
    prompts: Prompt,
    *,
    progress: bool = True,
    **options: Unpack[GenerateOptions],
) -> Iterator[Generation]:
    """As `generate` over many prompts, but yields a `Generation` for each batch of them, in order.

    A finished row's place goes to the next prompt, so no batch waits for its longest row. All the input is
    checked before the first batch. An interrupt takes effect within a few passes of the model.

    Args:
        batch_size: How many prompts run at once, each with all its samples, and how many a result holds.
            16 by default.
        progress: Whether to show a progress bar.

    Example:
        >>> year, prompts = jfsm.regex("[0-9]{4}"), ["Born in ", "Died in ", "Built in "]
        >>> batches = jfsm.generate_batches(params, year, prompts, batch_size=2, progress=False)
        >>> [len(batch.text) for batch in batches]
        [2, 1]
    """
    batch_size = options.get("batch_size") or _BATCH_SIZE
    options["batch_size"] = batch_size * (options.get("num_samples") or 1)
    with contextlib.nullcontext() if progress else quietly():
        call = _eager(read_call(params, fsm, prompts, options))
    return _as_asked("generate_batches", _batches(call, batch_size, progress), progress)


def _batches(call: Call, batch_size: int, progress: bool) -> Iterator[Generation]:
    copies, each, shaped = call.copies, windows(call, batch_size), results(call, False)
    with tqdm(total=call.size, unit="prompt", **({} if progress else {"disable": True})) as bar:
        for prompts in each:
            first = 0
            for so_far in rows_so_far(call, prompts, len(each[0]), _PASSES_BETWEEN_BATCHES, copies):
                is_done = (so_far.finish_reason != RUNNING).reshape(-1, copies).all(axis=1)
                bar.update(prompts[0] + is_done.sum() - bar.n)
                if call.options.get("keep_context"):  # The window is then one batch.
                    continue
                while first < len(prompts) and is_done[first : first + batch_size].all():
                    rows = operator.itemgetter(slice(first * copies, (first + batch_size) * copies))
                    yield shaped([jax.tree.map(rows, so_far)], prompts[first : first + batch_size])
                    first += batch_size
            if call.options.get("keep_context"):
                yield shaped([so_far], prompts)


def _eager(call: Call) -> Call:
    if call.given.is_traced:
        raise Error("It returns to the host between chunks, so it cannot be traced. Use `generate`.")
    return call


def _as_asked(name: str, items: Iterator[Tree], progress: bool = True) -> Iterator[Tree]:
    """Works out each item as a public function would."""
    while True:
        with raised_by(name), showing() if progress else quietly():
            item = next(items, None)
        if item is None:
            return
        yield item


@public()
def prefill(params: Model, prompt: Prompt, *, max_len: int, **options: Unpack[PrefillOptions]) -> Context:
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
    model, max_len, cache = adapt(params), read_count("max_len", max_len), None
    prompts, _, chats, _ = read_prompts(model, prompt, options)
    if max_len > (most := model.kind.context_length or max_len):
        raise LimitError(f"max_len={max_len} is past the model's context_length of {most}.")
    if (width := prompts.tokens.shape[1]) > max_len:
        raise LimitError(f"The prompt's {width} tokens are past max_len={max_len}.")
    if model.has_cursors:
        each = np.arange(count := len(prompts.tokens))
        if (
            not is_traced((model, prompts))
            and memory.cache_bytes(model, [(count, max_len)]) > memory.device_bytes()
        ):
            raise LimitError(
                f"{count:,} rows of {max_len:,} tokens do not fit on the devices. Lower `max_len`."
            )
        tokens, mask, _ = prompts.without_last(prompts.mask.sum(axis=1) > 1)  # See `Context._unread`.
        chunk = tuning.chunk(model, count, width)
        cache = read_ahead(
            model, Level(tokens, mask.sum(axis=1, dtype=np.int32), each, Past(None, each), max_len, chunk)
        )
    prompts = prompts.widened(max_len) if prompts.on_host else prompts
    return with_chats(context_of(model, prompts, None, cache, max_len, False), chats, None)
