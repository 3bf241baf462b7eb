"""How long a notebook waits for XLA, and what its programs hold."""

import pathlib
from collections.abc import Iterator

import jax
import numpy as np

import jfsm
from bench import subjects, tasks
from bench.timing import Comparison, compilations

QUESTIONS = [
    "The Berlin Wall fell in ",
    "What is the capital of Australia?",
    "Write one line about the sea.\n",
    "A train leaves at nine and arrives three hours later. When does it arrive? Answer:",
    "Name a prime number above twenty:",
    "The author of Emma is",
    "Translate to French: good morning.",
    "Is a tomato a fruit?",
]


def run(rounds: int) -> Iterator[Comparison]:
    params, key = subjects.smollm(), jax.random.key(0)
    year, words, person = (
        jfsm.regex("[0-9]{4}"),
        jfsm.regex("( [a-z]+){3}"),
        jfsm.json_schema(subjects.PERSON),
    )
    task = tasks.TASKS[0]
    calls = [
        (year, QUESTIONS[0], {}),
        (None, QUESTIONS[2], {"max_tokens": 24}),
        (person, QUESTIONS[5], {}),
        (words, QUESTIONS[:2], {"max_tokens": 16}),
        (None, QUESTIONS[:3], {"max_tokens": 20, "key": key, "temperature": 0.7}),
        (jfsm.json_schema(task.schema), task.chat, {"key": key, "top_p": 0.9}),
        (year, QUESTIONS[:4], {"key": key, "top_k": 40}),
        (person, QUESTIONS[:5], {"max_tokens": 48}),
        (None, QUESTIONS[:6], {"max_tokens": 12, "key": key, "top_p": 0.95, "temperature": 0.8}),
        (words, QUESTIONS[:7], {"key": key, "min_p": 0.05, "max_tokens": 32}),
        (jfsm.choice([" yes", " no"]), QUESTIONS, {"max_tokens": 4}),
        (year, QUESTIONS[0], {"key": key, "num_samples": 8}),
    ]
    waits: dict[str, list[float]] = {"the first call": [], "all twelve": []}
    for _ in range(min(rounds, 3)):
        jax.clear_caches()
        with compilations() as compiled:
            for index, (fsm, prompt, options) in enumerate(calls):
                jax.block_until_ready(jfsm.generate(params, fsm, prompt, **options))
                if index in (0, len(calls) - 1):
                    waits["all twelve" if index else "the first call"].append(sum(x for _, x in compiled))
    yield Comparison("The wait for XLA in twelve varied calls", "s", waits)

    # Like layers share their kernels, so one takes nearly as many mappings as thirty, and compiles sooner.
    narrow = {**subjects.SMOLLM_SHAPE, "hidden_size": 18, "intermediate_size": 16, "num_hidden_layers": 1}
    params, rng, mappings = subjects.random_params(narrow, params.vocabulary), np.random.default_rng(0), {}
    for shapes in range(1, 301):
        prompts = rng.integers(1000, 9000, (rng.integers(1, 65), rng.integers(1, 200)))
        jax.block_until_ready(jfsm.generate(params, words, prompts, max_tokens=int(rng.integers(1, 300))))
        if shapes % 50 == 0:
            mappings[f"{shapes} shapes"] = [pathlib.Path("/proc/self/maps").read_bytes().count(b"\n")]
    yield Comparison("The process's memory mappings", "mappings", mappings)
