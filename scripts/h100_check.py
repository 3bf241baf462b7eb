"""Compiles `generate` and `score` at real shapes for H100s, and reports what the compiler made of them.

It needs the `cuda` extra, but no GPU. Nothing is run. It exits with 1 if a step is not one CUDA graph, lacks
the attention kernel, has a branch or an inner loop, or copies or gathers the cache or a weight, or if
training does not fit the share of one card that JAX takes by default.
"""

import os

os.environ["JAX_PLATFORMS"] = "cpu"

import argparse
import collections
import itertools
import math
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

import jfsm
from bench import h100, subjects
from bench.hlo import Program
from bench.thunks import launches
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config
from jfsm.models.modules import plain
from jfsm.models.origin import Origin
from jfsm.models.weights import weight_shapes

SAMPLERS = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top-k": {"temperature": 0.8, "top_k": 50},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
}
SHAPES = {
    "8b": subjects.LLAMA_8B_SHAPE,
    "70b": subjects.LLAMA_70B_SHAPE,
    "0.6b": subjects.QWEN3_SMALL_SHAPE,
    "experts": subjects.QWEN3_MOE_SHAPE,
    "recurrent": subjects.QWEN3_5_SHAPE,
}
CONSTRAINTS = {
    "flat": lambda: jfsm.json_schema(subjects.CONTACT),
    "counted": lambda: jfsm.json_schema(subjects.ORDER),
    "distinct": lambda: jfsm.json_schema(subjects.TAGS),
    "grammar": lambda: jfsm.from_gbnf(subjects.JSON_GRAMMAR),
}
PASSES = ("plain", "drafts", "refilled", "long cache")
MESHES = [
    ("70b", {"model": 4}),
    ("70b", {"fsdp": 4}),
    ("70b", {"fsdp": 2, "model": 2}),
    ("70b", {"data": 2, "model": 2}),
    ("experts", {"expert": 4}),
    ("experts", {"fsdp": 2, "expert": 2}),
]
_LONG_CACHE = 8  # times `max_tokens`
_DEEP = 8, 12  # layers. With fewer, reading the prompts takes more memory than the caches.
_REFILLS = 4  # prompts for each slot


class Step:
    """`generate`, compiled for a model with so many layers."""

    def __init__(
        self, options: argparse.Namespace, layers: int, prompts: int, mesh: Mesh | None = None, **call: Any
    ) -> None:
        def generate(params: Decoder, table: Any, prompts: jax.Array, key: jax.Array) -> jfsm.Generation:
            return jfsm.generate(params, table, prompts, key=key if is_sampled else None, **call)

        call = {"max_tokens": options.max_tokens, "heal": options.heal, "draft_tokens": 0} | call
        is_sampled = "temperature" in call
        self.rows = call.get("batch_size") or prompts * call.get("num_samples", 1)
        self.slots = min(options.prompt_tokens, call["max_tokens"])  # No cache of the step has fewer.
        self.params = model(options, layers, mesh)
        table = jfsm.compile(CONSTRAINTS[options.constraint](), self.params)
        ids = jnp.zeros((prompts, options.prompt_tokens), jnp.int32)
        self.lowered = h100.lower(generate, self.params, table, ids, jax.random.key(0))
        self.compiled = h100.compiled(self.lowered)
        self.program = Program(self.compiled.text)
        self.kernels = sum(times for _, times in self.program.kernels())
        if options.dump:
            options.dump.mkdir(parents=True, exist_ok=True)
            name = ", ".join(f"{a}={b}" for a, b in ({"layers": layers, "prompts": prompts} | call).items())
            name += "".join(f", {a}={b}" for a, b in (mesh.shape if mesh else {}).items())
            (options.dump / f"{name}.txt").write_text(self.compiled.text)
            (options.dump / f"{name}.thunks").write_text(self.compiled.thunks)

    def launches(self, flags: dict[str, str] | None = None) -> tuple[int, int, int]:
        compiled = h100.compiled(self.lowered, flags) if flags else self.compiled
        return launches(compiled.thunks, {each.name for each in Program(compiled.text).body()})

    def weights(self) -> int:
        """The bytes that a step reads of them, if it reads every expert."""
        weights = plain(self.params)
        read = weights | {"embedding": None} if "head" in weights else weights  # but for a row
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(read))

    def faults(self) -> list[str]:
        program, params = self.program, self.params
        matrices = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim >= 2]
        shards = [leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape for leaf in matrices]
        dtypes = ["s8" if leaf.dtype == jnp.int8 else "bf16" for leaf in matrices]
        cache = jax.eval_shape(lambda params: params.new_cache(self.rows, self.slots), params)
        keys = next(layer.keys for layer in cache.layers if hasattr(layer, "keys"))
        cached = keys.size // (matrices[0].sharding.num_devices if matrices[0].sharding else 1)  # on a card

        def is_stored(dtype: str, shape: tuple[int, ...], _: str) -> bool:
            """A weight or its shard, or a cache, with its axes in any order."""
            sizes = {math.prod(x) for x in (*shards, *(x.shape for x in matrices)) if set(x) & set(shape)}
            is_cache = len(shape) > 2 and shape[-1] == keys.shape[-1] and math.prod(shape) >= cached
            return dtype in ("bf16", "s8") and (is_cache or math.prod(shape) in sizes)

        def stored(instructions: Any) -> set[str]:
            return {each.name for each in instructions if any(is_stored(*array) for array in each.arrays)}

        opcodes, (graphs, others, _) = [each.opcode for each in program.body()], self.launches()
        found = {
            "branches": opcodes.count("conditional"),
            "inner loops": opcodes.count("while"),
            "copies": stored(program.copies(0)),
            "widened weights": {each.name for each in program.widened(set(zip(dtypes, shards, strict=True)))},
            "gathered weights or caches": stored(each for _, each in program.collectives()),
            "no attention kernel": not any("flash_attention" in each.rest for each in program.body()),
            "rematerialisations": self.compiled.log.count("rematerialization"),
            # XLA keeps collectives out of graphs, unless its flag says otherwise.
            "launches beside one graph": 0 if program.collectives() else graphs + others - 1,
        }
        return [f"{name}: {each}" for name, each in found.items() if each]


def model(options: argparse.Namespace, layers: int, mesh: Mesh | None = None) -> Decoder:
    changes = {
        "num_hidden_layers": layers,
        "max_position_embeddings": 1 << 15,
        "vocab_size": options.vocabulary,
    }
    fields = SHAPES[options.shape] | changes
    config = read_config(fields)
    weights = weight_shapes(config, jnp.bfloat16, mesh, quantized=options.int8)
    return Decoder(config, weights, subjects.made_up(config.vocab_size), Origin(options.shape, fields))


def changed(options: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    return argparse.Namespace(**vars(options) | changes)


def steps(options: argparse.Namespace) -> list[str]:
    print(f"A step of {options.layers} layers. Bytes are for its first and last step, over the weights'.")
    print("batch  passes      sampler      kernels a layer  outside  graphs  waits", end="")
    print("  with the flag  temporaries  bytes")
    faults = []
    for batch, passes in itertools.product(options.batches, options.passes):
        prompts, per_layer = batch * (_REFILLS if passes == "refilled" else 1), None
        call = {
            "max_tokens": options.max_tokens * (_LONG_CACHE if passes == "long cache" else 1),
            "draft_tokens": options.draft_tokens if passes == "drafts" else 0,
            "batch_size": batch if passes == "refilled" else None,
        }
        for sampler in options.samplers if passes == "plain" else options.samplers[-1:]:
            step = Step(options, options.layers, prompts, **call, **SAMPLERS[sampler])
            if per_layer is None:
                deeper = Step(options, options.layers + 1, prompts, **call, **SAMPLERS[sampler])
                per_layer = deeper.kernels - step.kernels
            (graphs, _, waits), flagged = step.launches(), step.launches(subjects.LOOP_IN_GRAPH)[2]
            first = options.prompt_tokens / (options.prompt_tokens + call["max_tokens"])
            moved = [step.program.bytes_moved(filled=filled) / step.weights() for filled in (first, 1)]
            outside = step.kernels - options.layers * per_layer
            print(
                f"{batch:5}  {passes:10}  {sampler:11}  {per_layer:15}  {outside:7}  {graphs:6}  {waits:5}  "
                f"{flagged:13}  {step.compiled.temporaries:8.2f} GB  {moved[0]:.2f} {moved[1]:.2f}"
            )
            faults += step.faults() + ["waits with the flag"] * flagged
    return faults


def samples(options: argparse.Namespace) -> list[str]:
    """As in an RL rollout."""
    long = changed(options, prompt_tokens=2048)
    shallow, deep = (Step(long, layers, 16, num_samples=16, temperature=1.0) for layers in _DEEP)
    figures = ((x.compiled.temporaries, x.program.bytes_moved() / 1e9, x.kernels) for x in (shallow, deep))
    held, moved, count = ((more - less) / (_DEEP[1] - _DEEP[0]) for less, more in zip(*figures, strict=True))
    print(f"16 samples of {options.max_tokens} tokens after each of 16 prompts of 2,048.")
    print(
        f"A layer: {held:.2f} GB of temporaries, {moved:.3f} GB moved in the last step, {count:.0f} kernels."
    )
    return deep.faults()


def compile_score(params: Decoder, rows: int, length: int, new: int, *, gradient: bool) -> h100.Compiled:
    def score(params: Decoder, prompts: jax.Array, answers: jfsm.Generation) -> jax.Array:
        return jfsm.score(params, None, prompts, answers).logprobs.sum()

    prompts = jnp.zeros((rows, length), jnp.int32)
    answers = jax.eval_shape(
        lambda *given: jfsm.generate(given[0], None, given[1], max_tokens=new), params, prompts
    )
    answers = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), answers)
    return h100.compiled(h100.lower(jax.grad(score) if gradient else score, params, prompts, answers))


def long_prompts(options: argparse.Namespace) -> list[str]:
    print(f"Temporaries for 8 prompts, with {options.layers} layers.")
    print("tokens   generate      score  its gradient")
    params = model(options, options.layers)
    for length in options.lengths:
        sizes = [Step(changed(options, prompt_tokens=length), options.layers, 8, max_tokens=64).compiled]
        for gradient in (False,) if options.int8 else (False, True):
            sizes.append(compile_score(params, 8, length, 64, gradient=gradient))
        print(f"{length:6}", *(f"{each.temporaries:7.2f} GB" for each in sizes))
    return []


def experts(options: argparse.Namespace) -> list[str]:
    options = changed(options, shape="experts")
    faults = steps(changed(options, batches=[1, 256], passes=["plain"], samplers=["greedy"]))
    gradient = compile_score(model(options, options.layers), 1, 32, 32, gradient=True)
    print(f"The gradient of `score` on 64 tokens: {gradient.temporaries:.2f} GB of temporaries.")
    return faults


def meshes(options: argparse.Namespace) -> list[str]:
    print("On four cards, with Auto axes. Gradients are of `score` on 8 rows of 2,048 tokens.")
    faults = []
    for shape, sizes in MESHES:
        own, mesh = changed(options, shape=shape), h100.mesh(**sizes)
        whole = jax.tree.leaves(model(own, SHAPES[shape]["num_hidden_layers"], mesh))
        share = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in whole) / sum(x.size for x in whole)
        alone, step, deeper = (
            Step(own, options.layers + n, rows, mesh) for n, rows in ((0, 1), (0, 64), (1, 64))
        )
        less, more = (
            collections.Counter(kind for kind, _ in x.program.collectives()) for x in (step, deeper)
        )
        outside = less - collections.Counter({kind: n * options.layers for kind, n in (more - less).items()})
        gradient = compile_score(step.params, 8, 1984, 64, gradient=True)
        held = gradient.results * 1e9 / sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(step.params))
        print(
            f"{shape} on {sizes}: a card holds {share:.3f} of the weights, and {held:.3f} of their gradient."
        )
        print(
            f"  collectives a layer at batch 64: {dict(more - less)}, and outside the layers: {dict(outside)}"
        )
        for name, flags in {"by default": None, "with the flag": subjects.LOOP_IN_GRAPH}.items():
            print("  {}: {} graphs, {} other launches and {} waits".format(name, *step.launches(flags)))
        print(f"  the gradient's temporaries: {gradient.temporaries:.2f} GB")
        found = {
            "other collectives than two sums a layer": more - less != {"all-reduce": 2},
            "too large a share on a card": max(share, held) > 1.08 * sizes.get("data", 1) / mesh.size,
            "the gradient rematerialises": "rematerialization" in gradient.log,
        }
        faults += alone.faults() + step.faults() + [name for name, holds in found.items() if holds]
    return faults


def training(options: argparse.Namespace) -> list[str]:
    """With all of the model's layers, since what a gradient keeps of each is what fills the card."""
    params, key = model(options, SHAPES[options.shape]["num_hidden_layers"]), jax.random.key(0)
    graph, adapters, _ = nnx.split(jfsm.lora.add(params, key=key), nnx.LoRAParam, ...)
    table, optimizer = jfsm.compile(CONSTRAINTS[options.constraint](), params), optax.adam(1e-5)

    def policy(adapters: nnx.State, params: Decoder) -> Decoder:
        """The frozen weights are an argument only once, or the compiler would count them twice."""
        return nnx.merge(graph, adapters, nnx.state(params))

    def grpo(
        adapters: nnx.State,
        params: Decoder,
        state: optax.OptState,
        table: Any,
        prompts: Int[Array, "prompts time"],
        key: PRNGKeyArray,
    ) -> tuple[nnx.State, optax.OptState]:
        rollouts = jfsm.generate(
            policy(adapters, params), table, prompts, key=key, num_samples=8, max_tokens=options.max_tokens
        )
        reference = jfsm.score(params, table, prompts, rollouts).logprobs
        rewards = rollouts.matched - rollouts.lengths / options.max_tokens
        advantages = jax.nn.standardize(rewards, axis=1)[..., None]
        written = jnp.arange(options.max_tokens)[None, None] < rollouts.lengths[..., None]

        def loss(adapters: nnx.State) -> Float[Array, ""]:
            logprobs = jfsm.score(policy(adapters, params), table, prompts, rollouts).logprobs
            ratio, gap = jnp.exp(logprobs - rollouts.logprobs), reference - logprobs
            gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
            return (0.04 * (jnp.exp(gap) - gap - 1) - gain).mean(where=written)

        updates, state = optimizer.update(jax.grad(loss)(adapters), state)
        return optax.apply_updates(adapters, updates), state

    def of_rows(adapters: nnx.State, params: Decoder, tokens: Int[Array, "rows time"]) -> Float[Array, ""]:
        return jnp.square(policy(adapters, params).forward_hidden(tokens, tokens > 0)).mean()

    state, prompts = jax.eval_shape(optimizer.init, adapters), jnp.zeros((4, 2048), jnp.int32)
    programs = {
        f"A GRPO step, 8 samples of {options.max_tokens} tokens after each of 4 prompts of 2,048": (
            grpo,
            (state, table, prompts, key),
        ),
        "The gradient of `forward_hidden` on 8 rows of 4,096 tokens": (
            jax.grad(of_rows),
            (jnp.zeros((8, 4096), jnp.int32),),
        ),
    }
    print(f"LoRA of rank 8 on every matrix of all {len(params.layers)} layers.")
    print(f"By default, JAX takes {h100.MEMORY:.1f} GB of the card.")
    faults = []
    for name, (function, others) in programs.items():
        found = h100.compiled(h100.lower(function, adapters, params, *others))
        print(
            f"{name}: {found.memory:.2f} GB\n  {found.arguments:.2f} of arguments + {found.results:.2f} of "
            f"results + {found.temporaries:.2f} of temporaries - {found.aliased:.2f} aliased"
        )
        faults += [f"{name} does not fit"] * (found.memory > h100.MEMORY)
    return faults


def main() -> int:
    sections = {each.__name__: each for each in (steps, samples, experts, meshes, long_prompts, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)} (all)")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument(
        "--samplers",
        nargs="+",
        choices=SAMPLERS,
        default=list(SAMPLERS),
        help="all but plain passes use only the last",
    )
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384], help="of long prompts")
    parser.add_argument("--layers", type=int, default=2, help="the real model has 32, which compile slowly")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--vocabulary", type=int, default=131_072)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--draft-tokens", type=int, default=7, help="in the passes that draft")
    parser.add_argument("--int8", action="store_true", help="8-bit weights")
    parser.add_argument("--constraint", choices=CONSTRAINTS, default="flat")
    parser.add_argument(
        "--heal", action=argparse.BooleanOptionalAction, help="by default, as `generate` does"
    )
    parser.add_argument("--dump", type=Path, help="a folder for the compiled programs and their thunks")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    h100.as_default_device()
    sys.stdout.reconfigure(line_buffering=True)
    print("Compiled, not run.")
    is_sound = True
    for name in options.sections or sections:
        print(f"\n== {name}")
        for fault in sections[name](options):
            print("Fault:", fault)
            is_sound = False
    return int(not is_sound)


if __name__ == "__main__":
    sys.exit(main())
