"""Adapters on a decoder. LoRA adds `scale * b @ a` to one of the matrices that a checkpoint names.

An adapter from PEFT may also replace a module's weights, or some tokens' rows. The model then holds the
new arrays, and its `Origin` lists those modules, so that `lora.save` can write them again.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jfsm._errors import Error, UnsupportedError
from jfsm._values import read_count
from jfsm.models.checkpoints.adapter_config import is_named
from jfsm.models.checkpoints.recipes import Recipe, recipes
from jfsm.models.checkpoints.tensors import place
from jfsm.models.checkpoints.writing import to_host
from jfsm.models.config import Config
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.families import FAMILIES
from jfsm.models.layers.products import Slot, adapted
from jfsm.models.origin import Replacement
from jfsm.models.weights import Part, Weights, is_part, operand_dtype

_WITHOUT_ADAPTERS = {"convolution", "router"}  # and experts
_WITHOUT_LORA = {"positions", "layer_embedding"}  # These can only be replaced.


class Module(NamedTuple):
    """A module of a checkpoint that an adapter can change, and where the decoder keeps its weights."""

    path: tuple[str | int, ...]  # of the part, such as ("layers", 0, "qkv")
    part: Part
    recipes: dict[str, Recipe]  # for "weight", and "bias" if it has one
    piece: int  # Which of the modules that are fused in the part it is: 1 for k_proj in qkv.

    @property
    def name(self) -> str:
        """The last part of its name, such as "k_proj"."""
        return self.recipes["weight"].names[self.piece].split(".")[-2]

    @property
    def pieces(self) -> int:
        return len(self.recipes["weight"].names)

    @property
    def takes_lora(self) -> bool:
        return len(self.recipes["weight"].layout.shape) == 2 and self.path[-1] not in _WITHOUT_LORA

    @property
    def shape(self) -> tuple[int, int]:
        """The outputs and inputs of a module that takes LoRA. An embedding's are its tokens and its width."""
        layout = self.recipes["weight"].layout
        return layout.outputs.sizes(self.pieces)[self.piece], layout.shape[1]

    @property
    def lora(self) -> Part | None:
        return next(
            (each for each in self.part.get("lora", {}).values() if each["slot"].piece == self.piece), None
        )


class Adapter(NamedTuple):
    a: Float[np.ndarray, "rank inputs"]
    b: Float[np.ndarray, "outputs rank"]
    scale: float


class Change(NamedTuple):
    """All that an adapter does to one module."""

    lora: Adapter | None = None
    arrays: dict[str, np.ndarray] | None = None  # They replace the module's "weight" and "bias".
    is_trained: bool = False  # Those arrays go on training with the adapter.
    tokens: tuple[int, ...] = ()
    rows: Float[np.ndarray, "tokens width"] | None = None  # They replace those tokens' rows.

    @property
    def replacement(self) -> Replacement:
        return Replacement(self.arrays is not None, self.is_trained, self.tokens)


def add(
    params: Decoder,
    *,
    key: PRNGKeyArray,
    rank: int = 8,
    alpha: float | None = None,
    targets: Iterable[str] | None = None,
) -> Decoder:
    """The same model with new adapters, which change nothing until they are trained.

    Their weights are float32 `nnx.LoRAParam`s, and there is no dropout. `params` is unchanged, and the result
    shares its other arrays.

    Args:
        params: A model from `jfsm.load`, which may be quantized or on a mesh.
        key: An adapter adds `b @ a` to a matrix. `a` is drawn with this key, and `b` starts at zero.
        rank: The rows of `a`, and the columns of `b`.
        alpha: An adapter's product is scaled by `alpha / rank`. By default it equals `rank`.
        targets: The ends of modules' names in the checkpoint, such as `["q_proj", "v_proj"]`.
            By default, every matrix of every layer. The embedding and the head may be named too. If they are
            tied, an adapter changes only the one that it names, as in PEFT. Experts and routers take none.

    Example:
        >>> from flax import nnx
        >>> tuned = jfsm.lora.add(params, key=jax.random.key(0), rank=4)
        >>> graph, adapters, frozen = nnx.split(tuned, nnx.LoRAParam, ...)
        >>> all(4 in array.shape for array in jax.tree.leaves(adapters))
        True
    """
    config, weights, _ = loaded(params, "lora.add")
    rank = read_count("rank", rank)
    available = {name: module for name, module in modules(config, weights).items() if module.takes_lora}
    alpha = rank if alpha is None else alpha
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise Error(f"`alpha` must be a positive number, not {alpha!r}.")
    skipped = FAMILIES[config.family].without_default_lora
    usual = [name for name, m in available.items() if m.path[0] == "layers" and m.path[-1] not in skipped]
    names = usual if targets is None else _targeted(available, targets)
    try:
        keys = jax.random.split(key, len(names))
    except (TypeError, ValueError) as error:
        raise Error(f"`key` must be one key, as from jax.random.key(0): {error}") from error

    def new(name: str, key: PRNGKeyArray) -> Change:
        outputs, inputs = available[name].shape
        a = jax.random.uniform(key, (rank, inputs), jnp.float32, -(inputs**-0.5), inputs**-0.5)
        return Change(Adapter(np.asarray(a), np.zeros((outputs, rank), np.float32), alpha / rank))

    return with_adapters(params, dict(zip(names, map(new, names, keys), strict=True)))


def merge(params: Decoder) -> Decoder:
    """The same model with its adapters added into its matrices, so that they cost a step nothing.

    In bfloat16, a small change may round away. A model loaded with `quantize` is refused.

    Example:
        >>> tuned = jfsm.lora.add(params, key=jax.random.key(0))
        >>> jax.tree.structure(jfsm.lora.merge(tuned)) == jax.tree.structure(params)
        True
    """
    config, weights, origin = loaded(params, "lora.merge", may_be_traced=True)
    origin = dataclasses.replace(origin, replaced={})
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
    """By their names in the text model. A tied head is listed too, with the embedding's part."""
    found: dict[str, Module] = {}
    own = jax.tree.leaves_with_path(recipes(dataclasses.replace(config, tied_head=False)), is_part)
    parts = jax.tree.leaves({"head": weights["embedding"]} | weights, is_part)
    for (keys, kinds), part in zip(own, parts, strict=True):
        path = tuple(key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key for key in keys)
        if not kinds["weight"].layout.experts and path[-1] not in _WITHOUT_ADAPTERS:
            for piece, name in enumerate(kinds["weight"].names):
                if name.endswith(".weight"):
                    found[name.removesuffix(".weight")] = Module(path, part, kinds, piece)
    return found


def embedding_and_head(config: Config) -> tuple[str, str]:
    """Their names among `modules`."""
    names = FAMILIES[config.family].names
    return names["embedding"], names["head"]


def with_adapters(params: Decoder, changes: Mapping[str, Change]) -> Decoder:
    """A tied head is untied, unless it has the same `Change` object as the embedding or neither has one."""
    config, weights, origin = loaded(params, "lora")
    if origin.replaced or any("lora" in part for part in jax.tree.leaves(weights, is_part)):
        raise Error("This model has adapters already. Start from the one without, or from jfsm.lora.merge.")
    embedding, head = embedding_and_head(config)
    if config.tied_head and changes.get(embedding) is not changes.get(head):
        config, weights["head"] = dataclasses.replace(config, tied_head=False), dict(weights["embedding"])
        ties = ["tie_word_embeddings", *origin.config.keys() & {"tie_embedding"}]  # LFM2 has both.
        origin = dataclasses.replace(origin, config=origin.config | dict.fromkeys(ties, False))
    replaced = {name: each.replacement for name, each in changes.items() if each.replacement != Replacement()}
    available = modules(config, weights)
    applied = [
        (available[name], each) for name, each in changes.items() if not (config.tied_head and name == head)
    ]
    for module, change in applied:
        _apply(change, module)
    tuned = Decoder(config, weights, params.vocabulary, dataclasses.replace(origin, replaced=replaced))
    for module in (module for module, change in applied if change.is_trained):
        group = functools.reduce(_member, module.path, tuned)
        for kind in module.recipes:
            setattr(group, kind, nnx.LoRAParam(module.part[kind]))
    return tuned


def host_matrix(part: Part) -> Float[np.ndarray, "outputs inputs"]:
    """A part's matrix in the model's dtype, even if it is quantized."""
    weight = to_host(part["weight"])
    if "scale" not in part:
        return weight
    return (weight * to_host(part["scale"]).astype(np.float32)[:, None]).astype(operand_dtype(part))


def _apply(change: Change, module: Module) -> None:
    """Changes the module's part in place. What is replaced is in the model's dtype, and is not quantized."""
    part, arrays = module.part, dict(change.arrays or {})
    if change.tokens:
        arrays["weight"] = np.array(arrays["weight"] if arrays else host_matrix(part))
        arrays["weight"][list(change.tokens)] = change.rows
    if arrays:
        part.pop("scale", None)
    for kind, array in arrays.items():
        part[kind] = place(array, _mesh_sharding(part[kind]))
    if change.lora is not None:
        sharding = _mesh_sharding(part["weight"])
        replicated = None if sharding is None else sharding.update(spec=PartitionSpec())
        a, b, scale = change.lora
        slot = Slot(module.recipes["weight"].layout.outputs, module.pieces, module.piece, scale)
        part.setdefault("lora", {})[module.name] = {
            "a": place(a, replicated),
            "b": place(b, replicated),
            "slot": slot,
        }


def _mesh_sharding(array: Any) -> NamedSharding | None:
    sharding = getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _member(node: Any, key: str | int) -> Any:
    return node[key] if isinstance(key, int) else getattr(node, key)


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
