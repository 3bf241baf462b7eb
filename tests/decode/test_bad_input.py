import jax
import numpy as np
import pytest

import jfsm
from jfsm import Finish
from tests.decode.toys import constant, vocabulary_of

VOCABULARY = vocabulary_of("a", "b")
PARAMS = constant(VOCABULARY, [1, 0, 0])
KEY = jax.random.key(0)


class Unregistered:
    vocabulary, prefill, step = VOCABULARY, None, None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": {"w": np.zeros(3)}}, "jfsm.bind"),
        ({"params": constant(VOCABULARY, [0])}, "1 logits"),
        ({"params": jfsm.bind(lambda _, tokens: tokens, (), VOCABULARY)}, r"logits\[B, T, V\]"),
        ({"fsm": "a+"}, "regex.*choice"),
        ({"fsm": jfsm.compile(jfsm.regex("a"), vocabulary_of("b", "a"))}, "vocabulary"),
        ({"prompt": [0, 3]}, "id 3, which is out of range"),
        ({"prompt": [[0], [-1]]}, "Prompt 1 holds the id -1"),
        ({"prompt": [2**32]}, "out of range"),
        ({"prompt": []}, "no start token"),
        ({"prompt": [[0], []]}, "Prompt 1 is empty"),
        ({"prompt": np.zeros((0, 2), int)}, "batch of prompts is empty"),
        ({"prompt": [0.5]}, "float64"),
        ({"prompt": None}, "NoneType"),
        ({"prompt": [[[0]]]}, "shape"),
        ({"prompt": [[0, [1]]]}, "`prompt` holds lists of unequal shapes"),
        ({"prompt": [3]}, "^generate: .*`prompt` takes ids 0 to 2"),
        ({"fsm": 5}, "^generate: `fsm`: "),
        ({"prompt": "a"}, "ids"),
        ({"prompt": ["a", [0]]}, "mixes"),
        ({"prompt": "a", "prompt_mask": [1]}, "token ids only"),
        ({"prompt_mask": [1, 1]}, "shape"),
        ({"prompt_mask": [[1], [1, 1]]}, "`prompt_mask` holds lists of unequal shapes"),
        ({"prompt_mask": [2]}, "booleans"),
        ({"stop_at": ""}, "empty"),
        ({"stop_at": ["a", ""]}, "empty"),
        ({"stop_at": [1]}, "string"),
        ({"stop_at": "\ud800"}, "Unicode"),
        ({"params": Unregistered()}, "not a pytree"),
        ({"fsm": ["yes", "no"]}, "jfsm.choice"),
        ({"fsm": {"type": "string"}}, "jfsm.json_schema"),
        ({"fsm": int}, "jfsm.json_schema"),
        ({"fsm": [None, None]}, "2 constraints for 1 prompts"),
        ({"fsm": jfsm.stack([None, None], VOCABULARY)}, "2 constraints for 1 prompts"),
        ({"fsm": [jfsm.compile(jfsm.regex("a"), vocabulary_of("b", "a"))]}, "vocabulary"),
        ({"fsm": jfsm.regex("a{5}"), "max_tokens": 4, "close_in_budget": True}, "takes 5 tokens"),
        ({"fsm": jfsm.regex("a"), "max_tokens": 2, "close_in_budget": True, "think_until": "ab"}, "takes 3"),
        ({"num_samples": 0}, "num_samples"),
        ({"think_tokens": 3}, "needs `think_until`"),
        ({"think_until": ""}, "think_until"),
        ({"think_until": 3}, "out of range"),
        ({"think_until": "c"}, "cannot spell the marker"),
        ({"think_until": "a", "think_tokens": -1}, "think_tokens"),
        ({"key": np.zeros(3, np.uint32)}, "JAX key"),
        ({"key": KEY, "top_p": 1e-50}, "top_p"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2.5}, "max_tokens"),
        ({"temperature": 0.7}, "needs a key"),
        ({"key": 0}, "JAX key"),
        ({"key": jax.random.split(KEY, 2)}, "each of 1 prompts"),
        ({"key": KEY, "temperature": -1}, "temperature"),
        ({"key": KEY, "temperature": float("nan")}, "temperature"),
        ({"key": KEY, "top_k": 0}, "top_k"),
        ({"key": KEY, "top_k": 0.5}, "top_k"),
        ({"key": KEY, "top_p": 0}, "top_p"),
        ({"key": KEY, "top_p": "0.9"}, "top_p"),
        ({"key": KEY, "min_p": 1.5}, "min_p"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.generate(**{"params": PARAMS, "fsm": None, "prompt": [0], **changes})


@pytest.mark.parametrize("fsm", [jfsm.regex("a") & jfsm.regex("b"), jfsm.regex("ac")])
def test_a_constraint_that_nothing_can_meet_is_refused(fsm):
    with pytest.raises(jfsm.UnsatisfiableError):
        jfsm.generate(PARAMS, fsm, [0])


def test_traced_prompts_that_would_have_raised_fail_their_row():
    prompts = np.array([[0, 0], [0, 3], [-1, 0], [0, 0], [9, 0]])
    mask = np.array([[1, 1], [1, 1], [1, 1], [0, 0], [0, 1]], bool)
    out = jax.jit(lambda ids, mask: jfsm.generate(PARAMS, jfsm.regex("a"), ids, prompt_mask=mask))(
        prompts, mask
    )
    assert out.finish_reason.tolist() == [Finish.END, *[Finish.ERROR] * 3, Finish.END]
    assert out.text == ["a", "", "", "", "a"]


@pytest.mark.parametrize(
    ("key", "name", "good", "bad"),
    [
        (KEY, "temperature", 1.0, -1.0),
        (None, "temperature", 0.0, 1.0),
        (KEY, "top_k", 1, 0),
        (KEY, "top_p", 0.5, 1.5),
    ],
)
def test_traced_options_that_would_have_raised_fail_the_call(key, name, good, bad):
    finish = jax.jit(
        lambda value: jfsm.generate(PARAMS, jfsm.regex("a"), [0], key=key, **{name: value}).finish_reason
    )
    assert (finish(good), finish(bad)) == (Finish.END, Finish.ERROR)


def test_host_only_values_say_so_under_jit():
    with pytest.raises(jfsm.Error, match="static"):
        jax.jit(lambda n: jfsm.generate(PARAMS, None, [0], max_tokens=n))(3)
    with pytest.raises(jfsm.Error, match="on the host"):
        jax.jit(lambda ids: jfsm.generate(PARAMS, None, ids).text)(np.array([0]))


@pytest.mark.parametrize(
    ("function", "options", "advice"),
    [
        (jfsm.generate, {"num_samples": 10**7, "key": KEY, "max_tokens": 10**5}, "num_samples"),
        (jfsm.beam_search, {"num_beams": 4096, "max_tokens": 1 << 24}, "num_beams"),
        (jfsm.generate_batches, {"num_samples": 10**7, "key": KEY, "max_tokens": 10**5}, "batch_size"),
    ],
)
def test_rows_that_cannot_fit_are_refused_with_the_bytes_that_they_need(function, options, advice):
    params = constant(vocabulary_of("a"), [0, 0])
    with pytest.raises(jfsm.LimitError, match=f"need at least [0-9,]{{17,}} bytes.*`{advice}`"):
        list(function(params, None, [[0]] * 16, **options))


def test_a_very_long_marker_is_refused():
    with pytest.raises(jfsm.LimitError, match="`think_until` has 10,000 bytes"):
        jfsm.generate(constant(vocabulary_of("a"), [0, 0]), None, [0], think_until="a" * 10_000)
