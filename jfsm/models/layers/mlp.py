"""The half of a layer that takes each token alone: an MLP, experts, or both."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jfsm.models.config import ACTIVATIONS, Block, Config, Experts
from jfsm.models.kernels import library
from jfsm.models.layers.experts import mix_experts
from jfsm.models.layers.norms import norm
from jfsm.models.layers.products import linear
from jfsm.models.sharding import by_experts, hint
from jfsm.models.weights import Layer


def feed_forward(
    config: Config, block: Block, layer: Layer, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time width"]:
    x = hint("stream", x)
    normed, updates = norm(config, layer.get("mlp_norm"), x), []
    if block.mlp_width:
        hidden = _activate(config, hint("outputs", linear(layer["up"], normed)))
        update = linear(layer["down"], hint("outputs", hidden))
        if "mlp_gate" in layer:
            update *= jax.nn.sigmoid(linear(layer["mlp_gate"], normed))
        updates.append(norm(config, layer.get("dense_output_norm"), update))
    if block.experts:
        updates.append(_route(config, block.experts, layer, x if block.experts.own_norms else normed))
    return norm(config, layer.get("mlp_output_norm"), functools.reduce(jnp.add, updates))


def hidden_bytes(config: Config, block: Block) -> int:
    """About what `feed_forward` holds for one token."""
    routed = block.experts.chosen * 4 * (block.experts.width + config.width) if block.experts else 0
    return 4 * ((block.mlp_width or 0) * (1 + config.gated_mlp) + routed)


def _activate(config: Config, hidden: Float[Array, "batch time up"]) -> Float[Array, "batch time hidden"]:
    activate = ACTIVATIONS[config.activation]
    if not config.gated_mlp:
        return activate(hidden)
    pairs = hidden.reshape(*hidden.shape[:2], -1, 2)
    return activate(pairs[..., 0]) * pairs[..., 1]


def _route(
    config: Config, experts: Experts, layer: Layer, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time width"]:
    routed = norm(config, layer["router_norm"], x) * config.width**-0.5 if experts.own_norms else x
    shares, chosen = lax.top_k(jax.nn.softmax(linear(layer["router"], routed)), experts.chosen)
    if experts.renormalized:
        shares /= shares.sum(-1, keepdims=True)
    if experts.own_norms:
        shares *= layer["experts_scalar"]["weight"][chosen]
    tokens = norm(config, layer.get("experts_norm"), x)
    mix = functools.partial(mix_experts, library.chip(), functools.partial(_activate, config))
    mixed = by_experts(mix, layer["experts_up"], layer["experts_down"], tokens, chosen, shares)
    return norm(config, layer.get("experts_output_norm"), mixed)
