"""Compiles `generate` at Llama-3-8B's shape for an H100, and reports what the compiler made of it.

It needs the `cuda` extra, but no GPU. Nothing is run. It exits with 1 if a step copies the cache or a weight.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import argparse
import dataclasses
import math
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jfsm
from bench import subjects
from bench.hlo import VIEWS, Program
from jfsm.decode.inputs import tuning
from jfsm.models.checkpoints.families import read_config
from jfsm.models.decoder import Decoder
from jfsm.models.layers import cudnn
from jfsm.models.weights import weight_shapes

CARD = """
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
SAMPLERS = {"greedy": None, "temperature": {"temperature": 0.8}, "top-p": {"temperature": 0.8, "top_p": 0.9}}


@dataclasses.dataclass(frozen=True)
class Report:
    kernels: int
    branches: int
    inner_loops: int
    copies: int
    temporaries: int


def compile_generate(layers: int, batch: int, sampler: str, options: argparse.Namespace) -> Report:
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=CARD, topology="1x1x1").devices
    positions = options.prompt_tokens + options.max_tokens
    fields = {**subjects.LLAMA_8B_SHAPE, "num_hidden_layers": layers, "max_position_embeddings": positions}
    config = read_config(fields)
    params = Decoder(config, weight_shapes(config, jnp.bfloat16, None), subjects.made_up(config.vocab_size))

    def generate(params: Decoder, table: Any, prompts: jax.Array, key: jax.Array) -> jfsm.Generation:
        sampling = {"key": key, **SAMPLERS[sampler]} if SAMPLERS[sampler] else {}
        given = {name: getattr(options, name) for name in ("max_tokens", "heal", "draft_tokens")}
        return jfsm.generate(params, table, prompts, **given, **sampling)

    def on_card(like: Any) -> jax.ShapeDtypeStruct:
        placed = jax.sharding.make_single_device_sharding(device)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=placed)

    table = jfsm.compile(jfsm.json_schema(subjects.PERSON), params)
    arguments = params, table, jnp.zeros((batch, options.prompt_tokens), jnp.int32), jax.random.key(0)
    lowered = jax.jit(generate).lower(*jax.tree.map(on_card, arguments))
    compiled = lowered.compile({"xla_gpu_autotune_level": "0"})
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
        (options.dump / f"{layers}-layers-batch-{batch}-{sampler}.txt").write_text(compiled.as_text())

    program = Program(compiled.as_text())
    opcodes = [instruction.opcode for instruction in program.body()]
    cached = batch * config.kv_heads * positions * config.head_width
    matrices = (math.prod(leaf.shape) for leaf in jax.tree.leaves(params) if leaf.ndim == 2)
    return Report(
        kernels=sum(times for instruction, times in program.step() if instruction.opcode not in VIEWS),
        branches=opcodes.count("conditional"),
        inner_loops=opcodes.count("while"),
        copies=len(program.copies(min(cached, *matrices))),
        temporaries=compiled.memory_analysis().temp_size_in_bytes,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--draft-tokens", type=int, default=0)
    parser.add_argument("--heal", action="store_true")
    parser.add_argument("--dump", type=Path, help="a folder for the compiled programs' text")
    options = parser.parse_args()

    mock.patch.object(tuning, "_device", return_value=tuning._ACCELERATOR).start()
    # Both JAX and jfsm ask the local device whether cuDNN can run.
    mock.patch.object(cudnn, "_widest_head", return_value=256).start()
    mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 92200,
        check_compute_capability=lambda least: float(least) <= 9,
        is_cuda_compute_capability_equal=lambda capability: float(capability) == 9,
    ).start()

    print("Compiled, not run. All but the kernels a layer are of a two-layer model.")
    print("batch  sampler      kernels a layer  other kernels  branches  inner loops  copies  temporaries")
    copies = 0
    for batch in options.batches:
        per_layer = None
        for sampler in options.samplers:
            two = compile_generate(2, batch, sampler, options)
            per_layer = per_layer or compile_generate(3, batch, sampler, options).kernels - two.kernels
            others = two.kernels - 2 * per_layer
            print(
                f"{batch:5}  {sampler:11}  {per_layer:15}  {others:13}  {two.branches:8}  "
                f"{two.inner_loops:11}  {two.copies:6}  {two.temporaries / 1e9:8.2f} GB",
                flush=True,
            )
            copies += two.copies
    return int(copies > 0)


if __name__ == "__main__":
    sys.exit(main())
