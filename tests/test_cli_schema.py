import json

import pytest

from jfsm import cli

SCHEMA = json.dumps(
    {"properties": {"café": {"const": "oui"}}, "required": ["café"]} | {"type": "object"},
    indent=2,
    ensure_ascii=False,
)


@pytest.fixture
def run(tmp_path, request):
    def run(contents, *options):
        path = tmp_path / "schema.json"
        if contents is not None:
            path.write_bytes(contents)
        return cli.main(
            ["x", "--schema", str(path), "--model", str(request.config.rootpath / "models/llama"), *options]
        )

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_schema_files_as_editors_save_them(run, capsys, encoding):
    assert run(SCHEMA.replace("\n", "\r\n").encode(encoding)) == 0
    assert json.loads(capsys.readouterr().out) == {"café": "oui"}


def test_a_file_may_hold_a_tool(run, capsys):
    assert run(f'{{"name": "answer", "input_schema": {SCHEMA}}}'.encode()) == 0
    assert json.loads(capsys.readouterr().out) == {"café": "oui"}


def test_a_warning_names_the_file_and_the_dialect_is_an_option(run, capsys):
    contents = b'{"type": "string", "nullable": true, "enum": [null]}'
    assert run(contents, "--dialect", "openapi") == 0
    assert capsys.readouterr().out == "null\n"
    assert run(b'{"const": 1, "maximun": 2}') == 0
    assert "schema.json: Some of the schema is misspelt. `maximun`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "schema.json"),
        (b"", "not valid JSON"),
        (b'{\n"type": "string",\n}', "line "),
        (SCHEMA.encode("cp1252"), "utf-8"),
        (rb'{"type": "string", "pattern": "(a)\\1"}', "back reference"),
    ],
)
def test_bad_files(run, capsys, contents, message):
    assert run(contents) == 2
    assert message in capsys.readouterr().err
