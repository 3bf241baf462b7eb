"""`close_in_budget`."""

import contextlib
import itertools
import json
import re

import jax
import jsonschema
import numpy as np
import pytest

import jfsm
from tests.decode.toys import Script, constant, vocabulary_of

PIECES = [*'abc019 ,:.-"[]{}\n', "ab", '",', '"]', '{"', '":', "true", "10"]
VOCABULARY = vocabulary_of(*PIECES)
RANDOM = Script(
    2 * np.random.default_rng(0).normal(size=(25, 24, len(VOCABULARY))).astype(np.float32), VOCABULARY
)
PATTERNS = ["(ab|c)+1{3}", r"[a-c ]{6,}\.", r"(?=.*9)\w{2,}"]
SCHEMAS = [
    {"type": "array", "items": {"type": "string"}, "minItems": 1},
    {
        "type": "object",
        "properties": {"a": {"type": "integer", "minimum": 10}, "b": {"type": "array"}},
        "required": ["a"],
    },
]


def is_valid(constraint, text):
    if isinstance(constraint, str):
        return re.fullmatch(constraint, text) is not None
    return jsonschema.Draft202012Validator(constraint).is_valid(json.loads(text))


@pytest.mark.usefixtures("optimised")  # Otherwise its many rows take longer to run than to compile.
@pytest.mark.parametrize("constraint", PATTERNS + SCHEMAS, ids=str)
def test_every_sample_matches_at_every_budget(constraint):
    """Each row has its own budget, from the least that is not refused up to 24."""
    fsm = jfsm.regex(constraint) if isinstance(constraint, str) else jfsm.json_schema(constraint)
    prompts, options = np.tile(np.arange(25), 24)[:, None], {"num_samples": 6, "close_in_budget": True}
    for least in range(1, 12):
        budgets = np.arange(1, 25).repeat(25).clip(min=least)
        with contextlib.suppress(jfsm.UnsatisfiableError):
            out = jfsm.generate(RANDOM, fsm, prompts, max_tokens=budgets, key=jax.random.key(0), **options)
            break
    else:
        pytest.fail("Every budget was refused.")
    assert out.matched.all()
    assert (out.lengths <= budgets[:, None]).all()
    assert all(is_valid(constraint, text) for text in set(itertools.chain(*out.text)))


def test_no_tokenisation_that_fits_is_lost(in_layout):
    pieces, patterns = ["a", "b", "ab", "bba"], ["(ab|b)*a", "a{3}|b{5}|ab+", "(aab)+|b"]
    params = constant(vocabulary_of(*pieces), [0] * 5)
    table = in_layout(jfsm.stack([jfsm.regex(pattern) for pattern in patterns], params))
    out = jfsm.generate(
        params, table, [[0]] * 3, num_samples=1500, key=jax.random.key(0), max_tokens=3, close_in_budget=True
    )
    for pattern, rows in zip(patterns, out.tokens.tolist(), strict=True):
        fitting = {
            ids
            for length in range(4)
            for ids in itertools.product(range(4), repeat=length)
            if re.fullmatch(pattern, "".join(pieces[id_] for id_ in ids))
        }
        assert {tuple(id_ for id_ in row if id_ != 4) for row in rows} == fitting


def test_forced_says_when_the_budget_overruled_the_model():
    params = constant(vocabulary_of("a", "."), [2, 1, 0], [1, 2, 0])
    out = jfsm.generate(params, jfsm.regex(r"a+\."), [[0], [1]], max_tokens=4, close_in_budget=True)
    assert (out.text, out.forced.tolist()) == (["aaa.", "a."], [True, False])
    assert not jfsm.generate(params, jfsm.regex(r"a+\."), [[0], [1]], max_tokens=4).forced.any()


def test_a_traced_table_that_cannot_fit_fails_its_row():
    params = constant(vocabulary_of("a"), [0, 0])
    run = jax.jit(lambda table: jfsm.generate(params, table, [[0], [0]], max_tokens=2, close_in_budget=True))
    out = run(jfsm.stack([jfsm.regex("aa"), jfsm.regex("aaa")], params))
    assert out.finish_reason.tolist() == [jfsm.Finish.END, jfsm.Finish.ERROR]
