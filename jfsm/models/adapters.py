"""Low-rank adapters: each adds `scale * b @ a` to one of the matrices that a checkpoint names."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jfsm._errors import Error, UnsupportedError
from jfsm._values import read_count
from jfsm.models.checkpoints.recipes import Recipe, recipes
from jfsm.models.checkpoints.tensors import place
from jfsm.models.config import Config
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.layers.products import Slot, adapted
from jfsm.models.weights import Part, Weights, is_part

_NOT_PRODUCTS = {"embedding", "positions", "layer_embedding", "convolution", "router"}


class Module(NamedTuple):
    """A matrix of a checkpoint that can take an adapter."""

    part: Part
    recipe: Recipe
    piece: int

    @property
    def name(self) -> str:
        return self.recipe.names[self.piece].split(".")[-2]

    @property
    def shape(self) -> tuple[int, int]:
        layout = self.recipe.layout
        return layout.outputs.sizes(len(self.recipe.names))[self.piece], layout.shape[1]


class Adapter(NamedTuple):
    a: Float[np.ndarray, "rank inputs"]
    b: Float[np.ndarray, "outputs rank"]
    scale: float


def add(
    params: Decoder,
    *,
    key: PRNGKeyArray,
    rank: int = 8,
    alpha: float | None = None,
    targets: Iterable[str] | None = None,
) -> Decoder:
    """The same model with new adapters, which change nothing until they are trained.

    Their weights are float32 `nnx.LoRAParam`s. The result shares its other arrays with `params`.

    Args:
        params: A model from `jfsm.load`, which may be quantized or on a mesh.
        key: For the adapters' first matrices. Their second ones start at zero.
        rank: The width between the two.
        alpha: An adapter's product is scaled by `alpha / rank`. By default it equals `rank`.
        targets: The ends of modules' names in the checkpoint, such as `["q_proj", "v_proj"]`.
            By default, every matrix of every layer, but for experts and their routers.

    Example:
        >>> from flax import nnx
        >>> tuned = jfsm.lora.add(params, key=jax.random.key(0), rank=4)
        >>> graph, adapters, frozen = nnx.split(tuned, nnx.LoRAParam, ...)
        >>> all(4 in array.shape for array in jax.tree.leaves(adapters))
        True
    """
    config, weights, origin = loaded(params, "lora.add")
    rank, available = read_count("rank", rank), modules(config, weights)
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise Error(f"`alpha` must be a positive number, not {alpha!r}.")
    names = [name for name in available if "." in name] if targets is None else _targeted(available, targets)
    try:
        keys = jax.random.split(key, len(names))
    except (TypeError, ValueError) as error:
        raise Error(f"`key` must be one key, as from jax.random.key(0): {error}") from error

    def new(name: str, key: PRNGKeyArray) -> Adapter:
        outputs, inputs = available[name].shape
        a = jax.random.uniform(key, (rank, inputs), jnp.float32, -(inputs**-0.5), inputs**-0.5)
        return Adapter(np.asarray(a), np.zeros((outputs, rank), np.float32), alpha / rank)

    return with_adapters(params, dict(zip(names, map(new, names, keys), strict=True)), origin.name)


def merge(params: Decoder) -> Decoder:
    """The same model with its adapters added into its matrices, so that they cost a step nothing.

    Example:
        >>> tuned = jfsm.lora.add(params, key=jax.random.key(0))
        >>> jax.tree.structure(jfsm.lora.merge(tuned)) == jax.tree.structure(params)
        True
    """
    config, weights, origin = loaded(params, "lora.merge", may_be_traced=True)
    return Decoder(config, jax.tree.map(merged, weights, is_leaf=is_part), params.vocabulary, origin)


def merged(part: Part) -> Part:
    if "lora" not in part:
        return part
    if "scale" in part:
        raise UnsupportedError(
            "Adapters cannot be merged into quantized weights. Save them with jfsm.lora.save, and load them "
            "onto the model without `quantize`."
        )
    others = {kind: array for kind, array in part.items() if kind != "lora"}
    return others | {"weight": _sum(part["weight"], part["lora"])}


def modules(config: Config, weights: Weights) -> dict[str, Module]:
    """By their names in the text model."""
    found: dict[str, Module] = {}
    own = jax.tree.leaves_with_path(recipes(config), is_part)
    for (path, kinds), part in zip(own, jax.tree.leaves(weights, is_part), strict=True):
        recipe = kinds["weight"]
        if len(recipe.layout.shape) == 2 and path[-1].key not in _NOT_PRODUCTS:
            found |= {
                name.removesuffix(".weight"): Module(part, recipe, n) for n, name in enumerate(recipe.names)
            }
    return found


def is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def with_adapters(params: Decoder, adapters: Mapping[str, Adapter], base: str) -> Decoder:
    config, weights, origin = loaded(params, "lora")
    if any("lora" in part for part in jax.tree.leaves(weights, is_part)):
        raise Error("This model has adapters already. Start from the one without, or from jfsm.lora.merge.")
    available = modules(config, weights)
    for name, (a, b, scale) in adapters.items():
        part, recipe, piece = available[name]
        sharding: Any = getattr(part["weight"], "sharding", None)
        whole = sharding.update(spec=PartitionSpec()) if isinstance(sharding, NamedSharding) else None
        slot = Slot(recipe.layout.outputs, len(recipe.names), piece, scale, base)
        part.setdefault("lora", {})[available[name].name] = {
            "a": place(a, whole),
            "b": place(b, whole),
            "slot": slot,
        }
    return Decoder(config, weights, params.vocabulary, origin)


def _targeted(available: Mapping[str, Module], targets: Any) -> list[str]:
    listed = [targets] if isinstance(targets, str) or not isinstance(targets, Iterable) else list(targets)
    for target in listed or [listed]:
        if not any(is_named(name, target) for name in available):
            choices = ", ".join(sorted({module.name for module in available.values()}))
            raise Error(
                f"`targets` has {target!r}, but the modules of this model that take adapters are {choices}."
            )
    return [name for name in available if any(is_named(name, target) for target in listed)]


@jax.jit
def _sum(weight: Float[Array, "outputs inputs"], adapters: dict[str, Part]) -> Float[Array, "outputs inputs"]:
    return (weight.astype(jnp.float32) + adapted(adapters, None).T).astype(weight.dtype)
