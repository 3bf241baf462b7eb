import itertools
import random

import pytest

import jfsm
from tests.decode.toys import reciting, vocabulary_of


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
