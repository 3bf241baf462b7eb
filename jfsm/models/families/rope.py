"""Reads the ways in which models stretch RoPE over a longer context."""

import dataclasses
import math
from collections.abc import Callable

from jfsm._errors import Error
from jfsm.models.config import Rope
from jfsm.models.families.fields import Fields, flag, listed, nested, number, size, unsupported, without_nulls

_ORIGINAL = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"


def rope_fields(fields: Fields, kind: str) -> dict[str, object]:
    """Those for one kind of layer. transformers 4 keeps some beside rope_scaling, and 5 all in one object."""
    rope = nested(fields, "rope_scaling") or nested(fields, "rope_parameters")
    beside = {name: fields[name] for name in ("rope_theta", _SHARE) if name in fields}
    first = {}
    if any(name.endswith("_attention") for name in rope):
        rope = nested(rope, kind)
    elif _ORIGINAL in fields:
        first = {_ORIGINAL: fields[_ORIGINAL]}
    last = {
        "rope_type": rope.get("type", "default"),
        "rope_theta": 1e4,
        _ORIGINAL: fields["max_position_embeddings"],
    }
    return last | beside | without_nulls(rope) | first | {"context": fields["max_position_embeddings"]}


def read_rope(rope: Fields, head_width: int, may_be_partial: bool) -> Rope:
    kind, theta, share = rope["rope_type"], number(rope, "rope_theta"), number(rope, _SHARE, 1)
    if not isinstance(kind, str) or kind not in _KINDS:
        raise unsupported("rope_type", kind, f"jfsm knows {', '.join(_KINDS)}.")
    if share > 1 or (share < 1 and not may_be_partial and kind != "proportional"):
        raise unsupported(_SHARE, rope[_SHARE])
    turned = head_width if kind == "proportional" else int(head_width * share)
    if turned % 2:
        raise Error(
            f"In config.json, RoPE covers {turned} features of a head, an odd number, but it turns pairs."
        )
    return _KINDS[kind](tuple(theta ** (-feature / turned) for feature in range(0, turned, 2)), rope)


def stretched_context(rope: Fields) -> int:
    """YaRN is often added to a config whose max_position_embeddings stays as it was."""
    return int(_factor(rope) * size(rope, _ORIGINAL)) if rope["rope_type"] == "yarn" else 0


def yarn_sharpening(rope: Fields) -> float:
    """What DeepSeek multiplies all of a score by, beside YaRN's gain on the features that turn."""
    is_scaled = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    return _yarn_gain(rope, "mscale_all_dim") ** 2 if is_scaled else 1.0


def _yarn_gain(rope: Fields, name: str | None) -> float:
    return 1 + 0.1 * (number(rope, name) if name else 1) * math.log(max(_factor(rope), 1))


def with_query_growth(plain: Rope, rope: Fields) -> Rope:
    growth = number(rope, "llama_4_scaling_beta") if rope.get("llama_4_scaling_beta") != 0 else 0.0
    return dataclasses.replace(plain, query_growth=growth, original_length=size(rope, _ORIGINAL))


def _factor(rope: Fields) -> float:
    return number(rope, "factor", rope["context"] / size(rope, _ORIGINAL))


def _slowed(frequency: float, factor: float, share: float) -> float:
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)


def _linear(frequencies: tuple[float, ...], rope: Fields) -> Rope:
    return Rope(tuple(frequency / number(rope, "factor") for frequency in frequencies))


def _proportional(frequencies: tuple[float, ...], rope: Fields) -> Rope:
    """The slowest waves stand still."""
    moving = int(number(rope, _SHARE, 1) * len(frequencies))
    return _linear(frequencies[:moving] + (0.0,) * (len(frequencies) - moving), {"factor": 1, **rope})


def _llama3(frequencies: tuple[float, ...], rope: Fields) -> Rope:
    """Slows the waves that turn few times in the original context, keeps fast ones, and blends between."""
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")

    def stretched(frequency: float) -> float:
        turns = number(rope, _ORIGINAL) * frequency / math.tau
        share = 1 if turns <= low else 0 if turns >= high else (high - turns) / (high - low)
        return _slowed(frequency, number(rope, "factor"), share)

    return Rope(tuple(map(stretched, frequencies)))


def _yarn(frequencies: tuple[float, ...], rope: Fields) -> Rope:
    """As Llama 3's, but it blends by a wave's index, and sharpens attention."""
    factor, pairs = _factor(rope), len(frequencies)

    def index_of(turns: float) -> float:
        return pairs * math.log(size(rope, _ORIGINAL) / (turns * math.tau), number(rope, "rope_theta"))

    low, high = index_of(number(rope, "beta_fast", 32)), index_of(number(rope, "beta_slow", 1))
    if flag(rope, "truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = (_slowed(f, factor, (index - low) / (high - low or 1e-3)) for index, f in enumerate(frequencies))
    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    usual = (
        _yarn_gain(rope, "mscale") / _yarn_gain(rope, "mscale_all_dim")
        if has_both
        else _yarn_gain(rope, None)
    )
    return Rope(tuple(slowed), number(rope, "attention_factor", usual))


def _longrope(frequencies: tuple[float, ...], rope: Fields) -> Rope:
    def divided(name: str) -> tuple[float, ...]:
        factors = [number({name: factor}, name) for factor in listed(rope, name)]
        if len(factors) != len(frequencies):
            raise Error(f"In config.json, {name} must list {len(frequencies)} numbers, not {len(factors)}.")
        return tuple(frequency / factor for frequency, factor in zip(frequencies, factors, strict=True))

    original = size(rope, _ORIGINAL, least=2)
    gain = number(rope, "attention_factor", (1 + math.log(max(_factor(rope), 1), original)) ** 0.5)
    short, long = divided("short_factor"), divided("long_factor")
    return Rope(short, gain, None if long == short else long, original_length=original)


_KINDS: dict[str, Callable[[tuple[float, ...], Fields], Rope]] = {
    "default": lambda frequencies, _: Rope(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
