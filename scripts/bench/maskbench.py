"""The slow tail of schema compile times, over the real schemas that both jfsm and XGrammar compile."""

import collections
import functools
import json
import multiprocessing
import multiprocessing.pool
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import jfsm
from bench import peers, subjects
from bench.schemas import compile_afresh
from bench.timing import Comparison, timer

PATIENCE_SECONDS = 10


def xgrammar_milliseconds(text: str) -> float:
    compiler = peers.xgrammar_compiler(subjects.tekken())
    return timer(functools.partial(compiler.compile_json_schema, text))()


def xgrammar_worker() -> multiprocessing.pool.Pool:
    """XGrammar may hang or crash, so it runs in a process that can be replaced."""
    worker = multiprocessing.get_context("spawn").Pool(1)
    worker.apply(xgrammar_milliseconds, ("{}",))
    return worker


def run(rounds: int, cases: dict[str, Any]) -> Iterator[Comparison]:
    compile_afresh({"type": "boolean"})
    worker = xgrammar_worker()
    pairs = []
    left_out: collections.Counter[str] = collections.Counter()
    for text in map(json.dumps, cases.values()):
        try:
            with warnings.catch_warnings(action="ignore"):
                ours = timer(functools.partial(compile_afresh, text))()
            pairs.append((ours, worker.apply_async(xgrammar_milliseconds, (text,)).get(PATIENCE_SECONDS)))
        except jfsm.Error:
            left_out["jfsm refused"] += 1
        except (RuntimeError, ValueError):
            left_out["XGrammar refused"] += 1
        except multiprocessing.TimeoutError:
            left_out[f"XGrammar crashed or passed {PATIENCE_SECONDS} s"] += 1
            worker.terminate()
            worker = xgrammar_worker()
    worker.terminate()

    causes = "".join(f"; {cause}: {count}" for cause, count in left_out.items())
    for percentile in (50, 90, 99):
        ours, theirs = np.percentile(pairs, percentile, axis=0)
        title = f"p{percentile} of {len(pairs)} schemas{causes}"
        yield Comparison(title, "ms", {"jfsm": [ours], "XGrammar": [theirs]})
