"""The oracle is `tokenizers`, reading the checkpoint's own file."""

import base64
import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase

import jfsm
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.model import adapt
from tests.tokenizer_kinds import tokenizer_of_kind, varied_texts

TEXTS = varied_texts(1000)


def assert_has_the_ids_of(tokenizer, path):
    assert isinstance(tokenizer, PreTrainedTokenizerBase)
    expected = Tokenizer.from_file(str(path)).encode_batch(TEXTS)
    assert tokenizer(TEXTS)["input_ids"] == [row.ids for row in expected]


def with_tokenizer(folder, kind, **settings):
    tokenizer_of_kind(kind).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("family", "name", "kind"),
    [
        ("llama", "GPT2Tokenizer", "normalising"),
        ("llama", "LlamaTokenizerFast", "Prepend"),
        ("llama", "LlamaTokenizer", "byte-level"),
        ("qwen2", "Qwen2Tokenizer", "byte-level"),
        ("gpt2", None, "byte-level with a prefix"),
        ("gemma2", "GemmaTokenizer", "Replace"),
        ("mistral", "LlamaTokenizer", "Metaspace first"),
        ("mistral", None, "Prepend"),
    ],
)
def test_the_ids_are_the_files_own(checkpoint, family, name, kind):
    settings = {"tokenizer_class": name, "add_bos_token": True, "add_prefix_space": False, "legacy": False}
    folder = with_tokenizer(checkpoint(family), kind, chat_template="{{ messages[0].content }}!", **settings)
    (folder / "tekken.json").write_text("{}")  # With mistral-common installed, AutoTokenizer prefers it.
    tokenizer = jfsm.load(folder).tokenizer
    assert_has_the_ids_of(tokenizer, folder / "tokenizer.json")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Q"}], tokenize=False) == "Q!"


def test_what_the_files_leave_to_their_class(checkpoint):
    folder = with_tokenizer(checkpoint(), "Prepend", tokenizer_class="LlamaTokenizer", unk_token=None)
    tokenizer = jfsm.load(folder).tokenizer
    assert tokenizer.special_tokens_map == {"bos_token": "<s>", "eos_token": "</s>"}
    assert tokenizer.padding_side == "left"


def test_a_family_whose_checkpoints_name_the_wrong_class_pads_as_in_transformers(checkpoint):
    folder = checkpoint("qwen2")
    assert jfsm.load(folder).tokenizer.pad_token == AutoTokenizer.from_pretrained(folder).pad_token


def test_gpt2_names_no_token_but_has_a_start_and_an_end(checkpoint):
    folder = checkpoint("gpt2", eos_token_id=None)
    (folder / "tokenizer_config.json").unlink()
    params = jfsm.load(folder)
    assert params.vocabulary.eos_ids == (256,)
    assert read_prompts(adapt(params), "", {})[0].tokens.tolist() == [[256]]


def test_a_checkpoint_from_before_tokenizer_json(checkpoint):
    folder = checkpoint("gpt2")
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    original.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    assert jfsm.load(folder).tokenizer.encode("é 1") == original.encode("é 1").ids


def test_a_folder_with_only_mistrals_tekken_file(checkpoint, tmp_path):
    folder, specials = checkpoint("mistral", eos_token_id=None), ["<unk>", "<s>", "</s>", "<pad>"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    tokens = [*(bytes([byte]) for byte in range(256)), b"hi", b" hi"]
    sizes = {"num_vocab_tokens": 258, "default_vocab_size": 264, "default_num_special_tokens": 6}
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\s|\S", "version": "v7", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for n, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": n, "token_str": name, "is_control": True} for n, name in enumerate(specials)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "chat_template.jinja").write_text("Hi")
    jfsm.save(params := jfsm.load(folder), tmp_path / "saved")
    for each in (params, jfsm.load(tmp_path / "saved")):
        assert each.tokenizer.encode("hi him!") == [1, 6 + 256, 6 + 257, 6 + ord("m"), 6 + ord("!")]
        assert (each.vocabulary.tokens[6:], each.vocabulary.eos_ids) == (tuple(tokens), (2,))
        assert each.tokenizer.chat_template == "Hi"
    (folder / "tekken.json").write_text("{")
    with pytest.raises(jfsm.Error, match=r"tekken\.json must be valid"):
        jfsm.load(folder)


@pytest.mark.hub
def test_smollm(smollm):
    from huggingface_hub import hf_hub_download

    assert_has_the_ids_of(smollm.tokenizer, hf_hub_download(smollm.tokenizer.name_or_path, "tokenizer.json"))
