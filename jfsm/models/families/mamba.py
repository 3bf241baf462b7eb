"""What the families with Mamba-2 layers share."""

from jfsm.models.config import StateSpace
from jfsm.models.families.fields import Fields, flag, listed, multiple, size, unsupported

# Configs have either the names of transformers 5 for kinds of layers, or the older ones.
MAMBA_KINDS = ("linear_attention", "mamba")
ATTENTION_KINDS = ("full_attention", "attention")


def state_space(
    fields: Fields, *, heads: str, groups: str, state: str, head_width: str, taps: str, bias: str
) -> StateSpace:
    """The arguments are the names of the family's fields."""
    limits = listed(fields, "time_step_limit", [0, 1e30])
    # JSON has no infinity, so configs spell it in several ways.
    has_bound = any(isinstance(high, int | float) and high < 1e30 for high in limits[1:])
    if limits[:1] != [0] or has_bound:
        raise unsupported("time_step_limit", limits, "transformers applies it to prompts but not to steps.")
    value_heads, key_heads = multiple(fields, heads, of=groups)
    widths = size(fields, state), size(fields, head_width)
    return StateSpace(key_heads, value_heads, *widths, size(fields, taps), flag(fields, bias, True))


def mamba_names(module: str) -> dict[str, str]:
    names = {
        "recurrence_in": "in_proj",
        "convolution": "conv1d",
        "log_rate": "A_log!",
        "interval": "dt_bias!",
        "skip": "D!",
        "recurrence_norm": "norm",
        "recurrence_out": "out_proj",
    }
    return {part: f"{module}.{name}" for part, name in names.items()}
