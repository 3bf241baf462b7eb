"""Compiles `generate` at Llama-3-8B's shape for a TPU v5e 2x2, and reports what the compiler made of it.

It needs `jax[tpu]`, but no TPU and no network. Nothing is run. It exits with 1 if a target is missed.
"""

import os

# Without these, libtpu asks a cloud metadata server what machine it is on.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    JAX_PLATFORMS="cpu",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
)

import argparse
import collections
import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jfsm
from bench import subjects
from bench.hlo import Instruction, Program
from jfsm.decode.inputs import tuning
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config
from jfsm.models.weights import weight_shapes

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
SAMPLERS = {"greedy": None, "temperature": {"temperature": 0.8}, "top-p": {"temperature": 0.8, "top_p": 0.9}}
CHIP_BYTES = 16e9
MAX_OVERHEAD = 0.01


def cycles(program: Program) -> int:
    return sum(
        int(found[1]) * times
        for instruction, times in program.step()
        if (found := re.search(r'"estimated_cycles":"(\d+)"', instruction.rest))
    )


def collectives(program: Program) -> collections.Counter[str]:
    found = ((kind, *each.arrays[0][:2]) for kind, each in program.collectives())
    return collections.Counter(f"{kind} {dtype}{list(shape)}" for kind, dtype, shape in found)


def is_write_back(program: Program, instruction: Instruction) -> bool:
    """The compiler may fetch an array into on-chip memory, update it there, and then put it back."""
    start = instruction.rest.partition(")")[0].removeprefix("%")
    return instruction.opcode == "copy-done" and any(
        each.name == start and "S(1)" in each.arrays[1][2] for each, _ in program.step()
    )


def lower_generate(params: Decoder, table: Any, mesh: Mesh, options: argparse.Namespace) -> Any:
    sampler = SAMPLERS[options.sampler]

    def program(params: Decoder, table: Any, prompts: jax.Array, key: jax.Array) -> jfsm.Generation:
        sampling = {} if sampler is None else {"key": key, **sampler}
        return jfsm.generate(
            params, table, prompts, max_tokens=options.max_tokens, draft_tokens=0, **sampling
        )

    def on_chips(like: Any, *spec: str) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            like.shape, like.dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec))
        )

    prompts = on_chips(jnp.zeros((options.batch, options.prompt_tokens), jnp.int32), "data")
    arguments = params, jax.tree.map(on_chips, table), prompts, on_chips(jax.random.key(0))
    return jax.jit(program).lower(*arguments)


def report(name: str, compiled: Any, smallest: int) -> tuple[int, bool]:
    """Prints one program's figures. Gives its cycles a step, and whether it fits and copies nothing."""
    memory, program = compiled.memory_analysis(), Program(compiled.as_text())
    parts = {
        "arguments": memory.argument_size_in_bytes,
        "temporaries": memory.temp_size_in_bytes,
        "code and results": memory.generated_code_size_in_bytes + memory.output_size_in_bytes,
    }
    total, writes = (
        sum(parts.values()),
        program.copies(smallest),
    )
    copies = [each for each in writes if not is_write_back(program, each)]
    print(f"\n{name}")
    print(f"  memory per chip: {total / 1e9:.2f} GB of {CHIP_BYTES / 1e9:.0f}", end=" ")
    print(f"({', '.join(f'{part} {size / 1e9:.2f}' for part, size in parts.items())})")
    print("  collectives in a step:")
    for collective, count in collectives(program).most_common():
        print(f"    {count:3} x {collective}")
    print(f"  copies of the cache or the weights in a step: {len(copies)}")
    for copy in copies:
        print(f"    {copy.name} = {copy.result} {copy.opcode}")
    print(f"  cache arrays updated on the chip and written back: {len(writes) - len(copies)}")
    print(f"  estimated cycles a step: {cycles(program):,}", flush=True)
    return cycles(program), total <= CHIP_BYTES and not copies


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="fewer compile faster")
    parser.add_argument("--data", type=int, default=1, choices=(1, 2), help="data shards, of the 4 chips")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--sampler", choices=SAMPLERS, default="temperature")
    parser.add_argument("--dump", type=Path, help="a folder for the compiled programs' text")
    options = parser.parse_args()

    mock.patch.object(tuning, "_device", return_value=tuning._ACCELERATOR).start()
    chips = topologies.get_topology_desc("v5e:2x2", "tpu").devices
    mock.patch("jax.extend.backend.get_default_device", return_value=chips[0]).start()  # for its kernels
    mesh = jax.make_mesh((options.data, len(chips) // options.data), ("data", "model"), devices=chips)
    config = read_config({**subjects.LLAMA_8B_SHAPE, "num_hidden_layers": options.layers})
    weights = weight_shapes(config, jnp.bfloat16, mesh)
    params = Decoder(config, weights, subjects.made_up(config.vocab_size))
    positions = options.prompt_tokens + options.max_tokens
    attention = config.layers[0].mixer
    cached = options.batch * attention.kv_heads * positions * attention.head_width // len(chips)
    matrices = (leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(weights) if leaf.ndim == 2)
    smallest = min(cached, *map(math.prod, matrices))
    print(params)
    print(f"mesh {dict(mesh.shape)}, batch {options.batch}, {positions:,} positions, {options.sampler}")

    tables = {"free": None, "constrained": jfsm.compile(jfsm.json_schema(SCHEMA), params)}
    with ThreadPoolExecutor() as pool:
        programs = [
            pool.submit(lower_generate(params, each, mesh, options).compile) for each in tables.values()
        ]
    results = []
    for name, program in zip(tables, programs, strict=True):
        compiled = program.result()
        if options.dump:
            options.dump.mkdir(parents=True, exist_ok=True)
            (options.dump / f"{name}.txt").write_text(compiled.as_text())
        results.append(report(name, compiled, smallest))
    (free, free_is_sound), (constrained, constrained_is_sound) = results
    overhead = constrained / free - 1
    print(f"\nThe constraint adds {constrained - free:,} cycles, or {overhead:.2%} of a step.")
    return not (free_is_sound and constrained_is_sound and overhead <= MAX_OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
