"""`generate`: the whole loop as one program."""

from collections.abc import Iterable, Mapping, Sequence

from jfsm._errors import raised_by
from jfsm.decode.engine.programs import decode_loop
from jfsm.decode.inputs.call import Call, read_call
from jfsm.decode.inputs.options import (
    Constraints,
    Contexts,
    Count,
    Floats,
    Integers,
    Keys,
    Options,
    Prompt,
    PromptMask,
    options_among,
    read_options,
)
from jfsm.decode.inputs.windows import Windows, are_many, joined_results
from jfsm.decode.model import Model
from jfsm.decode.results.generation import Generation
from jfsm.processors import Processor


def generate(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    max_tokens: int = Options.max_tokens,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = Options.include_stop,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
    key: Keys | None = None,
    temperature: Floats | None = None,
    top_k: Integers | None = None,
    top_p: Floats | None = None,
    min_p: Floats | None = None,
    processors: Sequence[Processor] | None = None,
    top_logprobs: int | None = None,
    num_samples: int | None = None,
    close_in_budget: bool = Options.close_in_budget,
    think_until: str | int | None = None,
    think_tokens: Count | None = None,
    heal: bool | None = None,
    draft_tokens: int | None = None,
    batch_size: int | None = None,
    context: Contexts | None = None,
    keep_context: bool = Options.keep_context,
) -> Generation:
    """Continues the prompts under a constraint, in one compiled loop.

    Args:
        params: A model from `load` or `bind`, or any `Model`.
        fsm: A constraint, a `TokenFSM`, `None` for free text, or a list with one of those for each prompt.
        prompt: A string, chat messages, token ids, a tokenizer's output, or a batch of one of those.
        max_tokens: The most tokens that a row may sample.
        stop_at: Strings that end a row when the generated text first holds one.
        include_stop: Whether `.text` keeps the stop string.
        prompt_mask: With ids, which of them are real. Padding may be on either side.
        chat_options: Arguments for the chat template, such as `tools` or `enable_thinking`.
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
        batch_size: Runs at most this many rows at once. A finished row's place goes to the next.
        context: What the prompts follow, from `prefill` or `keep_context`: one row for all, or one for each.
        keep_context: Whether `.context` is to hold each row's prompt and tokens, for a later call.

    Example:
        >>> out = jfsm.generate(params, jfsm.regex("[0-9]{4}"), ["Born in ", "Died in "], max_tokens=8)
        >>> [len(text) for text in out.text], out.matched.tolist()
        ([4, 4], [True, True])
    """
    with raised_by("generate"):
        options = options_among(locals())
        calls: Iterable[Call]
        if batch_size is not None and are_many(fsm):
            checked = read_options(**options)
            calls = Windows(params, fsm, prompt, checked, -(-int(batch_size) // (checked.num_samples or 1)))
        else:
            calls = [read_call(params, fsm, prompt, **options)]
        results = [call.finished(params, *decode_loop(params, call.request, call.sizes)) for call in calls]
        return joined_results(params, results)
