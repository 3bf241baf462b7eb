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
    def run(contents):
        path = tmp_path / "schema.json"
        if contents is not None:
            path.write_bytes(contents)
        return cli.main(
            ["x", "--schema", str(path), "--model", str(request.config.rootpath / "models/llama")]
        )

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_schema_files_as_editors_save_them(run, capsys, encoding):
    assert run(SCHEMA.replace("\n", "\r\n").encode(encoding)) == 0
    assert json.loads(capsys.readouterr().out) == {"café": "oui"}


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
