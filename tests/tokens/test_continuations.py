"""The oracle is the tokenizer's own `encode` and `decode`, after a first word."""

import pytest
from tokenizers import Tokenizer

import jfsm
from jfsm.tokens import encode_continuations
from tests.tokenizer_kinds import KINDS, tokenizer_of_kind, varied_texts
from tests.tokens.walks import allowed_after


def continuations(tokenizer, *texts):
    return encode_continuations(jfsm.Vocabulary.from_tokenizer(tokenizer), texts)


def spelled(tokenizer, rows):
    first = tokenizer.token_to_id("a")
    return [text[1:] for text in tokenizer.decode_batch([[first, *row] for row in rows])]


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_spell_exactly_the_text(kind):
    tokenizer, texts = tokenizer_of_kind(kind), varied_texts(1000)
    before = tokenizer.to_str()
    assert spelled(tokenizer, continuations(tokenizer, *texts)) == texts
    assert tokenizer.to_str() == before
    assert not tokenizer.encode_special_tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", ["Paris", " Paris", "the answer is there", " yes, 12"])
def test_they_are_those_of_the_middle_of_a_text(kind, text):
    tokenizer = tokenizer_of_kind(kind)
    assert tokenizer.encode("完").ids + continuations(tokenizer, text)[0] == tokenizer.encode("完" + text).ids


def test_mending_leaves_the_rest_alone():
    tokenizer = tokenizer_of_kind("Prepend")
    [ids] = continuations(tokenizer, " the▁ answer")
    assert list(map(tokenizer.id_to_token, ids)) == ["▁the", "<0xE2>", "<0x96>", "<0x81>", "▁answer"]


def test_an_end_of_text_id_is_not_used_for_its_bytes():
    tokenizer = tokenizer_of_kind("byte-level")
    end = tokenizer.token_to_id("yes")
    [ids] = encode_continuations(jfsm.Vocabulary.from_tokenizer(tokenizer, eos_ids=end), ["yes"])
    assert end not in ids
    assert tokenizer.decode(ids) == "yes"


@pytest.mark.parametrize("kind", KINDS)
def test_a_catalogue_holds_its_strings_as_given(kind):
    tokenizer = tokenizer_of_kind(kind)
    table, ids = jfsm.from_token_sequences(["Paris</s>"], tokenizer), []
    while allowed := allowed_after(table, *ids):
        ids += allowed
    assert spelled(tokenizer, [ids]) == ["Paris</s>"]


@pytest.mark.hub
def test_a_real_sentencepiece_model_with_no_raw_bytes():
    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer.from_file(hf_hub_download("google-t5/t5-small", "tokenizer.json"))
    texts = ["Paris", " Paris  is ", "a</s>"]
    assert spelled(tokenizer, continuations(tokenizer, *texts[:2])) == texts[:2]
    with pytest.raises(jfsm.Error, match="none fits at index 1, where it has '<'"):
        continuations(tokenizer, *texts)
