"""What `save` writes, beside the files that transformers wrote, and what it leaves when it fails."""

import errno
import functools
import itertools
import json
import os
import shutil
import tracemalloc
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy

import jfsm
from jfsm.models.loading import random_model
from tests.models.test_families import CASES
from tests.models.test_loading import EMBEDDING, assert_same, rewrite, shard


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.numpy.load_file(file).items()}


def files_in(folder):
    """Hidden ones too, and False for each folder."""
    paths = folder.rglob("*")
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in paths}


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


def assert_every_stop_is_undone(save, root, stop, monkeypatch):
    """Stops `save` before, and then after, each of its changes to the file system in turn."""
    before, left = files_in(root), None

    def stopping(change):
        def run(*args, **kwargs):
            if next(left) == 0:
                raise stop
            result = change(*args, **kwargs)
            if next(left) == 0:
                raise stop
            return result

        return run

    changes = [(Path, "mkdir"), (os, "fsync"), (Path, "replace"), (Path, "write_text")]
    for moment in itertools.count():
        left = itertools.count(moment, -1)
        with monkeypatch.context() as patch:
            for owner, name in [*changes, (safetensors.numpy, "save_file")]:
                patch.setattr(owner, name, stopping(getattr(owner, name)))
            try:
                save()
                break
            except (jfsm.Error, KeyboardInterrupt) as error:
                assert stop in (error, error.__cause__)  # noqa: PT017
        assert files_in(root) == before
    assert next(left) >= 0, "The save went on after it was stopped."
    assert files_in(root) != before


STOPS = [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()]


@pytest.mark.parametrize(
    ("old", "new", "stop"),
    [
        (None, 10**9, STOPS[1]),
        (10**9, 10**9, STOPS[0]),
        (10**9, 40_000, STOPS[1]),
        (40_000, 40_000, STOPS[1]),
    ],
)
def test_a_save_that_is_stopped_at_any_step_changes_nothing(
    references, tmp_path, monkeypatch, old, new, stop
):
    folder, params = tmp_path / "runs" / "model", jfsm.load(references / "llama")
    if old:
        jfsm.save(params, folder, max_shard_bytes=old)
        (folder / "special_tokens_map.json").write_text("{}")
    params.tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    save = functools.partial(jfsm.save, doubled(params), folder, max_shard_bytes=new)
    assert_every_stop_is_undone(save, tmp_path, stop, monkeypatch)


@pytest.mark.parametrize("stop", STOPS)
def test_so_does_a_save_of_adapters_on_a_disk_without_hard_links(llama, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    tuned = jfsm.lora.add(llama, key=jax.random.key(0), targets="v_proj")
    for params in (tuned, doubled(tuned)):
        save = functools.partial(jfsm.lora.save, params, tmp_path / "adapter")
        assert_every_stop_is_undone(save, tmp_path, stop, monkeypatch)


@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("step", [(os, "fsync"), (Path, "chmod"), (Path, "replace")])
def test_so_does_a_save_of_a_table(llama, tmp_path, monkeypatch, step, stop):
    jfsm.compile(jfsm.regex("a"), llama).save(tmp_path / "table")
    before, table = files_in(tmp_path), jfsm.compile(jfsm.regex("b"), llama)
    monkeypatch.setattr(*step, mock.Mock(side_effect=stop))
    with pytest.raises(type(stop)):
        table.save(tmp_path / "table")
    assert files_in(tmp_path) == before


def test_an_interrupt_while_the_old_files_are_deleted_leaves_the_new(llama, tmp_path, monkeypatch):
    jfsm.save(llama, folder := tmp_path / "model")
    jfsm.save(doubled(llama), fresh := tmp_path / "fresh")
    interrupted = mock.Mock(wraps=shutil.rmtree, side_effect=[KeyboardInterrupt, mock.DEFAULT])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(shutil, "rmtree", interrupted)
        jfsm.save(doubled(llama), folder)
    assert files_in(folder) == files_in(fresh)


def test_old_files_that_cannot_be_put_back_are_kept_and_named(llama, tmp_path, monkeypatch):
    jfsm.save(llama, tmp_path)
    (tmp_path / "config.json").write_text(old := (tmp_path / "config.json").read_text() + "\n")
    failing = mock.Mock(wraps=os.replace, side_effect=[mock.DEFAULT, STOPS[0], STOPS[0]])
    monkeypatch.setattr(Path, "replace", lambda *paths: failing(*paths))
    with pytest.raises(jfsm.Error, match=r"old files in .*jfsm-saving.* could not be put back"):
        jfsm.save(llama, tmp_path)
    assert next(tmp_path.glob(".jfsm-saving-*/old/config.json")).read_text() == old


def assert_is_refused(save, params, folder, message):
    before = files_in(folder)
    with pytest.raises(jfsm.Error, match=message):
        save(params, folder)
    assert files_in(folder) == before


@pytest.mark.parametrize("layout", ["whole", "indexed", "stray"])
@pytest.mark.parametrize(
    "name",
    [
        "v_head.summary.weight",
        "mtp.fc.weight",
        "model.visual.merger.weight",
        "score.weight",
        "lm_head.weight",
    ],
)
def test_a_tensor_that_the_model_lacks_is_never_dropped(llama, checkpoint, layout, name):
    folder, extra = checkpoint(), {name: np.ones((264, 24), np.float32)}
    if layout == "stray":
        safetensors.numpy.save_file(extra, folder / "model-00002-of-00002.safetensors")
    else:
        rewrite(folder, lambda tensors: tensors | extra)
    assert_is_refused(jfsm.save, llama, shard(folder) if layout == "indexed" else folder, f"lacks: .*{name}")


def test_old_shards_of_any_name_go_and_other_files_of_tensors_stay(llama, checkpoint):
    def age(tensors):
        return tensors | {"lm_head.weight": tensors[EMBEDDING], "model.rotary_emb.inv_freq": np.ones(2)}

    folder = shard(rewrite(checkpoint(), age))
    others = dict.fromkeys(["value_head.safetensors", "model-00001-of-00002.fp16.safetensors"], b"mine")
    for name, content in others.items():
        (folder / name).write_bytes(content)
    jfsm.save(llama, folder)
    assert {path.name for path in folder.glob("*.safetensors*")} == {"model.safetensors", *others}


def test_shards_in_another_folder_are_left_alone(llama, checkpoint):
    folder = checkpoint()
    (folder / "model.safetensors").rename(folder.parent / "shared.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../shared.safetensors"}}')
    assert_is_refused(jfsm.save, llama, folder, "in another folder")


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("generation_config.json", '{"top_k": 3}', "lacks: generation_config.json"),
        ("chat_template.jinja", "Hi", "template 'default'"),
        ("additional_chat_templates/short.jinja", "Hi", "template 'short'"),
        ("tokenizer_config.json", '{"chat_template": "Hi"}', "template 'default'"),
        ("tokenizer_config.json", '{"chat_template": [{"name": "rag", "template": "Hi"}]}', "template 'rag'"),
    ],
)
def test_settings_that_the_model_lacks_are_never_dropped(llama, checkpoint, filename, content, message):
    folder = checkpoint()
    (folder / filename).parent.mkdir(exist_ok=True)
    (folder / filename).write_text(content)
    assert_is_refused(jfsm.save, llama, folder, message)
    jfsm.save(params := jfsm.load(folder), folder)
    again = jfsm.load(folder)
    assert again.tokenizer.chat_template == params.tokenizer.chat_template
    assert again._identity.origin.generation_config == params._identity.origin.generation_config


def test_what_was_set_on_the_tokenizer_is_saved(references, tmp_path):
    params = jfsm.load(references / "llama")
    changes = {"padding_side": "left", "truncation_side": "left", "split_special_tokens": True}
    changes |= {"pad_token": "<|endoftext|>", "chat_template": "Hi", "model_max_length": 99}
    changes |= {"clean_up_tokenization_spaces": True, "model_input_names": ["input_ids"]}
    for name, value in changes.items():
        setattr(params.tokenizer, name, value)
    jfsm.save(params, tmp_path)
    tokenizer = jfsm.load(tmp_path).tokenizer
    assert {name: getattr(tokenizer, name) for name in changes} == changes


def test_a_disk_that_is_too_full_is_refused_at_once(llama, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(jfsm.Error, match="has 1,000 free"):
        jfsm.save(llama, tmp_path / "new")
    assert not files_in(tmp_path)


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
