"""`score`, `score_turns` and `rank_choices`: the probabilities of known completions."""

from collections.abc import Sequence
from typing import Any, TypeAlias, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jfsm._errors import Error
from jfsm._programs import program
from jfsm.decode.engine.episodes import Episodes, score_episodes
from jfsm.decode.engine.replay import score_rows
from jfsm.decode.inputs.call import read_request
from jfsm.decode.inputs.completions import fit_completions, read_strings
from jfsm.decode.inputs.constraints import Guide
from jfsm.decode.inputs.contexts import read_given
from jfsm.decode.inputs.healing import chosen_tokens, for_strings, healed
from jfsm.decode.inputs.options import (
    Constraints,
    Integers,
    Mask,
    Prompt,
    RankingOptions,
    ScoreOptions,
    TurnOptions,
    Written,
    public,
)
from jfsm.decode.inputs.packing import pack
from jfsm.decode.inputs.replaying import read_scoring
from jfsm.decode.inputs.sharing import scoring_levels
from jfsm.decode.model import Model, adapt
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.scores import Ranking, Scores, TurnScores
from jfsm.decode.results.unpad import unpad
from jfsm.tokens import have_same_tokens, start_of_texts

Turn: TypeAlias = tuple[Constraints, Prompt | None, Generation]


@public()
def score(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    generation: Generation | Written,
    *,
    completion_mask: Mask | None = None,
    **options: Unpack[ScoreOptions],
) -> Scores:
    """Computes the log-probabilities of known completions, under the masks that `generate` uses.

    It needs one forward pass, and the result is differentiable in `params`. The arguments that are not listed
    below mean what they mean in `generate`.

    Args:
        prompt: The prompts, as they were given to `generate`. For a `Generation` you can instead pass its
            `prompt_tokens` attribute itself, which needs no `prompt_mask`.
        generation: The completions, as a `Generation`, strings or token ids. Give one for each prompt, or a
            list of the same length for each.
        completion_mask: For token ids that are padded with an id other than end-of-text, which of them are
            real.
        max_tokens: By default, the limit that a `Generation` was sampled with. For strings and ids the
            default is 256, or the length of the longest completion if that is more.
        context: The `Context` that the prompts follow. Its tokens are read again, so the gradient reaches
            them, and the context may come from other weights.

    Returns:
        A `Scores`, with the batch shape of the completions.

    Example:
        >>> scores = jfsm.score(params, jfsm.regex("[0-9]{4}"), "Born in ", ["1969", "soon"])
        >>> jnp.isfinite(scores.logprobs.sum(axis=-1)).tolist()
        [True, False]

    Generations:
        A `Generation` is scored with the options that it was sampled with, even after its rows have been
        selected or joined. It remembers its temperature, filters, processors, stop strings, thinking, budget,
        healing, `chat_options` and the tokens of its context.

        - An option that you pass here replaces the stored one. To turn one off, pass `top_p=1`, `min_p=0`, a
          `top_k` of the vocabulary's size, `processors=[]` or `stop_at=[]`.
        - A sampled token always passes `top_k`, `top_p` and `min_p`, so rounding or a training step never
          makes its score -inf.
        - A prompt other than the one that was sampled from is read as it stands, so pass `context=` if it
          should follow one.
        - Each row keeps a copy of the processors' arrays, up to 128 MiB in all. Beyond that, you must pass
          `processors=` again.
        - All the rows must have the same processors and `think_tokens`. If they do not, the call raises an
          error, or under `jit` they score -inf.
        - A row that ended in `Finish.ERROR` is scored up to its length, which may be 0.

    Strings:
        A string is split into the tokenizer's own tokens, and gets one more position for the probability of
        ending. That is the probability of end-of-text, summed over its ids. A string that ends in a stop
        string scores 0 at that position. A string is tokenised separately from its prompt, except that a
        healed prompt's last token is tokenised with it. If the prompt is traced, that is possible only for a
        space, so by default nothing else is healed. Strings remember no options, and the default temperature
        is 1.

    Ids:
        Token ids are scored exactly as given, and are never tokenised again. They remember no options, so
        pass those that they were sampled with.

        - Give ragged lists, or an array that is padded on the right. A row ends at its first end-of-text id.
        - That id counts as padding if the row had already finished: at a stop string, at `max_tokens`, or
          where nothing else could follow. It then scores 0, and `lengths` leaves it out.
        - A prompt is healed if `generate` would heal it and all its completions begin by spelling its last
          token. For ids from a sampler that never heals, pass `heal=False`. To score a generation's ids, give
          the original prompt, because `prompt_tokens` lacks a healed token.
        - An id that the constraint forbids scores -inf. An id outside the vocabulary raises an error that
          names its row, or under `jit` scores -inf.

    Gradients:
        A score of -inf has a gradient of 0, and leaves the other rows' gradients finite. Remove it from a
        loss with `jnp.where`, because 0 times -inf is NaN. A prompt is read once for all its samples, in the
        backward pass too, and common prefixes are shared as in `generate`, except for a traced context. With
        a model from `load`, only a chunk of the logits exists at a time. Another model holds all the logits
        and their gradient at once, unless it has `forward_hidden` and `hidden_to_logits`.
    """
    model = adapt(params)
    request, completions, shape, width = read_scoring(
        model, fsm, prompt, generation, options, completion_mask
    )
    levels = scoring_levels(model, request, *completions.tokens.shape)
    stepwise, top = model.forward is None and not levels, options.get("top_logprobs") or 0
    scores = score_rows(model, request, completions, levels, stepwise=stepwise, top=top)
    return _shaped(scores, shape=shape, length=width)


_shaped = program()(unpad)


@public(refuses="each turn is scored with the options that it was sampled with.")
def score_turns(
    params: Model,
    turns: Sequence[Turn] | Sequence[Sequence[Turn]] | Episodes,
    *,
    num_turns: Integers | Sequence[Integers] | None = None,
    **options: Unpack[TurnOptions],
) -> TurnScores:
    """Scores whole conversations, with each turn under its own constraint and sampling options.

    The result is differentiable in `params`. Turns that extend the tokens before them share one forward pass,
    as they always do when each was generated with the previous turn's `context`. Any other turn gets a pass
    of its own. That happens when a template drops earlier thinking, or when an earlier answer is tokenised
    differently from how it was sampled.

    If you pass `temperature`, `top_k`, `top_p`, `min_p` or `processors`, the value replaces that of every
    turn.

    Args:
        params: The model.
        turns: One episode, a list of episodes, or the result of `pack_turns`. An episode is a list of turns,
            each `(fsm, prompt, generation)`, and episodes may differ in length. If the generations are
            batches, each of their rows is an episode.
        num_turns: For generations that are batches, how many of the turns count in each row.

    Returns:
        A `TurnScores`, with one row for each episode.

    Example:
        >>> year, age = jfsm.regex("[0-9]{4}"), jfsm.regex("[0-9]{2}")
        >>> first = jfsm.generate(params, year, "Born in", keep_context=True)
        >>> second = jfsm.generate(params, age, ", died aged", context=first.context)
        >>> scores = jfsm.score_turns(params, [(year, "Born in", first), (age, ", died aged", second)])
        >>> bool(scores.mask.sum() == first.lengths + second.lengths)
        True

    Prompts:
        A prompt of `None` stands for the tokens that the generation was sampled after. Any other prompt must
        give those same tokens, so record a copy of a chat or a list of ids that will grow later. If the
        tokens differ, the call raises an error, or under `jit` the turn scores -inf.

    Tracing:
        The turns may be traced, as when a whole episode is played under `jit`. Common prompts are then not
        shared, and the result has room for a separate pass for each turn.
    """
    model = adapt(params)
    if not isinstance(turns, Episodes):
        return score_episodes(model, pack(model, turns, num_turns, options))
    if options or num_turns is not None:
        raise Error(f"These episodes are packed. Give `{min(options, default='num_turns')}` to `pack_turns`.")
    if not have_same_tokens(turns._vocabulary, model.vocabulary) or turns._members != model.kind.members:
        raise Error("These episodes were packed for another kind of model. Give `pack_turns` this one.")
    return score_episodes(model, turns)


@public(refuses="each turn is scored with the options that it was sampled with.")
def pack_turns(
    params: Model,
    turns: Sequence[Turn] | Sequence[Sequence[Turn]],
    *,
    num_turns: Integers | Sequence[Integers] | None = None,
    **options: Unpack[TurnOptions],
) -> Episodes:
    """Converts the arguments of `score_turns` to arrays, which a jitted training step can take.

    It rounds the shapes up, so that batches whose turns differ in number and length share a few compiled
    programs. It also finds the prompts that episodes have in common, so that each is read once. The weights
    of `params` are not used. If the constraints differ from batch to batch, select them from one
    `jfsm.stack`, so that the tables keep their shapes.

    Example:
        >>> year = jfsm.regex("[0-9]{4}")
        >>> episodes = jfsm.pack_turns(params, [[(year, "Born in", jfsm.generate(params, year, "Born in"))]])
        >>> jax.jit(jfsm.score_turns)(params, episodes).logprobs.shape == episodes.mask.shape
        True
    """
    return pack(adapt(params), turns, num_turns, options)


@public()
def rank_choices(
    params: Model,
    options: Sequence[str] | Sequence[Sequence[str]],
    prompt: Prompt,
    **reading: Unpack[RankingOptions],
) -> Ranking:
    """Compares the probabilities of whole options as continuations of each prompt.

    Greedy decoding of a `choice` commits to an option at its first token, whereas this function scores each
    option up to and including its ending. It reads each prompt once, and the result is differentiable in
    `params`.

    Args:
        params: The model.
        options: A list of strings for all the prompts, or a list for each prompt. Those lists may differ in
            length.
        prompt: One or more prompts, in any form that `generate` takes.
        prompt_mask: For padded token ids, which of them are real.
        chat_options: Arguments for the chat template, as in `generate`.
        heal: Whether to tokenise each option together with the prompt's last token, whose probability is then
            included. By default jfsm does so if the vocabulary would join that token to most of the options.
            For a traced prompt, the default heals only a space.
        context: The `Context` that the prompts follow. Its tokens are read again, as in `score`.

    Returns:
        A `Ranking`.

    Example:
        >>> ranking = jfsm.rank_choices(params, [" Paris", " Rome"], "The capital of France is")
        >>> ranking.probs.shape, round(float(ranking.probs.sum()), 3)
        ((2,), 1.0)
    """
    model, heal, vocabulary = adapt(params), reading.get("heal"), params.vocabulary
    given = read_given(model, prompt, reading, None, scores=True)
    questions = _read_questions(options, len(given.unread))
    counts = np.array([len(question) for question in questions])
    texts = [[*question, *[""] * (counts.max() - len(question))] for question in questions]
    taken = for_strings(
        given, chosen_tokens(given, start_of_texts(questions), heal, vocabulary), heal, vocabulary
    )
    completions, _ = read_strings(texts, given._replace(single=False), taken, vocabulary)
    given, completions = fit_completions(model, healed(given, taken), completions)
    given = given._replace(max_tokens=np.full(len(counts), completions.tokens.shape[1], np.int32))
    request = read_request(model, Guide([], None, vocabulary), given, {}, may_sample=False)
    # A model without `fork` is scored one step at a time, so that it still reads each prompt once.
    (rows, width), most = completions.tokens.shape, model.kind.context_length or np.inf
    steps = not model.can_fork(0) and given.prompts.tokens.shape[1] + width <= most
    levels = scoring_levels(model, request, rows, width)
    by_token = _model_logprobs(
        model, request, completions, levels, stepwise=(steps or model.forward is None) and not levels
    )
    return _rank(by_token, np.arange(counts.max())[None] < counts[:, None], single=given.single)


def _read_questions(options: Any, prompts: int) -> list[Sequence[str]]:
    def is_list_of(kind: Any, value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(x, kind) for x in value)

    if is_list_of(str, options):
        return [options] * prompts
    if not (is_list_of(list | tuple, options) and all(is_list_of(str, each) for each in options)):
        raise Error("`options` must be a list of strings, or such a list for each prompt. None may be empty.")
    if len(options) != prompts:
        raise Error(f"`options` has {len(options)} lists of options for {prompts} prompts.")
    return list(options)


@program(large=True)
def _model_logprobs(*arguments: Any, stepwise: bool) -> Float[Array, "rows width"]:
    """A program of its own, so that XLA drops the entropy and the masked scores, which no ranking reads."""
    return score_rows(*arguments, stepwise=stepwise).model_logprobs


@program()
def _rank(
    by_token: Float[Array, "rows width"], real: Bool[Array, "batch options"], *, single: bool
) -> Ranking:
    logprobs = jnp.where(real, by_token.sum(axis=1).reshape(real.shape), -jnp.inf)
    logprobs = logprobs[0] if single else logprobs
    possible = (logprobs != -jnp.inf).any(axis=-1, keepdims=True)
    probs = jnp.where(possible, jax.nn.softmax(jnp.where(possible, logprobs, 0.0)), 0.0)
    return Ranking(logprobs, probs, jnp.where(possible[..., 0], logprobs.argmax(axis=-1), -1))
