"""The half of a layer that takes each token alone: an MLP, experts, or both."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.config import ACTIVATIONS, Block, Config, Experts, Routing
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


def _clamped_swiglu(
    limit: float, slope: float, hidden: Float[Array, "batch time up"]
) -> Float[Array, "batch time hidden"]:
    pairs = hidden.reshape(*hidden.shape[:2], -1, 2)
    gate = jnp.minimum(pairs[..., 0], limit)
    return gate * jax.nn.sigmoid(slope * gate) * (pairs[..., 1].clip(-limit, limit) + 1)


def _route(
    config: Config, experts: Experts, layer: Layer, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time width"]:
    routed = norm(config, layer["router_norm"], x) * config.width**-0.5 if experts.own_norms else x
    logits = linear(layer["router"], routed)
    if experts.routing:
        shares, chosen = _choose(experts, experts.routing, layer, logits)
    else:
        shares, chosen = lax.top_k(jax.nn.softmax(logits), experts.chosen)
        shares = shares / shares.sum(-1, keepdims=True) if experts.renormalized else shares
    if experts.own_norms:
        shares *= layer["experts_scalar"]["weight"][chosen]
    tokens = norm(config, layer.get("experts_norm"), x)
    if experts.latent_width:
        tokens = linear(layer["to_experts"], tokens)
    activate = functools.partial(_activate, config)
    if experts.clamp:
        activate = functools.partial(_clamped_swiglu, *experts.clamp)
    down = {kind: array for kind, array in layer["experts_down"].items() if kind != "bias"}
    mix = functools.partial(mix_experts, library.chip(), activate)
    mixed = by_experts(mix, layer["experts_up"], down, tokens, chosen, shares)
    if experts.biased:
        mixed += (layer["experts_down"]["bias"].astype(jnp.float32)[chosen] * shares[..., None]).sum(2)
    if experts.latent_width:
        mixed = linear(layer["from_experts"], mixed)
    return norm(config, layer.get("experts_output_norm"), mixed)


def _choose(
    experts: Experts, routing: Routing, layer: Layer, logits: Float[Array, "batch time experts"]
) -> tuple[Float[Array, "batch time chosen"], Int[Array, "batch time chosen"]]:
    """The shares of each token's experts, and which those are."""
    scores = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
    merits = scores + layer["choice_bias"]["weight"][None, None] if routing.sigmoid else scores
    if routing.chosen_groups < routing.groups:
        # DeepSeek-V2 ranks a group by its best expert, and V3 by its best two.
        grouped = merits.reshape(*merits.shape[:2], routing.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 1 + routing.sigmoid)[0].sum(-1), routing.chosen_groups)
        is_open = jax.nn.one_hot(best, routing.groups, dtype=bool).any(2)
        merits = jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(merits.shape)
    _, chosen = lax.top_k(merits, experts.chosen)
    shares = jnp.take_along_axis(scores, chosen, -1)
    if experts.renormalized:
        shares /= shares.sum(-1, keepdims=True) + routing.epsilon
    return shares * routing.scale, chosen
