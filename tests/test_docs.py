"""Runs the manual: each page's Python blocks in order, and its `jfsm` commands.

A tiny model with SmolLM2's tokenizer stands in for SmolLM2, whose loop takes far longer to compile. To read
what the pages really print, run `JFSM_DOCS_WHOLE_MODEL=1 pytest -s tests/test_docs.py`.
"""

import functools
import json
import os
import pathlib
import re
import shlex
import sys
import types

import jax
import numpy as np
import pytest

import jfsm
from jfsm import cli
from jfsm.models.decoder import Decoder, Origin
from jfsm.models.families import read_config
from jfsm.models.weights import weight_shapes

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# The files that commands take for granted.
FILES = {
    "person.json": {"properties": {"age": {"type": "integer"}}, "required": ["age"], "type": "object"},
    "prompts.jsonl": {"id": "ana", "prompt": "Ana is 31. Give her age as JSON."},
}


def blocks(page, *languages):
    """Each is padded with empty lines, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    found = (match for match in FENCE.finditer(text) if match[1] in languages)
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


def commands(page):
    lines = "".join(blocks(page, "sh", "bash", "shell")).replace("\\\n", "").splitlines()
    parts = (shlex.split(part, comments=True) for line in lines for part in line.split(" && "))
    return [words[1:] for words in parts if words[:1] == ["jfsm"]]


def case(page, *values, downloads):
    return pytest.param(page, *values, id=page.stem, marks=[pytest.mark.hub] * downloads)


@functools.cache
def stand_in(vocabulary, mesh):
    """Random, but quick to close a string and to end, so that its JSON fits the default `max_tokens`."""
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 8192, "vocab_size": len(vocabulary)}
    origin = Origin(SMOLLM, {"model_type": "gpt2", **sizes})
    config, random = read_config(origin.config), np.random.default_rng(0)
    shapes = weight_shapes(config, np.float32, mesh)
    weights = jax.tree.map(lambda like: random.normal(0, 0.3, like.shape).astype(np.float32), shapes)
    weights["norm"]["weight"][0], weights["norm"]["bias"][0] = 0, 1  # so column 0 is added to the logits
    closers = [vocabulary.tokens.index(text) for text in (b'"', b"]", b"}", b",")]
    weights["embedding"]["weight"][[*closers, *vocabulary.eos_ids], 0] = 8
    return Decoder(
        config, jax.device_put(weights, jax.tree.map(lambda x: x.sharding, shapes)), vocabulary, origin
    )


@pytest.fixture(autouse=True)
def _reader(request, monkeypatch, tmp_path):
    """An empty folder to work in, and models that are loaded once for all the pages."""
    load_afresh = jfsm.load
    smollm = request.getfixturevalue("smollm") if request.node.get_closest_marker("hub") else None

    def load(name, **options):
        if "SmolLM2" not in str(name):
            return load_afresh(name, **options)
        if os.environ.get("JFSM_DOCS_WHOLE_MODEL"):
            return load_afresh(name, **options) if options or name != SMOLLM else smollm
        assert set(options) <= {"mesh"}
        return stand_in(smollm.vocabulary, options.get("mesh"))

    monkeypatch.setattr(jfsm, "load", load)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        case(page, downloads="jfsm.load(" in code)
        for page in PAGES
        if (code := "".join(blocks(page, "python"))) and page.stem != "tunix"  # tests/tunix runs that one.
    ],
)
@pytest.mark.slow
def test_the_python_blocks_of_a_page_run(page, monkeypatch):
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # where the hints of its classes are looked up
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize(
    ("page", "arguments"), [case(page, words, downloads=True) for page in PAGES for words in commands(page)]
)
def test_a_command_runs(page, arguments):
    for name, content in FILES.items():
        pathlib.Path(name).write_text(json.dumps(content))
    assert cli.main(arguments) == 0


def test_no_block_escapes_by_its_label():
    labels = {match[1] for page in PAGES for match in FENCE.finditer(page.read_text(encoding="utf-8"))}
    assert {"python", "sh"} <= labels <= {"python", "sh", "bash", "shell", "text", "json", "pycon"}
    assert commands(ROOT / "README.md")


def links(page):
    prose = re.sub("`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path if path else page).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_links_every_page_and_notebook():
    wanted = {path.resolve() for path in [*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")]}
    assert wanted <= {target for target, _ in links(ROOT / "README.md")}
