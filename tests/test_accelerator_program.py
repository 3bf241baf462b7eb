"""What `jax.export` shows of the program that a GPU or a TPU gets, and that its stages change no result.

`scripts/h100_check.py` shows the rest, from the compiled program.
"""

import collections
import copy
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import jfsm
from jfsm.decode.inputs import tuning
from jfsm.decode.model import adapt
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config
from jfsm.models.weights import weight_shapes
from tests.decode.passes import MODELS, assert_same, model
from tests.decode.test_drafts import random_call

VOCABULARY = jfsm.Vocabulary(
    [None, *(bytes([a, b]) for a in range(48, 112) for b in range(48, 112))][:4096], 0
)
FIELDS = {
    "model_type": "llama",
    "vocab_size": len(VOCABULARY),
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 16,
}
NESTS = 'root ::= "aa" root? "bb"'
CACHED = {(slots, 128) for slots in range(128, 4097)}
Operation = collections.namedtuple("Operation", "name operands results")


@pytest.fixture(autouse=True)
def tuned_for_an_accelerator(monkeypatch):
    monkeypatch.setattr(tuning, "_device", lambda: tuning._ACCELERATOR)


def shapes_only(quantized=False, **changes):
    config = read_config(FIELDS | changes)
    return Decoder(config, weight_shapes(config, jnp.bfloat16, quantized=quantized), VOCABULARY)


def passes(platform, params, prompts, grammar="root ::= [a-c]+", **options):
    """For each loop that runs a pass, the operations of its body and of all that it calls."""

    @jax.jit
    def generate(params, table, ids, key):
        return jfsm.generate(params, table, ids, key=key, max_tokens=3584, **options).tokens

    table, ids = jfsm.compile(jfsm.from_gbnf(grammar), params), np.zeros((prompts, 512), np.int32)
    exported = jax.export.export(generate, platforms=[platform])(params, table, ids, jax.random.key(0))
    with mlir.make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        functions = {op.attributes["sym_name"].value: op.operation for op in module.body.operations}

        def inside(outer):
            for operation in (op.operation for region in outer.regions for block in region for op in block):
                yield operation
                is_call = operation.name == "func.call"
                yield from inside(functions[operation.attributes["callee"].value] if is_call else operation)

        def described(operation):
            name, values = operation.name.partition(".")[2], (operation.operands, operation.results)
            if name == "case":  # JAX writes the choice of a platform as one whose outcome is fixed.
                index = getattr(operation.operands[0].owner, "name", "")
                name = "no choice" if len(operation.regions) == 1 or index == "stablehlo.constant" else name
            arrays = (
                [each.type for each in some if isinstance(each.type, ir.RankedTensorType)] for some in values
            )
            return Operation(
                name, *([(str(x.element_type), tuple(x.shape)) for x in some] for some in arrays)
            )

        def runs_a_pass(loop):
            own = loop.regions[1].blocks[0].operations
            return "pass/" not in str(loop.location)[:200] and any(
                "pass/" in str(op.location)[:200] for op in own
            )

        loops = [each for each in inside(functions["main"]) if each.name == "stablehlo.while"]
        return [list(map(described, inside(loop))) for loop in loops if runs_a_pass(loop)]


def elements(array):
    return math.prod(array[1])


@pytest.mark.parametrize(
    ("platform", "rows", "quantized", "options"),
    [
        ("cuda", 1, False, {"top_p": 0.9, "top_k": 50, "draft_tokens": 0}),
        ("cuda", 8, True, {"top_p": 0.9, "draft_tokens": 7}),
        ("cuda", 64, False, {"batch_size": 32, "draft_tokens": 0}),
        ("tpu", 64, True, {"draft_tokens": 3}),
        ("cuda", 8, False, {"draft_tokens": 2, "grammar": NESTS}),
        ("tpu", 8, False, {"draft_tokens": 0, "grammar": NESTS}),
    ],
)
def test_a_pass_waits_for_nothing_and_reads_each_weight_once(platform, rows, quantized, options):
    params = shapes_only(quantized)
    matrices = [leaf.shape for leaf in jax.tree.leaves(params) if leaf.ndim == 2][1:]  # but the embedding
    bodies = passes(platform, params, rows, **options)
    assert bodies
    for body in bodies:
        # A TPU branches without the host, and so skips healing's mask once no row needs it.
        masks = [[("i1", (count, len(VOCABULARY)))] for count in (rows, rows * (options["draft_tokens"] + 1))]
        names = {x.name for x in body if not (platform == "tpu" and x.name == "case" and x.results in masks)}
        assert not {"while", "case", "if", "sort", "custom_call"} & names
        products = [each.operands for each in body if each.name == "dot_general"]
        read = [array for pair in products for array in pair if array[1] in matrices]
        assert sorted(read) == sorted(("bf16", shape) for shape in matrices)
        assert all(pair[0][1][0] >= 8 for pair in products if pair[1][1] in matrices)  # A lone row is slow.
        assert not [x for each in body if each.name == "slice" for x in each.results if x[1][2:] in CACHED]
        assert not [x for each in body for x in each.results if x[0] == "f32" and x[1] in matrices]
        # Only these keep XLA from widening 8-bit weights before the loop.
        tied = [
            x[1]
            for each in body
            if each.name == "optimization_barrier"
            for x in each.operands
            if x[0] == "i8"
        ]
        assert sorted(tied) == sorted(matrices) * quantized


def test_a_long_cache_is_read_in_stages_and_a_small_one_at_once():
    def slots_read(body):
        return {
            x[1][2] for each in body if each.name == "dot_general" for x in each.operands if len(x[1]) == 4
        }

    assert list(map(slots_read, passes("cuda", shapes_only(), 1, draft_tokens=0))) == [{4096}]
    read = [slots for body in passes("cuda", shapes_only(), 64, draft_tokens=0) for slots in slots_read(body)]
    assert len(read) >= 3
    assert read == sorted(set(read))
    assert 512 < read[0] <= 1536
    assert read[-1] == 4096


def test_stages_end_where_a_sliding_window_is_full():
    params, found = shapes_only(model_type="mistral", sliding_window=4096), []
    jax.eval_shape(lambda params: found.extend(tuning.stages(adapt(params), 256, 16, 32_768, True)), params)
    assert len(found) == 3
    assert max(found) < 4096


def test_each_filter_takes_eight_passes_over_the_logits():
    def reductions(**options):
        (body,) = passes("cuda", shapes_only(), 2, draft_tokens=0, **options)
        return sum(
            each.name == "reduce" and elements(each.operands[0]) == 2 * len(VOCABULARY) for each in body
        )

    plain = reductions()
    assert reductions(top_k=50) == plain + 8
    assert reductions(top_p=0.9) == plain + 9  # and one for the total


def test_no_array_of_a_prefill_or_a_gradient_grows_with_the_square_of_the_length():
    def gradient(params, ids):
        out = generate(params, ids)
        return jax.grad(lambda params: jfsm.score(params, None, ids, out).logprobs.sum())(params)

    def generate(params, ids):
        return jfsm.generate(params, None, ids, max_tokens=4, draft_tokens=0)

    def largest(length):
        program = jax.jit(gradient)
        text = program.trace(shapes_only(), np.zeros((1, length), np.int32)).lower(
            lowering_platforms=("cuda",)
        )
        types = {word.partition(">")[0] for word in text.as_text().split("tensor<")[1:]}
        return max(math.prod(map(int, each.split("x")[:-1])) for each in types if "complex" not in each)

    assert largest(32_768) <= 2.1 * largest(16_384) < 32 * 16_384**2 / 8


def in_short_stages(monkeypatch, call):
    """What the call gives in one loop, and what it gives with a cache that grows three times."""
    with monkeypatch.context() as patch:
        patch.setattr(
            tuning,
            "stages",
            lambda params, rows, width, max_len, is_traced: (width + 1, width + 7, width + 20),
        )
        found = call()
    return found, call()


@pytest.mark.filterwarnings("ignore:A prompt ends in")
@pytest.mark.parametrize(("guesses", "slots"), [(0, None), pytest.param(3, 2, marks=pytest.mark.slow)])
def test_stages_give_the_tokens_of_one_loop(monkeypatch, guesses, slots):
    params, longest = model("gemma3-text"), 0
    for seed in range(6):
        fsm, prompts, options = random_call(np.random.default_rng(seed), params, "sampled")
        prompts[0] = [65] * 16  # It has no padding, so it needs every slot.
        options |= {"max_tokens": 39, "draft_tokens": guesses, "batch_size": slots}
        found, expected = in_short_stages(
            monkeypatch, functools.partial(jfsm.generate, params, fsm, prompts, **options)
        )
        assert_same(found, expected)
        longest = max(longest, found.lengths[0])
    assert longest > 20


@pytest.mark.slow
@pytest.mark.parametrize("way", ["beams", "stream", "batches", "contexts"])
def test_every_loop_runs_in_stages(monkeypatch, way):
    params, fsm, prompts = model("llama"), jfsm.regex("[0-9]{30}"), [[65] * 16, [66, 67], [68]]
    options = {"max_tokens": 30, "draft_tokens": 0}

    def contexts():
        batches = jfsm.generate_batches(
            params, jfsm.regex("[0-9]{4}"), prompts[:1], keep_context=True, **options
        )
        return jfsm.generate(params, fsm, [[65]], context=next(batches).context, **options).text

    calls = {
        "beams": lambda: jfsm.beam_search(params, fsm, prompts[0], num_beams=2, max_tokens=30).text,
        "stream": lambda: ["".join(jfsm.stream(params, fsm, prompts[0], **options))],
        "batches": lambda: [
            text
            for out in jfsm.generate_batches(params, fsm, prompts, batch_size=2, **options)
            for text in out.text
        ],
        "contexts": contexts,
    }
    found, expected = in_short_stages(monkeypatch, calls[way])
    assert found == expected
    assert {len(text) for text in found} == {30}


def test_a_lone_row_that_a_gpu_repeats_gives_the_same_logits(monkeypatch):
    def logits(params):
        _, cache = params.prefill(tokens, tokens > 0, 12)
        return params.step(tokens[:, 1], params.step(tokens[:, 0], cache)[1])[0]

    def as_on_a_gpu(*arguments, default, **branches):
        taken.add(getattr(branches.get("cuda"), "__name__", None))
        return branches.get("cuda", default)(*arguments)

    params, tokens, taken = jfsm.load(MODELS / "llama", dtype="bfloat16"), np.arange(60, 69)[None], set()
    expected, params = logits(params), copy.copy(params)
    params._config = dataclasses.replace(params._config, family="as on a GPU")  # so that it is traced again
    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_a_gpu)
    np.testing.assert_allclose(logits(params), expected, atol=0.02)
    assert "repeated" in taken
