"""What reading prompts costs: those that share a prefix, and those just past a bucket's edge."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import jfsm
from bench import subjects, tasks
from bench.timing import Comparison, compare, timer

THINGS = [
    "Paris",
    "a whale",
    "copper",
    "the Nile",
    "a violin",
    "Mars",
    "an oak",
    "chess",
    "rice",
    "a glacier",
]


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    text = params.tokenizer("\n".join(task.chat[-1]["content"] for task in tasks.TASKS))["input_ids"]
    questions = params.tokenizer([f"\nIs {thing} named above? Answer:" for thing in THINGS])["input_ids"]
    prefix = np.resize(text, 500).tolist()
    ask = functools.partial(jfsm.generate, params, jfsm.choice([" Yes.", " No."]), max_tokens=8)
    context = jfsm.prefill(params, prefix, max_len=576)
    sides = {
        "one question": timer(lambda: ask(prefix + questions[0])),
        "ten questions": timer(lambda: ask([prefix + question for question in questions])),
        "one, on a context": timer(lambda: ask(questions[0], context=context)),
        "ten, on a context": timer(lambda: ask(questions, context=context)),
    }
    yield compare("Questions on a 500-token prefix", "ms", sides, 2 * rounds)

    first_token = functools.partial(jfsm.generate, params, None, max_tokens=1)
    sides = {f"{n} tokens": timer(functools.partial(first_token, np.resize(text, n))) for n in (512, 513)}
    sides["512 tokens, in one pass under jit"] = timer(
        functools.partial(
            jax.jit(functools.partial(jfsm.generate, max_tokens=1)), params, None, np.resize(text, 512)
        )
    )
    yield compare("The first token after a prompt", "ms", sides, 2 * rounds)
