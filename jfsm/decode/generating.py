"""`generate`, its streaming forms `stream` and `generate_batches`, and `prefill`."""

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
    """Continues one or more prompts under a constraint, in one compiled loop.

    Each generated sequence is called a row, and a call outside `jax.jit` is called eager. An eager call that
    takes over two seconds shows a progress bar, which `TQDM_DISABLE=1` hides, and Ctrl-C interrupts it. The
    notes after the example give the rules for each topic.

    Args:
        params: A model from `load` or `bind`, or any `Model`.
        fsm: A constraint, a compiled `TokenFSM`, `None` for free text, or a list with one of these for each
            prompt.
        prompt: A string, a list of chat messages, token ids, a tokenizer's output, or a sequence of any one
            of these for a batch.
        prompt_mask: For padded token ids, which of them are real. The padding may be on either side, and jfsm
            never guesses it from an id.
        chat_options: Arguments for the chat template, such as `tools` or `enable_thinking`. Give one dict, or
            one for each prompt.
        heal: Whether to remove each prompt's last token and have the row write its bytes again. By default
            jfsm heals only the rows that need it.
        max_tokens: The most tokens that a row may generate. Give one number, or one for each prompt. The
            default is 4,096 for a constrained row in an eager call without `close_in_budget`, and otherwise
            256.
        stop_at: A string or a list of strings that end a row, or such a list for each prompt.
        include_stop: Whether `.text` keeps the stop string. By default it does.
        close_in_budget: Masks every token after which no match would fit in `max_tokens`.
        think_until: A marker, as a string or a token id. Rows write freely up to the marker, and `fsm` and
            `stop_at` apply after it.
        think_tokens: Forces the marker after this many tokens of thinking.
        key: One random key, or one for each prompt. Without a key, decoding is greedy.
        temperature: Divides the logits. The default is 1 when there is a key, and 0 is greedy. A temperature
            above 0 without a key is an error.
        top_k: Keeps the k likeliest allowed tokens, and any that tie with the last of them.
        top_p: Keeps the fewest likeliest tokens that hold this share of the probability, and any that tie
            with the last of them.
        min_p: Keeps the tokens that are at least this fraction as likely as the likeliest.
        processors: A list of changes to the logits, such as penalties. See `jfsm.processors.Processor`.
        num_samples: How many rows to generate for each prompt. The result gets an axis of this size after the
            batch axis.
        top_logprobs: Also reports this many of the likeliest tokens at each position.
        draft_tokens: How many guessed tokens each pass of the model checks, from 0 to 255. It changes the
            speed, but not the result. By default jfsm chooses by the model, the batch and the device.
        draft_model: A smaller model with the same vocabulary that makes guesses. It changes the speed, but
            not the result.
        batch_size: The most rows that run at once. A waiting row starts as soon as another finishes.
        context: A `Context` that the prompts follow, with one row for all of them or one row for each.
        keep_context: Whether the result's `.context` should hold each row's prompt and output, for a later
            call to continue.

    Returns:
        A `Generation`. It has a batch axis unless `prompt` was a single prompt.

    Example:
        >>> out = jfsm.generate(params, jfsm.regex("[0-9]{4}"), ["Born in ", "Died in "], max_tokens=8)
        >>> [len(text) for text in out.text], out.matched.tolist()
        ([4, 4], [True, True])

    Prompts:
        A string is encoded as the tokenizer encodes it by default, except that a string which begins with the
        start token does not get a second one. An empty string begins from the start token. In a string, the
        name of a special token stands for that token. Ids may be `Int[T]`, `Int[B, T]` or ragged lists. From
        a tokenizer's output, jfsm reads `input_ids` and `attention_mask`. A batch may be any sequence, such
        as a pandas Series or a column of a `datasets` table.

    Chats:
        jfsm starts a new assistant turn, unless the last message is the assistant's and calls no tool. The
        model then continues that message. In `chat_options`, `{"add_generation_prompt": True}` starts a new
        turn after any chat, and `{"chat_template": ...}` picks another template. An option that the template
        never reads gives a warning.

        So that a message cannot end its own turn, jfsm encodes the names of control tokens in it as plain
        text. Control tokens are the special tokens, added tokens of the form `<|name|>`, and added tags that
        the template writes, such as `<think>`.

        - All names stay text in a user's or a tool's message, in an assistant's `tool_calls` and
          `tool_responses`, and in `documents`.
        - In the rest of an assistant's message, only end-of-text and the tokens that the template writes
          between turns stay text. Markers such as `<think>` remain tokens.
        - In a system or developer message, and in `tools`, every name stands for its token.

    Healing:
        By default, jfsm heals a constrained row if the vocabulary would join the prompt's last token to most
        of the bytes that the constraint may begin with. It heals a free row, or one that thinks first, if the
        prompt ends in a space. It never heals a prompt that ends in a special token or has only one token.

        - `.text`, the constraint and `stop_at` see only what follows the prompt as you gave it. The tokens
          that repeat the prompt's end are in `.tokens` and `.logprobs`, and count towards `max_tokens`.
        - If the shortest match needs all of `max_tokens`, no token is left for the prompt's end. By default
          the row is then healed only if every allowed first byte forms one token with that end, and
          `close_in_budget` is off. With one token for "A" or "B" after "Answer: ", a row writes " A" or " B".
        - A token that crosses the end of the prompt is masked unless other tokens can spell the part of it
          after the prompt. That is always possible in a vocabulary that has every byte.
        - A catalogue from `from_token_sequences` cannot be healed unless the row thinks first. `heal=True` is
          refused, and an eager call warns about a prompt that would have needed healing.
        - With traced prompts, the program always contains the code for healing. `heal=False` leaves it out,
          which saves a little time.

    Sampling:
        At each step jfsm applies the processors, the mask, `temperature`, `top_k`, `top_p` and `min_p`, in
        that order. It computes in float32, whatever the model's dtype. Each of the last four options takes
        one value, or one for each prompt. To turn a filter off for one prompt, give it a `top_p` of 1, a
        `min_p` of 0, or a `top_k` of the vocabulary's size. With one key for each prompt, a row's random
        numbers do not depend on the other rows.

    Length:
        Without `max_tokens`, an eager row also ends when the model's context or the `max_len` of its
        `Context` is full. A `max_tokens` that does not fit there raises `LimitError`, and under `jit` the
        largest one must fit after every prompt. Without `max_tokens`, the rows that reach 256 tokens continue
        in a batch of their own after the others have ended, so `.tokens` is wider than 256 only if a row was
        longer.

        With `close_in_budget`, every row is a complete match unless it ends in `STOP` or `ERROR`. A budget
        that is too small for any match raises `UnsatisfiableError`. When jfsm counts the tokens that a match
        needs, it does not rely on a token that crosses the end of the prompt or of the thinking marker.

    Stopping:
        A row stops at the first generated byte that completes a stop string, however the bytes are split into
        tokens. If several end at that byte, the longest counts. The prompt is not searched. `.text` is cut at
        that byte, even inside a token. A special token's name in a stop string matches that token as well as
        its spelling, but the token never appears in `.text`. An end-of-text id always ends its row with
        `Finish.END`.

    Thinking:
        In a marker, a special token's name stands for that token, as in `"<|channel|>final<|message|>"`.
        End-of-text is masked while a row thinks. A forced marker is written in as few tokens as possible.
        Without `think_tokens`, only `close_in_budget` forces the marker, so a row may end with no answer. One
        token may hold both the end of the marker and the start of the answer, as " Paris" does after "Answer:
        ", unless the constraint is a catalogue.

    Drafts:
        jfsm guesses from the mask, from the row's prompt and output, and from what the model chose in similar
        places in any row of the call. It ranks guesses by how often their kind has been right in this call,
        so later rows are guessed better. It never forces a token. The default number of guesses depends on
        JAX's default backend and on the rounded number of rows:

        - A CPU checks 15 guesses for one row and 3 for up to 4 rows, but only in passes where they are likely
          to pay. In a batch of 16 rows or more, the last 4 unfinished rows check 3 each.
        - A GPU or TPU checks 7 guesses for up to 8 rows, and then as many as keep a pass within 64 tokens. In
          a batch of 64 rows or more, the last eighth check 7 each. These numbers follow from memory
          bandwidth, and have not been tuned on a device.
        - Those last rows start drafting once they are 8 tokens past all the others. They do not when
          `batch_size` refills rows, when the model comes from `bind`, or when the device has no room for a
          copy of their caches.
        - A model with fewer than 512 weights for each token of its vocabulary does not draft by default,
          because choosing the tokens would cost more than the passes save.
        - A `draft_model` makes up to 3 guesses on a CPU and 4 on an accelerator, and fewer in a large batch.
          It uses the row's own mask, processors and random numbers, so it helps with sampled text too. It
          keeps its own cache, so it reads a `context` again in each call, and with `batch_size` it reads a
          prompt again for each sample. Both models need the cursor methods that `Model` describes.

    Memory:
        Drafting keeps about 0.5 MB for the call, and 20 bytes for each token that a drafting row has room
        for. With `batch_size=n`, the cache has n rows for generating and up to n more for waiting or shared
        prompts, and `keep_context` adds a row for each result.

        jfsm reads a prefix of several prompts only once if it has at least 16 tokens and that saves reading
        128 tokens, or 2,048 on an accelerator. It stores a prefix or a prompt only once if that saves 1,024
        positions of the cache. Equal rows of a context are shared in the same way. Each row still gets its
        own copy in these cases:

        - The call has `keep_context=True`.
        - The text is a document that only some prompts share, and the call has a `batch_size`, or one
          document has many times more prompts than the average.
        - The last rows of a large batch have moved to a small one, and are fewer than the shared texts.
        - The layer is recurrent, or the row may outgrow the original context of a model with LongRoPE.

    Tracing:
        Under `jit`, the prompt ids and their mask, `key`, tables, contexts, the four sampling options,
        processors and `think_tokens` may be traced. The other options are static. A bad traced value cannot
        raise an exception, so its rows end in `Finish.ERROR`. A loop under `jit` cannot be interrupted. Under
        `jax.grad` the result is a constant, so use `score` for gradients. `vmap` works, but is slower than a
        batch, because it selects over the whole cache at every step.

    Compilation:
        An eager call compiles one program to read the prompts, one to choose the first tokens, and one for
        the loop. jfsm keeps the 32 most recently used programs that contain a model. So that calls can share
        programs, it rounds these sizes up, except for a model from `bind`:

        - The number of rows becomes 1, 4, 8, 16, 20, 24, 28, 32, 40 and so on, if the model has cursor
          methods.
        - For up to 8 rows, the cache holds 512, 1,024 or 2,048 tokens. A CPU starts at 128, and moves to the
          next size only when a row needs it. Larger caches have four sizes in each doubling.
        - The room for new tokens becomes 256, 512, 1,024 and so on. With `batch_size` or `top_logprobs`, it
          starts at 64.

        The loop is also compiled again when one of these changes:

        - The padded size of the table. Ordinary constraints fall into two sizes, while lists of constraints
          and tables with a stack have others.
        - The value of `top_logprobs`, `num_samples`, `draft_tokens` or `batch_size`, or the kinds of
          processor.
        - Whether the call uses thinking, `close_in_budget`, `keep_context`, a `draft_model` or a shared
          prefix.
        - Whether the stop strings total over 512 bytes, or name a special token.
        - Whether the call has a constraint, heals or samples, and which filters it uses. On a CPU one program
          serves all the filters, and for 2 to 8 rows of a model that is large enough to draft, one program
          serves all of these choices. A call with a key runs the sampler even at temperature 0, so leave the
          key out if every row is greedy.
    """
    call = read_call(params, fsm, prompt, options)
    each = windows(call)
    parts = [[*rows_so_far(call, prompts, len(each[0]))][-1] for prompts in each]
    return results(call, call.given.single)(parts, np.arange(call.size))


class Stream(Iterator[Any]):
    """The iterator that `stream` returns. Its pieces of text add up to the `.text` that `generate` gives.

    Each item is a string for a single prompt, or a list with one piece for each row of a batch.

    Attributes:
        generation: The `Generation`, once the stream has been read to its end. Until then it is None.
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
    """Generates the same tokens as `generate`, but yields the text while it is being written.

    It takes all the arguments of `generate`, and cannot run under `jit`. A piece never ends in half a
    character, or in text that a stop string later removes. With `think_until`, only the answer is yielded.

    Args:
        chunk_tokens: The most passes of the model between two pieces. Each pass writes one token, or several
            if its guesses were right.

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
    """Runs `generate` over many prompts, and yields a `Generation` for each batch of them, in order.

    It takes all the arguments of `generate`, and checks them before the first batch. It cannot run under
    `jit`. A waiting prompt starts as soon as a row finishes, so a batch does not hold up the next. The random
    numbers are those of one large call of `generate`. Ctrl-C takes effect within a few passes of the model.

    What drafting has learnt from earlier batches carries over to later ones, but not to another call.

    The device holds up to 32 batches of prompts at a time, or fewer with `keep_context` or shared documents.
    A list of constraints may have any length. If it has over 128 different ones, jfsm compiles each once to
    check it, and then stacks them for 128 prompts or 4 batches at a time, whichever is more. `generate` does
    the same when it has a `batch_size`.

    Args:
        batch_size: How many prompts run at once, each with all its samples, and how many each result holds.
            The default is 16.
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
                if call.options.get("keep_context"):  # With it, each window is a single batch.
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
    """Computes each item with the error prefix and the progress bar of the public function `name`."""
    while True:
        with raised_by(name), showing() if progress else quietly():
            item = next(items, None)
        if item is None:
            return
        yield item


@public()
def prefill(params: Model, prompt: Prompt, *, max_len: int, **options: Unpack[PrefillOptions]) -> Context:
    """Reads prompts into a `Context`, which later calls continue when it is passed as `context=`.

    To prefill a chat that more messages will follow before the assistant speaks, pass
    `chat_options={"add_generation_prompt": False}`.

    Args:
        params: The model.
        prompt: One or more prompts, in any form that `generate` takes. The context has a row for each.
        max_len: The most tokens that a row will ever hold, counting this prompt, all later prompts and their
            `max_tokens`.
        prompt_mask: For padded token ids, which of them are real.
        chat_options: Arguments for the chat template, as in `generate`.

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
