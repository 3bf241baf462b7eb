"""`generate`: turns a call into arguments for the compiled loop."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Key

from jfsm.decode.generation import Generation
from jfsm.decode.loop import Request, decode_loop
from jfsm.decode.options import fit_shapes, read_count, read_key, read_sampler
from jfsm.decode.prompts import read_prompts
from jfsm.decode.protocol import Model, check_model
from jfsm.decode.stops import read_stops, stop_table
from jfsm.tokens import compile


def generate(
    params: Model,
    fsm: Any,
    prompt: Any,
    *,
    max_tokens: int = 256,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = True,
    prompt_mask: Any = None,
    key: Key[Array, "#batch"] | None = None,
    temperature: ArrayLike | None = None,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
) -> Generation:
    """Continues the prompts under a constraint, in one compiled loop.

    Args:
        params: A model from `load` or `bind`, or any `Model`.
        fsm: A constraint, a `TokenFSM`, or `None` for free text.
        prompt: A string, chat messages, token ids, or a batch of one of those.
        max_tokens: The most tokens that a row may sample.
        stop_at: Strings that end a row when the generated text first holds one.
        include_stop: Whether `.text` keeps the stop string.
        prompt_mask: With ids, which of them are real. Padding may be on either side.
        key: One random key, or one for each row. Without it, decoding is greedy.
        temperature: 1 by default when there is a key. 0 is greedy.
        top_k: Keeps the k likeliest allowed tokens, and any that tie with the last.
        top_p: Then keeps the fewest likeliest tokens that hold this share of the probability, and any ties.
        min_p: Then keeps the tokens that are at least this fraction as likely as the likeliest.
    """
    check_model(params)
    vocabulary = params.vocabulary
    max_tokens = read_count("max_tokens", max_tokens)
    stops = read_stops(stop_at)
    sampler = read_sampler(key is not None, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    prompts, single = read_prompts(prompt, prompt_mask, vocabulary)
    prompts, capacity = fit_shapes(params, prompts, max_tokens)
    key = None if key is None else read_key(key, len(prompts.tokens))
    request = Request(
        table=None if fsm is None else compile(fsm, vocabulary),
        # A constrained call always takes a stop table, so that adding a stop string compiles nothing.
        stops=stop_table(stops, bool(include_stop), vocabulary) if stops or fsm is not None else None,
        sampler=sampler,
        key=None if sampler.temperature is None else key,
        max_tokens=np.int32(max_tokens),
    )
    return _unpad(decode_loop(params, prompts, request, capacity), max_tokens, single)


@functools.partial(jax.jit, static_argnames=("max_tokens", "single"))
def _unpad(generation: Generation, max_tokens: int, single: bool) -> Generation:
    def unpad(leaf: Array) -> Array:
        leaf = leaf[:, :max_tokens] if leaf.ndim == 2 else leaf
        return leaf[0] if single else leaf

    return jax.tree.map(unpad, generation)
