"""Tables as safetensors files. docs/file-format.md is the specification."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import secrets

import numpy as np
import safetensors
import safetensors.numpy

from jfsm import _limits
from jfsm._errors import Error
from jfsm.tokens.classes import index_dtype
from jfsm.tokens.layouts import LAYOUTS
from jfsm.tokens.lower import DEAD, ENDED, START, UNREACHABLE, HostTable

FORMAT = "jfsm.TokenFSM"
VERSION = 1
_ARRAYS = {"distance": 1, "next_state": 2, "token_class": 1}  # with their ranks


@dataclasses.dataclass(frozen=True)
class Header:
    layout: str
    token_digest: str
    eos_ids: tuple[int, ...]


def write(path: str | os.PathLike[str], header: Header, table: HostTable) -> None:
    states, classes = table.next_state.shape
    arrays = {
        "distance": np.ascontiguousarray(table.distance, np.int32),
        "next_state": np.ascontiguousarray(table.next_state, index_dtype(states)),
        "token_class": np.ascontiguousarray(table.token_class, index_dtype(classes)),
    }
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "layout": header.layout,
        "token_digest": header.token_digest,
        "eos_ids": json.dumps(header.eos_ids),
    }
    metadata["checksum"] = checksum(metadata, arrays)

    target = pathlib.Path(path).resolve()
    partial = target.with_name(f".jfsm-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(safetensors.numpy.save(arrays, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:  # Name the caller's path, not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):  # It has been renamed, or was never made.
            partial.unlink()


def read(path: str | os.PathLike[str]) -> tuple[Header, HostTable]:
    with open(path, "rb") as raw:  # For Python's own errors on a missing file or a folder.
        size = os.fstat(raw.fileno()).st_size
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            _limits.check("max_table_bytes", size, f"The table in {path}")
            if any(file.get_slice(name).get_dtype() not in ("U16", "I32") for name in _ARRAYS):
                raise Error(f"{path} is damaged: an array has the wrong type.")
            arrays = {name: file.get_tensor(name) for name in _ARRAYS}
    except safetensors.SafetensorError as error:
        raise Error(f"{path} is truncated, or is not a jfsm table: {error}") from None
    if metadata.get("checksum") != checksum(metadata, arrays):
        raise Error(f"{path} is damaged: its checksum does not match.")
    try:
        header = Header(metadata["layout"], metadata["token_digest"], tuple(json.loads(metadata["eos_ids"])))
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"{path} is damaged: its metadata cannot be read ({error}).") from None
    if header.layout not in LAYOUTS:
        raise Error(f"{path} has the layout {header.layout!r}, which needs a newer jfsm.")
    table = HostTable(**arrays)
    if fault := _fault(header, table):
        raise Error(f"{path} is damaged: {fault}.")
    return header, table


def checksum(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    fields = {name: value for name, value in metadata.items() if name != "checksum"}
    shapes = {name: array.shape for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([fields, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()


def _check_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise Error(f"{path} is a safetensors file, but not a jfsm table.")
    if (version := metadata.get("version")) != str(VERSION):
        raise Error(
            f"{path} has format version {version}, and this jfsm reads version {VERSION}. "
            "Install a newer jfsm, or compile the constraint again."
        )


def _fault(header: Header, table: HostTable) -> str | None:
    """The first broken invariant. The device clamps a bad index in silence, so none may reach it."""
    if any(getattr(table, name).ndim != rank for name, rank in _ARRAYS.items()):
        return "an array has the wrong number of axes"
    (states, classes), vocab = table.next_state.shape, len(table.token_class)
    if states <= START or len(table.distance) != states or not vocab or not 0 < classes <= vocab + 1:
        return "the arrays' shapes do not fit together"
    if table.token_class.min() < 0 or table.token_class.max() >= classes:
        return "a token's class is out of range"
    if table.next_state.min() < 0 or table.next_state.max() >= states:
        return "a next state is out of range"
    if table.next_state[:START].any() or (table.next_state == ENDED).any():
        return "a reserved state has transitions"
    live = table.distance[ENDED:]
    if table.distance[DEAD] != UNREACHABLE or live[0] != 0 or live.min() < 0 or live.max() >= states:
        return "a distance is out of range"
    if not all(type(id_) is int and 0 <= id_ < vocab for id_ in header.eos_ids):
        return "an end-of-text id is out of range"
    if table.next_state[:, table.token_class[list(header.eos_ids)]].any():
        return "an end-of-text id has transitions"
    return None
