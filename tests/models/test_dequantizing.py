"""Checkpoints that are already FP8 or MXFP4, beside their logits once transformers dequantizes them."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jfsm
from jfsm.models.checkpoints import stored
from jfsm.models.checkpoints.dequantizing import dequantized, read_quantization
from tests.models.test_loading import assert_same, rewrite
from tests.models.test_saving import assert_is_refused

FORMS = ["fp8-blocks", "fp8-tensors", "fp8-rows", "mxfp4"]
E4M3 = jnp.float8_e4m3fn
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize("form", FORMS)
def test_the_logits_are_those_of_transformers_and_a_save_is_an_ordinary_checkpoint(
    checkpoint, tmp_path, form
):
    folder, saved = checkpoint(f"quantized/{form}"), tmp_path / "saved"
    params, (case,) = jfsm.load(folder), json.loads((folder / "reference.json").read_text())
    tokens = np.array([case["tokens"]])
    logits = np.asarray(params.forward(tokens, tokens >= 0))
    np.testing.assert_allclose(logits[0][:, case["columns"]], case["logits"], atol=5e-5)

    assert_is_refused(jfsm.save, params, folder, "holds a quantized checkpoint|holds something else")
    jfsm.save(params, saved)
    assert "quant" not in (saved / "config.json").read_text()
    assert {tensor.dtype.name for tensor in load_file(saved / "model.safetensors").values()} == {"float32"}
    for options in {}, {"dtype": "bfloat16"}, {"quantize": "int8"}:
        assert_same(*(jax.tree.leaves(jfsm.load(each, **options)) for each in (folder, saved)))


def test_fbgemm_has_the_same_tensors_as_compressed_tensors(checkpoint):
    expected, path = jfsm.load(folder := checkpoint("quantized/fp8-rows")), folder / "config.json"
    fields = json.loads(path.read_text()) | {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    path.write_text(json.dumps(fields))
    found = jfsm.load(folder)  # Its products are not rounded to the scales' bfloat16.
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=2**-8), found, expected)


def opened(folder, tensors, **settings):
    save_file(tensors, folder / "tensors")
    found = {tensor.name: tensor for tensor in stored.stored_tensors(folder / "tensors")}
    return dequantized(found, read_quantization({"quantization_config": {"quant_method": "fp8", **settings}}))


@pytest.mark.parametrize(
    ("shape", "grid", "declared", "block"),
    [
        ((9, 7), (3, 2), [4, 5], (4, 5)),  # DeepSeek has 576 rows in blocks of 128.
        ((6, 6), (2, 2), [4, 4], (4, 4)),  # and not 3 by 3
        ((6, 6), (2, 3), None, (3, 2)),
        ((6, 6), (1,), [4, 4], (6, 6)),
        ((3, 9, 7), (3, 3, 2), [4, 5], (1, 4, 5)),
        ((3, 6, 6), (3,), None, (1, 6, 6)),
    ],
)
@pytest.mark.parametrize(("dtype", "exponents"), [(E4M3, False), (jnp.float8_e5m2, True)])
def test_each_value_takes_its_own_blocks_scale(
    tmp_path, monkeypatch, shape, grid, declared, block, dtype, exponents
):
    monkeypatch.setattr(stored, "BLOCK_ENTRIES", 21)  # Each read starts inside a block.
    random = np.random.default_rng(0)
    values, powers = random.normal(size=shape).astype(dtype), random.integers(-9, 9, grid)
    scales = (powers + 127).astype(np.uint8) if exponents else (2.0**powers).astype(jnp.bfloat16)
    tensors = {"w": values, "w_scale_inv": scales, "a.input_scale": np.ones(1), "a.k_scale": np.ones(1)}
    [found] = opened(tmp_path, tensors, weight_block_size=declared).values()
    powers = powers.reshape(grid + (1,) * (len(shape) - len(grid)))
    expected = [float(values[at]) * 2.0 ** powers[tuple(np.array(at) // block)] for at in np.ndindex(shape)]
    np.testing.assert_array_equal(found.read(np.dtype(np.float32)).ravel(), expected)


def test_little_more_than_the_result_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BLOCK_ENTRIES", 1 << 14)
    tensors = {
        "a": np.ones((1024, 1024), E4M3),
        "a_scale_inv": np.ones((8, 8), np.float32),
        "b_blocks": np.ones((64, 128, 4, 16), np.uint8),
        "b_scales": np.ones((64, 128, 4), np.uint8),
    }
    for tensor in opened(tmp_path, tensors).values():
        tracemalloc.start()
        size = tensor.read(np.dtype(jnp.bfloat16)).nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.25 * size == 1.25 * 2**21


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq"}, "'awq'"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4}, "quant_method=None"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        (compressed(type="int", num_bits=8), "8-bit 'int'"),
        (compressed(type="float", num_bits=4), "4-bit 'float'"),
        (compressed(type="float", symmetric=False), "zero points"),
        (compressed(type="float") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed(type="float") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mistral3"])
def test_other_quantizations_are_refused_in_one_line_before_any_download(checkpoint, family, settings, named):
    modules = [f"model.layers.{n}.mlp.gate" for n in range(2000)]
    folder = checkpoint(family, quantization_config=settings | {"modules_to_not_convert": modules})
    (folder / "model.safetensors").unlink()
    with pytest.raises(jfsm.UnsupportedError, match=rf"^(?=.*{named}).{{,200}}$"):
        jfsm.load(folder)


def test_no_refusal_prints_a_long_list(checkpoint):
    with pytest.raises(jfsm.UnsupportedError, match=r"^pruned_heads=.{,300}$"):
        jfsm.load(checkpoint(pruned_heads={str(n): [0] for n in range(2000)}))


@pytest.mark.parametrize(
    ("dtype", "scales", "settings", "message"),
    [
        (E4M3, None, {"quant_method": "fp8"}, "there is no .*up_proj.weight_scale_inv"),
        (E4M3, (3, 1), {"quant_method": "fp8"}, r"shape \(3, 1\)\) cannot be the scales"),
        (E4M3, (40,), {"quant_method": "fp8"}, "cannot be the scales"),
        (E4M3, (1, 1), None, "stored as F8_E4M3"),
        (np.float32, (1, 1), {"quant_method": "fp8"}, "Unexpected tensors: .*scale_inv"),
        (E4M3, (1, 1), {"quant_method": "fp8", "weight_block_size": [0, 1]}, "two positive integers"),
    ],
)
def test_scales_that_do_not_fit(checkpoint, dtype, scales, settings, message):
    extra = {UP: np.ones((40, 24), dtype)} | ({f"{UP}_scale_inv": np.ones(scales)} if scales else {})
    with pytest.raises(jfsm.Error, match=message):
        jfsm.load(rewrite(checkpoint(quantization_config=settings), lambda tensors: tensors | extra))
