"""Every public function has real types, and an example in its docstring that runs.

Examples start with `jax`, `jnp`, `np`, `jfsm`, and as `params`, a tiny model with SmolLM2's tokenizer.
"""

import doctest
import inspect
import runpy
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from tests.test_docs import ROOT, SMOLLM, stand_in

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jfsm, jfsm.lora, jfsm.processors)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
FUNCTIONS = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]


def examples(name):
    """Those of a function, or of a class and its members."""
    return [test for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}) if test.examples]


def needs_a_model(name):
    code = "".join(example.source for test in examples(name) for example in test.examples)
    return "params" in code or "jfsm.load(" in code


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.hub, pytest.mark.slow] * needs_a_model(name))
        for name in PUBLIC
        if name in FUNCTIONS or examples(name)
    ],
)
def test_the_examples_run(name, request, monkeypatch, tmp_path):
    tests, names = examples(name), {"jax": jax, "jnp": jnp, "np": np, "jfsm": jfsm}
    assert tests, f"`{name}` has no example."
    if needs_a_model(name):
        names["params"] = params = stand_in(request.getfixturevalue("smollm").vocabulary, None)
        load = jfsm.load
        monkeypatch.setattr(
            jfsm, "load", lambda name, **options: params if name == SMOLLM else load(name, **options)
        )
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in tests:
        test.globs.update(names)
        assert not runner.run(test).failed


def test_the_reference_is_up_to_date_and_names_everything():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    assert {f"jfsm.{name}" for names in script["TOPICS"].values() for name in names.split()} == PUBLIC.keys()
    assert script["PAGE"].read_text("utf-8") == script["page"](), "Run scripts/api_reference.py."


def test_no_argument_of_a_method_is_any():
    assert not [
        (name, method, argument)
        for name, owner in PUBLIC.items()
        if inspect.isclass(owner)
        for method, function in inspect.getmembers(owner, inspect.isroutine)
        if not method.startswith("_")
        for argument, hint in getattr(function, "__annotations__", {}).items()
        if hint is typing.Any and argument != "return"
    ]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_argument_is_any(name):
    hints = typing.get_type_hints(PUBLIC[name])
    assert hints.keys() == {*inspect.signature(PUBLIC[name]).parameters, "return"}
    assert typing.Any not in hints.values()


@pytest.mark.parametrize("function", [jfsm.stream, jfsm.generate_batches, jfsm.score, jfsm.smc, jfsm.prefill])
def test_each_option_is_in_the_signature_and_has_its_line_in_generate(function):
    described = {
        name for name in inspect.signature(jfsm.generate).parameters if f" {name}: " in jfsm.generate.__doc__
    }
    assert described == inspect.signature(jfsm.generate).parameters.keys()
    assert "chat_options" in inspect.signature(function).parameters
    with pytest.raises(
        TypeError, match=f"{function.__name__}\\(\\) got an unexpected keyword argument 'topk'"
    ):
        function(None, None, None, topk=1)
