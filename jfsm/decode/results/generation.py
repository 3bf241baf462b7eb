"""What `generate` returns."""

import codecs
import dataclasses
import enum
import functools
import itertools
import operator
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jfsm._errors import Error
from jfsm._programs import program
from jfsm._tracing import is_traced
from jfsm._trees import pick_rows
from jfsm.automata import Automaton
from jfsm.decode.results import display
from jfsm.decode.results.context import Context, Index, read_index
from jfsm.matchers import NO_TOKEN
from jfsm.schema import SchemaLike, parser_for
from jfsm.tokens import Vocabulary, token_sizes
from jfsm.tools import MessageParser, ToolCalls

RUNNING = 0  # the `finish_reason` of a row that is still being written

_ROWS_SHOWN = 20
_NOT_SHOWN: dict[str, Any] = dict.fromkeys(["context", "prompt_tokens", "prompt_mask", "_sampled_with"])


class Finish(enum.IntEnum):
    """The reason why a row ended. If several reasons hold, the one with the lowest code is reported.

    `ERROR` means that a logit was NaN or +inf, that no allowed token had a finite logit, or that a traced
    input was invalid. `STOP` means that a stop string was completed. `END` means that the row sampled
    end-of-text, or that nothing else could follow, in which case no end-of-text id is sampled or counted.
    `LENGTH` means that the row reached `max_tokens`.
    """

    ERROR = 1
    STOP = 2
    END = 3
    LENGTH = 4


@dataclasses.dataclass(frozen=True)
class StaticOptions:
    """The stored options that cannot be traced. Each row holds an index into the stop and chat options."""

    stop_lists: tuple[tuple[bytes, ...], ...]
    include_stop: bool
    think_until: str | int | None
    close_in_budget: bool
    chat_options: list[Any] = dataclasses.field(compare=False)
    chat_options_text: tuple[str, ...]  # They hold lists and dicts, which `jit` cannot hash.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SampledWith:
    """The options that `score` reuses. Every leaf begins with the rows' axes, so it is sliced with them."""

    each: dict[str, Any]  # the options that may differ from prompt to prompt
    shared: dict[str, Any]  # The processors are None if a copy for each row would be too large.
    static: StaticOptions = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Generation:
    """The rows that `generate`, `beam_search` or `smc` produced, as a pytree.

    Every field begins with the batch axis, unless there was a single prompt, followed by any axis of samples,
    beams or particles. Printing a `Generation` shows its first 20 rows and why each ended. `generation[rows]`
    selects rows by an integer, a slice or an array, as NumPy would index `lengths`.

    A `Generation` also remembers its options, for `score`. `jax.tree.map` can therefore join two of them only
    if their calls had the same kinds of options and the same stop strings, and their `tokens` have the same
    width. If their prompts may differ in width, first drop them with
    `dataclasses.replace(generation, prompt_tokens=None, prompt_mask=None)`.

    Attributes:
        tokens: The generated ids, padded on the right with an end-of-text id. The last axis has the size of
            `max_tokens`. Without that option, it is wider than 256 only if a row needed it.
        lengths: How many tokens each row generated, counting a sampled end-of-text id.
        finish_reason: Why each row ended, as a code of `Finish`.
        matched: Whether the tokens spell a complete match, before `stop_at` cuts the text. It is false if the
            row was still thinking, and otherwise true for free text.
        forced: Whether, at some step, `close_in_budget` masked the likeliest token that the constraint
            allowed.
        item: For a table from `from_token_sequences`, the index of the item that the row spells. Otherwise
            -1.
        logprobs: Each token's log-probability under the distribution that it was drawn from, after the
            processors, the mask and the sampling options. For greedy rows, the temperature is taken as 1. It
            is 0 past a row's length.
        model_logprobs: Each token's log-probability under the unmasked model. It is 0 past a row's length.
        scores: Each beam's score, or each particle's log-weight, with -inf in an empty slot. It is None in
            the result of `generate`.
        top_tokens: With `top_logprobs=k`, the k likeliest tokens at each position, best first, under the same
            distribution as `logprobs`. It holds -1 where fewer than k were possible, and an end-of-text id
            past a row's length. Without that option, it is None.
        top_logprobs: The log-probabilities of `top_tokens`, with -inf where fewer than k were possible, and 0
            past a row's length.
        steps: How many passes of the model each row took part in. Reading the prompt counts as one, and the
            passes of a `draft_model` do not count.
        prompt_tokens: The ids that the model read before `tokens`, padded on the left. They are the context's
            and the prompt's, without the last one if the row was healed. Together with `tokens`, they always
            form the sequence that was sampled.
        prompt_mask: Which of `prompt_tokens` are real.
        context: With `keep_context=True`, a `Context` that holds each row's prompt and output. Otherwise
            None.
    """

    tokens: Int[Array, "*batch max_tokens"]
    lengths: Int[Array, "*batch"]
    finish_reason: Int[Array, "*batch"]
    matched: Bool[Array, "*batch"]
    forced: Bool[Array, "*batch"]
    item: Int[Array, "*batch"]
    logprobs: Float[Array, "*batch max_tokens"]
    model_logprobs: Float[Array, "*batch max_tokens"]
    _cut: Int[Array, "*batch"]  # bytes that a stop string removes from the end of the text
    _taken: Int[Array, "*batch"]  # the prompt's last token, if healing took it back
    _closed: Bool[Array, "*batch"]  # whether `close_in_budget` guaranteed that the row is a match
    _text_start: Int[Array, "*batch"]  # bytes before the text: the taken token's, the thinking and its marker
    _marker_size: Int[Array, "*batch"]  # bytes, or 0 if the marker never came
    _vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})
    scores: Float[Array, "*batch"] | None = None
    top_tokens: Int[Array, "*batch max_tokens k"] | None = None
    top_logprobs: Float[Array, "*batch max_tokens k"] | None = None
    steps: Int[Array, "*batch"] | None = None
    context: Context | None = None
    prompt_tokens: Int[Array, "*batch width"] | None = None
    prompt_mask: Bool[Array, "*batch width"] | None = None
    _sampled_with: SampledWith | None = None

    def __getitem__(self, rows: Index | tuple[Index, ...]) -> "Generation":
        """Selects rows by an integer, a slice or an array, as NumPy would index `.lengths`.

        A traced index that is out of range gives a row that ends in `Finish.ERROR`.

        Example:
            >>> out = jfsm.generate(params, jfsm.regex("[0-9]{4}"), ["Born in ", "Died in "], max_tokens=8)
            >>> out[1].text == out.text[1], out[:1].tokens.shape
            (True, (1, 8))
        """
        index = read_index(rows, np.shape(self.lengths), "a Generation")
        picked = _picked(dataclasses.replace(self, context=None), index)
        context = self.context._take(index.reshape(-1)) if self.context and index.size else None
        return dataclasses.replace(picked, context=context, _vocabulary=self._vocabulary)

    __iter__ = None  # or Python would make one from `__getitem__`

    @property
    def healed(self) -> Bool[Array | np.ndarray | np.generic, "*batch"]:
        """Whether each row was healed, so that its `tokens` begin by spelling the prompt's last token."""
        return self._taken != NO_TOKEN

    @property
    def text(self) -> Any:
        """The generated text, as a string or as nested lists of strings in the shape of the batch.

        It is the generated bytes decoded as UTF-8, with no spaces removed or tidied. It leaves out the
        thinking, special tokens and an unfinished last character. It cannot be read under `jit`.
        """
        return self._spell(thinking=False)

    @property
    def thinking(self) -> Any:
        """The text before the marker of `think_until`, in the same form as `.text`."""
        return self._spell(thinking=True)

    @property
    def effective_sample_size(self) -> Float[Array, "*prompts"]:
        """For a result of `smc`, each prompt's effective number of particles, or 0 if they all died."""
        if self.scores is None:
            raise Error("Only weighted rows, as from `smc`, have an effective sample size.")
        return effective_size(self.scores)

    def _spell(self, thinking: bool, marks: Mapping[int, str] | None = None) -> Any:
        """Decodes each row's thinking or its answer. A token in `marks` is written as the given string."""
        if is_traced(self):
            raise Error("Text is made on the host. Return the Generation from `jit` and read it there.")
        tokens, lengths, taken, start, marker, cut = jax.device_get(
            (self.tokens, self.lengths, self._taken, self._text_start, self._marker_size, self._cut)
        )
        texts = np.empty(np.shape(lengths), object)
        healed = np.where(taken == NO_TOKEN, 0, token_sizes(self._vocabulary)[taken])
        for row in np.ndindex(texts.shape):
            ids = tokens[row][: lengths[row]]
            data = token_bytes(self._vocabulary, ids)
            first, end = (
                (healed[row], start[row] - marker[row]) if thinking else (start[row], len(data) - cut[row])
            )
            texts[row], sizes = "", token_sizes(self._vocabulary)[ids]
            for id_, size, stop in zip(ids.tolist(), sizes, sizes.cumsum(), strict=True) if marks else ():
                if marks and id_ in marks and first + size <= stop <= end:
                    texts[row] += data[first : stop - size].decode(errors="replace") + marks[id_]
                    first = stop
            # An unfinished last character is left out.
            texts[row] += codecs.getincrementaldecoder("utf-8")("replace").decode(data[first : max(end, 0)])
        return texts.tolist()

    def _prompts(self) -> np.ndarray:
        """Returns each row's prompt as a list of ids, which is empty if `prompt_tokens` was dropped."""
        tokens, mask = jax.device_get((self.prompt_tokens, self.prompt_mask))
        prompts = np.empty(np.shape(self.lengths), object)
        for row in np.ndindex(prompts.shape):
            prompts[row] = [] if tokens is None or mask is None else tokens[row][mask[row]].tolist()
        return prompts

    def parse(
        self, schema: SchemaLike | Automaton | re.Pattern[str], errors: Literal["raise", "none"] = "raise"
    ) -> Any:
        """Parses the texts into Python objects, nested in the shape of the batch. It cannot run under `jit`.

        Args:
            schema: What to parse the texts as. A Python type gives instances of that type. A JSON Schema
                gives plain data, as from `json.loads`, which is not validated again. A pattern from `regex`
                or `re.compile` gives a dict of its named groups, as `re.fullmatch` finds them, but a
                combination of automata keeps no groups. A constraint from `tool_calls` gives an assistant
                message.
            errors: With "none", a row that cannot be parsed gives None instead of raising an error. A JSON
                `null` also gives None.

        Raises:
            Error: For the first row that ended in `Finish.ERROR`, is not valid, or was cut off by
                `max_tokens`. A row that was cut off is refused even if its text so far is a match, as "19"
                may be the start of 1969, unless `close_in_budget` closed it.

        Example:
            >>> out = jfsm.generate(params, jfsm.json_schema(bool), ["Is it?", "Was it?"], max_tokens=8)
            >>> [type(answer) for answer in out.parse(bool)]
            [<class 'bool'>, <class 'bool'>]
        """
        if not isinstance(errors, str) or errors not in ("raise", "none"):
            raise Error(f"`errors` of `parse` must be 'raise' or 'none', not {errors!r}.")
        finish_reason, closed = jax.device_get((self.finish_reason, self._closed))
        parser: Callable[..., Any]
        if isinstance(schema, ToolCalls):
            parser = MessageParser(schema, self._vocabulary)
            parts = [self._spell(thinking=False, marks=parser.marks), self.thinking, self._prompts()]
            parts.append(finish_reason == Finish.END)
        else:
            parser, parts = parser_for(schema), [self.text]
        texts = [np.asarray(part, object) for part in parts]
        parsed = np.empty(texts[0].shape, object)
        for row in np.ndindex(parsed.shape):
            try:
                read = functools.partial(parser, *(part.item(row) for part in texts))
                parsed[row] = _parse_row(read, row, finish_reason[row], closed[row])
            except Error:
                if errors == "raise":
                    raise
        return parsed.tolist()

    def __repr__(self) -> str:
        return display.as_text(_summary(self))

    def _repr_html_(self) -> str | None:
        return display.as_html(_summary(self))


@program()
def _picked(generation: Generation, index: Int[Array, "*picked"]) -> Generation:
    picked = pick_rows(generation, generation.lengths.shape, index)
    return dataclasses.replace(
        picked, finish_reason=jnp.where(index < 0, np.int32(Finish.ERROR), picked.finish_reason)
    )


def effective_size(log_weights: Float[Array | np.ndarray, "*prompts n"]) -> Float[Array, "*prompts"]:
    peak = jnp.max(log_weights, axis=-1, keepdims=True)
    weights = jnp.exp(log_weights - jnp.where(peak > -jnp.inf, peak, 0))
    return weights.sum(axis=-1) ** 2 / jnp.maximum((weights**2).sum(axis=-1), 1)


def _parse_row(read: Callable[[], Any], row: tuple[int, ...], finish: Any, closed: Any) -> Any:
    name = f"Row {row[0] if len(row) == 1 else row}" if row else "The text"
    if finish == Finish.ERROR:
        raise Error(f"{name} ended in `Finish.ERROR`, so it holds no answer.")
    if finish == Finish.LENGTH and not closed:
        raise Error(
            f"{name} was cut off before its end. Raise `max_tokens`, or with a constraint, pass "
            "`close_in_budget=True`."
        )
    try:
        return read()
    except (ValueError, AssertionError) as error:  # As for Pydantic, either is a check that failed.
        if finish == Finish.LENGTH:
            raise Error(
                f"{name} ran out of tokens, and does not parse: {error}. Raise `max_tokens`."
            ) from error
        raise Error(f"{name} does not parse: {error}") from error


def _summary(generation: Generation) -> display.Summary:
    generation = dataclasses.replace(generation, **_NOT_SHOWN)
    if not _holds_rows(generation):
        tokens = generation.tokens
        found = f"{tokens.dtype}{list(tokens.shape)}" if hasattr(tokens, "dtype") else reprlib.repr(tokens)
        return display.Summary(f"tokens={found}, ...", [])
    host = jax.device_get(generation)
    shape, size = host.lengths.shape, host.lengths.size
    places = itertools.islice(np.ndindex(shape), _ROWS_SHOWN)
    rows = [_row(place, jax.tree.map(operator.itemgetter(place), host)) for place in places]
    counts = {finish.name: np.sum(host.finish_reason == finish) for finish in Finish}
    endings = "".join(f", {count:,} {name}" for name, count in counts.items() if count and shape)
    heading = f"{' × '.join(f'{axis:,}' for axis in shape) or 1} row{'s' * (size != 1)}{endings}"
    return display.Summary(heading, rows, size - len(rows))


def _row(place: tuple[int, ...], row: Generation) -> display.Row:
    if row.scores is not None and row.scores == -np.inf:
        return display.Row(place, "ERROR", ["empty slot"], "", "")
    notes = [f"{row.lengths} token{'s' * int(row.lengths != 1)}"]
    notes += ["no match"] * (not row.matched) + ["forced"] * bool(row.forced)
    notes += [f"item {row.item}"] * bool(row.item >= 0)
    notes += [] if row.scores is None else [f"score {row.scores:.2f}"]
    return display.Row(place, Finish(int(row.finish_reason)).name, notes, row.thinking, row.text)


def _holds_rows(generation: Generation) -> bool:
    """Whether the fields are real arrays. JAX also fills this class with tracers, shapes and other leaves."""
    names = (field.name for field in dataclasses.fields(generation) if field.name != "_vocabulary")
    fields = {name: getattr(generation, name) for name in names}
    for name in ("scores", "top_tokens", "top_logprobs", "steps", *_NOT_SHOWN):
        if fields[name] is None:
            del fields[name]
    if is_traced(generation) or not all(
        isinstance(value, np.ndarray | np.generic) or (isinstance(value, Array) and not value.is_deleted())
        for value in fields.values()
    ):
        return False
    per_token = [fields.pop(name) for name in ("tokens", "logprobs", "model_logprobs")]
    per_rank = [fields.pop(name) for name in ("top_tokens", "top_logprobs") if name in fields]
    tokens = np.asarray(generation.tokens)
    return (
        tokens.ndim > 0
        and tokens.dtype.kind == "i"
        and all(value.shape == tokens.shape for value in per_token)
        and all(value.shape[:-1] == tokens.shape for value in per_rank)
        and all(value.shape == tokens.shape[:-1] for value in fields.values())
        and bool(((tokens >= 0) & (tokens < len(generation._vocabulary))).all())
        and generation._taken.dtype.kind == "i"
        and bool(np.isin(generation.finish_reason, list(Finish)).all())
    )


def token_bytes(vocabulary: Vocabulary, tokens: Int[Array | np.ndarray, "length"]) -> bytes:
    return b"".join(vocabulary.tokens[token] or b"" for token in tokens.tolist())
