"""Changes a folder's files all together or not at all.

The new ones are written to a hidden folder inside it, and then moved into place. An error or an interrupt
undoes every move. A killed process can undo nothing, so writers order the moves to leave whole weights.
"""

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from jfsm._errors import Error

_STAGING = ".jfsm-saving-"


def replace_files(folder: Path, size: int, write: Callable[[Path], tuple[list[str], list[str]]]) -> None:
    """`write` puts `size` bytes in the hidden folder. It returns the files to move, and those to delete."""
    staging = folder / f"{_STAGING}{secrets.token_hex(8)}"
    new, old = staging / "new", staging / "old"
    undo: list[Callable[[], object]] = []  # Each comes before its change, so it must not assume it.
    try:
        _make_folder(folder, undo)
        _make_room(folder, size)
        undo.append(lambda: _remove(staging))
        new.mkdir(parents=True)
        names, outdated = write(new)
        for name in names:
            with (new / name).open("r+b") as file:
                os.fsync(file.fileno())  # A network's disk may report only now that it is full.
        for name in [*names, *outdated]:
            path, backup = folder / name, old / name
            backup.parent.mkdir(parents=True, exist_ok=True)
            if name in names:
                _make_folder(path.parent, undo)
                if os.path.lexists(path):  # It stays in place until one rename replaces it.
                    _duplicate(path, backup)
                undo.append(functools.partial(_undo_replace, new / name, path, backup))
                (new / name).replace(path)
            else:
                undo.append(functools.partial(_undo_remove, path, backup))
                path.replace(backup)
    except BaseException:
        try:
            for step in reversed(undo):
                step()
        except OSError as error:
            raise Error(
                f"Saving stopped, and the old files in {old} could not be put back: {error}"
            ) from error
        raise
    _remove(staging)


def _undo_replace(staged: Path, path: Path, backup: Path) -> None:
    if staged.exists():
        return
    if os.path.lexists(backup):
        backup.replace(path)
    else:
        path.unlink()


def _undo_remove(path: Path, backup: Path) -> None:
    if os.path.lexists(backup):
        backup.replace(path)


def _make_folder(folder: Path, undo: list[Callable[[], object]]) -> None:
    for path in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        undo.append(functools.partial(_remove_if_empty, path))
        path.mkdir(exist_ok=True)


def _remove_if_empty(folder: Path) -> None:
    """Another process may have begun to use a parent folder."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def _make_room(folder: Path, size: int) -> None:
    """Checks the free space, and removes the hidden folders that killed processes left."""
    abandoned, usage = list(folder.glob(f"{_STAGING}*")), shutil.disk_usage(folder)
    free = usage.free + sum(file.lstat().st_size for path in abandoned for file in path.rglob("*"))
    if usage.total > 0 and free < size:  # Some mounts report no sizes.
        raise Error(f"The weights take {size:,} bytes, but the disk of {folder} has {free:,} free.")
    for path in abandoned:
        shutil.rmtree(path)


def _duplicate(path: Path, copy: Path) -> None:
    try:
        os.link(path, copy, follow_symlinks=False)
    except (OSError, NotImplementedError):  # Some file systems have no hard links.
        shutil.copy2(path, copy, follow_symlinks=False)


def _remove(staging: Path) -> None:
    try:
        shutil.rmtree(staging)
    except BaseException as error:  # Deleting large files is slow enough to be interrupted.
        shutil.rmtree(staging, ignore_errors=True)
        if not isinstance(error, OSError):
            raise
