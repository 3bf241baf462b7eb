"""Crosses the features with the ways to run them. A new feature adds a row to `CASES`.

`sharding/on_simulated_devices.py` runs the fullest rows on a mesh.
"""

import functools
import pathlib
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jfsm
from jfsm import Finish, processors

FOLDER = pathlib.Path(__file__).parents[1] / "models" / "llama-untied"
PROMPTS = ["Once", "upon a time,", "1"]
KEY = jax.random.key(0)


class Case(NamedTuple):
    patterns: list  # one for all the prompts, or one for each, where None is free text
    options: dict
    traced: dict  # more options, which `jit` takes as arguments
    samples: int | None = None
    last_token: str | None = None  # a special one, which must follow each pattern
    nests: bool = False  # whether the first pattern stands in brackets, to any depth

    @property
    def fsm(self):
        each = [pattern and jfsm.regex(pattern) for pattern in self.patterns]
        each = [fsm + jfsm.special(self.last_token) for fsm in each] if self.last_token else each
        if self.nests:
            each[0] = jfsm.from_gbnf(f'root ::= "(" root ")" | "(" {self.patterns[0]} ")"')
        return each if len(each) > 1 else each[0]

    def generate(self, function, params, **more):
        options = self.options | self.traced | more
        return function(params, self.fsm, PROMPTS, key=KEY, num_samples=self.samples, **options)


EACH = ["[a-e]+[0-9]", None, "[a-c]{2,}-[0-9]+"]
CASES = {
    "one constraint, a special token and a budget": Case(
        ["[a-e ]+[.]"], {"max_tokens": 6, "close_in_budget": True}, {}, last_token="<|endoftext|>"
    ),
    "a grammar among the rows, healing and a budget": Case(
        EACH, {"max_tokens": 8, "close_in_budget": True, "heal": True}, {}, nests=True
    ),
    "a constraint for each row, stops, healing and a budget": Case(
        EACH,
        {
            "max_tokens": 8,
            "close_in_budget": True,
            "stop_at": ["ab", "c"],
            "include_stop": False,
            "heal": True,
        },
        {},
    ),
    "everything": Case(
        EACH,
        {
            "max_tokens": 12,
            "close_in_budget": True,
            "stop_at": "ca",
            "think_until": ": ",
            "heal": True,
            "top_logprobs": 3,
        },
        {
            "think_tokens": 2,
            "temperature": np.array([0.7, 0, 1.5]),
            "top_k": np.array([200, 1, 50]),
            "top_p": 0.95,
            "processors": [
                processors.repetition_penalty(1.3),
                processors.frequency_penalty(0.4),
                processors.min_tokens(7),
            ],
        },
        samples=2,
    ),
}
BEAM_OPTIONS = {"max_tokens", "close_in_budget", "stop_at", "include_stop", "heal"}
SMC_OPTIONS = {*BEAM_OPTIONS, "think_until", "think_tokens"}


@functools.cache
def model(mesh=None):
    return jfsm.load(FOLDER, mesh=mesh)


@functools.cache
def expected(name):
    """Of an eager call on one device."""
    return CASES[name].generate(jfsm.generate, model())


def assert_same(found, expected):
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-4), found, expected)


def assert_obeys(case, out):
    """Judges the texts by `re` and by searching them."""
    stops = np.ravel(case.options.get("stop_at", [])).tolist()
    texts, reasons = np.array(out.text, object), np.asarray(out.finish_reason)
    for row in np.ndindex(texts.shape):
        pattern, text = case.patterns[row[0] % len(case.patterns)], texts[row]
        assert reasons[row] != Finish.ERROR
        if reasons[row] == Finish.STOP and case.options.get("include_stop", True):
            assert text.endswith(tuple(stops))
            text = text[:-1]
        elif case.nests and row[0] == 0:
            opened, closed = re.fullmatch(rf"(\(+){pattern}(\)+)", text).groups()
            assert len(opened) == len(closed)
        elif reasons[row] != Finish.STOP:
            assert pattern is None or re.fullmatch(pattern, text)
        assert not any(stop in text for stop in stops)
        if case.last_token:
            last = np.asarray(out.tokens)[row][np.asarray(out.lengths)[row] - 1]
            assert model().tokenizer.convert_ids_to_tokens(int(last)) == case.last_token


def eager(name, params):
    out = CASES[name].generate(jfsm.generate, params)
    assert_obeys(CASES[name], out)
    assert_same(out, expected(name))


def under_jit(name, params):
    case = CASES[name]

    @jax.jit
    def run(params, table, ids, mask, key, traced):
        options = case.options | traced
        return jfsm.generate(
            params, table, ids, prompt_mask=mask, key=key, num_samples=case.samples, **options
        )

    rows = params.tokenizer(PROMPTS)["input_ids"]
    mask = np.arange(16)[None] < np.array([len(row) for row in rows])[:, None]
    ids = np.array([row + [0] * (16 - len(row)) for row in rows])
    table = jfsm.stack(case.fsm, params) if len(case.patterns) > 1 else jfsm.compile(case.fsm, params)
    assert_same(run(params, table, ids, mask, KEY, case.traced), expected(name))


def streamed(name, params):
    stream = CASES[name].generate(jfsm.stream, params, chunk_tokens=3)
    assert np.array(list(stream), object).sum(axis=0).tolist() == expected(name).text
    assert_same(stream.generation, expected(name))


def in_batches(name, params):
    batches = jax.device_get(list(CASES[name].generate(jfsm.generate_batches, params, batch_size=2)))
    assert_same(jax.tree.map(lambda *parts: np.concatenate(parts), *batches), expected(name))


def scored(name, params):
    case, out = CASES[name], jax.device_get(expected(name))
    scores = jfsm.score(params, case.fsm, PROMPTS, out, **case.options, **case.traced)
    for field in ("logprobs", "model_logprobs", "top_tokens", "top_logprobs"):
        assert_same(getattr(scores, field), getattr(out, field))


def searched(name, params):
    case = CASES[name]
    options = case.options | case.traced
    search = functools.partial(jfsm.beam_search, fsm=case.fsm, prompt=PROMPTS, num_beams=2, **options)
    if refused := options.keys() - BEAM_OPTIONS:
        with pytest.raises(jfsm.UnsupportedError, match="|".join(refused)):
            search(params)
        return
    beams = search(params)
    assert_obeys(case, beams)
    assert all(first != second for first, second in beams.text)
    assert (np.diff(beams.scores) <= 0).all()
    assert_same(beams, search(model()))


def weighed(name, params):
    """Resampled at each step, so a particle's log-probabilities are right only if its cache followed it."""
    case = CASES[name]
    options = {
        option: value for option, value in (case.options | case.traced).items() if option in SMC_OPTIONS
    }
    run = functools.partial(
        jfsm.smc, fsm=case.fsm, prompt=PROMPTS, num_particles=4, key=KEY, resample_below=1.0
    )
    out = jax.device_get(run(params, **options))
    assert_obeys(case, out)
    assert_same(jfsm.score(model(), case.fsm, PROMPTS, out, **options).model_logprobs, out.model_logprobs)


FULLEST = [
    "a grammar among the rows, healing and a budget",
    "a constraint for each row, stops, healing and a budget",
    "everything",
]
WAYS = [eager, under_jit, streamed, in_batches, scored, searched]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in FULLEST)) for name in CASES]
)
def test_every_way_gives_the_same(name, way, request):
    if name not in FULLEST or way is eager:  # The other ways are then held against an optimised program.
        request.getfixturevalue("optimised")
    way(name, model())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a grammar among the rows, healing and a budget", "everything"])
def test_particles(name):
    weighed(name, model())
