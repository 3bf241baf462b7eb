import numpy as np
import pytest

import jfsm
from jfsm import _progress
from tests.decode.toys import TEXT, TOKENIZER, constant
from tests.tokens.walks import allowed_after

IDS = jfsm.Vocabulary([None] * 30, eos_ids=0)


def test_masks_follow_the_list(in_layout):
    rng = np.random.default_rng(0)
    items = [tuple(rng.integers(1, 30, rng.integers(0, 4)).tolist()) for _ in range(300)]
    table = in_layout(jfsm.from_token_sequences(items, IDS))
    for prefix in {item[:end] for item in items[:12] for end in range(4)}:
        following = {(*item, 0)[len(prefix)] for item in items if item[: len(prefix)] == prefix}
        assert allowed_after(table, *prefix) == sorted(following)


def test_results_map_back_to_items_after_saving_and_stacking(in_layout, tmp_path):
    items = [[1, 1, 1, 1, 1], [2], [1, 1, 2], [1, 1, 2], []]
    in_layout(jfsm.from_token_sequences(items, IDS)).save(tmp_path / "items")
    table = jfsm.TokenFSM.load(tmp_path / "items")
    params = constant(IDS, -np.abs(np.arange(30) - 1.1), -np.arange(30))
    assert jfsm.generate(params, table, [[0], [1]], max_tokens=4, close_in_budget=True).item.tolist() == [
        2,
        4,
    ]
    assert jfsm.generate(params, [None, table], [[0], [0]], max_tokens=6).item.tolist() == [-1, 0]


def test_an_array_equals_its_lists():
    rows = np.array([[3, 1], [3, 2]], np.uint8)
    assert [
        allowed_after(jfsm.from_token_sequences(given, IDS), 3) for given in (rows, rows.tolist(), list(rows))
    ] == [[1, 2]] * 3


def test_strings_take_only_their_own_tokenisation():
    table = jfsm.from_token_sequences(["abc", "", "yes"], TEXT)
    assert allowed_after(table) == [256, 257, TOKENIZER.token_to_id("ab"), TOKENIZER.token_to_id("yes")]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "at least one"),
        (np.zeros((0, 3), int), "at least one"),
        ("abc", "list of strings"),
        ({"a", "b"}, "not set"),
        ([b"ab"], "bytes"),
        ([1, 2], "none of those"),
        ([[1.5]], "float64"),
        ([[[1]]], "lists"),
        ([[1], [], [2, 999]], "Item 2 holds the id 999, which is out of range"),
        (np.array([[1], [-1]]), "Item 1 holds the id -1"),
        ([[256]], "end-of-text"),
    ],
)
def test_bad_input(sequences, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.from_token_sequences(sequences, TEXT)


def test_a_set_past_the_limit():
    rows = np.random.default_rng(0).integers(1, 30, (1000, 8))
    with jfsm.limits(max_table_bytes=10_000), pytest.raises(jfsm.LimitError, match="these sequences"):
        jfsm.from_token_sequences(rows, IDS)


def test_only_a_slow_build_shows_a_progress_bar(capsys, monkeypatch):
    jfsm.from_token_sequences([[1, 2, 3]], IDS)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_progress, "_PATIENCE", -1)
    assert allowed_after(jfsm.from_token_sequences([[1, 2, 3]], IDS), 1, 2) == [3]
    assert "building a trie" in capsys.readouterr().err
