"""lm-evaluation-harness on GPT-2, with its own `hf` back end and with ours. The tasks are made up here."""

import functools
import json
import pathlib
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import datasets
import lm_eval
import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from bench.timing import Comparison, compare, seconds
from jfsm.lm_eval import JfsmLM

MODEL, BATCH = "openai-community/gpt2", 8
NAMES = ["Anna", "Boris", "Chen", "Dara", "Emil", "Farah", "Gustavo", "Hana"]
THINGS = ["a red kite", "three old maps", "a lamp", "the last loaf of bread", "some apples", "a violin"]
TOWNS = ["Paris", "Lima", "Cairo", "Oslo", "New Delhi", "Buenos Aires"]


def run(rounds: int) -> Iterator[Comparison]:
    models = {
        "hf": HFLM(MODEL, device="cpu", dtype="float32", batch_size=BATCH),
        "jfsm": JfsmLM(MODEL, dtype="float32", batch_size=BATCH),
    }
    models["hf"].get_model_info = dict  # It would ask the Hub for a commit's hash, within the timing.
    models["hf"].model(torch.zeros((1, 8), dtype=torch.long))  # Its weights are read from disk at first use.
    manager, results = TaskManager(include_defaults=False), {}

    def evaluate(name: str, task: dict[str, Any]) -> None:
        results[name] = lm_eval.simple_evaluate(
            models[name], tasks=[dict(task)], task_manager=manager, bootstrap_iters=0
        )

    with tempfile.TemporaryDirectory() as folder:
        for title, task in tasks(pathlib.Path(folder)).items():
            sides = {name: functools.partial(evaluate, name, task) for name in models}
            first = [seconds(sides["jfsm"])]
            later = {name: functools.partial(seconds, side) for name, side in sides.items()}
            times = compare(title, "s", later, -(-rounds // 5), warm=False)  # A run takes many seconds.
            check(task["task"], results["hf"], results["jfsm"])
            yield Comparison(title, "s", times.samples | {"jfsm, first run": first})


def check(task: str, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Prints both sides' metrics, and raises if they or any request's result differ."""
    for metric, value in theirs["results"][task].items():
        if metric.endswith(",none") and "stderr" not in metric:
            print(f"{metric.removesuffix(',none')}: hf {value:.7g}, jfsm {ours['results'][task][metric]:.7g}")
            np.testing.assert_allclose(ours["results"][task][metric], value, rtol=1e-4)
    expected, found = (
        np.array([answer for sample in side["samples"][task] for answer in sample["filtered_resps"]])
        for side in (theirs, ours)
    )
    if found.dtype.kind == "U":
        print(f"{(found == expected).sum()} of {len(found)} texts are equal")
        np.testing.assert_array_equal(found, expected)
    else:  # Each is a log-probability, or that and whether the text is the greedy one.
        print(f"{len(found)} requests differ by at most {np.abs(found - expected).max():.2g}")
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-3)


def tasks(folder: pathlib.Path) -> dict[str, dict[str, Any]]:
    draw = random.Random(0)

    def story(people: int) -> tuple[str, list[tuple[str, str]]]:
        facts = [(name, draw.choice(THINGS)) for name in draw.sample(NAMES, people)]
        return " ".join(f"{name} bought {thing} in {draw.choice(TOWNS)}." for name, thing in facts), facts

    def question() -> dict[str, Any]:
        text, facts = story(draw.randint(1, 4))
        name, answer = draw.choice(facts)
        choices = draw.sample([answer, *draw.sample([x for x in THINGS if x != answer], 3)], 4)
        return {"text": f"{text}\nQ: What did {name} buy?\nA:", "answer": answer, "choices": choices}

    def task(name: str, docs: list[dict[str, Any]], metrics: list[str], **fields: Any) -> dict[str, Any]:
        path = folder / f"{name}.jsonl"
        path.write_text("\n".join(map(json.dumps, docs)))
        data = datasets.Dataset.from_json(str(path), cache_dir=str(folder))
        fields |= {"custom_dataset": lambda **_: {"test": data}, "test_split": "test"}
        return {"task": name, "metric_list": [{"metric": metric} for metric in metrics], **fields}

    shots = [question() for _ in range(3)]
    asked = {"doc_to_text": "text", "doc_to_target": "answer"}
    examples = {"num_fewshot": len(shots), "fewshot_config": {"sampler": "first_n", "samples": shots}}
    choices = {"output_type": "multiple_choice", "doc_to_choice": "choices", **asked}
    questions = [question() for _ in range(24)]
    texts = [{"text": "\n".join(story(4)[0] for _ in range(lines))} for lines in (36, 20, 8)]
    return {
        "24 questions of 4 choices, no examples": task("bare", questions, ["acc", "acc_norm"], **choices),
        "24 questions of 4 choices, 3 examples": task(
            "choices", questions, ["acc", "acc_norm"], **choices, **examples
        ),
        "Perplexity of 3 texts, in 4 windows": task(
            "rolling",
            texts,
            ["word_perplexity", "bits_per_byte"],
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
        "24 generated answers, 3 examples": task(
            "answers",
            questions,
            ["exact_match"],
            output_type="generate_until",
            generation_kwargs={"until": ["\n"], "max_gen_toks": 24, "do_sample": False},
            target_delimiter="",
            doc_to_text="text",
            doc_to_target=" {{answer}}",
            **examples,
        ),
    }
