"""This tree beside a git revision of it. Each runs in a process of its own, and they take turns."""

import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from bench.timing import Comparison, compare

ROOT = pathlib.Path(__file__).resolve().parents[2]

CALLS = {"year": "A short default call", "word": "One that heals", "jit": "The first under jit"}

# It answers each line with a figure, and uses only what every release has.
WORKER = """
import functools, sys, time
import jax, jax.extend, jfsm, numpy as np
from bench import step, subjects

compiles, jitted = [], jax.jit(jfsm.generate)
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: compiles.append(seconds) if "backend_compile" in event else None
)

@functools.cache
def loops(batch):
    return step.free_and_constrained(subjects.smollm(), [subjects.PROMPT] * batch, steps=3)

def call(way):
    "A short call with no options. After its prompt a word is healed, and a year is not."
    params, fsm = subjects.smollm(), jfsm.regex("[A-Z][a-z]{4}" if way == "word" else "[0-9]{4}")
    if way != "jit":
        return jfsm.generate(params, fsm, subjects.PROMPT).text
    return jitted(params, jfsm.compile(fsm, params), np.array(params.tokenizer.encode(subjects.PROMPT))).text

def call_time(way):
    start = time.perf_counter()
    call(way)
    return 1e3 * (time.perf_counter() - start)

def first_call(way):
    subjects.smollm()
    jax.clear_caches()
    compiles.clear()
    call(way)
    return sum(compiles)

def memory(way):
    call(way)
    programs = jax.extend.backend.get_backend().live_executables()
    sizes = [program.get_compiled_memory_stats() for program in programs]
    own = max(each.temp_size_in_bytes + each.output_size_in_bytes for each in sizes)
    return (own + sum(array.nbytes for array in jax.live_arrays())) / 1e6

def load(_):
    start = time.perf_counter()
    jfsm.load(subjects.SMOLLM)
    return time.perf_counter() - start

for line in sys.stdin:
    what, case = line.split()
    once = {"compile": first_call, "call": call_time, "memory": memory, "load": load}
    print(once[what](case) if what in once else loops(int(case))[what](), flush=True)
"""


def _worker(tree: str | pathlib.Path) -> subprocess.Popen[str]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.path.join(tree, "scripts"),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", WORKER], cwd=tree, env=environment, text=True, **pipes)


def _ask(worker: subprocess.Popen[str], what: str, case: int | str) -> float:
    print(what, case, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def run(rounds: int, revision: str) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        archive = ["git", "archive", "--end-of-options", revision, "jfsm", "scripts"]
        subprocess.run(
            ["tar", "-x"], input=subprocess.check_output(archive, cwd=ROOT), cwd=folder, check=True
        )
        trees = {revision: folder, "this tree": ROOT}
        workers = {name: stack.enter_context(_worker(tree)) for name, tree in trees.items()}

        def sides(what: str, case: int | str) -> dict[str, functools.partial[float]]:
            return {name: functools.partial(_ask, worker, what, case) for name, worker in workers.items()}

        for batch in (1, 16, 64, 17, 33):
            for what in ("free", "constrained"):
                yield compare(
                    f"A {what} step of SmolLM2, batch {batch}", "ms", sides(what, batch), 12 * rounds
                )
        yield compare("Loading SmolLM2 again", "s", sides("load", 1), 2 * rounds)
        for way, name in CALLS.items():
            yield compare(f"{name}: XLA's compile", "s", sides("compile", way), rounds, warm=False)
            yield compare(f"{name}: time", "ms", sides("call", way), 12 * rounds)
            yield compare(f"{name}: memory of the arrays and the program", "MB", sides("memory", way), 1)
