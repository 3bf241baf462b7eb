"""What `jax.export` shows of the program that a GPU or a TPU gets.

`scripts/h100_check.py` shows the rest, from the compiled program.
"""

import collections
import copy
import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir
from jax.interpreters import mlir

import jfsm
from jfsm.decode.inputs import tuning
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config
from jfsm.models.kernels import library
from jfsm.models.weights import weight_shapes
from tests.decode.passes import MODELS, assert_same, model
from tests.decode.test_drafts import random_call
from tests.models.accelerators import traced_for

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
EXPERTS = {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 8,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 2,
}
KERNELS = ("mosaic_gpu_v2", "tpu_custom_call")
NESTS = 'root ::= "aa" root? "bb"'
CACHED = {(slots, 128) for slots in range(128, 4097)}
Operation = collections.namedtuple("Operation", "name operands results")


@pytest.fixture(autouse=True)
def tuned_for_an_accelerator(monkeypatch):
    monkeypatch.setattr(tuning, "_device", lambda: tuning._ACCELERATOR)


def shapes_only(quantized=False, dtype=jnp.bfloat16, mesh=None, **changes):
    config = read_config(FIELDS | changes)
    return Decoder(config, weight_shapes(config, dtype, mesh, quantized), VOCABULARY)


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
        ("cuda", 8, True, {"top_p": 0.9, "draft_tokens": 7, "grammar": NESTS}),
        ("cuda", 64, False, {"batch_size": 32, "draft_tokens": 0}),
        ("tpu", 64, True, {"draft_tokens": 3}),
        ("tpu", 8, False, {"draft_tokens": 0, "grammar": NESTS}),
    ],
)
def test_a_pass_waits_for_nothing_and_reads_each_weight_once(platform, rows, quantized, options):
    params = shapes_only(quantized)
    matrices = [leaf.shape for leaf in jax.tree.leaves(params) if leaf.ndim == 2][1:]  # but the embedding
    bodies = passes(platform, params, rows, **options)
    assert bodies
    for body in bodies:
        assert not {"while", "custom_call"} & {each.name for each in body}
        assert all(elements(each.operands[0]) <= 512 for each in body if each.name == "sort")  # of guesses
        if platform == "cuda":  # A TPU branches without the host, to skip healing and the cache's empty end.
            assert not {"case", "if"} & {each.name for each in body}
            assert not [
                x for each in body if each.name == "slice" for x in each.results if x[1][2:] in CACHED
            ]
        products = [each.operands for each in body if each.name == "dot_general"]
        read = [array for pair in products for array in pair if array[1] in matrices]
        assert sorted(read) == sorted(("bf16", shape) for shape in matrices)
        assert all(pair[0][1][0] >= 8 for pair in products if pair[1][1] in matrices)  # A lone row is slow.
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


def kernels_in(body):
    return [each for each in body if each.name == "custom_call"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options"), [(1, {"draft_tokens": 7}), (4, {"draft_tokens": 0, "num_samples": 8})]
)
def test_a_gpus_kernel_reads_the_cache_and_the_prefix_as_they_lie(rows, options):
    with traced_for("hopper"):
        (body,) = passes("cuda", shapes_only(), rows, **options)
    caches = [4096] if rows == 1 else [3584 * 32, 512 * 4]
    assert [elements(each.operands[1]) for each in kernels_in(body)] == [n * 8 * 128 for n in caches]
    assert not [
        each for each in body if each.name in ("pad", "transpose") and elements(each.results[0]) >= 1 << 22
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "changes", "count"),
    [
        ("hopper", {}, 3),
        ("hopper", {"moe_intermediate_size": 72}, 1),
        ("hopper", {"quantized": True}, 1),
        ("hopper", {"head_dim": 80}, 2),
        ("hopper", {"dtype": jnp.float32}, 0),
        ("ampere", {}, 0),
        ("tpu", {}, 2),
    ],
    ids=str,
)
def test_what_a_kernel_does_not_take_gets_the_plain_form(chip, changes, count):
    """A step has at most a kernel for attention, and two for experts."""
    with traced_for(chip):
        (body,) = passes(
            "tpu" if chip == "tpu" else "cuda", shapes_only(**EXPERTS | changes), 16, draft_tokens=0
        )
    assert len(kernels_in(body)) == count


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["hopper", "tpu"])
def test_rollouts_and_gradients_are_mapped_and_split_over_a_mesh_through_the_kernels(chip, caplog):
    def gradient(params, ids):
        out = jfsm.generate(params, None, ids, max_tokens=9, draft_tokens=2)
        return jax.grad(lambda params: jfsm.score(params, None, ids, out).logprobs.sum())(params)

    def lowered(function, params, shape, platform):
        traced = jax.jit(function).trace(params, jax.ShapeDtypeStruct(shape, jnp.int32))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    platform, mesh = "tpu" if chip == "tpu" else "cuda", jax.sharding.AbstractMesh((2, 2), ("fsdp", "expert"))
    with traced_for(chip):
        split = lowered(gradient, shapes_only(mesh=mesh, **EXPERTS), (8, 1144), platform)
        mapped = lowered(jax.vmap(gradient, (None, 0)), shapes_only(**EXPERTS), (2, 1, 120), platform)
        on_cpu = lowered(gradient, shapes_only(**EXPERTS), (1, 128), "cpu")
    assert not any(name in on_cpu for name in KERNELS)
    assert all(KERNELS[chip == "tpu"] in text for text in (split, mapped))
    assert not caplog.records


@pytest.mark.slow
def test_a_prefix_that_a_mesh_does_not_divide_leaves_the_rows_their_kernel():
    def generate(params, ids):
        return jfsm.generate(
            params, None, ids, key=jax.random.key(0), num_samples=16, max_tokens=512, draft_tokens=0
        )

    with traced_for("hopper"):
        params = shapes_only(mesh=jax.sharding.AbstractMesh((4,), ("data",)))
        traced = jax.jit(generate).trace(params, np.zeros((2, 512), np.int32))
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count(f"@{KERNELS[0]}") == 1


def test_kernels_can_be_turned_off(monkeypatch):
    with traced_for("hopper"):
        assert library.chip() == "hopper"
        with jax.enable_x64():
            assert library.chip() is None
        monkeypatch.setenv("JFSM_KERNELS", "0")
        assert library.chip() is None


def test_a_filter_takes_at_most_eight_passes_over_the_logits():
    def reductions(**options):
        (body,) = passes("cuda", shapes_only(), 2, draft_tokens=0, **options)
        return sum(
            each.name == "reduce" and elements(each.operands[0]) == 2 * len(VOCABULARY) for each in body
        )

    plain = reductions()
    assert reductions(top_k=50) == plain + 8
    assert reductions(top_p=0.9) == plain + 6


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A prompt ends in")
def test_an_accelerators_sizes_give_the_tokens_of_a_cpus(monkeypatch):
    params = model("gemma3-text")
    for seed in range(3):
        fsm, prompts, options = random_call(np.random.default_rng(seed), params, "sampled")
        options |= {"max_tokens": 39}
        found = jfsm.generate(params, fsm, prompts, draft_tokens=3, batch_size=2, **options)
        with monkeypatch.context() as patch:
            patch.setattr(tuning, "_device", lambda: tuning._CPU)
            assert_same(found, jfsm.generate(params, fsm, prompts, draft_tokens=0, **options))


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
