"""What an RL step pays for log-probabilities: of whole conversations, and of many samples of one prompt."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, timer


def run(rounds: int) -> Iterator[Comparison]:
    params, rng = subjects.smollm(), np.random.default_rng(0)
    yield conversations(params, rng, rounds, episodes=1, prompt=300, result=90, written=50)
    yield conversations(params, rng, rounds, episodes=8, prompt=70, result=20, written=12)
    yield samples(params, rng)


def conversations(
    params: Any, rng: np.random.Generator, rounds: int, episodes: int, prompt: int, result: int, written: int
) -> Comparison:
    words, turns, context = jfsm.regex(subjects.WORDS), [], None
    for turn, key in enumerate(jax.random.split(jax.random.key(0), 6)):
        ids = rng.integers(1000, 9000, (episodes, result if turn else prompt))
        out = jfsm.generate(
            params, words, ids, key=key, max_tokens=written, context=context, keep_context=True
        )
        turns.append((words, ids, out))
        context = out.context
    packed = jfsm.pack_turns(params, turns)
    tokens = packed.tokens[:, : packed.lengths.max()]
    forward = jax.jit(lambda params, tokens: params.forward(tokens, tokens >= 0))
    sides = {
        "a forward pass": timer(lambda: forward(params, tokens)),
        "score_turns": timer(lambda: jfsm.score_turns(params, turns)),
    }
    title = f"{episodes} x {tokens.shape[1]:,} tokens in 6 turns, of which the model wrote {6 * written}"
    return compare(title, "ms", sides, rounds)


def samples(params: Any, rng: np.random.Generator) -> Comparison:
    """Separate rows go four at a time. The gradient of all 16 would run each layer twice, to save memory."""
    table, prompts = jfsm.compile(jfsm.regex(subjects.WORDS), params), rng.integers(1000, 9000, (4, 1024))
    ids = jfsm.generate(
        params, table, prompts[0], key=jax.random.key(0), num_samples=16, max_tokens=64
    ).tokens
    gradient = functools.partial(
        jax.jit(jax.grad(lambda *call: jfsm.score(*call, heal=False).logprobs.sum())), params, table
    )
    sides = {
        "16 separate rows": lambda: sum(
            timer(functools.partial(gradient, prompts, part))() for part in ids.reshape(4, 4, -1)
        ),
        "one prompt": timer(lambda: gradient(prompts[0], ids)),
    }
    # The rows take minutes, so four of them warm their program, and they are timed once.
    jax.block_until_ready([gradient(prompts, ids[:4]), gradient(prompts[0], ids)])
    return compare("The gradient of 16 completions of 64 tokens, after 1,024", "ms", sides, 1, warm=False)
