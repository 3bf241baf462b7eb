"""`check_model`, which tests that a user's model gives the same logits however jfsm calls it."""

import contextlib
import dataclasses
import functools
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from jfsm._errors import Error, raised_by
from jfsm._values import read_count
from jfsm.decode.model import Model, adapt, read_logits

_SHORTEST = 4  # One token of padding, one of prompt, and two steps.
_FULL_PRECISION, _HALF_PRECISION = 1e-3, 0.1
_LOST = {
    "extend": "drafts, refilled rows and cached contexts (`new_cache`, `extend`, `commit` and `put`)",
    "fork": "one cache for all the rows of a prompt (`fork`)",
}

Logits = Float[np.ndarray, "*rows vocab"]


def check_model(
    params: Model, *, length: int = 16, tolerance: float | None = None, encoder_decoder: bool = False
) -> None:
    """Tests a model for consistency, and raises an `Error` that names the first fault and its likely cause.

    A wrong position or attention mask raises no error in `generate`, and only makes the text worse. This
    function runs the model on random tokens under `jit`, and checks these properties:

    - `step` keeps the cache's shapes and dtypes, and no logit is NaN or +inf.
    - The logits of `prefill` do not depend on `max_len`.
    - Cached steps give the same logits as a fresh `prefill` of the same tokens.
    - A row's logits do not depend on the other rows, on the amount of padding, or on the ids in the padding.
    - Rows that `take` copies give the same logits as their originals.
    - The cursor methods, `fork`, `forward` and its two halves, if present, agree with `prefill` and `step`.

    It also warns if a wrapper or a subclass loses optional members of the model inside it. It compares a
    model only with itself, so it cannot tell whether the weights were loaded correctly. A small fault can
    hide under the wider tolerance for 16-bit weights, so check in float32 if the model fits.

    Args:
        params: Anything that follows the `Model` protocol.
        length: The number of positions in a test row, a quarter of which are padding. To test a sliding
            window, give twice its size. It is capped at the model's `context_length`.
        tolerance: The root mean square difference that is allowed between two rows of logits, as a share of
            their standard deviation. The default is 0.001, or 0.1 if a weight or the cache has fewer than 32
            bits.
        encoder_decoder: Whether the model reads its prompt differently from its own output, as T5 or a prefix
            language model does. Its steps are then not compared with a fresh `prefill`.

    Example:
        >>> jfsm.check_model(params, length=4)
    """
    with raised_by("check_model"):
        length = _read_arguments(params, length, tolerance)
        if not isinstance(encoder_decoder, bool):
            raise Error(f"`encoder_decoder` must be True or False, not {encoder_decoder!r}.")
        if encoder_decoder and adapt(params).forward is not None:
            raise Error(
                "An encoder-decoder must have no `forward`, which is not told where the prompt ends. "
                "Without one, `score` uses `prefill` and `step`."
            )
    ids = [index for index, token in enumerate(params.vocabulary.tokens) if token]
    texts = np.random.default_rng(0).choice(np.array(ids or [0], np.int32), (3, length))
    padding = width = length // 4

    # Accelerators would round float32 products, and rounding must not pass for a fault.
    with jax.default_matmul_precision("highest"):
        alone = _run(params, texts[:1, padding:], [0], width)
        if tolerance is None:
            tolerance = _HALF_PRECISION if _has_few_bits((params, alone.cache)) else _FULL_PRECISION
        _check_max_len(params, alone, tolerance)
        if not encoder_decoder:
            _check_cache(params, alone, tolerance)
        batch = _check_padding(params, alone, texts, padding, tolerance)
        _check_take(params, batch, tolerance)
        if "extend" in (members := adapt(params).kind.members):
            _check_cursors(params, batch, tolerance)
        if "forward" in members:
            _check_forward(params, batch, tolerance)
        if "forward_hidden" in members:
            _check_halves(params, batch, tolerance)
    _say_what_is_lost(params)


def _say_what_is_lost(params: Model) -> None:
    """Warns if the model wraps or inherits from one whose optional members jfsm cannot use."""
    held = jax.tree.leaves(
        params, lambda node: node is not params and hasattr(node, "extend") and hasattr(node, "step")
    )
    lost = [
        what
        for name, what in _LOST.items()
        if name not in adapt(params).kind.members and any(hasattr(x, name) for x in (params, *held))
    ]
    if lost:
        warnings.warn(
            f"{type(params).__name__} has a `prefill` or `step` of its own, which the other members of the "
            f"model in it would bypass. So it goes without {', and without '.join(lost)}. Define those too.",
            stacklevel=3,
        )


def _read_arguments(params: Model, length: int, tolerance: float | None) -> int:
    """Checks the arguments of `check_model`, and returns the length of the test rows."""
    length = min(read_count("length", length), adapt(params).kind.context_length or length)
    if length < _SHORTEST:
        raise Error(f"`length` and the model's `context_length` must be at least {_SHORTEST}, not {length}.")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= float(tolerance) < np.inf):
        raise Error(f"`tolerance` must be a finite number from 0 up, not {tolerance!r}.")
    return length


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Rows whose first `width` columns went through `prefill`, and the rest through `step`."""

    tokens: Int[np.ndarray, "batch length"]
    mask: Bool[np.ndarray, "batch length"]
    width: int
    cache: PyTree  # As `prefill` gave it.
    logits: Float[np.ndarray, "batch steps+1 vocab"]


def _check_max_len(params: Model, alone: _Trial, tolerance: float) -> None:
    width = alone.width
    _compare(
        alone.logits[:, 0],
        _prefill(params, alone.tokens[:, :width], alone.mask[:, :width], width + 1)[0],
        tolerance,
        "The logits of `prefill` depend on `max_len`",
        "Empty slots of the cache are attended to, or the model is not causal.",
    )


def _check_cache(params: Model, alone: _Trial, tolerance: float) -> None:
    def uncached(steps: int) -> Logits:
        width = alone.width + steps
        return _prefill(params, alone.tokens[:, :width], alone.mask[:, :width], width + 1)[0]

    causes = {
        1: "If the model is an encoder-decoder or a prefix language model, this is no fault: pass "
        "`encoder_decoder=True`. Otherwise `step` uses the wrong position or slot, or attends to empty "
        "slots, or `prefill` gives the logits of a column other than the last.",
        alone.logits.shape[1] - 1: "`step` does not store its keys and values or advance its position, or "
        "it applies a sliding window differently.",
    }
    for steps, cause in causes.items():
        claim = f"Cached logits after {steps} steps differ from an uncached `prefill` of the same tokens"
        _compare(alone.logits[:, steps], uncached(steps), tolerance, claim, cause)


def _check_padding(
    params: Model, alone: _Trial, texts: Int[np.ndarray, "3 length"], padding: int, tolerance: float
) -> _Trial:
    """Runs the first text, which `alone` ran by itself, as the padded middle row of a batch."""
    width = padding + alone.width
    batch = _run(params, texts[[1, 0, 2]], [0, padding, width - 1], width)
    _compare(
        _run(params, texts[[2, 0, 1]], [width - 1, padding, 0], width).logits[1],
        batch.logits[1],
        tolerance,
        "A row's logits depend on the other rows of its batch",
        "One row's position or mask is used for all, or a statistic is taken over the batch.",
    )
    repadded = batch.tokens.copy()
    repadded[1, :padding] = texts[1, :padding]
    other = _run(params, repadded, [0, padding, width - 1], width)
    for steps, method, masking, counting in (
        (0, "prefill", "Attention does not apply `mask`.", "Use `cumsum(mask) - 1`, not the column."),
        (slice(1, None), "step", "The cache forgets the prompt's `mask`.", "Count real tokens, not slots."),
    ):
        claim = f"The logits of `{method}` depend on the ids in the padding"
        _compare(other.logits[1, steps], batch.logits[1, steps], tolerance, claim, masking)
        claim = f"The logits of `{method}` for a padded row differ from those of the row alone"
        cause = f"Positions count the padding, which is on the left. {counting}"
        _compare(batch.logits[1, steps], alone.logits[0, steps], tolerance, claim, cause)
    return batch


def _check_take(params: Model, batch: _Trial, tolerance: float) -> None:
    rows = np.array([2, 0, 0, 1, 2], np.int32)
    if "take" in adapt(params).kind.members:
        name, cause = "`take`", "`take` leaves out a part of the cache, or indexes the wrong axis."
    else:
        name = "the default `take`"
        cause = "A leaf of the cache has no batch axis in front. Give the model a `take(cache, rows)`."
    with _explained(f"Stepping after {name}", cause):
        logits, _ = _jit_step(params, batch.tokens[rows, batch.width], _jit_take(params, batch.cache, rows))
    claim = f"Rows copied by {name} differ from their originals"
    _compare(_read(params, logits, len(rows), "step"), batch.logits[rows, 1], tolerance, claim, cause)


def _check_cursors(params: Model, batch: _Trial, tolerance: float) -> None:
    """Rereads the prompts with extra tokens, commits only the prompts, and moves them to a larger cache."""
    if any(_shape(leaf)[:1] != (len(batch.tokens),) for leaf in jax.tree.leaves(batch.cache)):
        raise Error("With `extend`, every leaf of the cache must have a leading axis of rows.")
    width, counts = batch.width, batch.mask[:, : batch.width].sum(axis=1, dtype=np.int32)
    tokens = np.array(
        [np.roll(row, count - width)[: width + 2] for row, count in zip(batch.tokens, counts, strict=True)]
    )
    with _explained("`new_cache`, `extend`, `commit` or `put`"):
        extended, stepped = _jit_cursors(
            params, tokens, counts, batch.tokens[:, width], batch.tokens.shape[1]
        )
    rows = np.arange(len(tokens))
    _compare(
        _read(params, extended[rows, counts - 1], len(rows), "extend"),
        batch.logits[:, 0],
        tolerance,
        "`extend` of a `new_cache` differs from `prefill`",
        "`extend` is not causal, or does not start at each row's own position.",
    )
    causes = {
        "`commit` and `put`": "`commit` keeps more than `counts`, or `put` leaves out a part of the cache.",
        "`fork`": "`step` does not attend to its `prefixes`, or `fork` loses the rows' positions.",
    }
    for logits, (name, cause) in zip(stepped, causes.items(), strict=False):
        claim = f"`step` after {name} differs from `step` after `prefill`"
        _compare(_read(params, logits, len(rows), "step"), batch.logits[::-1, 1], tolerance, claim, cause)


def _check_forward(params: Model, batch: _Trial, tolerance: float) -> None:
    with _explained("`forward`"):
        logits = _jit_forward(params, batch.tokens, batch.mask)
    if _shape(logits)[:-1] != batch.tokens.shape:
        raise Error(f"`forward` must give logits[B, T, V] for {batch.tokens.shape}, not {_shape(logits)}.")
    flat = logits[:, batch.width - 1 :].reshape(-1, logits.shape[-1])
    found = _read(params, flat, len(flat), "forward").reshape(batch.logits.shape)
    for rows, kind, cause in (
        (0, "an unpadded row", "`forward` is not causal, or its logits are shifted by a column."),
        (slice(1, None), "padded rows", "`forward` ignores `mask`, in attention or in positions."),
    ):
        claim = f"`forward` differs from `prefill` and `step` on {kind}"
        _compare(found[rows], batch.logits[rows], tolerance, claim, cause)


def _check_halves(params: Model, batch: _Trial, tolerance: float) -> None:
    with _explained("`hidden_to_logits` of `forward_hidden`"):
        logits = _jit_last_logits(params, batch.tokens, batch.mask)
    _compare(
        _read(params, logits, len(batch.tokens), "hidden_to_logits"),
        batch.logits[:, -1],
        tolerance,
        "`hidden_to_logits` of `forward_hidden` differs from `forward`",
        "The last norm or a cap is in both halves or in neither, or `hidden_to_logits` mixes positions.",
    )


def _run(params: Model, tokens: Int[np.ndarray, "batch length"], paddings: list[int], width: int) -> _Trial:
    mask = np.arange(tokens.shape[1]) >= np.array(paddings)[:, None]
    first, prefilled = _prefill(params, tokens[:, :width], mask[:, :width], tokens.shape[1])
    logits, cache = [first], prefilled
    for token in tokens[:, width:].T:
        with _explained("`step`"):
            following, cache = _jit_step(params, token, cache)
        _check_same_types(prefilled, cache)
        logits.append(_read(params, following, len(tokens), "step"))
    return _Trial(tokens, mask, width, prefilled, np.stack(logits, axis=1))


def _prefill(
    params: Model, tokens: Int[np.ndarray, "batch width"], mask: Bool[np.ndarray, "batch width"], max_len: int
) -> tuple[Logits, PyTree]:
    with _explained("`prefill`"):
        logits, cache = _jit_prefill(params, tokens, mask, max_len)
    return _read(params, logits, len(tokens), "prefill"), cache


def _check_same_types(before: PyTree, after: PyTree) -> None:
    def types(cache: PyTree) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(cache)
        return {jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves}

    old, new = types(before), types(after)
    changes = [f"cache{at} from {old[at]} to {new[at]}" for at in old if old[at] != new.get(at, old[at])]
    if changes or jax.tree.structure(before) != jax.tree.structure(after):  # type: ignore[operator]
        raise Error(
            f"`step` changes {changes[0] if changes else 'the structure of the cache'}, so it cannot run in "
            "a loop. Make all `max_len` slots in `prefill`, and write into them."
        )


def _read(params: Model, logits: Any, rows: int, method: str) -> Logits:
    if _shape(logits)[:-1] != (rows,):
        raise Error(f"`{method}` must give logits of shape [{rows}, V], not {list(_shape(logits))}.")
    values = np.asarray(read_logits(logits, rows, params.vocabulary), np.float64)
    if not np.isfinite(values.max(axis=1)).all():
        raise Error(
            f"`{method}` gives NaN or infinite logits. Likely cause: Padding attends to nothing, and a "
            "softmax over -inf alone is NaN. Mask with a large finite number."
        )
    return values


def _compare(found: Logits, expected: Logits, tolerance: float, claim: str, cause: str) -> None:
    possible = np.isfinite(expected)  # A model may rule tokens out with -inf.
    if (np.isfinite(found) != possible).any():
        raise Error(f"{claim}, in which of them are -inf. Likely cause: {cause}")
    found, expected = np.where(possible, found, 0), np.where(possible, expected, 0)
    # Standard deviations, because a constant added to a row changes no probability.
    difference = np.std(found - expected, axis=-1, where=possible)
    spread = np.std(expected, axis=-1, where=possible)
    worst = np.max(difference / np.maximum(spread, np.finfo(np.float32).eps))
    if worst > tolerance:
        raise Error(
            f"{claim}, by {worst:.2g} of their spread (tolerance={tolerance:g}). Likely cause: {cause}"
        )


def _has_few_bits(tree: PyTree) -> bool:
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")}
    return any(jnp.issubdtype(dtype, jnp.number) and dtype.itemsize < 4 for dtype in dtypes)


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


@contextlib.contextmanager
def _explained(action: str, cause: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's code may raise anything.
        hint = f"\nLikely cause: {cause}" if cause else ""
        raise Error(f"{action} fails under `jit`. {type(error).__name__}: {error}{hint}") from error


@functools.partial(jax.jit, static_argnames="max_len")
def _jit_prefill(params: Model, tokens: jax.Array, mask: jax.Array, max_len: int) -> tuple[jax.Array, PyTree]:
    return params.prefill(tokens, mask, max_len)


@functools.partial(jax.jit, static_argnames="max_len")
def _jit_cursors(
    params: Model, tokens: jax.Array, counts: jax.Array, following: jax.Array, max_len: int
) -> tuple[jax.Array, list[jax.Array]]:
    model, rows = adapt(params), jnp.arange(len(tokens))[::-1]
    hidden, extended = model.extend(tokens, model.new_cache(*tokens.shape), ())
    cache = model.commit(extended, counts)
    stepped = [
        model.step(following[rows], model.put(model.new_cache(len(rows), max_len), rows, cache), ())[0]
    ]
    if model.can_fork(max_len):
        stepped.append(model.step(following[rows], model.fork(cache, rows, 1), [(cache, rows[:, None])])[0])
    return model.logits(hidden), stepped


_jit_step = jax.jit(lambda params, token, cache: params.step(token, cache))
_jit_forward = jax.jit(lambda params, tokens, mask: params.forward(tokens, mask))
_jit_last_logits = jax.jit(
    lambda params, tokens, mask: params.hidden_to_logits(params.forward_hidden(tokens, mask)[:, -1:])[:, 0]
)
_jit_take = jax.jit(lambda params, cache, rows: adapt(params).take(cache, rows))
