import gc
import os
import pathlib

import jax
import pytest
from jaxtyping import install_import_hook

from tests import shapes

with install_import_hook(shapes.PACKAGES, "tests.shapes.checked"):
    import jfsm
    from jfsm.tokens.layouts import PackedRows

gc.set_threshold(50_000)  # Tracing makes many objects, and JAX's caches keep them.
jax.config.update("jax_numpy_rank_promotion", "raise")
# The programs here are tiny, so compiling them is nearly all of the time.
if jax.__version_info__ < (0, 11):  # Its older emitters take half as long, and later versions lack them.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each compiled kernel takes memory mappings, of which Linux gives a process 65,530."""
    mappings = pathlib.Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimised():
    """Compiles as users do. It leaves alone the programs that earlier tests have compiled."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def smollm():
    return jfsm.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")


@pytest.fixture
def compiled():
    """The names of the programs that XLA compiles during the test."""

    def listen(event, seconds, fun_name="", **_):
        if "backend_compile" in event:
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    names = []
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def packed(table):
    return table._from_host(table._to_host("pack"), table._token_digest, table._eos_ids, PackedRows)


# Each entry turns a compiled table into one layout. Every test that takes `in_layout` runs on them all.
LAYOUTS = {"classes": lambda table: table, "dense": jfsm.TokenFSM.dense, "packed": packed}


@pytest.fixture(params=LAYOUTS)
def in_layout(request):
    return LAYOUTS[request.param]
