import dataclasses
import pathlib

import jax
import numpy as np
import pytest

import jfsm
from jfsm import cli
from jfsm.tokens import file_format
from tests.decode.toys import constant, vocabulary_of

PIECES = ["(", ")", "x", "((", "))", ")x(", " ", " (", " ((x"]
VOCABULARY = vocabulary_of(*PIECES)
NESTS = jfsm.from_gbnf('root ::= ("(" root ")" | "x")+')
LLAMA = str(pathlib.Path(__file__).parents[2] / "models" / "llama")


def after(table, pieces):
    state = table.init(1)
    for piece in pieces:
        state = table.advance(state, [PIECES.index(piece)])
    return state


def allowed(table, state, **options):
    return {[*PIECES, "end"][id_] for id_ in np.flatnonzero(table.allowed(state, **options)[0])}


def test_a_full_stack_masks_what_goes_deeper():
    table = jfsm.compile(NESTS, VOCABULARY)
    assert allowed(table, after(table, ["("] * 62)) == {"(", "((", "x"}
    assert allowed(table, after(table, ["("] * 63)) == {"(", "x"}
    assert allowed(table, after(table, ["(("] * 32 + ["x"])) == {"x", ")", "))", ")x("}
    assert not allowed(table, after(table, ["("] * 65))
    assert table.accepting(after(table, ["(("] * 32 + ["x"] + ["))"] * 32))[0]
    with jfsm.limits(stack_depth=100):
        deeper = jfsm.compile(NESTS, VOCABULARY)
    assert deeper.distance(after(deeper, ["(("] * 50))[0] == 101


def test_no_row_enters_a_level_that_it_lacks_the_room_to_leave():
    grammar = jfsm.from_gbnf('root ::= "(" (root | " " pair) ")"\npair ::= "(" pair? ")"')
    with jfsm.limits(stack_depth=3):
        table = jfsm.compile(grammar, VOCABULARY)
    assert allowed(table, after(table, ["("] * 3)) == {"(", " ", " ("}
    assert allowed(table, after(table, ["("] * 4)) == {" ", " ("}
    assert allowed(table, after(table, ["("] * 4 + [" ("])) == {")", "))"}


def test_a_token_may_open_or_close_dozens_of_levels():
    table = jfsm.compile(NESTS, vocabulary_of("(", ")", "x", "(" * 40, ")" * 39))
    state, distances = table.init(1), []
    for token in 3, 2, 4, 1:
        state = table.advance(state, [token])
        distances.append(int(table.distance(state)[0]))
    assert distances == [41, 40, 1, 0]


def test_the_budget_counts_every_open_bracket():
    table = jfsm.compile(NESTS, VOCABULARY)
    state = after(table, ["((", "x"])
    assert table.distance(state)[0] == 2
    assert allowed(table, state, tokens_left=1) == {"))"}
    assert allowed(table, state, tokens_left=3) == {")", "))", "x"}
    assert allowed(table, state, tokens_left=4) == {")", "))", "x", ")x("}


def test_states_may_have_more_axes_or_no_rows():
    table = jfsm.compile(NESTS, VOCABULARY)
    state = jax.tree.map(lambda leaf: leaf.reshape(2, 3, *leaf.shape[1:]), table.init(6))
    assert table.distance(table.advance(state, np.array([[0, 2, 3], [1, 0, 2]]))).tolist() == [
        [2, 0, 3],
        [np.iinfo(np.int32).max, 2, 0],
    ]
    assert jax.vmap(table.allowed)(table.init(3)).shape == (3, len(VOCABULARY))
    assert table.allowed(table.init(0)).shape == (0, len(VOCABULARY))


def test_what_a_grammars_table_refuses():
    table = jfsm.compile(NESTS, VOCABULARY)
    with pytest.raises(jfsm.UnsupportedError, match="no dense form"):
        table.dense()
    with pytest.raises(jfsm.Error, match="another table's"):
        table.allowed(jfsm.compile(jfsm.regex("x"), VOCABULARY).init(1))
    with pytest.raises(jfsm.UnsatisfiableError, match="cannot spell"):
        jfsm.compile(NESTS, vocabulary_of("(", ")"))
    with pytest.warns(UserWarning, match=r"has '\)' only inside longer tokens"):
        jfsm.compile(NESTS, vocabulary_of("(", "x", "))"))


def test_a_saved_table_of_format_3_opens():
    table = jfsm.TokenFSM.load(pathlib.Path(__file__).parents[1] / "tokens" / "format-3.safetensors")
    assert jfsm.compile(table, VOCABULARY) is table
    state = after(table, ["((", "x", ")x("])
    assert (allowed(table, state), table.distance(state)[0]) == ({"(", "((", "x"}, 3)
    assert table.accepting(after(table, ["((", "x", ")x(", "x", "))"]))[0]


@pytest.mark.parametrize("name", ["frame", "inner", "exit", "rest", "returns", "resumes", "bounds"])
def test_frames_that_point_nowhere_are_refused(name, tmp_path):
    jfsm.compile(NESTS, VOCABULARY).save(tmp_path / "table")
    header, table = file_format.read(tmp_path / "table")
    for wrong in getattr(table.frames, name) + 5000, getattr(table.frames, name)[:0]:
        frames = dataclasses.replace(table.frames, **{name: wrong})
        file_format.write(tmp_path / "table", header, dataclasses.replace(table, frames=frames))
        with pytest.raises(jfsm.Error, match="is damaged"):
            jfsm.TokenFSM.load(tmp_path / "table")


def test_a_healed_token_may_push():
    model = constant(VOCABULARY, *[[1, 0, 0, 0, 2, 0, 0, 3, 4, 0]] * len(PIECES))
    out = jfsm.generate(model, NESTS, [[2, 6]], heal=True, max_tokens=3, close_in_budget=True, temperature=0)
    assert (out.text, out.tokens[0, :2].tolist()) == (["((x))x"], [8, 4])


@pytest.mark.slow
def test_traced_tables_mix_for_each_row():
    model = constant(VOCABULARY, [2, 0, 0, 1, 0, 0, 3, 0, 0, -9])
    tables = [
        jfsm.compile(each, VOCABULARY) for each in (NESTS, jfsm.regex(r"\(+x"), jfsm.literal(" ") + NESTS)
    ]

    def run(tables):
        return jfsm.generate(
            model, [*tables, None], [[0]] * 4, max_tokens=5, close_in_budget=True, temperature=0
        )

    assert jax.jit(run)(tables).text == run(tables).text == ["((x))", "((((x", " (x)x", " " * 5]


@pytest.mark.parametrize(
    ("name", "contents", "options"),
    [
        ("a.gbnf", 'root ::= "((" "x" "))"', []),
        ("a.txt", 'top ::= "((x))"\r\n', ["--start", "top"]),
        ("a.lark", 'start: "((" X "))"\n%import x.X', ["--import-path", "."]),
    ],
)
def test_the_command_takes_a_grammar(name, contents, options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pathlib.Path(name).write_text(contents, encoding="utf-8-sig")
    pathlib.Path("x.lark").write_text('X: "x"')
    assert cli.main(["a", "--grammar", name, "--model", LLAMA, "--max-tokens", "8", *options]) == 0
    assert capsys.readouterr().out == "((x))\n"
    pathlib.Path(name).write_text(contents + "\n\n  )")
    assert cli.main(["a", "--grammar", name, *options]) == 2
    assert "line " in capsys.readouterr().err
