"""Compiles programs for H100s that are not there. It needs the `cuda` extra."""

import functools
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jfsm.decode.inputs import tuning

MEMORY = 0.75 * 78 * 2**30 / 1e9  # GB. Of the card's usable 78 GiB, JAX takes this share by default.
_CARD = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 22 } runtime_version { major: 13 }
"""


class Compiled(NamedTuple):
    text: str
    thunks: str
    temporaries: float  # GB on each card
    results: float
    arguments: float
    aliased: float  # results that take the place of arguments
    log: str

    @property
    def memory(self) -> float:
        return self.arguments + self.results + self.temporaries - self.aliased


@functools.cache
def _cards(count: int) -> list[jax.Device]:
    return topologies.get_topology_desc("h100", "cuda", target_config=_CARD, topology=f"1x1x{count}").devices


def as_default_device() -> None:
    """From now on jfsm chooses its sizes and its kernels as it would on the card."""
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program dumps no thunks.
    mock.patch.object(tuning, "_device", return_value=tuning._ACCELERATOR).start()
    mock.patch("jax.extend.backend.get_default_device", return_value=_cards(1)[0]).start()


def mesh(**sizes: int) -> Mesh:
    return Mesh(np.reshape(_cards(math.prod(sizes.values())), tuple(sizes.values())), tuple(sizes))


def lower(function: Callable[..., Any], *arguments: Any) -> jax.stages.Lowered:
    """Arrays keep a sharding that they have on a mesh of cards, and the others lie whole on each card."""
    given = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    cards = next((each.mesh for each in given if isinstance(each, NamedSharding)), None)
    whole = NamedSharding(cards or Mesh(_cards(1), "card"), PartitionSpec())

    def on_cards(like: Any) -> jax.ShapeDtypeStruct:
        own = getattr(like, "sharding", None)
        return jax.ShapeDtypeStruct(
            like.shape, like.dtype, sharding=own if isinstance(own, NamedSharding) else whole
        )

    return jax.jit(function).lower(*jax.tree.map(on_cards, arguments))


def compiled(lowered: jax.stages.Lowered, flags: dict[str, str] | None = None) -> Compiled:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        options = {"xla_gpu_autotune_level": "0", "xla_dump_to": folder, **(flags or {})}
        stderr = os.dup(2)  # XLA's warnings come from C++, past `sys.stderr`.
        os.dup2(log.fileno(), 2)
        try:
            program = lowered.compile(options)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        warnings = log.read()
        (thunks,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        memory = program.memory_analysis()
        kinds = "temp", "output", "argument", "alias"
        sizes = (getattr(memory, f"{kind}_size_in_bytes") / 1e9 for kind in kinds)
        return Compiled(program.as_text(), thunks.read_text(), *sizes, warnings)
