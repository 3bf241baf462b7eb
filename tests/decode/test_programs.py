"""Eager calls share a few programs, and a process keeps a bounded number of them."""

import functools
import gc
import threading

import jax
import jax.extend
import numpy as np
import pytest

import jfsm
from jfsm import _programs, _progress
from jfsm.decode.engine import driver
from jfsm.decode.inputs import tuning
from tests.decode.passes import assert_same
from tests.decode.toys import Wrapped, constant, tiny_llama, vocabulary_of

KEY = jax.random.key(0)
WORDS = jfsm.regex("[a-z]{3,9}")
PROMPTS = ["a", "bc ", "def", "g", "hi there", "j", "kl", "m"]


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(tuning, "_device", lambda: tuning._CPU)


@pytest.mark.slow
def test_other_sizes_and_samplers_run_the_same_programs_and_get_their_own_results(compiled, monkeypatch):
    monkeypatch.setattr(tuning, "_is_large", lambda model: True)
    calls = [
        (WORDS, PROMPTS, {"key": KEY, "max_tokens": 9}),
        (None, PROMPTS[:5], {"max_tokens": 20}),
        (jfsm.regex("[0-9]+"), PROMPTS[2:], {"key": KEY, "top_k": 3, "max_tokens": 5, "stop_at": "1"}),
        (None, PROMPTS[:7], {"key": KEY, "top_p": [0.9] * 7, "min_p": 0.1, "max_tokens": 12}),
    ]
    found = [jfsm.generate(tiny_llama(), *calls[0][:2], **calls[0][2])]
    compiled.clear()
    found += [jfsm.generate(tiny_llama(), fsm, prompts, **options) for fsm, prompts, options in calls[1:]]
    assert set(compiled) <= {"_split", "_start"}  # A key's split, and a look at a new table.
    for out, (fsm, prompts, options) in zip(found[1:], calls[1:], strict=True):
        assert_same(out, jfsm.generate(Wrapped(tiny_llama()), fsm, prompts, **options))


def test_the_rows_that_fill_a_batch_up_take_no_steps(monkeypatch):
    steps, run = [], driver._run
    monkeypatch.setattr(driver, "_run", lambda *given: steps.append(run(*given)) or steps[-1])
    out = jfsm.generate(tiny_llama(), jfsm.regex("[0-9]{3}"), PROMPTS[:5])
    rows, progress = steps[-1][0]
    assert (out.lengths.tolist(), rows.lengths.tolist(), progress.step) == ([3] * 5, [3] * 5 + [0] * 3, 3)


def test_twelve_turns_of_a_conversation_run_one_loop(compiled):
    context = None
    for turn in range(12):
        context = jfsm.generate(
            tiny_llama(), WORDS, f" And {turn}:", context=context, keep_context=True
        ).context
    assert context.lengths[0] > 100
    assert compiled.count("_run") <= 1
    assert compiled.count("_extend") <= 1


def test_programs_that_have_not_been_used_for_long_are_freed(monkeypatch):
    def live():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    monkeypatch.setitem(_programs._SLOTS, False, functools.lru_cache(maxsize=3)(_programs._slot))
    double, before = _programs.program()(lambda x: 2 * x), live()
    assert [np.sum(np.asarray(double(np.ones(size)))) for size in range(1, 9)] == list(range(2, 18, 2))
    assert live() - before == 3


def test_a_slow_call_says_what_it_is_doing(monkeypatch):
    class Bar(_progress.tqdm):
        def refresh(self, *args, **kwargs):
            shown.append((self.desc, self.n, self.total))
            drawn.set()

    def when_shown(stage, function):
        def call(*arguments):
            while not any(stage in desc for desc, *_ in shown):
                assert drawn.wait(60)
                drawn.clear()
            return function(*arguments)

        return call

    shown, drawn = [], threading.Event()
    for name, value in {"_PATIENCE": 0, "_REDRAW": 0.01, "tqdm": Bar}.items():
        monkeypatch.setattr(_progress, name, value)
    monkeypatch.setattr(driver, "_run", when_shown("tokens", driver._run))
    jfsm.generate(constant(vocabulary_of("slow"), [1, 0]), None, [0], max_tokens=70)
    assert ("jfsm: tokens", 1, 70) in shown
    assert any("XLA is compiling" in desc for desc, *_ in shown)


def test_an_interrupt_stops_a_call_between_two_chunks(monkeypatch):
    def interrupted(*given):
        if chunks:
            raise KeyboardInterrupt
        chunks.append(run(*given))
        return chunks[0]

    chunks, run = [], driver._run
    monkeypatch.setattr(driver, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jfsm.generate(constant(vocabulary_of("a"), [1, 0]), None, [0], max_tokens=10_000)
    assert chunks[0][0][0].lengths[0] <= 65
    assert not [thread for thread in threading.enumerate() if "_draw" in thread.name]
