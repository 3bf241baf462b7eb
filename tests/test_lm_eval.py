"""The back end for lm-evaluation-harness, against GPT-2 written out in NumPy."""

import copy
import doctest
import importlib
import json
import pathlib
import re
import sys
import types

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import jfsm
from jfsm._harness import likelihoods
from jfsm._harness.prefixes import by_prefix

FOLDER = pathlib.Path(__file__).parents[1] / "models" / "gpt2"
WEIGHTS = {
    name.removeprefix("transformer."): value.astype(np.float64)
    for name, value in safetensors.numpy.load_file(FOLDER / "model.safetensors").items()
}
TOKENIZER = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
END, LENGTH = 256, 128
SHOTS = "Q: 1+1? A: two. Q: 2+2? A: four. Q: 3+3? A: six. "


def encode(text):
    return TOKENIZER.encode(text).ids


def logprobs(ids):
    def affine(x, name):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def log_softmax(x):
        return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)

    x = WEIGHTS["wte.weight"][ids] + WEIGHTS["wpe.weight"][: len(ids)]
    for h in ("h.0", "h.1"):
        q, k, v = affine(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").reshape(-1, 3, 2, 8).transpose(1, 2, 0, 3)
        seen = np.exp(log_softmax(np.where(np.tri(len(ids)), q @ k.swapaxes(1, 2) / 8**0.5, -np.inf))) @ v
        x = x + affine(seen.swapaxes(0, 1).reshape(-1, 16), f"{h}.attn.c_proj")
        y = affine(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        y = y / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3)))
        x = x + affine(y, f"{h}.mlp.c_proj")
    return log_softmax(norm(x, "ln_f") @ WEIGHTS["wte.weight"].T)


def likelihood(ids, count):
    """Of the last `count` ids, after as many others as fit."""
    rows = logprobs(ids[:-1][-LENGTH:])[-count:]
    total = rows[np.arange(count), ids[-count:]].sum()
    return pytest.approx(total, abs=2e-3), rows.argmax(1).tolist() == ids[-count:]


def of_texts(context, continuation):
    ids = [END] * (not context) + encode(context + continuation)
    return likelihood(ids, len(ids) - max(1, len(encode(context.rstrip()))))


def greedy(prompt, count, until=(), allowed=range(END + 1)):
    ids, new = encode(prompt)[count - LENGTH :] or [END], []
    while len(new) < count and END not in new:
        new.append(max(allowed, key=logprobs(ids + new)[-1].__getitem__))
    text = TOKENIZER.decode(new)
    return text[: min((text.index(stop) for stop in until if stop in text), default=None)]


def requests(*arguments):
    return [types.SimpleNamespace(args=each, doc={"row": row}) for row, each in enumerate(arguments)]


@pytest.fixture(scope="module")
def params():
    return jfsm.load(FOLDER)


@pytest.fixture
def JfsmLM():
    pytest.importorskip("lm_eval", reason="It needs the `lm-eval` extra.")
    return importlib.import_module("jfsm.lm_eval").JfsmLM


@pytest.fixture
def model(params, JfsmLM):
    model = JfsmLM(params, batch_size=4)
    model.kept = {}
    model.set_cache_hook(
        types.SimpleNamespace(add_partial=lambda kind, args, got: model.kept.update({(kind, args[0]): got}))
    )
    return model


def test_likelihoods(model):
    best = next(
        (text, rest) for text in map(str, range(99)) if re.fullmatch("[!-~]{2}", rest := greedy(text, 2))
    )
    pairs = [
        (f"{SHOTS}Q: {n}? A:", choice) for n in range(7, 13) for choice in (" a", " b", " seventy-seven")
    ]
    pairs += [("", "No context"), ("A space ", "moves"), ("x", "y"), ("x", "y"), ("é", "ü"), best]
    pairs += [(best[0], best[1][0] + "\x01"), (SHOTS * 4, " is cut"), ("x", "long" * 32)]
    found = model.loglikelihood(requests(*pairs))
    assert found == [of_texts(*pair) for pair in pairs]
    assert {is_greedy for _, is_greedy in found} == {True, False}
    assert model.kept["loglikelihood", "é"] == found[pairs.index(("é", "ü"))]


def test_a_prefix_a_context_and_choices_of_one_token_are_each_read_once(params, monkeypatch):
    counted, read = [], likelihoods._read
    monkeypatch.setattr(likelihoods, "_read", lambda *args: counted.append(args[-1].sum()) or read(*args))
    pairs = [(f"{shots}{n}? A:", f" {x}") for n in range(6) for shots in (SHOTS, SHOTS[::-1]) for x in "abc"]
    pairs += [("Pick:", choice) for choice in ("one", "two", "or three")] + [("x", "long" * 32)]
    found = sorted(
        likelihoods.likelihoods(params, [tuple(tuple(encode(x)) for x in pair) for pair in pairs], 4)
    )
    assert found == [(index, *of_texts(*pair)) for index, pair in enumerate(pairs)]
    assert sum(counted) == 2 * len(SHOTS) + 12 * len("0? A: ") + len("Pick:on:tw:or thre") + 128


def test_likelihoods_need_cursors(params):
    bare = types.SimpleNamespace(vocabulary=params.vocabulary, prefill=lambda: None, step=lambda: None)
    with pytest.raises(jfsm.UnsupportedError, match="`extend`"):
        next(likelihoods.likelihoods(bare, [((1,), (2,))], 4))


def test_groups_split_off_only_with_enough_prompts_and_tokens():
    chat, one, other = (9,) * 20, (1,) * 16, (2,) * 16
    prompts = [(*chat, *one, 3), (*chat, *other), (*chat, *one, 4, 4), (*chat, 5), (*chat, 5)]
    assert dict(by_prefix(prompts, 2)) == {chat + one: [2, 0], chat: [1, 3, 4]}
    assert list(by_prefix(prompts, 3)) == [(chat, [2, 0, 1, 3, 4])]


def test_rolling_likelihoods(model):
    texts = [SHOTS * 6, "", "x" * LENGTH, "short"]

    def total(text):
        ids, count = [END, *encode(text)], len(encode(text))
        ends = [(min(first + LENGTH, count), first) for first in range(0, count, LENGTH)]
        return sum(likelihood(ids[: end + 1], end - first)[0].expected for end, first in ends)

    found = model.loglikelihood_rolling(requests(*zip(texts)))
    assert found == pytest.approx(list(map(total, texts)), abs=5e-3)
    assert model.kept == {("loglikelihood_rolling", text): x for text, x in zip(texts, found, strict=True)}


def test_generation(model):
    prompts = ["", "7", SHOTS * 4, "Q: 5+5? A:", "abc", "Hello"]
    stop = next(x for prompt in prompts for x in greedy(prompt, 12)[1:] if x.isascii())
    first = {"until": [stop, ""], "max_gen_toks": 12, "do_sample": False, "num_beams": 1, "top_p": 0.5}
    second = {"until": "Q", "max_new_tokens": 12}
    found = model.generate_until(requests(*((x, each) for x in prompts for each in (first, second))))
    assert found == [greedy(prompt, 12, [each]) for prompt in prompts for each in (stop, "Q")]
    assert found[::2] != [greedy(prompt, 12) for prompt in prompts]
    assert model.kept["generate_until", "abc"] == found[9]


def test_a_constraint_for_each_request_and_sampling(params, JfsmLM):
    def run(model, **settings):
        return model.generate_until(
            requests(*[("A:", {"max_gen_toks": 6, "temperature": 9, **settings})] * 3)
        )

    def made(seed):
        return JfsmLM(params, constraint=lambda request: each[request.doc["row"]], seed=seed)

    each = [jfsm.regex("[0-9]{6}"), jfsm.regex("[0-9]{6}"), None]
    model = made(1)
    found = run(model, top_k=0)
    assert all(re.fullmatch("[0-9]{6}", text) for text in found[:2])
    assert found[0] != found[1]
    assert run(model) != found == run(made(1)) != run(made(2))
    digits = greedy("A:", 6, allowed=encode("0123456789"))
    assert run(model, do_sample=True, temperature=0) == [digits, digits, greedy("A:", 6)]


def test_the_example_runs(params, JfsmLM):
    names, runner = {"params": params, "jfsm": jfsm, "JfsmLM": JfsmLM}, doctest.DocTestRunner()
    assert runner.run(doctest.DocTestParser().get_doctest(JfsmLM.__doc__, names, "JfsmLM", "", 0)) == (0, 4)


def test_the_harness_runs_a_task_by_the_name_of_the_back_end(tmp_path, JfsmLM):
    import datasets
    import lm_eval.tasks

    docs = [
        {"text": f"{SHOTS * 2}{n}", "choices": ["yes", "no", "not sure"], "label": n % 3} for n in range(4)
    ]
    (tmp_path / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    data = datasets.Dataset.from_json(str(tmp_path / "docs.jsonl"), cache_dir=str(tmp_path))
    task = {"task": "local", "custom_dataset": lambda **_: {"test": data}, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    results = lm_eval.simple_evaluate(
        "jfsm", f"pretrained={FOLDER},dtype=float32", [task], batch_size="4", task_manager=manager
    )
    expected = [[of_texts(doc["text"], f" {choice}") for choice in doc["choices"]] for doc in docs]
    assert [sample["filtered_resps"] for sample in results["samples"]["local"]] == expected
    assert "hf" in lm_eval.api.registry.model_registry


def test_chats_and_start_tokens(params, JfsmLM):
    model, chat = JfsmLM(params, chat_options={"mark": "!"}), [{"role": "user", "content": "Hi"}]
    with pytest.raises(jfsm.Error, match="no chat template"):
        model.apply_chat_template(chat)
    tokenizer = model.tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.chat_template = "{{bos_token}}{{messages[0].content}}{{mark}}{{'>' if add_generation_prompt}}"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", END)]
    )
    assert (
        model.tok_encode(model.apply_chat_template(chat))
        == model.tok_encode("Hi!>")
        == [END, *encode("Hi!>")]
    )
    assert model.apply_chat_template(chat, add_generation_prompt=False) == "<|endoftext|>Hi"
    plain = JfsmLM(params, add_bos_token=False)
    plain.tokenizer = tokenizer
    assert plain.tok_encode("Hi") == encode("Hi")
    assert JfsmLM(params).tokenizer_name == plain.tokenizer_name != model.tokenizer_name


def test_no_requests(model):
    assert model.loglikelihood([]) == model.loglikelihood_rolling([]) == model.generate_until([]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"peft": "x"}, "no argument `peft`"),
        ({"dtype": "float32"}, "loaded already"),
        ({"batch_size": "many"}, "`batch_size` must be"),
        ({"max_length": 129}, "context_length of 128"),
        ({"constraint": "[0-9]"}, "regex"),
        ({"constraint": int}, "JfsmLM: "),
        ({"chat_options": "x"}, "must be a dict"),
    ],
)
def test_bad_arguments(params, JfsmLM, arguments, message):
    with pytest.raises(jfsm.Error, match=message):
        JfsmLM(params, **arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4, "typical_p": 0.9}, "`num_beams`=4, `typical_p`=0.9"),
        ({"max_length": 9}, "`max_length`=9"),
        ({}, "max_gen_toks=256 leaves no room"),
        ({"max_gen_toks": "all"}, "must be numbers"),
        ({"until": [1]}, "`until` must be"),
        ({"max_gen_toks": 4, "repetition_penalty": -1}, "penalty"),
        ("until", "must be a dict"),
    ],
)
def test_bad_generation_arguments_are_refused_before_any_request_runs(model, settings, message):
    with pytest.raises(jfsm.Error, match=message):
        model.generate_until(requests(("a", {"max_gen_toks": 4}), ("a", settings)))
    assert not model.kept


@pytest.mark.parametrize(("continuation", "message"), [("", "adds no token"), ("x" * 129, "max_length=128")])
def test_bad_continuations(model, continuation, message):
    with pytest.raises(jfsm.Error, match=message):
        model.loglikelihood(requests(("a", continuation)))


def test_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "jfsm.lm_eval", raising=False)
    with pytest.raises(ImportError, match=r"jfsm\[lm-eval\]"):
        importlib.import_module("jfsm.lm_eval")
