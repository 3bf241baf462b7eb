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

PROGRAMS = Path(__file__).parent / "sharding"
MODELS = Path(__file__).parents[1] / "models"


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", **environment},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_on_simulated_devices():
    python("-m", "pytest", "-q", PROGRAMS / "on_simulated_devices.py", JAX_NUM_CPU_DEVICES="8")


@pytest.mark.slow
def test_two_processes_both_read_one_devices_text_and_save_its_weights(tmp_path):
    folder, pattern, ids = MODELS / "llama-untied", "[a-z]{3,9}[0-9]+", [[5, 6, 7], [80, 90, 100]]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(
            lambda rank: python(
                PROGRAMS / "two_processes.py", address, rank, folder, pattern, ids, tmp_path / "saved"
            ),
            (0, 1),
        )
        expected = jfsm.generate(jfsm.load(folder), jfsm.regex(pattern), ids, max_tokens=12).text
    assert list(map(json.loads, outputs)) == [dict.fromkeys(["eager", "stream"], expected)] * 2
    jax.tree.map(np.testing.assert_array_equal, jfsm.load(tmp_path / "saved"), jfsm.load(folder))


@pytest.mark.slow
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
