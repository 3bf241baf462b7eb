import functools
import json
import pathlib
import random
import re
import shutil
import sys

import jax
import jsonschema
import pytest

import jfsm
from jfsm import cli, load
from jfsm.cli import files

PERSON = {"type": "object", "properties": {"age": {"enum": [31, 1e22, None]}}, "required": ["age"]}
KINDS = [
    {"prompt": "Ana is", "schema": PERSON},
    {"prompt": "In the year", "pattern": "[0-9]{4}", "answer": "1969"},
    {"messages": [{"role": "user", "content": "Tea?"}], "choices": ["oui ☕", "non"], "prompt": None},
    {"prompt": "Colour:"},
]
RECORDS = [KINDS[n % 4] | ({"id": f"q{n}"} if n % 3 else {}) for n in range(12)]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
FLAGS = ["--regex", "red|blue", "--temperature", "1.5", "--seed", "3", "--batch-size", "2"]
TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content }}\n{% endfor %}assistant:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(
        pathlib.Path(__file__).parents[1] / "models/llama", tmp_path_factory.mktemp("m") / "m"
    )
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def params(folder):
    return jfsm.load(folder)


@pytest.fixture
def run(params, tmp_path, monkeypatch):
    """Gives the exit status and the output file. A window has four lines."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(files, "_BATCHES_IN_A_WINDOW", 2)
    monkeypatch.setattr(jfsm, "load", lambda name: params)

    def run(contents=CLEAN, *flags, earlier=b""):
        pathlib.Path("in.jsonl").write_bytes(contents)
        pathlib.Path("out.jsonl").write_bytes(earlier)
        status = cli.main(["--input", "in.jsonl", "--output", "out.jsonl", *FLAGS, *flags])
        return status, pathlib.Path("out.jsonl").read_bytes()

    return run


def parsed(output):
    return [json.loads(line) for line in output.splitlines()]


def test_each_line_meets_its_own_constraint_with_its_own_random_numbers(run, params, capsys):
    status, output = run()
    rows = parsed(output)
    assert status == 0
    assert "12/12" in capsys.readouterr().err
    assert [row["id"] for row in rows] == [record.get("id", n) for n, record in enumerate(RECORDS, 1)]
    assert {row["finish_reason"] for row in rows} == {"end"}
    assert ["value" in row for row in rows] == ["schema" in record for record in RECORDS]
    for person, year, tea, colour in zip(*[iter(rows)] * 4, strict=True):
        jsonschema.validate(person["value"], PERSON)
        assert person["value"] == json.loads(person["text"])
        assert re.fullmatch("[0-9]{4}", year["text"])
        assert tea["text"] in KINDS[2]["choices"]
        assert colour["text"] in ("red", "blue")
    keys = jax.numpy.stack([jax.random.fold_in(jax.random.key(3), place) for place in (2, 6, 10)])
    years = jfsm.generate(params, jfsm.regex("[0-9]{4}"), ["In the year"] * 3, key=keys, temperature=1.5).text
    assert [row["text"] for row in rows[1::4]] == years
    assert len(set(years)) == 3


def test_a_run_cut_at_any_byte_ends_with_the_same_file(run):
    _, whole = run()
    ends = [match.end() for match in re.finditer(b"\n", whole)]
    cuts = [1, ends[3], ends[3] + 15, ends[5] - 1, ends[-1] - 1, whole.index("☕".encode()) + 1]
    for cut in cuts + random.Random(0).sample(range(len(whole)), 8):
        assert run(earlier=whole[:cut]) == (0, whole)


def test_only_the_unfinished_windows_run_again(run, monkeypatch):
    (_, whole), sizes, generate = run(), [], jfsm.generate_batches

    def counted(params, fsm, prompts, **options):
        sizes.append(len(prompts))
        return generate(params, fsm, prompts, **options)

    monkeypatch.setattr(jfsm, "generate_batches", counted)
    assert run(earlier=whole) == (0, whole)
    assert run(earlier=b"".join(whole.splitlines(True)[:9])) == (0, whole)
    assert sizes == [4]


def test_another_runs_output_is_left_as_it_is(run, folder, params, monkeypatch, capsys):
    _, whole = run()
    half = whole[: len(whole) // 2]
    for contents, flags, earlier in [
        (CLEAN, ["--seed", "4"], half),
        (CLEAN, ["--regex", "red"], whole[:30]),
        (CLEAN.replace(b"Tea", b"Milk"), [], half),
        (b"".join(CLEAN.splitlines(True)[:4]), [], whole),
        (b"", [], whole),
        (CLEAN, [], b"My notes, with no line end"),
        (CLEAN, [], CLEAN),
        (CLEAN, [], whole.replace(b'"text"', b'"text', 1)),
    ]:
        assert run(contents, *flags, earlier=earlier) == (2, earlier)
        assert "another run" in capsys.readouterr().err
    shutil.copytree(folder, "ends")
    pathlib.Path("ends/generation_config.json").write_text('{"eos_token_id": [256, 10]}')
    for other in jax.tree.map(lambda weight: weight * 1.01, params), load("ends"):
        monkeypatch.setattr(jfsm, "load", lambda name, other=other: other)
        assert run(earlier=half) == (2, half)


def test_a_second_writer_stops_the_run(run, monkeypatch, capsys):
    def beside_another(job, lines):
        pathlib.Path("out.jsonl").write_bytes(b"theirs\n")
        return answers(job, lines)

    answers = files.answers
    monkeypatch.setattr(files, "answers", beside_another)
    assert run() == (2, b"theirs\n")
    assert "Another process" in capsys.readouterr().err


def test_the_input_as_people_save_it(run):
    clean = run()
    for contents in [
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
        b"\n" + CLEAN.replace(b"\n", b"\n \t\n"),
        CLEAN.replace(b"\n", b"\n\xef\xbb\xbf"),  # files joined by `cat`
        "\n".join(json.dumps(record, separators=(",", ":")) for record in RECORDS).encode(),
    ]:
        assert run(contents) == clean


BAD = {
    b'{"prompt": "caf\xe9"}': "not UTF-8",
    '{"prompt": "a"}'.encode("utf-16-be"): "not UTF-8",
    b'{"prompt": "a", "pattern": ""}': "Write null",
    b'{"prompt": "a",}': "not valid JSON",
    b"[" * 100_000: "cannot be read",
    b'["a"]': "not a JSON object",
    b'{"question": "a"}': "needs `prompt` or `messages`",
    b'{"prompt": 5}': "must be a string",
    b'{"messages": ["a"]}': "must hold one or more objects",
    b'{"messages": [{"role": "user", "content": 5}]}': "template",
    b'{"prompt": "a", "id": NaN}': "NaN",
    b'{"prompt": "a", "shema": {}}': "misspelling of `schema`",
    b'{"prompt": "a", "regex": "b"}': "Call it `pattern`",
    b'{"prompt": "a", "pattern": "b", "choices": ["b"]}': "both",
    b'{"prompt": "a", "pattern": "("}': "pattern",
    b'{"prompt": "a", "choices": [1]}': "choice",
    b'{"prompt": "a", "schema": false}': "matches no text",
    b'{"prompt": "\\ud800", "id": "\\ud800"}': "lone surrogate",
    b'{"prompt": "%b"}' % (b"x" * 600): "tokens, which is past",
}


def test_a_bad_line_is_named_and_harms_no_other(run, capsys):
    lines = CLEAN.splitlines()
    good = parsed(run()[1])
    # One at a time in the window's last place, so that the other lines keep their random numbers.
    for text, cause in BAD.items():
        status, output = run(b"\n\n".join([*lines[:3], text, *lines[4:8]]))
        rows = parsed(output)
        assert (status, rows[3]["finish_reason"], rows[3]["line"]) == (1, "error", 7)
        assert cause in rows[3]["error"]
        assert "line 7: " in capsys.readouterr().err
        assert rows[:3] + rows[4:] == good[:3] + good[4:8]
    assert run(b"\n".join([*lines[:3], text, *lines[4:8]]), earlier=output) == (1, output)


@pytest.mark.slow
def test_lines_that_are_too_large_together_run_apart(run, monkeypatch):
    def only_two(params, fsm, prompts, **options):
        if len(prompts) > 2 or (any(not isinstance(prompt, str) for prompt in prompts)):
            raise jfsm.LimitError("Too large.")
        return generate(params, fsm, prompts, **options)

    contents, generate = b"".join(CLEAN.splitlines(True)[:4]), jfsm.generate_batches
    good = parsed(run(contents)[1])
    monkeypatch.setattr(jfsm, "generate_batches", only_two)
    rows = parsed(run(contents)[1])
    assert rows.pop(2)["error"] == "Too large."
    assert rows == good[:2] + good[3:]


def test_any_failure_to_read_a_line_is_its_own_but_the_devices_stops_the_run(run, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("Broken.")

    contents = b"".join(CLEAN.splitlines(True)[:4])
    monkeypatch.setattr(jfsm, "choice", fail)
    assert ["Broken." in row.get("error", "") for row in parsed(run(contents)[1])] == [
        False,
        False,
        True,
        False,
    ]
    monkeypatch.setattr(jfsm, "generate_batches", fail)
    with pytest.raises(RuntimeError):
        run(contents)
    assert not pathlib.Path("out.jsonl").read_bytes()


def test_it_resumes_with_the_progress_bar_off(run, monkeypatch):
    _, whole = run()
    monkeypatch.setattr(files.tqdm, "__init__", functools.partialmethod(files.tqdm.__init__, disable=True))
    assert run(earlier=whole[:-9]) == (0, whole)


def test_a_text_that_was_cut_has_an_error_and_no_value(run):
    for flags, reason in (["--max-tokens", "4"], "length"), (["--stop-at", "age", "--stop-at", "o"], "stop"):
        status, output = run(b"".join(CLEAN.splitlines(True)[:4]), *flags)
        row, _, tea, _ = parsed(output)
        assert ("error" in tea) == (tea["text"] not in KINDS[2]["choices"])
        assert (status, row["finish_reason"], "error" in row, "value" in row) == (1, reason, True, False)


@pytest.mark.parametrize(
    "flags", [["--temperature", "-1"], ["--max-tokens", "999"], ["--batch-size", "0"], ["--input", "none"]]
)
def test_a_bad_flag_writes_no_line(run, flags):
    assert run(CLEAN, *flags) == (2, b"")


def test_standard_input_and_output(run, monkeypatch, capsysbinary):
    _, whole = run()
    with open("in.jsonl") as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        assert run(CLEAN, "--input", "-", earlier=whole[:99]) == (2, whole[:99])
        assert cli.main(["--input", "-", *FLAGS]) == 0
    assert capsysbinary.readouterr().out == whole
