"""Tables as safetensors files. docs/file-format.md is the specification."""

import contextlib
import dataclasses
import hashlib
import json
import os
import pathlib
import secrets
import stat
from collections.abc import Mapping

import numpy as np
import safetensors
import safetensors.numpy

from jfsm import _limits
from jfsm._errors import Error
from jfsm.tokens.host_frames import (
    ENDS_ARRAY,
    FAR,
    HEAD,
    NO_EXIT,
    HostFrames,
    HostItems,
    HostRegisters,
    array_names,
    arrays_of,
)
from jfsm.tokens.host_table import DEAD, ENDED, NO_ITEM, START, UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.layouts import LAYOUTS

FORMAT = "jfsm.TokenFSM"
VERSIONS = ("1", "2", "3", "4")
_RANKS = {"token_class": 2, "part": 1, "distance": 1, "source": 1, "move_class": 1, "target": 1}
_OPTIONAL = ("start", "item")
_MAX_STAGES, _MAX_ITEMS = 1 << 10, 1 << 16


@dataclasses.dataclass(frozen=True)
class Header:
    layout: str
    token_digest: str
    eos_ids: tuple[int, ...]


def write(path: str | os.PathLike[str], header: Header, table: HostTable) -> None:
    table, classes = table.in_order(), table.classes.max()
    counts = {"token_class": classes, "move_class": classes, "part": len(table.token_class)}
    counts |= {"source": table.states, "target": table.states}
    arrays = {
        name: np.asarray(array, index_dtype(counts[name]) if name in counts else np.int32, order="C")
        for name in (*_RANKS, *_OPTIONAL)
        if (array := getattr(table, name)) is not None
    }
    version = "2" if _names_an_end(header, table) else "1"
    if frames := table.frames:
        of_frames = arrays_of(frames) | arrays_of(frames.registers) | arrays_of(frames.items)
        arrays |= {name: np.asarray(array, np.int32, order="C") for name, array in of_frames.items()}
        version = "4" if frames.registers else "3"
    metadata = {
        "format": FORMAT,
        "version": version,
        "layout": header.layout,
        "token_digest": header.token_digest,
        "eos_ids": json.dumps(header.eos_ids),
    }
    metadata["checksum"] = checksum(metadata, arrays)
    try:
        _replace(pathlib.Path(path), safetensors.numpy.save(arrays, metadata))
    except OSError as error:  # Name the caller's path, not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _names_an_end(header: Header, table: HostTable) -> bool:
    """Whether an end-of-text id leads to a match, which a reader of version 1 would overlook."""
    early = np.flatnonzero(table.distance[table.source] == 1)
    part, move_class = table.part[table.source[early]], table.move_class[early]
    return any((table.token_class[part, id_] == move_class).any() for id_ in header.eos_ids)


def _replace(path: pathlib.Path, content: bytes) -> None:
    """Writes a file whole or not at all. One that is there keeps its mode, and its owners where we may."""
    old = path.stat() if path.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):  # A pipe or a device must not become a file.
        path.write_bytes(content)
        return
    target = path.resolve()
    partial = target.with_name(f".jfsm-{secrets.token_hex(8)}.partial")
    mode = 0o666 if old is None else 0o600  # Nobody else may open it before it has the old file's mode.
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            if hasattr(os, "chown"):
                for owners in (-1, old.st_gid), (old.st_uid, -1):
                    with contextlib.suppress(OSError):
                        os.chown(partial, *owners)
            partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(target)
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
            names = [*_RANKS, *set(_OPTIONAL).intersection(file.keys())]
            kinds: list[type] = [HostFrames, HostRegisters][: max(int(metadata["version"]) - 2, 0)]
            kinds += [HostItems] * (HostRegisters in kinds and "program" in file.keys())  # noqa: SIM118
            names += [name for kind in kinds for name in array_names(kind)]
            if any(file.get_slice(name).get_dtype() not in ("U16", "I32") for name in names):
                raise Error(f"{path} is damaged: an array has the wrong type.")
            arrays = {name: file.get_tensor(name) for name in names}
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
    parts = [kind(*map(arrays.pop, array_names(kind))) for kind in kinds]
    frames = HostFrames(*arrays_of(parts[0]).values(), *parts[1:]) if parts else None  # type: ignore[arg-type]
    table = HostTable(**(arrays | {"frames": frames}))  # type: ignore[arg-type]
    if fault := _broken_invariant(header, table) or (
        frames
        and (
            _broken_frames(header, frames, table.states)
            or _broken_registers(frames)
            or _broken_items(frames, table)
        )
    ):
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
    if (version := metadata.get("version")) not in VERSIONS:
        raise Error(
            f"{path} has format version {version}, and this jfsm reads versions up to {VERSIONS[-1]}. "
            "Install a newer jfsm, or compile the constraint again."
        )


def _broken_invariant(header: Header, table: HostTable) -> str | None:
    """The first broken invariant. The device clamps a bad index in silence, so none may reach it."""
    start = np.array(START) if table.start is None else table.start
    if start.ndim > 1 or any(getattr(table, name).ndim != rank for name, rank in _RANKS.items()):
        return "an array has the wrong number of axes"
    (parts, vocab), states = table.token_class.shape, table.states
    item = np.full(states, NO_ITEM) if table.item is None else table.item
    if (
        states <= START
        or not table.token_class.size
        or not (states,) == table.part.shape == item.shape
        or not len(table.source) == len(table.move_class) == len(table.target)
    ):
        return "the arrays' shapes do not fit together"
    ranges = {
        "a token's class": (table.token_class, 0, vocab + 1),
        "a state's part": (table.part, 0, parts),
        "a move's source": (table.source, START, states),
        "a move's target": (table.target, START, states),
        "a distance": (table.distance[ENDED:], 0, FAR if table.frames else states),
        "a start": (start, 0, states),
        "an item": (item, NO_ITEM, UNREACHABLE),
    }
    if fault := _out_of_range(ranges):
        return fault
    if table.distance[DEAD] != UNREACHABLE or table.distance[ENDED] != 0:
        return "a reserved state has the wrong distance"
    if ((table.move_class < 0) | (table.move_class >= table.classes[table.part[table.source]])).any():
        return "a move's class is out of range"
    if not table.is_in_order:
        return "the moves are out of order"
    if not all(type(id_) is int and 0 <= id_ < vocab for id_ in header.eos_ids):
        return "an end-of-text id is out of range"
    return None


def _broken_frames(header: Header, frames: HostFrames, states: int) -> str | None:
    by_state = frames.frame, frames.inner, frames.exit, frames.rest
    if (
        header.layout == "dense"
        or any(array.ndim != 2 or not array.size for array in (frames.returns, frames.resumes))
        or any(array.shape != (states,) for array in by_state)
        or not frames.exit_tokens.shape == frames.exit_levels.shape == (states, frames.returns.shape[1])
        or frames.bounds.shape != (3,)
    ):
        return "the frames' shapes do not fit together"
    ranges = {
        "a frame": (frames.frame, 0, len(frames.returns)),
        "a push's state": (frames.inner, 0, states),
        "an exit": (frames.exit, NO_EXIT, frames.returns.shape[1]),
        "a rest": (frames.rest, 0, frames.resumes.shape[1]),
        "a return": (frames.returns, 0, len(frames.resumes)),
        "a rest's state": (frames.resumes, 0, states),
        "a distance to an exit": (frames.exit_tokens, 0, FAR + 1),
        "a number of levels": (
            np.append(frames.exit_levels, frames.bounds[0]),
            0,
            2 * _limits.MAX_STACK_DEPTH,
        ),
        "a number of pops or pushes": (frames.bounds[1:], 0, _MAX_STAGES),
    }
    return _out_of_range(ranges)


def _broken_registers(frames: HostFrames) -> str | None:
    if not (own := frames.registers):
        return None
    states, by_frame = len(frames.frame), (own.budget, own.owed)
    by_state = (
        own.then,
        own.spend,
        own.credit,
        own.need,
        own.flip,
        own.candidates,
        own.plan,
        own.key_tokens,
        own.key_levels,
    )
    if (
        own.key_sets.ndim != 2
        or not own.key_sets.size
        or own.keys.shape != (len(frames.returns), own.key_sets.shape[1])
        or any(array.shape != (states,) for array in by_state)
        or any(array.shape != frames.returns.shape[:1] for array in by_frame)
    ):
        return "the registers' shapes do not fit together"
    ranges = {
        "a set of keys": (np.concatenate([own.need, own.flip, own.candidates]), 0, len(own.key_sets)),
        "an effect's state": (own.then, 0, states),
        "a count": (
            np.concatenate([own.spend, own.credit, own.key_tokens, own.budget, own.owed]),
            0,
            FAR + 1,
        ),
        "a number of levels": (own.key_levels, 0, 2 * _limits.MAX_STACK_DEPTH),
    }
    if fault := _out_of_range(ranges):
        return fault
    plans = np.bitwise_count(own.key_sets.astype(np.uint32)).sum(axis=1, dtype=int)[own.candidates]
    return _out_of_range({"a plan": (np.concatenate([own.plan, own.plan + plans]), 0, states + 1)})


def _broken_items(frames: HostFrames, table: HostTable) -> str | None:
    if not (own := frames.items):
        return None
    shapes = (
        own.program.shape,
        own.tail.shape,
        own.detour.shape,
        own.token_hash.shape,
        own.item_bounds.shape,
        own.steps.ndim,
    )
    if shapes != (*[(table.states,)] * 3, (table.token_class.shape[1], 2), (2,), 2) or (
        not own.steps.size or own.steps.shape[1] % 4
    ):
        return "the items' shapes do not fit together"
    ranges = {
        "a program": (own.program, 0, len(own.steps)),
        "a tail": (np.append(own.tail, own.steps[:, 2::4]), HEAD, _MAX_ITEMS),
        "a detour": (own.detour, 0, _MAX_ITEMS),
        "the end of a step": (own.steps[:, 3::4], 0, ENDS_ARRAY + 1),
        "a bound on items": (
            np.append(own.item_bounds, [own.item_bounds[0] - 1, own.steps.shape[1]]),
            0,
            _MAX_ITEMS,
        ),
    }
    return _out_of_range(ranges)


def _out_of_range(ranges: Mapping[str, tuple[np.ndarray, int, int]]) -> str | None:
    for what, (values, low, end) in ranges.items():
        if values.size and not low <= int(values.min()) <= int(values.max()) < end:
            return f"{what} is out of range"
    return None
