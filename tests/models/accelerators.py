"""Stand-ins for a GPU and a TPU, on which jfsm chooses its kernels and Pallas's interpreter runs them."""

import collections
import contextlib
import functools
import threading
import types
from unittest import mock

import jax
import pytest
from jax.extend import backend

from jfsm.models.kernels import library

ON_GPU = jax.default_backend() == "gpu"
Device = collections.namedtuple("Device", "platform device_kind compute_capability core_count")
DEVICES = {
    "hopper": Device("gpu", "NVIDIA H100 80GB HBM3", "9.0", 132),
    "ampere": Device("gpu", "NVIDIA A100-SXM4-40GB", "8.0", 108),
    "tpu": Device("tpu", "TPU v5 lite", None, 1),
}


@contextlib.contextmanager
def traced_for(name, **changes):
    """Programs get that device's kernels. Tracing is cached by the user context, so they are traced anew."""
    pytest.importorskip("tokamax")
    device = DEVICES[name]._replace(**changes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend, "get_default_device", return_value=device))
        stack.enter_context(_DEVICE(device))
        if name == "tpu" and jax.__version_info__ < (0, 12):
            pytest.skip("This JAX has no stand-in for a TPU.")
        if name == "tpu":
            stack.enter_context(
                mock.patch("jax._src.tpu_info.get_device_kind", return_value=device.device_kind)
            )
            stack.enter_context(mock.patch("jax._src.tpu_info.get_num_device_cores", return_value=1))
        yield


@contextlib.contextmanager
def running_kernels(name):
    """On a GPU the kernels themselves run."""
    if ON_GPU:
        if library.chip() != name:
            pytest.skip(f"This is no {name}.")
        yield
        return
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip("Older interpreters cannot run tokamax's kernels.")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, params
    from jax.experimental.pallas import tpu

    interpreter = (
        tpu.force_tpu_interpret_mode()
        if name == "tpu"
        else params.force_gpu_interpret_mode(
            params.InterpretGPUParams(inline_mgpu="_hack_model_inline_mgpu_tokamax")
        )
    )
    taken = types.SimpleNamespace(platform_dependent=lambda default, **kernel: kernel.popitem()[1]())
    barriers = {f"bar_{each}": functools.partial(_barrier, each) for each in ("arrive", "sync")}
    # The interpreter lacks these, which only tell the compiler how to schedule a reduction.
    reductions = {each: lambda x, axis, each=each, **_: getattr(x, each)(axis) for each in ("max", "sum")}
    with (
        traced_for(name, core_count=8),  # The interpreter runs a block for each core.
        interpreter,
        mock.patch.object(library, "lax", taken),
        mock.patch.multiple("tokamax._src.mosaic_gpu", **barriers),
        mock.patch.multiple("jax.experimental.pallas.mosaic_gpu", **reductions),
        mock.patch.object(gpu_callbacks, "_named_barrier", _meet),
    ):
        yield


def _barrier(operation, barrier_id, num_threads, predicate=True):
    """tokamax's barrier in the form that the interpreter knows: by its name and its free variables."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    @mosaic_gpu.inline_mgpu(arg_types=(mosaic_gpu.Layout.WG_SPLAT,))
    def bar_op(*_):
        raise AssertionError(f"bar.{operation} for {num_threads} threads is only for the interpreter.")

    pallas.when(predicate)(lambda: bar_op(jax.numpy.int32(barrier_id)))


def _meet(token, location, thread, barrier_id, *, num_threads, sync, source_info):
    """PTX's `bar.arrive` and `bar.sync`. The interpreter's own do not let a lone warp take part."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    key = repr(location.cluster_coords), int(barrier_id)
    with _ARRIVAL:
        arrived = vars(gpu_callbacks._get_shared_memory()).setdefault("arrived", collections.Counter())
        full = (arrived[key] // num_threads + 1) * num_threads
        arrived[key] += 32 if type(thread).__name__ == "Warp" else 128
        _ARRIVAL.notify_all()
        assert not sync or _ARRIVAL.wait_for(lambda: arrived[key] >= full, timeout=20)
    return token


_ARRIVAL = threading.Condition()
_DEVICE = jax.make_user_context(None)
