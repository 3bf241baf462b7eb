"""What `score`, `score_turns` and `rank_choices` return."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """The result of `score`: a pytree with values for each token, which are 0 past a row's length.

    Attributes:
        logprobs: Each token's log-probability under the distribution that `generate` samples from, after the
            processors, the mask and the sampling options. It is -inf for a token that `generate` could not
            have produced.
        model_logprobs: Each token's log-probability under the unmasked model.
        allowed_mass: The probability that the unmasked model gave to all the allowed tokens. A low value
            means that the constraint overrules the model at that position.
        entropy: The entropy, in nats, of the distribution behind `logprobs`. It is 0 where only one token is
            allowed.
        lengths: How many tokens each row has. For a string, the last position is its ending.
        top_tokens: With `top_logprobs=k`, the k likeliest tokens at each position, as in a `Generation`.
        top_logprobs: The log-probabilities of `top_tokens`.
    """

    logprobs: Float[Array, "*batch width"]
    model_logprobs: Float[Array, "*batch width"]
    allowed_mass: Float[Array, "*batch width"]
    entropy: Float[Array, "*batch width"]
    lengths: Int[Array, "*batch"]
    top_tokens: Int[Array, "*batch width k"] | None = None
    top_logprobs: Float[Array, "*batch width k"] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TurnScores:
    """The result of `score_turns`: a pytree with values for each token of each conversation.

    All the scores are 0 where `mask` is false.

    Attributes:
        tokens: Each conversation as the model read it, padded on the right. If a turn's prompt does not begin
            with the tokens before it, that whole prompt is appended after them.
        mask: Which of the tokens the model wrote. It is false for questions and tool results.
        turn: The index of the turn in which the model wrote each token, or -1 if the model did not write it.
        lengths: How many tokens each row has.
        logprobs: Each token's log-probability under the constraint and the options of its own turn.
        model_logprobs: Each token's log-probability under the unmasked model.
        allowed_mass: The probability that the unmasked model gave to all the allowed tokens.
        entropy: The entropy, in nats, of the distribution behind `logprobs`.
        sampled_logprobs: The log-probabilities that `generate` recorded, for an importance ratio.
    """

    tokens: Int[Array, "*batch width"]
    mask: Bool[Array, "*batch width"]
    turn: Int[Array, "*batch width"]
    lengths: Int[Array, "*batch"]
    logprobs: Float[Array, "*batch width"]
    model_logprobs: Float[Array, "*batch width"]
    allowed_mass: Float[Array, "*batch width"]
    entropy: Float[Array, "*batch width"]
    sampled_logprobs: Float[Array, "*batch width"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ranking:
    """The result of `rank_choices`, as a pytree. The options keep their order along the last axis.

    The result of a single prompt has no batch axis.

    Attributes:
        logprobs: The unmasked model's log-probability of writing each whole option and then ending. A prompt
            with fewer options than the others is padded with -inf.
        probs: The options' probabilities, normalised to add up to 1 for each prompt.
        best: The index of the likeliest option, or -1 if none is possible, as after an invalid traced prompt.
    """

    logprobs: Float[Array, "*batch options"]
    probs: Float[Array, "*batch options"]
    best: Int[Array, "*batch"]
