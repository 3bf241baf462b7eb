"""What `save` writes, beside the files that transformers wrote, and what it leaves when it fails."""

import errno
import json
import shutil
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jfsm
from jfsm.models.loading import random_model
from tests.models.test_families import CASES
from tests.models.test_loading import assert_same


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.numpy.load_file(file).items()}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def doubled(params):
    return jax.tree.map(lambda leaf: 2 * np.asarray(leaf), params)


@pytest.fixture(scope="module")
def llama(references):
    return jfsm.load(references / "llama")


@pytest.mark.parametrize("family", CASES)
def test_the_tensors_are_those_that_transformers_wrote(references, tmp_path, family):
    params = jfsm.load(references / family)
    jfsm.save(params, tmp_path, max_shard_bytes=20_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected = {
        name.replace("language_model.", ""): tensor
        for name, tensor in tensors_in(references / family).items()
        if not any(word in name for word in ("vision", "visual", "multi_modal"))
    }
    jax.tree.map(
        lambda *pair: np.testing.assert_array_equal(*pair, strict=True), tensors_in(tmp_path), expected
    )
    assert_same(jfsm.load(tmp_path), params)


def test_the_dtype_the_template_and_the_ends_of_text_are_kept(checkpoint, tmp_path):
    folder = checkpoint(torch_dtype="float32")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 3], "temperature": 0.6}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} é", "utf-8")
    params = jfsm.load(folder, dtype="bfloat16")
    jfsm.save(params, saved := tmp_path / "new" / "deep")
    assert {tensor.dtype.name for tensor in tensors_in(saved).values()} == {"bfloat16"}
    assert json.loads((saved / "config.json").read_text())["dtype"] == "bfloat16"
    assert json.loads((saved / "generation_config.json").read_text())["temperature"] == 0.6
    assert "PreTrainedTokenizerFast" in (saved / "tokenizer_config.json").read_text()
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1
    again = jfsm.load(saved, dtype="bfloat16")
    assert_same(again, params)
    assert again.tokenizer.chat_template.endswith("é")


@pytest.mark.parametrize(("old", "new"), [(10**9, 10**9), (10**9, 40_000), (40_000, 10**9), (40_000, 40_000)])
def test_a_save_that_stops_anywhere_leaves_a_whole_checkpoint(llama, tmp_path, monkeypatch, old, new):
    folder, snapshots, trained = tmp_path / "model", [], doubled(llama)
    jfsm.save(llama, folder, max_shard_bytes=old)
    (folder / "notes.txt").write_text("mine")

    def as_if_killed_before(change):
        def run(*args, **kwargs):
            snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots))))
            return change(*args, **kwargs)

        return run

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, as_if_killed_before(getattr(Path, name)))
        jfsm.save(trained, folder, max_shard_bytes=new)
    is_new = []
    for snapshot in [*snapshots, folder]:
        found = jfsm.load(snapshot)
        is_new.append(np.array_equal(found.norm.weight[...], trained.norm.weight[...]))
        assert_same(found, trained if is_new[-1] else llama)
    assert is_new == sorted(is_new)
    assert (is_new[0], is_new[-1]) == (False, True)

    jfsm.save(trained, fresh := tmp_path / "fresh")
    jfsm.save(trained, killed := snapshots[is_new.index(True) - 1])
    assert files_in(killed) == files_in(fresh) | {"notes.txt": b"mine"}


@pytest.mark.parametrize("stop", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_disk_that_fills_or_a_user_who_interrupts_loses_nothing(llama, tmp_path, monkeypatch, stop):
    jfsm.save(llama, tmp_path)
    before, write, written = files_in(tmp_path), safetensors.numpy.save_file, []

    def write_one(*args, **kwargs):
        if written:
            raise stop
        written.append(write(*args, **kwargs))

    monkeypatch.setattr(safetensors.numpy, "save_file", write_one)
    with pytest.raises(jfsm.Error, match="No space") if stop.args else pytest.raises(KeyboardInterrupt):
        jfsm.save(doubled(llama), tmp_path, max_shard_bytes=20_000)
    assert files_in(tmp_path) == before


def test_a_disk_that_is_too_full_is_refused_at_once(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(jfsm.Error, match="has 1,000 free"):
        jfsm.save(llama, tmp_path)


@pytest.mark.parametrize("held", ["qwen2", "adapters/gpt2", "examples", "gemma3"])
def test_a_folder_that_holds_something_else_is_left_alone(references, tmp_path, held):
    """The text model of a multimodal checkpoint would replace its vision tower."""
    folder = shutil.copytree(
        references / held, tmp_path / "held", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = files_in(folder)
    with pytest.raises(jfsm.Error, match="holds something else"):
        jfsm.save(jfsm.load(references / "gemma3"), folder)
    assert files_in(folder) == before


def test_what_cannot_be_saved(llama, references, tmp_path):
    (tmp_path / "file").write_text("mine")
    for params, folder, message in [
        (jfsm.load(references / "llama", quantize="int8"), tmp_path / "a", "quantized"),
        (jfsm.bind(len, {}, llama.vocabulary), tmp_path / "a", "not a Bound"),
        (llama, tmp_path / "file", "could not be written"),
        (llama, "gs://bucket/model", "`folder` must be"),
        (llama, None, "`folder` must be"),
    ]:
        with pytest.raises(jfsm.Error, match=message):
            jfsm.save(params, folder)
    with pytest.raises(jfsm.Error, match="outside jit"):
        jax.eval_shape(lambda params: jfsm.save(params, tmp_path / "a"), llama)
    assert files_in(tmp_path) == {"file": b"mine"}


def test_the_host_holds_about_one_shard(llama, references, tmp_path):
    fields = json.loads((references / "llama/config.json").read_text())
    fields |= {"num_hidden_layers": 16, "intermediate_size": 8192}
    params = random_model(fields, llama.vocabulary, jax.random.key(0))
    jfsm.save(params, tmp_path, max_shard_bytes=3_000_000)  # so that no import or compilation is counted
    tracemalloc.start()
    jfsm.save(params, tmp_path, max_shard_bytes=3_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 3_000_000 < sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 4
