"""Writes a checkpoint's files. With several processes, only the first one writes."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jfsm._errors import Error
from jfsm.models.checkpoints.replacing import replace_files

Shard: TypeAlias = Callable[[], dict[str, np.ndarray]]  # Fetches the tensors of one file.


def to_host(array: Any) -> np.ndarray:
    """It reads a copy of the array, since JAX keeps an array's host values for as long as the array lives."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(jnp.copy(array), tiled=True)
    return np.asarray(jax.device_put(array, may_alias=False) if isinstance(array, jax.Array) else array)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def write_tensors(path: Path, shard: Shard) -> list[str]:
    """Writes one safetensors file, and returns the names of its tensors."""
    from safetensors.numpy import save_file

    path.touch()
    usual_mode, tensors = path.stat().st_mode, shard()
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(usual_mode)  # Some versions of safetensors let only the owner read the file.
    return list(tensors)


def write_folder(
    folder: str | os.PathLike[str],
    shards: Sequence[Shard],
    size: int,
    may_overwrite: Callable[[Path], bool],
    write: Callable[[Path, Iterator[Shard]], tuple[list[str], list[str]]],
) -> None:
    """Fills `folder`, if it is new or empty, or if `may_overwrite` allows it.

    `write` fills a hidden folder. It returns the files to move into place, in order, and those to delete.
    Every process takes part in fetching the shards, and the first writes them.
    """
    if not isinstance(folder, str | os.PathLike) or folder == "" or "://" in str(folder):
        raise Error(f"`folder` must be the path of a folder in this machine's file system, not {folder!r}.")
    remaining, is_written = iter(shards), False
    try:
        if jax.process_index() == 0:
            _replace(
                Path(folder).expanduser(), size, may_overwrite, lambda staging: write(staging, remaining)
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
    may_overwrite: Callable[[Path], bool],
    write: Callable[[Path], tuple[list[str], list[str]]],
) -> None:
    try:
        held = sorted(name for name in os.listdir(folder) if name[0] != ".") if folder.exists() else []
        if held and not may_overwrite(folder):
            raise Error(
                f"{folder} holds something else ({', '.join(held[:3])}{', ...' * (len(held) > 3)}). "
                "Give a new folder, an empty one, or one with weights of just these shapes and settings."
            )
        replace_files(folder, size, write)
    except Error:
        raise
    except Exception as error:  # safetensors and tokenizers report a full disk in types of their own.
        raise Error(f"{folder} could not be written: {error}. It is as it was.") from error
