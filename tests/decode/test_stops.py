import itertools
import random
import string
import tracemalloc

import pytest

import jfsm
from tests.decode.toys import TEXT, TOKENIZER, constant, reciting, vocabulary_of


def first_stop(data, stops):
    """The end and the start of the first stop string to be completed, the longest on a tie."""
    return min(((data.find(s) + len(s), data.find(s)) for s in stops if s in data), default=None)


@pytest.mark.parametrize("include_stop", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_rows_stop_where_bytes_find_says(seed, include_stop):
    rng = random.Random(seed)
    units = [b"a", b"b", b"\xc3", b"\xa9"]  # the last two spell é
    pieces = [b"".join(piece) for n in (1, 2, 3) for piece in itertools.product(units, repeat=n)]
    vocabulary = vocabulary_of(*pieces, None)
    special = len(pieces)
    stops = ["".join(rng.choices("abé", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 4))]
    stops += ["z" * 600] * (seed % 2)  # Past what a table over tokens holds.
    texts = ["".join(rng.choices("abé", k=14)).encode() for _ in range(64)]
    sequences = []
    for rest in texts:
        sequences.append([])
        while rest:
            piece = rest[: rng.randint(1, 3)]
            sequences[-1] += [pieces.index(piece)] + [special] * (rng.random() < 0.1)
            rest = rest[len(piece) :]
    params = reciting(vocabulary, *[ids + [special] * (40 - len(ids)) for ids in sequences])
    out = jfsm.generate(params, None, [[row] for row in range(64)], stop_at=stops, include_stop=include_stop)

    results = zip(out.text, out.finish_reason.tolist(), out.lengths.tolist(), strict=True)
    for data, ids, (text, finish, length) in zip(texts, sequences, results, strict=True):
        found = first_stop(data, [stop.encode() for stop in stops])
        if found is None:
            assert (text, finish) == (data.decode(), jfsm.Finish.END)
            continue
        end, start = found
        assert (text, finish) == (data[: end if include_stop else start].decode(), jfsm.Finish.STOP)
        spelled = itertools.accumulate(len(vocabulary.tokens[token] or b"") for token in ids)
        assert length == 1 + sum(total < end for total in spelled)


@pytest.mark.parametrize(("include_stop", "text"), [(True, "xEND"), (False, "x")])
def test_a_stop_string_may_start_and_end_inside_tokens(include_stop, text):
    params = reciting(vocabulary_of("xE", "N", "Dy"), [0, 1, 2, 1])
    out = jfsm.generate(params, None, [0], stop_at="END", include_stop=include_stop)
    assert (out.text, int(out.lengths)) == (text, 3)


def test_a_stop_character_may_be_split_across_tokens():
    data = "完".encode()
    params = reciting(vocabulary_of("a", data[:2], data[2:]), [0, 1, 2, 0])
    assert jfsm.generate(params, None, [0], stop_at="完").text == "a完"


@pytest.mark.parametrize("prompt", [[0, 0], [0, 0, 0]])
def test_the_prompt_does_not_count(prompt):
    params = reciting(vocabulary_of("#", "a"), [0, 1, 0, 0, 0, 1])
    assert jfsm.generate(params, None, prompt, stop_at="###").text == "#a###"


def test_a_stop_outranks_the_end_and_matched_ignores_the_cut():
    params = reciting(vocabulary_of("a", "bc"), [0, 1])
    out = jfsm.generate(params, jfsm.regex("abc"), [0], stop_at="b", max_tokens=2)
    assert (out.text, out.finish_reason, bool(out.matched)) == ("ab", jfsm.Finish.STOP, True)


@pytest.mark.parametrize(
    ("written", "stop_at", "text", "length", "finish"),
    [
        ("hi<mark>there", "<mark>", "hi", 3, "STOP"),
        ("hi\n<mark>A: x", ["\n<mark>A:", "zz"], "hi", 6, "STOP"),
        ("hi\n<mark>B", "\n<mark>A:", "hi\nB", 6, "END"),
        ("hi\n<mark>", "\n<mark>", "hi", 4, "STOP"),
        ("hx<mark>y", ["xy", "<mark>!"], "h", 4, "STOP"),
        ("hi<end>", "<end>", "hi", 3, "END"),
    ],
)
def test_a_stop_string_may_name_special_tokens(written, stop_at, text, length, finish):
    ids = TOKENIZER.encode(written).ids
    params = reciting(TEXT, ids + [TEXT.eos_ids[0]] * (9 - len(ids)))
    stream = jfsm.stream(params, None, [0], stop_at=stop_at, include_stop=False, chunk_tokens=1)
    assert "".join(stream) == stream.generation.text == text
    assert (stream.generation.lengths, stream.generation.finish_reason) == (length, jfsm.Finish[finish])


def test_a_special_tokens_name_also_stops_when_it_is_spelled_out():
    params = reciting(TEXT, [TOKENIZER.token_to_id(letter) for letter in "hi<mark>!"])
    assert jfsm.generate(params, None, [0], stop_at="<mark>").text == "hi<mark>"


@pytest.mark.parametrize(("count", "size"), [(1000, 10), (1, 10_000)])
def test_many_or_long_stop_strings_take_megabytes(count, size):
    rng = random.Random(0)
    pieces = [
        "".join(piece) for n in (1, 2, 3) for piece in itertools.product(string.ascii_lowercase, repeat=n)
    ]
    stops = ["".join(rng.choices(string.ascii_lowercase, k=size)) for _ in range(count)]
    vocabulary = vocabulary_of(*pieces, stops[-1][:20])
    params = constant(vocabulary, [0] * len(pieces) + [1, 0])
    tracemalloc.start()
    out = jfsm.generate(params, None, [0], stop_at=stops, max_tokens=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6
    assert out.text == (stops[-1] if size < 20 else 2 * stops[-1][:20])
