"""The oracle is the tokenizer's own `decode`, after a first token so that no leading space is dropped."""

import random

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import jfsm
from tests.tokens.walks import allowed_after

TEXT = "a b,\tcafé 完 🦊\n\x00\x7f\xad"


def build(model, decoder):
    tokenizer = Tokenizer(model)
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["<tool>"])
    return tokenizer


def numbered(*pieces):
    return {piece: id_ for id_, piece in enumerate(pieces)}


def byte_level():
    pieces = numbered(*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġb", "Ã©", "x y")
    tokenizer = build(models.BPE(pieces, [("Ġ", "b"), ("Ã", "©")]), decoders.ByteLevel())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def byte_fallback():
    pieces = numbered("<unk>", "a", "▁b", "7", "�[", "▁▁", *(f"<0x{byte:02X}>" for byte in range(256)))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return build(models.BPE(pieces, [], unk_token="<unk>", byte_fallback=True), decoders.Sequence(steps))


def unigram():
    pieces = ["<unk>", "a", "▁b", "▁", "é", "<0x37>", "x▁y"]
    return build(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0), decoders.Metaspace())


def word_piece():
    pieces = numbered("[UNK]", "a", "##b", "é", "##完", "#", "###", ",")
    return build(models.WordPiece(pieces, unk_token="[UNK]"), decoders.WordPiece(cleanup=False))


def assert_spells_as_decode_does(tokenizer, rows):
    tokens = jfsm.Vocabulary.from_tokenizer(tokenizer).tokens
    first = tokenizer.token_to_id("a")
    rows = [row for row in rows if all(tokens[id_] is not None for id_ in row)]
    assert rows
    decoded = tokenizer.decode_batch([[first, *row] for row in rows])
    assert decoded == ["a" + b"".join(tokens[id_] for id_ in row).decode(errors="replace") for row in rows]


@pytest.mark.parametrize("make", [byte_level, byte_fallback, unigram, word_piece])
def test_tokens_spell_what_the_tokenizer_decodes(make):
    tokenizer = make()
    ids = range(tokenizer.get_vocab_size())
    assert_spells_as_decode_does(tokenizer, [[id_] for id_ in ids])
    tokens = jfsm.Vocabulary.from_tokenizer(tokenizer).tokens
    special = {tokenizer.id_to_token(id_) for id_ in ids if tokens[id_] is None}
    assert special == {"</s>", "<unk>", "[UNK]"} & set(tokenizer.get_vocab())


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_partial_tokens_join_into_the_encoded_text(make):
    tokenizer = make()
    tokens = jfsm.Vocabulary.from_tokenizer(tokenizer).tokens
    assert b"".join(tokens[id_] for id_ in tokenizer.encode(TEXT).ids) == TEXT.encode()
    assert {bytes([byte]) for byte in range(256)} <= set(tokens)


def test_byte_pieces_beside_text_pieces():
    tokenizer = byte_fallback()
    id_of = tokenizer.token_to_id
    tokens = jfsm.Vocabulary.from_tokenizer(tokenizer).tokens
    assert (tokens[id_of("<0xE2>")], tokens[id_of("�[")]) == (b"\xe2", b"\xef\xbf\xbd[")
    assert allowed_after(jfsm.compile(jfsm.regex("7"), tokenizer)) == [id_of("7"), id_of("<0x37>")]


def test_the_space_mark_is_a_space_even_at_the_start():
    tokenizer = unigram()
    a, space_b, space = map(tokenizer.token_to_id, ["a", "▁b", "▁"])
    assert allowed_after(jfsm.compile(jfsm.regex("a b"), tokenizer), a) == [space_b]
    assert allowed_after(jfsm.compile(jfsm.regex(" b?"), tokenizer)) == [space_b, space]


def test_end_of_text_ids_add_to_the_tokenizers_own():
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=unigram(), eos_token="</s>")
    vocabulary = jfsm.Vocabulary.from_tokenizer(tokenizer, eos_ids=[4, tokenizer.eos_token_id])
    assert vocabulary.eos_ids == (tokenizer.eos_token_id, 4)
    assert vocabulary.tokens[4] is None


def test_a_changed_tokenizer_is_read_again():
    tokenizer = byte_level()
    before = jfsm.Vocabulary.from_tokenizer(tokenizer)
    assert jfsm.Vocabulary.from_tokenizer(tokenizer) is before
    tokenizer.add_tokens(["señor"])
    assert jfsm.Vocabulary.from_tokenizer(tokenizer).tokens == (*before.tokens, "señor".encode())


def test_unused_ids_are_special():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 3}, []))
    tokenizer.decoder = decoders.Fuse()
    assert jfsm.Vocabulary.from_tokenizer(tokenizer).tokens == (b"a", None, None, b"b")


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        (None, "no decoder"),
        (decoders.CTC(), "CTC"),
        (decoders.Replace(Regex("a+"), "b"), "Replace"),
        (decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "c")]), "Replace"),
        (decoders.Sequence([decoders.ByteLevel(), decoders.Metaspace()]), "Metaspace"),
    ],
)
def test_unknown_decoders_are_refused(decoder, message):
    with pytest.raises(jfsm.UnsupportedError, match=message):
        jfsm.Vocabulary.from_tokenizer(build(models.BPE(numbered("a"), []), decoder))


def test_compared_by_content():
    vocabulary = jfsm.Vocabulary([b"a", b"bc", None], 2)
    assert {vocabulary} == {jfsm.Vocabulary(iter([b"a", b"bc", b"</s>"]), [2, 2])}
    assert vocabulary != jfsm.Vocabulary([b"ab", b"c", None], 2)
    assert vocabulary != jfsm.Vocabulary([b"a", b"bc", None], [])


@pytest.mark.parametrize(
    ("tokens", "eos_ids", "message"),
    [
        ([], [], "at least one"),
        (["a"], 0, "Token 0 must be bytes"),
        ({b"a": 0}, 0, "from_tokenizer"),
        ([b"a"], 1, "outside the vocabulary"),
        ([b"a"], -1, "outside the vocabulary"),
        ([b"a"], None, "eos_ids"),
        ([b"a"], "</s>", "eos_ids"),
    ],
)
def test_bad_vocabularies(tokens, eos_ids, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.Vocabulary(tokens, eos_ids)


def test_a_name_is_not_a_tokenizer():
    with pytest.raises(jfsm.Error, match="not str"):
        jfsm.Vocabulary.from_tokenizer("gpt2")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "specials"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 17),
        ("distilbert/distilgpt2", 1),
        ("google-t5/t5-small", 103),
        ("google-bert/bert-base-uncased", 5),
    ],
)
def test_real_tokenizers(name, specials):
    tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
    if isinstance(tokenizer.decoder, decoders.WordPiece):
        tokenizer.decoder.cleanup = False  # It drops the space before punctuation; jfsm tidies nothing.
    ids = range(tokenizer.get_vocab_size())
    rng = random.Random(0)
    rows = [[id_] for id_ in ids] + [rng.choices(ids, k=6) for _ in range(500)]
    assert_spells_as_decode_does(tokenizer, rows)
    assert jfsm.Vocabulary.from_tokenizer(tokenizer).tokens.count(None) == specials
