import importlib.util

import jax
import pytest

# Without tunix, a run of this folder alone collects nothing, which pytest counts as a failure.
collect_ignore_glob = [] if importlib.util.find_spec("tunix") else ["*.py"]


@pytest.fixture(autouse=True, scope="module")
def usual_broadcasting():
    """tunix relies on it, also in threads of its own."""
    before = jax.numpy_rank_promotion.value
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", before)
