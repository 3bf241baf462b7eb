"""Results of the first release, which every later one must repeat.

`pinned.json` was written by running this file, with that release of jfsm first on the path. To pin a new
call, run `python -m tests.test_pinned`: it adds the calls that are missing, and changes no other.
"""

import dataclasses
import functools
import json
import pathlib

import jax
import numpy as np
import pytest

import jfsm
from tests.decode.toys import TEXT, Wrapped, random_bound, vocabulary_of

PINNED = pathlib.Path(__file__).with_name("pinned.json")
MODELS = pathlib.Path(__file__).parents[1] / "models"
FAMILIES = ["gemma2", "gemma3-text", "gpt2", "llama", "mistral", "qwen2", "qwen3"]

TOY = random_bound(vocabulary_of("a", "b", "c", "ab", "bc", " ", "1", "2", "12", ":", ": ", None, eos=2))
IDS = [[0, 1, 2], [3], [5, 6], [9, 4, 0]]
TEXTS = ["Once upon a time", "a", "The year 1969"]
WORDS, NUMBER = jfsm.regex("[abc]+( [abc]+){2}"), jfsm.regex("[12]{3,5}")
EACH = [WORDS, None, NUMBER, jfsm.choice(["abc", "ab: 12"])]
NAME = jfsm.regex("[a-z]{3,9}[0-9]+")
KEY = jax.random.key(7)
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}

load = functools.cache(lambda family: jfsm.load(MODELS / family))


def toy(fsm, function=jfsm.generate, **options):
    return lambda: function(TOY, fsm, IDS, max_tokens=10, **options)


def scored(params, fsm, prompts, **options):
    out = jfsm.generate(params, fsm, prompts, key=KEY, max_tokens=10, num_samples=2, **options)
    return out, jfsm.score(params, fsm, prompts, out, **options)


def traced():
    ids, mask = np.array([[0, 1, 2], [3, 99, 99], [99, 5, 6]]), np.array([[1, 1, 1], [1, 0, 0], [0, 1, 1]])
    tables = [jfsm.compile(WORDS, TOY), None, jfsm.compile(NUMBER, TOY)]

    @jax.jit
    def run(tables, ids, mask, keys, temperature):
        options = {"key": keys, "temperature": temperature, "close_in_budget": True}
        return jfsm.generate(TOY, tables, ids, prompt_mask=mask, max_tokens=6, **options)

    return run(tables, ids, mask, jax.random.split(KEY, 3), 0.9)


def streamed():
    pieces = jfsm.stream(TOY, EACH, IDS, key=KEY, max_tokens=10, stop_at="c ", include_stop=False)
    return list(pieces), pieces.generation


def catalogue():
    items = jfsm.from_token_sequences([[0, 1], [0, 1, 2], [3, 2], [6, 7, 8], [11, 0], []], TOY)
    return jfsm.beam_search(TOY, items, IDS, num_beams=4, max_tokens=4), toy(items, key=KEY)()


def fingerprints():
    constraints = [WORDS, NUMBER | NAME, ~NUMBER, EACH[3], jfsm.regex("[α-ω]+é"), jfsm.json_schema(SCHEMA)]
    return [each.fingerprint for each in [*constraints, jfsm.json_schema(list[str])]]


CALLS = {
    "free": toy(None),
    "greedy": toy(WORDS),
    "temperature": toy(WORDS, key=KEY, temperature=1.7),
    "temperature 0": toy(WORDS, key=KEY, temperature=0),
    "top_k": toy(WORDS, key=KEY, top_k=2),
    "top_p": toy(WORDS, key=KEY, top_p=0.7),
    "min_p": toy(None, key=KEY, min_p=0.3),
    "all filters": toy(WORDS, key=jax.random.split(KEY, 4), temperature=2, top_k=4, top_p=0.9, min_p=0.1),
    "stops": toy(WORDS, key=KEY, temperature=3, stop_at=["b ", "ca"], include_stop=False),
    "free with stops": toy(None, key=KEY, temperature=3, stop_at=["b", "2:"]),
    "thinking": toy(NUMBER, key=KEY, temperature=3, think_until=": ", think_tokens=4, stop_at="21"),
    "thinking in budget": toy(WORDS, key=KEY, think_until=11, close_in_budget=True),
    "thinking, then free": toy(None, key=KEY, think_until="ac", think_tokens=2),
    "budget": toy(jfsm.regex("[abc ]+:[12]"), close_in_budget=True),
    "a constraint for each row": toy(EACH, key=KEY, num_samples=3),
    "traced": traced,
    "stream": streamed,
    "batches": lambda: list(toy(EACH, jfsm.generate_batches, key=KEY, batch_size=3, progress=False)()),
    "beams": toy(EACH, jfsm.beam_search, num_beams=3, length_penalty=0.5),
    "beams with stops": toy(WORDS, jfsm.beam_search, num_beams=3, stop_at="c ", close_in_budget=True),
    "one beam": toy(None, jfsm.beam_search, num_beams=1),
    "catalogue": catalogue,
    "score": lambda: scored(TOY, EACH, IDS, temperature=0.8, stop_at="c ", close_in_budget=True),
    "score by steps": lambda: scored(Wrapped(load("gpt2")), NAME, TEXTS, think_until=":", think_tokens=3),
    "score strings": lambda: jfsm.score(random_bound(TEXT), NAME, TEXTS, ["abc1", "ab", "yes12"]),
    "rank": lambda: jfsm.rank_choices(load("llama"), ["yes", "no", "maybe so"], TEXTS),
    "model, greedy": lambda: jfsm.generate(load("llama-untied"), NAME, TEXTS, max_tokens=12),
    "model, scored": lambda: scored(load("llama-untied"), NAME, TEXTS),
    "model, beams": lambda: jfsm.beam_search(load("mistral"), NAME, TEXTS, num_beams=2, max_tokens=12),
    **{
        family: lambda family=family: jfsm.generate(load(family), None, TEXTS, key=KEY, max_tokens=12)
        for family in FAMILIES
    },
    "fingerprints": fingerprints,
}
RELEASED = {
    jfsm.Generation: "text thinking tokens lengths finish_reason matched forced item logprobs model_logprobs",
    jfsm.Scores: "logprobs model_logprobs allowed_mass lengths",
    jfsm.Ranking: "logprobs probs best",
}


def plain(result):
    if dataclasses.is_dataclass(result):
        names = RELEASED[type(result)].split() + ["scores"] * (getattr(result, "scores", None) is not None)
        return {name: plain(getattr(result, name)) for name in names}
    if isinstance(result, list | tuple):
        return [plain(each) for each in result]
    if isinstance(result, jax.Array):
        return plain(result.tolist())
    return round(result, 5) if isinstance(result, float) else result


def assert_same(found, pinned, where):
    if isinstance(pinned, dict):
        assert list(found) == list(pinned), where
        for name in pinned:
            assert_same(found[name], pinned[name], f"{where}.{name}")
    elif isinstance(pinned, list):
        assert len(found) == len(pinned), where
        for index, each in enumerate(pinned):
            assert_same(found[index], each, f"{where}[{index}]")
    else:
        assert found == (pytest.approx(pinned, abs=2e-4) if isinstance(pinned, float) else pinned), where


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_it_gave_when_released(name):
    with jax.default_matmul_precision("highest"):
        assert_same(plain(CALLS[name]()), json.loads(PINNED.read_text())[name], name)


if __name__ == "__main__":
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    pinned |= {name: plain(call()) for name, call in CALLS.items() if name not in pinned}
    lines = (f"{json.dumps(name)}:{json.dumps(each, separators=(',', ':'))}" for name, each in pinned.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
