"""The Hub's real client, against a server of our own that answers as the Hub does."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import jfsm

MAIN, OLD = "a" * 40, "b" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, filename = self.path.removeprefix("/us/tiny/resolve/").partition("/")
        commit = hub.refs.get(revision, revision)
        hub.refs |= hub.pushed
        content, status = hub.commits.get(commit, {}).get(filename), 200
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content or b"").hexdigest()}
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif filename in hub.failures:
            status, headers = hub.failures[filename], {}
        elif commit not in hub.commits:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif content is None:
            status, headers = 404, {} if hub.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
        body = content if status == 200 else b""
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def ending_at(files, id_):
    return files | {"generation_config.json": json.dumps({"eos_token_id": id_}).encode()}


@pytest.fixture
def hub(references, tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    files = {path.name: path.read_bytes() for path in (references / "llama").iterdir()}
    nested = {f"a/b/{name}": content for name, content in ending_at(files, 3).items()}
    server.commits = {
        MAIN: ending_at(files, 1) | {"chat_template.jinja": b"Hi"},
        OLD: ending_at(files, 2) | nested,
    }
    server.refs, server.pushed, server.failures = {"main": MAIN, "v1": OLD}, {}, {}
    server.token, server.is_mirror = None, False
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # The client waits between its tries.
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def ends(**options):
    return jfsm.load("us/tiny", **options).vocabulary.eos_ids


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_revision_a_subfolder_and_a_token(hub, is_mirror):
    hub.token, hub.is_mirror = "made-up", is_mirror
    with pytest.raises(jfsm.Error, match=r"config\.json could not be fetched.*401"):
        ends()
    assert jfsm.load("us/tiny", token="made-up").tokenizer.chat_template == "Hi"
    assert ends(token="made-up") == (256, 1)
    assert ends(token="made-up", revision="v1") == (256, 2)
    assert ends(token="made-up", revision=OLD, subfolder="a/b") == (256, 3)
    with pytest.raises(jfsm.Error, match="Revision Not Found"):
        ends(token="made-up", revision="v2")


@pytest.mark.parametrize("status", [503, 403])
@pytest.mark.parametrize(
    "filename",
    [
        "generation_config.json",
        "adapter_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ],
)
def test_a_failure_is_not_a_missing_file(hub, filename, status):
    hub.failures[filename] = status
    with pytest.raises(jfsm.Error, match=f"(?s){filename} could not be fetched.*{status}"):
        ends()
    hub.failures.clear()
    assert ends() == (256, 1)


@pytest.mark.parametrize("status", [401, 403, 451, 404, 503])
@pytest.mark.parametrize("filename", ["config.json", "adapter_config.json"])
def test_an_answer_of_the_server_is_not_blamed_on_the_connection(hub, references, filename, status):
    hub.failures[filename] = status
    base = jfsm.load(references / "llama")
    with pytest.raises(jfsm.Error, match=f"(?s)its {filename} could not be fetched.*{status}") as caught:
        ends() if filename == "config.json" else jfsm.lora.load(base, "us/tiny")
    assert "your connection" not in str(caught.value)
    assert ("access was refused" in str(caught.value)) == (status not in (404, 503))


def test_weights_beside_an_adapter_are_refused(hub):
    hub.commits[MAIN]["adapter_config.json"] = b'{"base_model_name_or_path": "them/tiny"}'
    with pytest.raises(jfsm.Error, match="also holds an adapter"):
        ends()


def test_all_files_come_from_one_commit(hub):
    hub.pushed = {"main": OLD}
    assert ends() == (256, 1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_cached_model_loads_while_the_hub_is_down_or_offline(hub, monkeypatch):
    del hub.commits[MAIN]["generation_config.json"]
    assert ends() == (256,)
    hub.failures = dict.fromkeys([*hub.commits[MAIN], "generation_config.json", "added_tokens.json"], 503)
    assert ends() == (256,)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ends() == (256,)


def test_offline_a_file_that_may_exist_is_named(hub, monkeypatch, tmp_path):
    ends()
    next(tmp_path.rglob("generation_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match=r"generation_config\.json of us/tiny is not in the cache"):
        assert ends() == (256,)
