import errno
import hashlib
import json
import os
import pathlib

import jax
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jfsm
from tests.tokens.walks import ABC, END, A, B, C, allowed_after, vocabulary_of

# `a(bc)?` over `ABC`. Never write it again: it stands for the files that users hold.
FORMAT_1 = pathlib.Path(__file__).with_name("format-1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.safetensors"


def write_changed(path, **changes):
    """Copies `FORMAT_1` with other arrays or metadata, and the checksum that docs/file-format.md gives."""
    arrays = safetensors.numpy.load_file(FORMAT_1)
    with safetensors.safe_open(FORMAT_1, "numpy") as file:
        metadata = {name: value for name, value in file.metadata().items() if name != "checksum"}
    for name, change in changes.items():
        if name in arrays:
            arrays[name] = np.ascontiguousarray(change(arrays[name]))
        else:
            metadata[name] = change
    header = json.dumps([metadata, {name: array.shape for name, array in arrays.items()}], sort_keys=True)
    data = b"".join(arrays[name].tobytes() for name in sorted(arrays))
    metadata["checksum"] = hashlib.sha256(header.encode() + data).hexdigest()
    safetensors.numpy.save_file(arrays, path, metadata)


def test_round_trip(compile_, path):
    table = compile_("(a|bc){2,40}", ABC)
    table.save(path)
    loaded = jfsm.TokenFSM.load(str(path))
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, table)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_file_that_is_there_keeps_its_mode_and_its_links(path, mode):
    path.touch()
    path.chmod(mode)
    link = path.with_name("link")
    link.symlink_to(path)
    jfsm.TokenFSM.load(FORMAT_1).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == mode
    assert allowed_after(jfsm.TokenFSM.load(path)) == [A]


def test_a_new_file_has_the_usual_mode(path):
    jfsm.TokenFSM.load(FORMAT_1).save(path)
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        jfsm.TokenFSM.load(FORMAT_1).save(path)
        assert "distance" in safetensors.numpy.load(pipe.read())
    assert path.is_fifo()


def test_a_format_1_file_opens():
    table = jfsm.compile(jfsm.TokenFSM.load(FORMAT_1), ABC)
    assert [allowed_after(table, *[A, B, C][:n]) for n in range(4)] == [[A], [END, B], [C], [END]]
    with pytest.raises(jfsm.Error, match="another vocabulary"):
        jfsm.compile(table, vocabulary_of("a", "b", "d"))


def test_a_format_1_file_drafts():
    never_ends = jfsm.bind(
        lambda row, ids: row + 0 * ids[..., None], -99.0 * (np.arange(len(ABC)) == END)[None, None], ABC
    )
    out = jfsm.generate(never_ends, jfsm.TokenFSM.load(FORMAT_1), [A], max_tokens=4, draft_tokens=3)
    assert (out.text, out.steps) == ("abc", 2)


def test_a_file_written_from_the_specification_opens(path):
    write_changed(path, target=lambda array: array.astype(np.int32), note="ignored")
    assert allowed_after(jfsm.TokenFSM.load(path), A) == [END, B]


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space.*table\.safetensors"):
        jfsm.TokenFSM.load(FORMAT_1).save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_bad_paths_are_named(path):
    table = jfsm.TokenFSM.load(FORMAT_1)
    with pytest.raises(FileNotFoundError, match=path.name):
        jfsm.TokenFSM.load(path)
    with pytest.raises(FileNotFoundError, match="inside"):
        table.save(path / "inside")
    path.touch()
    with pytest.raises(NotADirectoryError, match="inside"):
        table.save(path / "inside")


def test_every_truncation_is_refused(path):
    data = FORMAT_1.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(jfsm.Error, match="truncated"):
            jfsm.TokenFSM.load(path)


def test_a_flipped_bit_in_any_byte_is_refused(path):
    data = FORMAT_1.read_bytes()
    for index, byte in enumerate(data):
        path.write_bytes(data[:index] + bytes([byte ^ 1]) + data[index + 1 :])
        with pytest.raises(jfsm.Error, match=path.name):
            jfsm.TokenFSM.load(path)


@pytest.mark.parametrize("data", [b"plain text, long enough", safetensors.numpy.save({"w": np.ones(2)})])
def test_foreign_files(path, data):
    path.write_bytes(data)
    with pytest.raises(jfsm.Error, match="not a jfsm table"):
        jfsm.TokenFSM.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "5"}, "newer jfsm"),
        ({"layout": "future"}, "newer jfsm"),
        ({"eos_ids": "[4]"}, "end-of-text id"),
        ({"eos_ids": "0"}, "metadata"),
        ({"target": lambda array: array + 9}, "target"),
        ({"source": np.zeros_like}, "source"),
        ({"source": np.flip}, "order"),
        ({"move_class": lambda array: array + 9}, "class"),
        ({"part": np.ones_like}, "part"),
        ({"token_class": np.ravel}, "axes"),
        ({"target": lambda array: array.astype(np.float32)}, "type"),
        ({"token_class": lambda array: array + 9}, "class"),
        ({"distance": lambda array: array[:-1]}, "shapes"),
        ({"distance": np.negative}, "distance"),
    ],
)
def test_a_sound_checksum_does_not_excuse_the_content(path, changes, message):
    write_changed(path, **changes)
    with pytest.raises(jfsm.Error, match=f"safetensors .*{message}"):
        jfsm.TokenFSM.load(path)


def test_loading_keeps_to_the_limit():
    with jfsm.limits(max_table_bytes=100), pytest.raises(jfsm.LimitError, match="max_table_bytes"):
        jfsm.TokenFSM.load(FORMAT_1)
