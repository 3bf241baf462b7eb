"""Writes docs/api.md from the docstrings of the public names. A test fails when it is out of date."""

import ast
import enum
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import jfsm

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
TOPICS = {
    "Constraints": "regex literal choice substring special until from_interegular json_schema schema_text "
    "from_gbnf from_lark tool_calls Automaton Grammar",
    "Tables": "compile stack from_token_sequences TokenFSM Vocabulary",
    "Decoding": "generate stream generate_batches prefill score score_turns pack_turns rank_choices "
    " beam_search smc",
    "Results": "Generation Finish Stream Context Scores TurnScores Episodes Ranking",
    "Processors": " ".join(f"processors.{name}" for name in jfsm.processors.__all__),
    "Models": "load save bind check_model Model",
    "Adapters": " ".join(f"lora.{name}" for name in jfsm.lora.__all__),
    "Errors and limits": "limits Error UnsupportedError UnsatisfiableError LimitError",
}
# These are not in `jfsm.__all__`, and some need extras, so their docstrings are read from their files.
OTHERS = {
    "models.decoder.Decoder": "models/decoder.py",
    "lm_eval.JfsmLM": "lm_eval.py",
    "tunix.Rollout": "tunix/rollout.py",
    "tunix.RLEngine": "tunix/engine.py",
    "tunix.as_model": "tunix/model.py",
}
_LISTS = ("Args", "Attributes", "Raises")


def signature(name: str, function: Any) -> str:
    """Without types, whose aliases would be spelled out in full."""
    given = inspect.signature(function).parameters.values()
    shown = [
        each.replace(annotation=each.empty) for each in given if each.name not in ("self", "cls", "refused")
    ]
    return f"{name}{inspect.Signature(shown)}"


def prose(docstring: str | None) -> Iterator[str]:
    """A docstring's paragraphs and sections, as Markdown."""
    text, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    yield text.strip()
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title in _LISTS:
            items = re.sub(r"^([\w*]+):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
            yield items if title == "Args" else f"{title}:\n\n{items}"
        else:
            yield f"Returns: {body}" if title == "Returns" else f"#### {title}\n\n{body}"


def members(owner: type) -> Iterator[str]:
    for name in vars(owner):
        if name.startswith(("_", "tree_")) or name in inspect.get_annotations(owner):
            continue
        member = getattr(owner, name)
        if isinstance(member, enum.Enum):
            yield f"**`{name}`** is {member.value}."
        else:
            yield f"**`.{signature(name, member) if callable(member) else name}`**"
            yield from prose(member.__doc__)


def entry(name: str) -> Iterator[str]:
    module, _, own = name.rpartition(".")
    value = getattr(getattr(jfsm, module) if module else jfsm, own)
    yield f"### `jfsm.{name}`"
    if not inspect.isclass(value):
        yield f"```text\n{textwrap.fill(signature(name, value), 110, subsequent_indent='    ')}\n```"
    yield from prose(value.__doc__)
    if inspect.isclass(value):
        yield from members(value)


def other(name: str) -> Iterator[str]:
    module = ast.parse((ROOT / "jfsm" / OTHERS[name]).read_text("utf-8"))
    (node,) = (node for node in module.body if getattr(node, "name", None) == name.split(".")[-1])
    yield f"### `jfsm.{name}`"
    yield from prose(ast.get_docstring(node))


def page() -> str:
    blocks = [
        "# API reference",
        "Made from the docstrings by `scripts/api_reference.py`. The examples start with `jax`, `jnp`,\n"
        "`np` and `jfsm` imported, and with `params` from `jfsm.load`.",
        "\n".join(
            f"- {topic}: " + ", ".join(f"[`{n}`](#jfsm{n.lower().replace('.', '')})" for n in names.split())
            for topic, names in (TOPICS | {"Other classes": " ".join(OTHERS)}).items()
        ),
    ]
    for topic, names in TOPICS.items():
        blocks += [f"## {topic}", *(block for name in names.split() for block in entry(name))]
    blocks += ["## Other classes", *(block for name in OTHERS for block in other(name))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
