"""Whether this device gets kernels, and what calling them takes."""

import contextlib
import functools
import importlib.metadata
import logging
import os
from collections.abc import Callable, Iterator
from typing import Literal

import jax
from jax import lax
from jax.extend import backend

from jfsm._trees import Tree

# Joining parts of attention needs names that tokamax does not export, so only these releases are used.
_TOKAMAX_RELEASES = ("0.0.16", "0.0.17", "0.0.18")

Chip = Literal["hopper", "tpu"]


def chip() -> Chip | None:
    """That of the default device, if it gets kernels. They are chosen while tracing, as tokamax does it."""
    device = backend.get_default_device()
    if device.platform == "cpu" or os.environ.get("JFSM_KERNELS") == "0" or not _has_tokamax():
        return None
    # The kernels take 32-bit indices, and do not say how their results vary in a caller's `shard_map`.
    if jax.enable_x64.value or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    if device.platform == "tpu":
        return None if device.device_kind.startswith(("TPU v2", "TPU v3", "TPU v4")) else "tpu"
    # Other GPUs have kernels of their own in tokamax, which the tests cannot run without such a card.
    return "hopper" if "NVIDIA" in device.device_kind and device.compute_capability == "9.0" else None


def is_tpu() -> bool:
    return backend.get_default_device().platform == "tpu"


def in_place_of(plain: Callable[[], Tree], kernel: Callable[[], Tree]) -> Tree:
    """A program that is traced beside an accelerator may still be compiled for the CPU."""
    return lax.platform_dependent(default=plain, **{"tpu" if is_tpu() else "cuda": kernel})


@contextlib.contextmanager
def calling() -> Iterator[None]:
    """Sets what the kernels assume."""
    logging.getLogger("absl").addFilter(_is_news)  # It stays, since `vmap` traces a kernel again later.
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None),
    ):
        yield


def _is_news(record: logging.LogRecord) -> bool:
    """tokamax warns at each shape that it has not tuned, which is nearly every one."""
    return not str(record.msg).startswith("Autotuning cache miss")


@functools.cache
def _has_tokamax() -> bool:
    return any(each.version in _TOKAMAX_RELEASES for each in importlib.metadata.distributions(name="tokamax"))
