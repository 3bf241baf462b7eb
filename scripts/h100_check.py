"""Compiles `generate` at Llama-3-8B's shape for an H100, and reports what the compiler made of it.

It needs the `cuda` extra, but no GPU. Nothing is run. It exits with 1 if a step has a branch or an inner
loop, or copies the cache or a weight.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import argparse
import itertools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jfsm
from bench import subjects
from bench.hlo import Program
from jfsm.decode.inputs import tuning
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config
from jfsm.models.layers import cudnn
from jfsm.models.modules import plain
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
SAMPLERS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k": {"temperature": 0.8, "top_k": 50},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
}
SHAPES = {
    "llama": subjects.LLAMA_8B_SHAPE,
    "experts": subjects.QWEN3_MOE_SHAPE,
    "recurrent": subjects.QWEN3_5_SHAPE,
}
PASSES = ("plain", "drafts", "refilled", "long cache")
_LONG_CACHE = 8  # times `max_tokens`
_DEEP = 8, 12  # layers. With fewer, reading the prompts takes more memory than the caches.
_REFILLS = 4  # prompts for each slot


def model(layers: int, positions: int, options: argparse.Namespace) -> Decoder:
    shape = {
        "num_hidden_layers": layers,
        "max_position_embeddings": positions,
        "vocab_size": options.vocabulary,
    }
    config = read_config(SHAPES[options.shape] | shape)
    weights = weight_shapes(config, jnp.bfloat16, quantized=options.int8)
    return Decoder(config, weights, subjects.made_up(config.vocab_size))


def compile_for_card(function: Callable[..., Any], *arguments: Any) -> Any:
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=CARD, topology="1x1x1").devices
    placed = jax.sharding.make_single_device_sharding(device)
    likes = jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=placed), arguments
    )
    return jax.jit(function).lower(*likes).compile({"xla_gpu_autotune_level": "0"})


def max_tokens(passes: str, options: argparse.Namespace) -> int:
    return options.max_tokens * (_LONG_CACHE if passes == "long cache" else 1)


def compile_generate(
    params: Decoder, batch: int, passes: str, sampler: str, options: argparse.Namespace
) -> Any:
    def generate(params: Decoder, table: Any, prompts: jax.Array, key: jax.Array) -> jfsm.Generation:
        return jfsm.generate(
            params,
            table,
            prompts,
            max_tokens=max_tokens(passes, options),
            heal=options.heal,
            draft_tokens=options.draft_tokens if passes == "drafts" else 0,
            batch_size=batch if passes == "refilled" else None,
            key=key if SAMPLERS[sampler] else None,
            **SAMPLERS[sampler],
        )

    constraint = (
        jfsm.from_gbnf(subjects.JSON_GRAMMAR) if options.grammar else jfsm.json_schema(subjects.PERSON)
    )
    table = jfsm.compile(constraint, params)
    prompts = jnp.zeros((batch * (_REFILLS if passes == "refilled" else 1), options.prompt_tokens), jnp.int32)
    return compile_for_card(generate, params, table, prompts, jax.random.key(0))


def kernels(program: Program) -> int:
    return sum(times for _, times in program.kernels())


def temporaries(compiled: Any) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / 1e9


def faults(program: Program, params: Decoder, batch: int) -> tuple[int, int, int]:
    """Branches, inner loops, and copies of the cache or a weight, in all the stages."""
    matrices = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim >= 2]
    weights = {("s8" if leaf.dtype == jnp.int8 else "bf16", leaf.shape) for leaf in matrices}
    cache = jax.eval_shape(lambda params: params.new_cache(batch, params.context_length), params)
    keys = next(layer.keys for layer in cache.layers if hasattr(layer, "keys"))
    opcodes, copies = [], 0

    def is_stored(shape: tuple[int, ...]) -> bool:
        """A weight, or 128 or more slots of a cache, with its axes in any order."""
        is_cache = keys.shape[-1] in shape and math.prod(shape) >= 128 * keys.size // keys.shape[2]
        return is_cache or math.prod(shape) in {
            leaf.size for leaf in matrices if set(leaf.shape) & set(shape)
        }

    for stage in program.stages:
        opcodes += [each.opcode for each in program.body(stage)]
        large = program.copies(0, stage)
        copied = (each for each in large if any(is_stored(shape) for _, shape, _ in each.arrays))
        copies += len({*copied, *program.widened(weights, stage)})
    return opcodes.count("conditional"), opcodes.count("while"), copies


def report_steps(options: argparse.Namespace) -> bool:
    """Gives whether every program is free of faults."""
    read = plain(model(options.layers, 1, options)) | {"embedding": None}  # but for a row
    weights, is_sound = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(read)), True
    print(f"A step of {options.layers} layers, whose weights take {weights / 1e9:.2f} GB.")
    print("batch  passes      sampler      kernels a layer  a step  branches  inner loops  copies", end="")
    print("  temporaries  bytes moved ÷ weights, by stage")
    for batch, passes in itertools.product(options.batches, options.passes):
        positions, per_layer = options.prompt_tokens + max_tokens(passes, options), None
        params, deeper = (model(options.layers + more, positions, options) for more in (0, 1))
        for sampler in options.samplers if passes == "plain" else options.samplers[-1:]:
            compiled = compile_generate(params, batch, passes, sampler, options)
            if options.dump:
                options.dump.mkdir(parents=True, exist_ok=True)
                (options.dump / f"batch {batch}, {passes}, {sampler}.txt").write_text(compiled.as_text())
            program = Program(compiled.as_text())
            if per_layer is None:
                text = compile_generate(deeper, batch, passes, sampler, options).as_text()
                per_layer = kernels(Program(text)) - kernels(program)
            branches, loops, copies = faults(program, params, batch)
            moved = " ".join(f"{program.bytes_moved(stage) / weights:.2f}" for stage in program.stages)
            print(
                f"{batch:5}  {passes:10}  {sampler:11}  {per_layer:15}  {kernels(program):6}  {branches:8}  "
                f"{loops:11}  {copies:6}  {temporaries(compiled):8.2f} GB  {moved}",
                flush=True,
            )
            is_sound &= not (branches or loops or copies)
    return is_sound


def report_samples(options: argparse.Namespace) -> bool:
    """16 samples of each of 16 prompts, as in an RL rollout. Gives whether the program is free of faults."""

    def generate(params: Decoder, table: Any, prompts: jax.Array, key: jax.Array) -> jfsm.Generation:
        return jfsm.generate(params, table, prompts, key=key, num_samples=16, max_tokens=options.max_tokens)

    figures, prompts = [], jnp.zeros((16, options.samples_after), jnp.int32)
    for layers in _DEEP:
        params = model(layers, options.samples_after + options.max_tokens, options)
        table = jfsm.compile(jfsm.json_schema(subjects.PERSON), params)
        compiled = compile_for_card(generate, params, table, prompts, jax.random.key(0))
        program = Program(compiled.as_text())
        figures.append(
            (temporaries(compiled), program.bytes_moved(program.stages[-1]) / 1e9, kernels(program))
        )
        if options.dump:
            options.dump.mkdir(parents=True, exist_ok=True)
            (options.dump / f"samples, {layers} layers.txt").write_text(compiled.as_text())
    held, moved, count = (
        (deeper - first) / (_DEEP[1] - _DEEP[0]) for first, deeper in zip(*figures, strict=True)
    )
    found = faults(program, params, 16 * 16)
    print(f"\n16 samples of {options.max_tokens} tokens after each of 16 prompts of {options.samples_after}.")
    print(
        f"A layer: {held:.2f} GB of temporaries, {moved:.2f} GB moved in the last step, {count:.0f} kernels."
    )
    print("Branches, inner loops and copies:", *found)
    return not any(found)


def report_long_prompts(options: argparse.Namespace) -> None:
    def generate(params: Decoder, prompts: jax.Array, _: object = None) -> jfsm.Generation:
        return jfsm.generate(params, None, prompts, max_tokens=64, draft_tokens=0)

    def score(params: Decoder, prompts: jax.Array, answers: jfsm.Generation) -> jax.Array:
        return jfsm.score(params, None, prompts, answers).logprobs.sum()

    programs = {"generate": generate, "score": score, "its gradient": jax.grad(score)}
    if options.int8:
        del programs["its gradient"]
    print(f"\nTemporaries for 8 prompts, with {options.layers} layers.")
    print("tokens", *(f"{name:>14}" for name in programs))
    for length in options.long_prompts:
        params, prompts = model(options.layers, length + 64, options), jnp.zeros((8, length), jnp.int32)
        arguments = params, prompts, jax.eval_shape(generate, params, prompts)
        sizes = (temporaries(compile_for_card(each, *arguments)) for each in programs.values())
        print(f"{length:6}", *(f"{size:11.2f} GB" for size in sizes), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 8, 64])
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument(
        "--samplers",
        nargs="+",
        choices=SAMPLERS,
        default=list(SAMPLERS),
        help="all but plain passes use only the last",
    )
    parser.add_argument("--long-prompts", type=int, nargs="*", default=[4096, 8192, 16384], metavar="TOKENS")
    parser.add_argument("--samples-after", type=int, default=2048, metavar="TOKENS", help="0 leaves them out")
    parser.add_argument("--layers", type=int, default=2, help="the real model has 32, which compile slowly")
    parser.add_argument("--shape", choices=SHAPES, default="llama")
    parser.add_argument("--vocabulary", type=int, default=131_072)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--draft-tokens", type=int, default=7, help="in the passes that draft")
    parser.add_argument("--int8", action="store_true", help="8-bit weights")
    parser.add_argument("--grammar", action="store_true", help="a table with a stack")
    parser.add_argument(
        "--heal", action=argparse.BooleanOptionalAction, help="by default, as `generate` does"
    )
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

    print("Compiled, not run.")
    is_sound = report_steps(options)
    if options.samples_after:
        is_sound &= report_samples(options)
    if options.long_prompts:
        report_long_prompts(options)
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
