"""Constrained rollouts for tunix, and an engine that computes log-probabilities under the same masks."""

try:
    import tunix  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'jfsm.tunix needs Python 3.12 and the `tunix` extra: pip install "jfsm[tunix]" ({error})',
        name=error.name,
    ) from error

from jfsm.tunix.engine import RLEngine
from jfsm.tunix.model import as_model
from jfsm.tunix.rollout import Rollout

__all__ = ["RLEngine", "Rollout", "as_model"]
