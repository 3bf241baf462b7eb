import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session")
def smollm():
    import jfsm

    return jfsm.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
