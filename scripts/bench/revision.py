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

# It answers each line with a figure, and uses only what every release has.
WORKER = """
import functools, sys, time
import jax, jfsm
from bench import step, subjects

compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, seconds, **_: compiles.append(seconds) if "backend_compile" in event else None
)

@functools.cache
def loops(batch):
    return step.free_and_constrained(subjects.smollm(), [subjects.PROMPT] * batch, steps=3)

def first_call(batch):
    params = subjects.smollm()
    jax.clear_caches()
    compiles.clear()
    jfsm.generate(params, jfsm.regex("[0-9]{4}"), [subjects.PROMPT] * batch).text
    return sum(compiles)

def load(_):
    start = time.perf_counter()
    jfsm.load(subjects.SMOLLM)
    return time.perf_counter() - start

for line in sys.stdin:
    what, batch = line.split()
    once = {"compile": first_call, "load": load}
    print(once[what](int(batch)) if what in once else loops(int(batch))[what](), flush=True)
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


def _ask(worker: subprocess.Popen[str], what: str, batch: int) -> float:
    print(what, batch, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def run(rounds: int, revision: str) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        archive = ["git", "archive", "--end-of-options", revision, "jfsm", "scripts"]
        subprocess.run(
            ["tar", "-x"], input=subprocess.check_output(archive, cwd=ROOT), cwd=folder, check=True
        )
        trees = {revision: folder, "this tree": ROOT}
        workers = {name: stack.enter_context(_worker(tree)) for name, tree in trees.items()}

        def sides(what: str, batch: int) -> dict[str, functools.partial[float]]:
            return {name: functools.partial(_ask, worker, what, batch) for name, worker in workers.items()}

        for batch in (1, 16):
            for what in ("free", "constrained"):
                yield compare(
                    f"A {what} step of SmolLM2, batch {batch}", "ms", sides(what, batch), 12 * rounds
                )
        yield compare("Loading SmolLM2 again", "s", sides("load", 1), 2 * rounds)
        yield compare("XLA's compile in the first call", "s", sides("compile", 1), rounds, warm=False)
