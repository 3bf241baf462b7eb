"""What `score`, `score_turns` and `rank_choices` return."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Figures for each token of some completions, as a pytree. All are 0 past a row's length.

    Attributes:
        logprobs: Under the distribution that `generate` samples. -inf for a token that it cannot give.
        model_logprobs: Under the raw model.
        allowed_mass: The probability that the raw model put on the allowed tokens.
        entropy: Of the distribution that `logprobs` are under, in nats.
        lengths: The tokens in each row. For a string, the last one is its ending.
        top_tokens: With `top_logprobs=k`, as in a `Generation`.
        top_logprobs: Likewise.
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
    """Figures for each token of some conversations, as a pytree. All are 0 where `mask` is False.

    Attributes:
        tokens: Each conversation as the model read it, padded on the right. Where a turn's prompt does not
            begin with the tokens before it, the whole of that prompt follows them.
        mask: Which of the tokens the model wrote.
        turn: The index of the turn in which it wrote each, and -1 for the others.
        lengths: The tokens in each row.
        logprobs: As in `Scores`, under the constraint and the options of the token's own turn.
        model_logprobs: Likewise.
        allowed_mass: Likewise.
        entropy: Likewise.
        sampled_logprobs: The turns' `Generation.logprobs`, for an importance ratio.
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
    """The options of each question, in the order given, as a pytree. A single prompt has no batch axis.

    Attributes:
        logprobs: Of the model writing each whole option and then ending. -inf past a question's options.
        probs: The same as probabilities that add up to 1 over each question's options.
        best: The index of the likeliest option, or -1 if none is possible, as for an invalid traced prompt.
    """

    logprobs: Float[Array, "*batch options"]
    probs: Float[Array, "*batch options"]
    best: Int[Array, "*batch"]
