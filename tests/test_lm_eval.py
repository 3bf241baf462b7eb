"""The back end for lm-evaluation-harness, against GPT-2 written out in NumPy."""

import doctest
import importlib
import json
import pathlib
import re
import runpy
import sys
import types

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import transformers

import jfsm
from jfsm._harness import likelihoods
from jfsm._harness.answers import model_digest
from jfsm._harness.prefixes import by_prefix
from jfsm.decode.engine import reading
from tests.decode.toys import Wrapped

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
    return JfsmLM(params, batch_size=4)


@pytest.fixture
def cached(tmp_path, JfsmLM):
    """Wraps a model as `use_cache` does, always around the same file."""
    import lm_eval.api.model

    opened = []

    def wrap(model):
        opened.append(lm_eval.api.model.CachingLM(model, str(tmp_path / "cache.db")))
        return opened[-1]

    yield wrap
    for each in opened:
        each.dbdict.close()


def new_tokenizer(**options):
    backend = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|endoftext|>", eos_token="<|endoftext|>", **options
    )


def recite(logits, tokens):
    return jax.numpy.broadcast_to(logits[: tokens.shape[1]], (*tokens.shape, logits.shape[1]))


def reciting(text, tokenizer=None):
    """A model that goes on with `text` from where its prompt ends. "7" is always its second choice."""
    tokenizer = tokenizer or new_tokenizer()
    ids = (tokenizer.encode(text)[1:] + [END] * 64)[:64]
    one_hot = np.eye(END + 2, dtype=np.float32)
    return jfsm.bind(recite, 9 * one_hot[ids] + one_hot[encode("7")], tokenizer)


def answer(model, prompt="Q:", **settings):
    return model.generate_until(requests((prompt, {"max_gen_toks": 24, **settings})))[0]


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


def test_a_prefix_a_context_and_choices_of_one_token_are_each_read_once(params, monkeypatch):
    def counting(read):
        return lambda *args, **static: counted.append(args[-1].sum()) or read(*args, **static)

    counted = []
    monkeypatch.setattr(likelihoods, "_read", counting(likelihoods._read))
    monkeypatch.setattr(reading, "_extend", counting(reading._extend))
    pairs = [(f"{shots}{n}? A:", f" {x}") for n in range(6) for shots in (SHOTS, SHOTS[::-1]) for x in "abc"]
    pairs += [("Pick:", choice) for choice in ("one", "two", "or three")] + [("x", "long" * 32)]
    found = sorted(
        likelihoods.likelihoods(params, [tuple(tuple(encode(x)) for x in pair) for pair in pairs], 4)
    )
    assert found == [(index, *of_texts(*pair)) for index, pair in enumerate(pairs)]
    assert sum(counted) == 2 * len(SHOTS) + 12 * len("0? A: ") + len("Pick:on:tw:or thre") + 128


def test_likelihoods_need_cursors(params):
    bare = Wrapped(params)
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


def test_generation(model):
    prompts = ["", "7", SHOTS * 4 + "Q:", "Q: 5+5? A:", "abc", "Hello"]
    stop = next(x for prompt in prompts for x in greedy(prompt, 12)[1:] if x.isascii())
    first = {"until": [stop, ""], "max_gen_toks": 12, "do_sample": False, "num_beams": 1, "top_p": 0.5}
    second = {"until": "Q", "max_new_tokens": 12}
    found = model.generate_until(requests(*((x, each) for x in prompts for each in (first, second))))
    assert found == [greedy(prompt, 12, [each]) for prompt in prompts for each in (stop, "Q")]
    assert found[::2] != [greedy(prompt, 12) for prompt in prompts]


@pytest.mark.slow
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

    def with_the_harness_seed(seed):
        np.random.seed(seed)  # as `simple_evaluate` does
        return run(made(None))

    assert with_the_harness_seed(1) == with_the_harness_seed(1) != with_the_harness_seed(2)


@pytest.mark.parametrize(
    ("output", "marker", "expected"),
    [
        ("a\n\nb</think>42", None, "a"),
        ("a\n\nb</think>42", "</think>", "42"),
        ("a</think>\n\n42\n\nQ:", "</think>", "42"),
        ("42\n\nQ:", "</think>", "42"),
        ("a<done>\n\nb<done> 42\n\nQ:", "<done>", "42"),
        ("a\n\nb<done>42", END + 1, "42"),
        ("a\n\nb<done>42", str(END + 1), "42"),
    ],
)
def test_the_answer_follows_the_thinking(JfsmLM, output, marker, expected):
    tokenizer = new_tokenizer()
    tokenizer.add_tokens(["<done>"], special_tokens=True)
    model = JfsmLM(reciting(f"Q:{output}", tokenizer), think_end_token=marker)
    assert answer(model, until=["\n\n"]) == expected


def test_a_constraint_applies_after_the_thinking(JfsmLM):
    model = JfsmLM(
        reciting("Q:a\n\nb</think>4x"), think_end_token="</think>", constraint=jfsm.regex("[0-9]{2}")
    )
    assert answer(model, until=["\n\n"]) == "47"


@pytest.mark.parametrize(
    ("constraint", "output", "expected"),
    [
        (jfsm.regex(r"[0-9]+([.][0-9]+)?"), "3.14", "3.14"),
        (jfsm.choice(["St", "St. Louis"]), "St. Louis", "St. Louis"),
        (jfsm.regex(r"\[\n[0-9]\n\]\n?"), "[\n1\n]\n", "[\n1\n]"),
        (jfsm.regex("[a-z.\n]+"), "yes.\nno", "yes"),
    ],
)
def test_a_stop_string_cuts_constrained_text_only_where_it_completes_a_match(
    JfsmLM, constraint, output, expected
):
    assert answer(JfsmLM(reciting(f"Q:{output}"), constraint=constraint), until=["\n", "."]) == expected


def test_a_healed_answer_follows_the_prompt_and_has_its_whole_budget(JfsmLM):
    tokenizer = new_tokenizer()
    tokenizer.add_tokens([" 4"])
    joined, apart = reciting("Q: 42", tokenizer), reciting("Q: 123", tokenizer)
    assert answer(JfsmLM(joined), "Q: ", max_gen_toks=2) == "42"
    assert answer(JfsmLM(joined, heal=False), "Q: ", max_gen_toks=2) == "2"
    assert answer(JfsmLM(apart), "Q: ", max_gen_toks=2) == "12"
    assert answer(JfsmLM(joined, constraint=jfsm.regex("4[0-9]")), "Q: ") == "42"


def test_each_model_and_setting_has_its_own_cached_texts(JfsmLM, cached, monkeypatch):
    def run(text="Q:a</think>1", **arguments):
        return answer(cached(JfsmLM(reciting(text), **arguments)))

    def each():
        texts = [run(), run("Q:b"), run(think_end_token="</think>")]
        return texts + [run(constraint=jfsm.regex(pattern)) for pattern in ("[0-9]", "[a-z]")]

    def by_document():
        model = JfsmLM(
            reciting("Q:a</think>1"), constraint=lambda x: jfsm.regex(["[a-z]", "[0-9]"][x.doc["row"]])
        )
        return cached(model).generate_until(requests(*[("Q:", {"max_gen_toks": 24})] * 2))

    assert each() == ["a</think>1", "b", "1", "7", "a"]
    monkeypatch.setattr("jfsm.lm_eval.generate_batches", None)  # The rest must come from the file.
    assert each() == ["a</think>1", "b", "1", "7", "a"]
    assert by_document() == ["a", "7"]


def test_weights_that_change_in_place_get_new_answers(JfsmLM, cached):
    params = reciting("Q:a")
    model = cached(JfsmLM(params))
    assert answer(model) == "a"
    params.weights[:] = reciting("Q:b").weights
    assert answer(model) == "b"


def test_samples_are_not_cached(JfsmLM, cached):
    model = cached(JfsmLM(reciting("Q:"), seed=0))
    assert answer(model, temperature=9) != answer(model, temperature=9)


def test_cached_likelihoods(params, JfsmLM, cached, monkeypatch):
    def run(**arguments):
        return cached(JfsmLM(params, batch_size=4, **arguments)).loglikelihood(requests((SHOTS, "x")))

    expected = [[of_texts(SHOTS, "x")], [likelihood(encode(f"{SHOTS}x")[-41:], 2)]]
    assert expected[0][0][0] != expected[1][0][0].expected
    assert [run(), run(max_length=40)] == expected
    monkeypatch.setattr(likelihoods, "_read", None)  # The rest must come from the file.
    assert [run(), run(max_length=40)] == expected


def test_a_models_digest_covers_its_function_but_not_its_address():
    def of(apply_fn):
        weights = np.eye(3), jax.random.key(0)
        return model_digest(jfsm.bind(apply_fn, weights, jfsm.Vocabulary([b"a", b"b", None], 2)))

    functions = [
        lambda w, tokens: w[0][tokens],
        lambda w, tokens: w[0][tokens],
        lambda w, tokens: -w[0][tokens],
    ]
    first, same, other = map(of, functions)
    assert first == same != other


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


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("flags", "config", "expected"),
    [
        ("--model jfsm", "", ("auto", jax.default_backend())),
        ("--model jfsm --batch_size 1 --device tpu", "batch_size: 3", ("1", "tpu")),
        ("", "model: jfsm\nbatch_size: 3", (3, jax.default_backend())),
        ("--model hf", "", (1, "cuda:0")),
    ],
)
def test_the_commands_defaults(JfsmLM, monkeypatch, tmp_path, flags, config, expected):
    import lm_eval
    from lm_eval.config.evaluate_config import EvaluatorConfig

    given = {}
    (tmp_path / "run.yaml").write_text(f"tasks: [a]\n{config}")
    monkeypatch.setattr(sys, "argv", ["jfsm", "--config", str(tmp_path / "run.yaml"), *flags.split()])
    monkeypatch.setattr(lm_eval, "simple_evaluate", given.update)
    monkeypatch.setattr(EvaluatorConfig, "process_tasks", lambda *_: None)
    monkeypatch.setattr("lm_eval.utils.setup_logging", lambda: None)
    monkeypatch.setattr("lm_eval.api.registry.register_model", lambda name: lambda model: model)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # The command sets it.
    runpy.run_module("jfsm.lm_eval", run_name="__main__")
    assert (given["batch_size"], given["device"]) == expected


def test_chats_and_start_tokens(params, JfsmLM):
    chat = [{"role": "user", "content": "Hi"}]
    with pytest.raises(jfsm.Error, match="no chat template"):
        JfsmLM(params).apply_chat_template(chat)
    template = "{{bos_token}}{{messages[0].content}}{{mark}}{{'>' if add_generation_prompt}}"
    tokenizer = new_tokenizer(chat_template=template)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", END)]
    )
    params = reciting("", tokenizer)
    model, plain = JfsmLM(params, chat_options={"mark": "!"}), JfsmLM(params, add_bos_token=False)
    assert (
        model.tok_encode(model.apply_chat_template(chat))
        == model.tok_encode("Hi!>")
        == [END, *encode("Hi!>")]
    )
    assert model.apply_chat_template(chat, add_generation_prompt=False) == "<|endoftext|>Hi"
    assert plain.tok_encode("Hi") == encode("Hi")
    assert JfsmLM(params).tokenizer_name == plain.tokenizer_name != model.tokenizer_name


@pytest.mark.parametrize("start", ["", "{{bos_token}}"])
def test_a_control_tokens_name_in_a_message_stays_text(JfsmLM, start):
    tokenizer = new_tokenizer(chat_template=start + "{{messages[0].content}}{{eos_token}}")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", END)]
    )
    model, text = JfsmLM(reciting("", tokenizer)), "<|endoftext|> is a token"
    prompt = json.loads(json.dumps(model.apply_chat_template([{"role": "user", "content": text}])))
    spelled = [id_ for character in text for id_ in encode(character)]
    assert model._encode_pair(prompt, "A") == ([END, *spelled, END], encode("A"))
    assert model.apply_chat_template([{"role": "user", "content": "a <"}]).endswith("a <<|endoftext|>")


def test_a_template_with_no_system_role(JfsmLM, caplog):
    template = (
        "{% for m in messages %}{{m.content if m.role == 'user' else raise_exception(m.role)}}{% endfor %}"
    )
    model = JfsmLM(reciting("", new_tokenizer(chat_template=template)))
    system, user, tool = ({"role": role, "content": role[0]} for role in ("system", "user", "tool"))
    assert model.apply_chat_template([system, user]) == "u"
    assert "system prompt is left out" in caplog.text
    with pytest.raises(jfsm.Error, match="refused these messages: tool"):
        model.apply_chat_template([system, user, tool])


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
        ({"think_end_token": 999}, "`think_end_token` must be"),
        ({"heal": "no"}, "`heal` must be"),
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
def test_bad_generation_arguments_are_refused_before_any_request_runs(model, monkeypatch, settings, message):
    monkeypatch.setattr("jfsm.lm_eval.generate_batches", None)
    with pytest.raises(jfsm.Error, match=message):
        model.generate_until(requests(("a", {"max_gen_toks": 4}), ("a", settings)))


@pytest.mark.parametrize(("continuation", "message"), [("", "adds no token"), ("x" * 129, "max_length=128")])
def test_bad_continuations(model, continuation, message):
    with pytest.raises(jfsm.Error, match=message):
        model.loglikelihood(requests(("a", continuation)))


def test_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    monkeypatch.delitem(sys.modules, "jfsm.lm_eval", raising=False)
    with pytest.raises(ImportError, match=r"jfsm\[lm-eval\]"):
        importlib.import_module("jfsm.lm_eval")
