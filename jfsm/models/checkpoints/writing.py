"""Writes a checkpoint's files so that, whenever it stops, the folder holds the old weights or the new.

All are first written to a hidden folder inside it. Then they are moved up, and one rename switches weights.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jfsm._errors import Error

Shard: TypeAlias = Callable[[], dict[str, np.ndarray]]  # Fetches the tensors of one file.

_STAGING = ".jfsm-saving-"


def to_host(array: Any) -> np.ndarray:
    """By way of a copy, since an array keeps what the host has read of it for as long as it lives."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(jnp.copy(array), tiled=True)
    return np.asarray(jax.device_put(array, may_alias=False) if isinstance(array, jax.Array) else array)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def write_tensors(path: Path, shard: Shard) -> list[str]:
    """Gives their names."""
    from safetensors.numpy import save_file

    path.touch()
    usual_mode, tensors = path.stat().st_mode, shard()
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(usual_mode)  # Some versions of safetensors make it its owner's alone.
    return list(tensors)


def write_folder(
    folder: str | os.PathLike[str],
    shards: Sequence[Shard],
    size: int,
    holds_the_same: Callable[[Path], bool],
    write: Callable[[Path, Iterator[Shard]], tuple[list[str], list[Path]]],
) -> None:
    """`write` fills a folder, and gives the order in which its files move up, and those that they outdate.

    Every process takes part in fetching the shards, and the first writes them.
    """
    if not isinstance(folder, str | os.PathLike) or folder == "" or "://" in str(folder):
        raise Error(f"`folder` must be the path of a folder in this machine's file system, not {folder!r}.")
    remaining, is_written = iter(shards), False
    try:
        if jax.process_index() == 0:
            _replace(
                Path(folder).expanduser(), size, holds_the_same, lambda staging: write(staging, remaining)
            )
        is_written = True
    finally:
        if jax.process_count() > 1:
            for shard in remaining:
                shard()
            is_written = bool(multihost_utils.broadcast_one_to_all(is_written))
    if not is_written:
        raise Error(f"Process 0 could not write {folder}, and its own error says why.")


def _replace(
    folder: Path,
    size: int,
    holds_the_same: Callable[[Path], bool],
    write: Callable[[Path], tuple[list[str], list[Path]]],
) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        if held and not holds_the_same(folder):
            raise Error(
                f"{folder} holds something else ({', '.join(held[:3])}{', ...' * (len(held) > 3)}). "
                "Give a new folder, an empty one, or one with weights of just these shapes and settings."
            )
        for abandoned in folder.glob(f"{_STAGING}*"):
            shutil.rmtree(abandoned)
        if (
            usage := shutil.disk_usage(folder)
        ).total > 0 and usage.free < size:  # Some mounts report no sizes.
            raise Error(f"The weights take {size:,} bytes, but the disk of {folder} has {usage.free:,} free.")
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
            names, outdated = write(Path(staging))
            for name in names:
                with Path(staging, name).open("r+b") as file:
                    os.fsync(file.fileno())  # A network's disk may report only now that it is full.
            for name in names:
                (folder / name).parent.mkdir(exist_ok=True)
                Path(staging, name).replace(folder / name)
        for path in outdated:
            path.unlink(missing_ok=True)
    except Error:
        raise
    except Exception as error:  # safetensors and tokenizers report a full disk in types of their own.
        raise Error(f"{folder} could not be written: {error}. Any weights that it held are whole.") from error
