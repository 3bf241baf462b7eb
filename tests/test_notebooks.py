"""Runs each notebook at a reduced size in a real kernel, and checks what it found."""

import pathlib
from typing import NamedTuple

import jax
import nbclient
import nbformat
import pytest

import jfsm
from jfsm.models.loading import random_model

NOTEBOOKS = pathlib.Path(__file__).parent.parent / "notebooks"
TINY_CHAT_MODEL = "tiny-chat-model"  # The test saves it: random weights, with SmolLM2's tokenizer.


class Case(NamedTuple):
    parameters: dict  # they replace the values in the cell that is tagged `parameters`
    claims: list[str]  # expressions that must hold after the last cell
    hub: bool = False
    optimise: bool = True  # False where compiling takes longer than running


CASES = {
    "quick_start": Case(
        {"MODEL": str(NOTEBOOKS.parent / "models" / "llama")},
        [
            "all(map(year.accepts, years.text + samples.text))",
            "colours.text[1] in (' green', ' black')",
            "same == jfsm.from_interegular(not_blue)",
            "not any('.' in text[:-1] for text in stopped.text)",
            "len(cities.parse(City)) == 2",
        ],
        optimise=False,
    ),
    "eval_loop": Case(
        {"PER_TASK": 1, "BATCH_SIZE": 2, "MAX_TOKENS": 14},
        [
            "well_formed['constrained'] == len(questions) == 4",
            "well_formed['free, exact match'] < len(questions)",
            "correct['free, answer extracted'].any()",
        ],
        hub=True,
    ),
    "agent": Case(
        {"TASKS": 2, "TURNS": 2},
        [
            "results['constrained'].valid.all()",
            "results['constrained'].valid.shape == results['free'].valid.shape == (2, 2)",
            "results['constrained'].right.any()",
        ],
        hub=True,
    ),
    "smc": Case(
        {"MODEL": str(NOTEBOOKS.parent / "models" / "llama"), "PARTICLES": 16},
        ["on_toy['smc'] < 0.03 < 0.4 < on_toy['masking']", "on_model['smc'] < on_model['masking']"],
        optimise=False,
    ),
    "grpo": Case(
        {"STEPS": 50, "MODEL": str(NOTEBOOKS.parent / "models" / "llama"), "ADAPTER_STEPS": 2},
        [
            "history['reward'][-10:].mean() > history['reward'][:10].mean() + 0.15",
            "history['matched'].min() == 1",
            "history['drift'].max() < 1e-4",
            "jax.tree.all(jax.tree.map(np.array_equal, reloaded, tuned))",
            "np.any(reloaded.layers[0].up.lora.up_proj.b[...])",
        ],
    ),
    "train_agent": Case(
        {"MODEL": TINY_CHAT_MODEL, "STEPS": 2, "QUESTIONS": 1, "GROUP": 4, "TURNS": 2},
        [
            "max(history['drift']) < 1e-4",
            "episodes.turn.max() == 1",
            "'«[' in text",
            "any(np.any(layer.up.lora.up_proj.b[...]) for layer in nnx.merge(graph, adapter, frozen).layers)",
        ],
        hub=True,
        optimise=False,
    ),
}


def read(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    return notebook


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.hub] if case.hub else []) for name, case in CASES.items()]
)
def test_a_notebook_runs_and_its_claims_hold(name, tmp_path, request):
    notebook, case = read(name), CASES[name]
    if TINY_CHAT_MODEL in case.parameters.values():
        vocabulary = request.getfixturevalue("smollm").vocabulary
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        fields = {"model_type": "llama", "vocab_size": len(vocabulary), **sizes}
        jfsm.save(random_model(fields, vocabulary, jax.random.key(0)), tmp_path / TINY_CHAT_MODEL)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    for parameter, value in case.parameters.items():
        cell.source += f"\nassert {parameter!r} in globals()\n{parameter} = {value!r}"
    if not case.optimise:
        cell.source += "\nimport jax\njax.config.update('jax_disable_most_optimizations', True)"
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {claim}") for claim in case.claims]
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)


@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")))
def test_a_notebook_has_a_case_and_is_saved_with_the_outputs_of_a_clean_run(name):
    assert name in CASES
    cells = [cell for cell in read(name).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
