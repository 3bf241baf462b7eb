"""The honest rival: the same small Flax model in a jitted Python loop, with llguidance's masks from the host.

It picks tokens with jfsm's own samplers, computes masks on all cores while the model runs, and makes no
log-probabilities, which jfsm always does.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import llguidance.numpy
import numpy as np
from llguidance import LLExecutor, LLMatcher

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, Timer, compare, rate
from jfsm.decode.engine.logit_stats import likeliest
from jfsm.decode.engine.sampling import Sampler, sample

BATCH, TOKENS = 64, 64
CACHE = 128  # slots, a length that the attention kernel takes

_prefill = jax.jit(lambda params, ids: params.prefill(ids, ids >= 0, CACHE))
_step = jax.jit(lambda params, token, cache: params.step(token, cache), donate_argnums=2)


@jax.jit
def _pick(logits: jax.Array, bits: jax.Array, key: jax.Array | None, step: int) -> jax.Array:
    allowed = (bits[:, :, None] >> jnp.arange(32)[None, None]) & 1
    masked = jnp.where(allowed.reshape(len(bits), -1) == 1, logits, -jnp.inf)
    if key is None:
        return likeliest(masked)[0]
    uniforms = jax.random.uniform(jax.random.fold_in(key, step), (len(bits), 2))
    return sample(masked, Sampler(jnp.float32(1)), uniforms).token


def host_masks(params: Any, start: LLMatcher, executor: LLExecutor, prompts: np.ndarray, key: Any) -> int:
    matchers = [start.deep_copy() for _ in prompts]
    rows = [(matcher, row) for row, matcher in enumerate(matchers)]
    bits = llguidance.numpy.allocate_token_bitmask(len(prompts), len(params.vocabulary))
    logits, cache = _prefill(params, prompts)
    for step in range(TOKENS):
        llguidance.numpy.fill_next_token_bitmask_par(executor, rows, bits)
        token = _pick(logits, bits, key, step)
        if step + 1 < TOKENS:
            logits, cache = _step(params, token, cache)
        if not all(executor.consume_token_par(list(zip(matchers, token.tolist(), strict=True)))):
            raise RuntimeError("llguidance refused a token that its own mask allowed.")
    return len(prompts) * TOKENS


def one_loop(params: Any, table: jfsm.TokenFSM, prompts: np.ndarray, key: Any) -> int:
    return int(np.asarray(jfsm.generate(params, table, prompts, max_tokens=TOKENS, key=key).lengths).sum())


def sides(params: Any) -> dict[str, dict[str, Timer]]:
    """For each case, both ways to run it."""
    tokenizer, executor = peers.llguidance_tokenizer(params.vocabulary), LLExecutor()
    prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (BATCH, 16), np.int32)
    compact = LLMatcher.grammar_from_json_schema(
        json.dumps(subjects.PEOPLE), defaults={"whitespace_pattern": " ?"}
    )
    cases = {
        "words, greedy": (
            jfsm.regex(subjects.WORDS),
            LLMatcher.grammar_from_regex(subjects.WORDS),
            None,
        ),
        "JSON, sampled": (jfsm.json_schema(subjects.PEOPLE), compact, jax.random.key(0)),
    }
    found = {}
    for name, (constraint, grammar, key) in cases.items():
        start, table = LLMatcher(tokenizer, grammar), jfsm.compile(constraint, params)
        found[name] = {
            "masks from the host": rate(functools.partial(host_masks, params, start, executor, prompts, key)),
            "jfsm": rate(functools.partial(one_loop, params, table, prompts, key)),
        }
    return found


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    params = (
        subjects.random_params(subjects.TOY)
        if tiny
        else subjects.random_params(subjects.TINY, subjects.tekken())
    )
    for name, both in sides(params).items():
        yield compare(f"Batch {BATCH}, {name}", "tokens/s", both, rounds)
