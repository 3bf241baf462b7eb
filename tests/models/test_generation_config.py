"""A checkpoint's generation config, as options for `generate`."""

import json
import math
import re

import jax
import numpy as np
import pytest

import jfsm
from jfsm.processors import logit_bias, min_tokens, repetition_penalty

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
GREEDY = {"temperature": 0}


@pytest.fixture
def load(checkpoint):
    def with_settings(**settings):
        folder = checkpoint()
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return jfsm.load(folder)

    return with_settings


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"pad_token_id": 0, "use_cache": False, "num_beams": 1, "top_p": 1.0, "max_length": 512}, GREEDY),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "temperature": 0.6}, {"temperature": 0.6}),
        (
            {"do_sample": True, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
            {"temperature": 1, "top_k": 20, "top_p": 0.8, "min_p": 0.1},
        ),
        ({"max_new_tokens": 9, "max_length": 30}, GREEDY | {"max_tokens": 9}),
        ({"num_return_sequences": 2}, GREEDY | {"num_samples": 2}),
        ({"stop_strings": ["."]}, GREEDY | {"stop_at": ["."], "include_stop": True}),
    ],
)
def test_options(load, settings, expected):
    assert load(**settings).generation_options == expected


def test_processors_come_in_the_order_of_transformers(load):
    params = load(
        min_new_tokens=3, bad_words_ids=[[5], [256]], repetition_penalty=1.3, sequence_bias=[[[4], 2.0]]
    )
    expected = [logit_bias({4: 2}), repetition_penalty(1.3), logit_bias({5: -math.inf}), min_tokens(3)]
    jax.tree.map(np.testing.assert_array_equal, params.generation_options["processors"], expected)


def test_generate_takes_them(load):
    params = load(do_sample=True, top_p=0.9, sequence_bias=[[[64], 100.0]], max_new_tokens=3)
    assert jfsm.generate(params, None, "Hi", key=jax.random.key(0), **params.generation_options).text == "aaa"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("num_beams", 4),
        ("begin_suppress_tokens", [1]),
        ("bad_words_ids", [[1, 2]]),
        ("max_length", 30),
        ("temperature", 0.6),
    ],
)
def test_what_the_options_leave_out_is_named(load, name, value):
    params = load(**{name: value})
    with pytest.warns(UserWarning, match=re.escape(f"leaves out {name}={value} of")) as caught:
        assert params.generation_options == GREEDY
    assert caught[0].filename == __file__


def test_config_json_serves_where_there_is_no_generation_config(checkpoint):
    folder = checkpoint(do_sample=True, top_k=3, suppress_tokens=[4])
    params = jfsm.load(folder)
    assert (params.generation_options, params.suppressed_ids) == ({"temperature": 1, "top_k": 3}, (4,))
    (folder / "generation_config.json").write_text("{}")
    params = jfsm.load(folder)
    assert (params.generation_options, params.suppressed_ids) == (GREEDY, ())


def test_suppressed_ids_are_sorted_tokens_and_stay_with_the_model(load):
    params = load(suppress_tokens=[9, 2, 9, -1, 999])
    tuned = jfsm.lora.add(params, key=jax.random.key(0), targets="v_proj")
    assert params.suppressed_ids == jax.eval_shape(jfsm.lora.merge, tuned).suppressed_ids == (2, 9)


@pytest.mark.parametrize("ids", [3, ["3"], [1.0], [True]])
def test_suppressed_tokens_that_are_no_ids(load, ids):
    with pytest.raises(jfsm.Error, match="suppress_tokens must be a list"):
        load(suppress_tokens=ids)
