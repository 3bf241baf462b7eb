import json

import numpy as np
import pytest

from jfsm._errors import UnsupportedError
from jfsm.models import load

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
)
def test_logits_and_greedy_text_are_those_of_transformers(references, name):
    cases = json.loads((references / "pretrained" / f"{name.split('/')[1]}.json").read_text())
    model = load(name, dtype="float32")
    prompts = [model.tokenizer.encode(case["prompt"]) for case in cases]
    assert prompts == [case["tokens"] for case in cases]

    tokens = np.array([[-1] * (12 - len(prompt)) + prompt for prompt in prompts])
    logits, cache = model.prefill(tokens, tokens >= 0, 28)
    for row, case in zip(np.asarray(logits), cases, strict=True):
        # Pythia's logits pass 1,000. Its small ones are sums of terms as large, and are rounded as much.
        rounding = 3e-4 + 3e-6 * np.abs(case["logits"]).max()
        np.testing.assert_allclose(row[case["columns"]], case["logits"], atol=rounding)

    greedy = []
    for _ in range(16):
        greedy.append(np.asarray(logits).argmax(-1))
        logits, cache = model.step(greedy[-1], cache)
    for row, case in zip(np.transpose(greedy).tolist(), cases, strict=True):
        assert row == case["greedy_tokens"]
        assert b"".join(model.vocabulary.tokens[token] for token in row).decode() == case["greedy_text"]


def test_an_unknown_architecture_costs_only_its_config(monkeypatch):
    import huggingface_hub

    download, asked = huggingface_hub.hf_hub_download, []

    def spy(name, filename, **options):
        asked.append(filename)
        return download(name, filename, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", spy)
    with pytest.raises(UnsupportedError, match="'t5'"):
        load("google-t5/t5-small")
    assert asked == ["config.json"]
