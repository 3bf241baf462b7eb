"""Writes docs/api.md from the docstrings of the public names. A test fails when it is out of date."""

import enum
import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import jfsm

PAGE = pathlib.Path(__file__).resolve().parents[1] / "docs" / "api.md"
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
_LISTS = ("Args", "Attributes", "Raises")


def signature(name: str, function: Any) -> str:
    """Without types, whose aliases would be spelled out in full."""
    given = inspect.signature(function).parameters.values()
    shown = [
        each.replace(annotation=each.empty) for each in given if each.name not in ("self", "cls", "refused")
    ]
    return f"{name}{inspect.Signature(shown)}"


def prose(value: Any) -> Iterator[str]:
    """A docstring's paragraphs and sections, as Markdown."""
    text, *sections = re.split(r"^(\w+):\n", inspect.cleandoc(value.__doc__ or ""), flags=re.MULTILINE)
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
            yield from prose(member)


def entry(name: str) -> Iterator[str]:
    module, _, own = name.rpartition(".")
    value = getattr(getattr(jfsm, module) if module else jfsm, own)
    yield f"### `jfsm.{name}`"
    if not inspect.isclass(value):
        yield f"```text\n{textwrap.fill(signature(name, value), 110, subsequent_indent='    ')}\n```"
    yield from prose(value)
    if inspect.isclass(value):
        yield from members(value)


def page() -> str:
    blocks = [
        "# API reference",
        "Made from the docstrings by `scripts/api_reference.py`. The examples start with `jax`, `jnp`,\n"
        "`np` and `jfsm` imported, and with `params` from `jfsm.load`.\n"
        "[`JfsmLM`](lm-eval.md) and [`jfsm.tunix`](tunix.md) have their own pages.",
        "\n".join(
            f"- {topic}: " + ", ".join(f"[`{n}`](#jfsm{n.lower().replace('.', '')})" for n in names.split())
            for topic, names in TOPICS.items()
        ),
    ]
    for topic, names in TOPICS.items():
        blocks += [f"## {topic}", *(block for name in names.split() for block in entry(name))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
