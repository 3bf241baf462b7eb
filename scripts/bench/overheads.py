"""What happens around the loop: reading a vocabulary, an eager call, and the start of a process."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from transformers.integrations.mistral import convert_tekken_tokenizer

import jfsm
from bench import subjects
from bench.step import plan_of
from bench.timing import Comparison, compare, timer
from jfsm.decode.engine.driver import run_eagerly
from jfsm.tokens import vocabulary

FIRST_TEXT = """
import json, sys, time
marks = [time.perf_counter()]
import jfsm
marks.append(time.perf_counter())
params = jfsm.load(sys.argv[1])
marks.append(time.perf_counter())
jfsm.generate(params, jfsm.regex("[0-9]{4}-[0-9]{2}-[0-9]{2}"), "Apollo 11 landed on ").text
marks.append(time.perf_counter())
print(json.dumps([later - earlier for earlier, later in zip(marks, marks[1:])]))
"""


def run(rounds: int) -> Iterator[Comparison]:
    tokenizer = convert_tekken_tokenizer(subjects.tekken_path())

    def read_vocabulary() -> None:
        vocabulary._read_tokenizer.cache_clear()
        _ = jfsm.Vocabulary.from_tokenizer(tokenizer)._trie.subtrees

    yield compare(
        "A Vocabulary of 131,072 tokens, with its trie", "ms", {"jfsm": timer(read_vocabulary)}, rounds
    )

    # As many arrays as SmolLM2 has, but tiny, so that the program's own time does not hide the rest.
    narrow = {**subjects.SMOLLM_SHAPE, "hidden_size": 18, "intermediate_size": 16}
    params = subjects.random_params(narrow, subjects.smollm().vocabulary)
    arguments, options = (
        (params, jfsm.regex(subjects.WORDS), subjects.PROMPT),
        {"max_tokens": 1, "stop_at": "."},
    )
    model, plan = plan_of(*arguments, **options)
    sides = {
        "the compiled programs": timer(lambda: next(run_eagerly(model, plan, 1)).rows),
        "generate, from a string": timer(functools.partial(jfsm.generate, *arguments, **options)),
    }
    yield compare("One token from a 30-layer, 18-wide model", "ms", sides, 20 * rounds)

    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": cache, "JAX_LOG_COMPILES": "1"}
        for name in ("First", "Second"):
            command = [sys.executable, "-c", FIRST_TEXT, subjects.SMOLLM]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
            hit = "cache hit for 'jit__run'" in done.stderr
            stages = zip(("import", "load", "first text"), json.loads(done.stdout), strict=True)
            title = (
                f"{name} process with a persistent cache, the loop {'read from it' if hit else 'compiled'}"
            )
            yield Comparison(title, "s", {stage: [seconds] for stage, seconds in stages})
