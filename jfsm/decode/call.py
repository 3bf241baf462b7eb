"""Turns the arguments of `generate` into those of the compiled loop, and its results back."""

import functools
import math
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from jfsm._meshes import gathered
from jfsm.decode.loop import Request, Sizes
from jfsm.decode.options import fit_shapes, read_count, read_key, read_sampler
from jfsm.decode.prompts import read_prompts
from jfsm.decode.protocol import Model, require_model
from jfsm.decode.rules import read_rules

Tree = TypeVar("Tree")


class Call(NamedTuple):
    request: Request
    sizes: Sizes
    shape: tuple[int, ...]  # the axes of the results that come before the tokens'
    max_tokens: int


def read_call(
    params: Model,
    fsm: Any,
    prompt: Any,
    *,
    max_tokens: int = 256,
    stop_at: Any = None,
    include_stop: bool = True,
    prompt_mask: Any = None,
    key: Any = None,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    num_samples: int | None = None,
    close_in_budget: bool = False,
    think_until: Any = None,
    think_tokens: Any = None,
) -> Call:
    require_model(params)
    max_tokens = read_count("max_tokens", max_tokens)
    samples = None if num_samples is None else read_count("num_samples", num_samples)
    sampler = read_sampler(key is not None, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    prompts, single = read_prompts(prompt, prompt_mask, params)
    prompts, capacity = fit_shapes(params, prompts, max_tokens)
    batch_size = len(prompts.tokens)
    key = None if key is None else read_key(gathered(key), batch_size)
    rules = read_rules(
        fsm,
        batch_size,
        params.vocabulary,
        max_tokens=max_tokens,
        stop_at=stop_at,
        include_stop=include_stop,
        close_in_budget=close_in_budget,
        think_until=think_until,
        think_tokens=think_tokens,
    )
    request = Request(prompts, rules, sampler, None if sampler.temperature is None else key)
    return Call(request, Sizes(capacity, samples), result_shape(batch_size, single, samples), max_tokens)


def result_shape(prompts: int, single: bool, copies: int | None) -> tuple[int, ...]:
    return (() if single else (prompts,)) + (() if copies is None else (copies,))


@functools.partial(jax.jit, static_argnames=("shape", "length"))
def unpad(results: Tree, shape: tuple[int, ...], length: int) -> Tree:
    """Keeps the rows that fill `shape`, and the first `length` tokens of each."""

    def unpad_leaf(leaf: Array) -> Array:
        leaf = leaf[: math.prod(shape)]
        return leaf.reshape(shape) if leaf.ndim == 1 else leaf[:, :length].reshape(*shape, length)

    return jax.tree.map(unpad_leaf, results)
