"""Prints how far loading a model raises this process's peak memory, as a multiple of its weights. Linux only.

python loading_peak.py NAME_OR_FOLDER DTYPE TENSOR_SHARDS
"""

import re
import sys
from pathlib import Path

import jax
from transformers import AutoTokenizer, LlamaConfig, TokenizersBackend  # noqa: F401  Imports do not count.

import jfsm


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


name, dtype, shards = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", shards)
mesh = jax.make_mesh((len(jax.devices()),), ("model",))
before = resident("VmRSS")
params = jfsm.load(name, dtype=dtype, mesh=mesh if shards > 1 else None)
print((resident("VmHWM") - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(params)))
