"""A process's devices are fixed when JAX starts, so most of these checks run in processes of their own."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jfsm
from jfsm.tokens.layouts import class_map

PROGRAMS = Path(__file__).parent / "sharding"
MODELS = Path(__file__).parents[1] / "models"


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def test_on_simulated_devices():
    python("-m", "pytest", "-q", PROGRAMS / "on_simulated_devices.py", JAX_NUM_CPU_DEVICES="8")


def test_two_processes_both_read_one_devices_text():
    folder, pattern, ids = MODELS / "llama-untied", "[a-z]{3,9}[0-9]+", [[5, 6, 7], [80, 90, 100]]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(
            lambda rank: python(PROGRAMS / "two_processes.py", address, rank, folder, pattern, ids), (0, 1)
        )
        expected = jfsm.generate(jfsm.load(folder), jfsm.regex(pattern), ids, max_tokens=12).text
    assert list(map(json.loads, outputs)) == [dict.fromkeys(["eager", "stream"], expected)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_bfloat16_peaks_below_one_and_a_half_times_the_weights(tmp_path):
    """The checkpoint takes 256 MB, in two matrices: a float32 copy of either would pass the limit."""
    folder, rows = shutil.copytree(MODELS / "llama-untied", tmp_path / "large"), 4_000_000
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.ones((rows, 16), jnp.bfloat16)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"vocab_size": rows}))
    assert 1 <= float(python(PROGRAMS / "loading_peak.py", folder, "bfloat16", 4)) <= 1.5


@pytest.mark.parametrize("width", [5, 2049])
def test_a_tpus_masks_equal_indexing(width):
    random = np.random.default_rng(width)
    columns = random.random((4, width)) < np.array([0, 0.5, 0.9, 1])[:, None]
    classes = random.permuted(np.tile(np.arange(width, dtype=np.uint16), (4, 2)), axis=1)
    shared, by_row = jax.jit(class_map._by_product), jax.jit(class_map._by_selects)
    np.testing.assert_array_equal(shared(columns, classes[0]), columns[:, classes[0]])
    np.testing.assert_array_equal(by_row(columns, classes), np.take_along_axis(columns, classes, axis=1))


def test_a_tpus_branches_give_the_same_tokens(monkeypatch):
    def generate(params, fsm):
        return jfsm.generate(params, fsm, ["Once", "upon a"], max_tokens=12)

    params, fsm = jfsm.load(MODELS / "llama-untied"), jfsm.regex("[a-z]{3,9}[0-9]+")
    expected, taken = generate(params, fsm), set()

    def as_on_tpu(*arguments, default, tpu=None, **_):
        taken.add(getattr(tpu or default, "__name__", None))
        return (tpu or default)(*arguments)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_tpu)
    # A setting of its own keeps these traces from other tests.
    with jax.default_matmul_precision("F32_F32_F32"):
        found = generate(params, fsm)
    assert taken >= {"by_lanes", "_by_product", "_likeliest_at_once", "_rows_first"}
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)
