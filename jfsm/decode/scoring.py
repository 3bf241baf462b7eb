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
    """Scores completions in one forward pass, under the masks of `generate`. Differentiable in `params`.

    The other arguments are those of `generate`. A `Generation` is scored with the options that it was sampled
    with, and an option given here replaces the stored one. Strings and ids remember no options, and their
    temperature is 1 by default.

    Args:
        generation: A `Generation`, strings or token ids: one completion for each prompt, or a list for each.
            A string takes the tokenizer's own tokenisation, and one more position, which pays for ending. If
            its prompt is healed, it is tokenised together with the prompt's last token. Ids are read as they
            stand, ragged or padded on the right, up to their first end-of-text id.
        completion_mask: Which of the ids are real, if they are padded with another id than end-of-text.
        max_tokens: By default that of a `Generation`. Otherwise it is 256, or the longest's length.
        context: Its tokens are read again, so that the gradient reaches them, and any weights will do.

    Example:
        >>> scores = jfsm.score(params, jfsm.regex("[0-9]{4}"), "Born in ", ["1969", "soon"])
        >>> jnp.isfinite(scores.logprobs.sum(axis=-1)).tolist()
        [True, False]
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
    """Scores whole conversations, each turn under its own constraint and options. Differentiable in `params`.

    Turns that extend the tokens before them share one pass. A turn whose history was rewritten, as by a
    template that drops earlier thinking, is read in a pass of its own. An option that is given here replaces
    that of every turn.

    Args:
        params: The model.
        turns: One episode, as a list of `(fsm, prompt, generation)`, or a list of episodes, or what
            `pack_turns` has made of either. A prompt of None stands for the generation's own. If the
            generations are batches, each row is an episode.
        num_turns: For each row of such batches, how many of the turns count.

    Example:
        >>> year, age = jfsm.regex("[0-9]{4}"), jfsm.regex("[0-9]{2}")
        >>> first = jfsm.generate(params, year, "Born in", keep_context=True)
        >>> second = jfsm.generate(params, age, ", died aged", context=first.context)
        >>> scores = jfsm.score_turns(params, [(year, "Born in", first), (age, ", died aged", second)])
        >>> bool(scores.mask.sum() == first.lengths + second.lengths)
        True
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
    """Reads the arguments of `score_turns` into arrays, which a jitted training step can take.

    Their shapes are rounded up, so batches whose turns differ in number and length share a few programs. The
    weights of `params` are not used.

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
    """Compares whole options, where greedy decoding of a `choice` commits to one at its first token.

    Each prompt is read once. The result is differentiable in `params`.

    Args:
        params: The model.
        options: Strings for all the prompts, or a list of them for each. Those may differ in length.
        prompt: As in `generate`.
        prompt_mask: As in `generate`.
        chat_options: As in `generate`.
        heal: Tokenises each option together with the prompt's last token, whose probability it then includes.
            By default it does so where the vocabulary would join that token to most of the options.
        context: As in `score`.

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
    # A model that cannot fork steps, so that it still reads each prompt once.
    (rows, width), most = completions.tokens.shape, model.kind.context_length or np.inf
    steps = not model.can_fork(0) and given.prompts.tokens.shape[1] + width <= most
    levels = scoring_levels(model, request, rows, width)
    scores = score_rows(
        model, request, completions, levels, stepwise=(steps or model.forward is None) and not levels
    )
    return _rank(scores.model_logprobs, np.arange(counts.max())[None] < counts[:, None], single=given.single)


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


@program()
def _rank(
    by_token: Float[Array, "rows width"], real: Bool[Array, "batch options"], *, single: bool
) -> Ranking:
    logprobs = jnp.where(real, by_token.sum(axis=1).reshape(real.shape), -jnp.inf)
    logprobs = logprobs[0] if single else logprobs
    possible = (logprobs != -jnp.inf).any(axis=-1, keepdims=True)
    probs = jnp.where(possible, jax.nn.softmax(jnp.where(possible, logprobs, 0.0)), 0.0)
    return Ranking(logprobs, probs, jnp.where(possible[..., 0], logprobs.argmax(axis=-1), -1))
