"""`rank_choices`: the probability of each whole option of a question."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jfsm._errors import Error
from jfsm.decode.completions import read_completions
from jfsm.decode.prompts import read_prompts
from jfsm.decode.protocol import Model, require_model
from jfsm.decode.rules import read_rules
from jfsm.decode.sampling import Sampler
from jfsm.decode.scoring import fit_completions, score_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """The options of each question, in the order given, as a pytree. A single prompt has no batch axis.

    Attributes:
        logprobs: Of the model writing each whole option and then ending. -inf past a question's options.
        probs: The same as probabilities that add up to 1 over each question's options.
        best: The index of the likeliest option, or -1 if none is possible, as for an invalid traced prompt.
    """

    logprobs: Float[Array, "*batch options"]
    probs: Float[Array, "*batch options"]
    best: Int[Array, "*batch"]


def rank_choices(
    params: Model, options: Sequence[str] | Sequence[Sequence[str]], prompt: Any, *, prompt_mask: Any = None
) -> Ranking:
    """Compares whole options, where greedy decoding of a `choice` commits to one at its first token.

    Each prompt is read once. The result is differentiable in `params`.

    Args:
        params: The model.
        options: Strings for all the prompts, or a list of them for each. Those may differ in length.
        prompt: As in `generate`.
        prompt_mask: As in `generate`.
    """
    require_model(params)
    prompts, single = read_prompts(prompt, prompt_mask, params)
    questions = _read_options(options, len(prompts.tokens))
    counts = np.array([len(question) for question in questions])
    texts = [[*question, *[""] * (counts.max() - len(question))] for question in questions]
    prompts, completions = fit_completions(
        params, prompts, read_completions(texts, len(texts), False, params.vocabulary)[0]
    )
    rules = read_rules(
        None, len(texts), params.vocabulary, max_tokens=completions.tokens.shape[1], stop_at=None
    )
    scores = score_rows(params, prompts, completions, rules, Sampler(), stepwise=True)
    return _rank(scores.model_logprobs, np.arange(counts.max())[None] < counts[:, None], single)


def _read_options(options: Any, prompts: int) -> list[Sequence[str]]:
    def is_list_of(kind: Any, value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(x, kind) for x in value)

    if is_list_of(str, options):
        return [options] * prompts
    if not (is_list_of(list | tuple, options) and all(is_list_of(str, each) for each in options)):
        raise Error("`options` must be a list of strings, or such a list for each prompt. None may be empty.")
    if len(options) != prompts:
        raise Error(f"There are {len(options)} lists of options for {prompts} prompts.")
    return list(options)


@functools.partial(jax.jit, static_argnames="single")
def _rank(by_token: Float[Array, "rows width"], real: Bool[Array, "batch options"], single: bool) -> Ranking:
    logprobs = jnp.where(real, by_token.sum(axis=1).reshape(real.shape), -jnp.inf)
    logprobs = logprobs[0] if single else logprobs
    possible = (logprobs != -jnp.inf).any(axis=-1, keepdims=True)
    probs = jnp.where(possible, jax.nn.softmax(jnp.where(possible, logprobs, 0.0)), 0.0)
    return Ranking(logprobs, probs, jnp.where(possible[..., 0], logprobs.argmax(axis=-1), -1))
