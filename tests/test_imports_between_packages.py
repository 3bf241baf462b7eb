"""Imports point one way, and a package uses only another's public members."""

import ast
import collections
import pathlib

import pytest

from jfsm.decode import model

ROOT = pathlib.Path(__file__).parents[1]
# What each package may import. The modules `jfsm/_*.py` lie under all of them, and import none.
BELOW = {
    "automata": set(),
    "grammars": {"automata"},
    "schema": {"automata", "grammars"},
    "tokens": {"automata", "grammars"},
    "tools": {"automata", "grammars", "schema", "tokens"},
    "matchers": {"automata", "tokens"},
    "processors": {"tokens"},
    "models": {"tokens", "processors"},
    "decode": {"automata", "grammars", "schema", "tokens", "tools", "matchers", "processors"},
    "_harness": {"decode"},
    "tunix": {"tokens", "models", "decode"},
    "cli": {None, "grammars", "tokens", "matchers", "models", "decode"},  # None is `jfsm` itself.
}
DECODE_STAGES = [
    "model",
    "prompts",
    "results",
    "engine",
    "guessers",
    "search",
    "inputs",
]  # each imports only earlier ones
# Those of NamedTuple, of the parsers of patterns and of Lark grammars, and of tunix's engine, which have no
# public form.
NOT_OURS = {
    "_asdict",
    "_fields",
    "_field_defaults",
    "_make",
    "_replace",
    "_parser",
    "_constants",
    "_combine_flags",
    "_parse_grammar",
    "_anchor_policy_state",
    "_default_memory_kind",
    "_get_mesh_and_logical_axis_rules_cm",
    "_weight_placement",
}

SOURCES = {
    path.relative_to(ROOT).with_suffix("").parts[1:]: ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted((ROOT / "jfsm").rglob("*.py"))
}


def package_of(module):
    return module[0] if module and module[0] in BELOW else None


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports(tree):
    """Each as the parts of its dotted name after `jfsm`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((start + alias.name).split(".") for alias in node.names)
            yield from (tuple(name[1:]) for name in names if name[0] == "jfsm")


def test_every_package_has_a_place():
    assert {module[0] for module in SOURCES if len(module) > 1} == set(BELOW)


def test_imports_point_one_way():
    wrong = []
    for module, tree in SOURCES.items():
        if module in (("__init__",), ("lm_eval",), ("lora",)):
            continue
        own = package_of(module)
        for name in imports(tree):
            other = package_of(name)
            is_under_all = name and is_private(name[0]) and other is None
            if not is_under_all and (own is None or other not in {own, *BELOW[own]}):
                wrong.append((module, name))
            elif own == other == "decode" and module[1] in DECODE_STAGES:
                earlier = DECODE_STAGES[: DECODE_STAGES.index(module[1]) + 1]
                wrong += [(module, name)] * (name[1] not in earlier)
    assert not wrong


def test_no_private_name_is_imported_from_another_package():
    assert not [
        (module, name)
        for module, tree in SOURCES.items()
        for name in imports(tree)
        if package_of(name) != package_of(module) and any(map(is_private, name[1:]))
    ]


def test_no_two_classes_share_a_name():
    modules = collections.defaultdict(list)
    for module, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                modules[node.name].append(".".join(module))
    assert not {name: found for name, found in modules.items() if len(found) > 1}


def defined(tree):
    """The attributes that the classes of a module have."""
    for owner in ast.walk(tree):
        for node in ast.walk(owner) if isinstance(owner, ast.ClassDef) else ():
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.id if isinstance(node, ast.Name) else node.attr


def used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in (
            "getattr",
            "hasattr",
            "setattr",
        ):
            yield str(getattr(node.args[1], "value", ""))


@pytest.mark.parametrize("package", [*BELOW, None])
def test_a_package_uses_no_private_attribute_but_its_own(package):
    trees = [tree for module, tree in SOURCES.items() if package_of(module) == package]
    own = {name for tree in trees for name in defined(tree)}
    assert not {name for tree in trees for name in used(tree) if is_private(name)} - own - NOT_OURS


def test_only_the_adapter_asks_what_a_model_has():
    asking = {
        module
        for module, tree in SOURCES.items()
        for node in ast.walk(tree)
        if module[0] in ("decode", "_harness")
        and isinstance(node, ast.Call)
        and getattr(node.func, "id", None) in ("getattr", "hasattr")
        and getattr(node.args[0], "id", None) in ("params", "model", "owner")
    }
    assert asking == {("decode", "model")}
    optional = {*model._WITH_CURSORS, *model._Kind._fields} - {"structure", "members", "vocabulary"}
    manual = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    assert all(f"`{name}" in text for name in optional for text in (model.Model.__doc__, manual))
