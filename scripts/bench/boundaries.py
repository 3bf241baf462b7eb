"""What healing wins on few-shot questions, what it costs, and what a long list of stop strings costs."""

import functools
import random
import tracemalloc
from collections.abc import Iterator
from string import ascii_lowercase
from typing import Any

import jax

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, seconds, timer
from jfsm.matchers import stop_matchers

_PAIRS = """
    France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Germany:Berlin Russia:Moscow China:Beijing Greece:Athens
    Portugal:Lisbon Austria:Vienna Poland:Warsaw Hungary:Budapest Norway:Oslo Sweden:Stockholm Cuba:Havana
    Finland:Helsinki Denmark:Copenhagen Ireland:Dublin Belgium:Brussels Canada:Ottawa Australia:Canberra
    Kenya:Nairobi Iran:Tehran Iraq:Baghdad Thailand:Bangkok Vietnam:Hanoi Indonesia:Jakarta Turkey:Ankara
    Pakistan:Islamabad Afghanistan:Kabul Syria:Damascus Lebanon:Beirut Chile:Santiago Venezuela:Caracas
    Romania:Bucharest Bulgaria:Sofia Serbia:Belgrade Croatia:Zagreb Iceland:Reykjavik Nepal:Kathmandu
    Ghana:Accra Senegal:Dakar Uganda:Kampala Jordan:Amman Bangladesh:Dhaka Ecuador:Quito Latvia:Riga
    Morocco:Rabat
"""
CAPITALS = dict(pair.split(":") for pair in _PAIRS.split())
SHOTS = "The capital of Egypt is Cairo.\nThe capital of Peru is Lima.\n"


def _right(params: Any, ending: str, pattern: str, is_traced: bool = False, **options: Any) -> list[float]:
    prompts = [f"{SHOTS}The capital of {country}{ending}" for country in CAPITALS]
    generate, fsm = (
        functools.partial(jfsm.generate, max_tokens=8, **options),
        jfsm.compile(jfsm.regex(pattern), params),
    )
    if is_traced:
        generate, prompts = (
            jax.jit(generate),
            dict(params.tokenizer(prompts, padding=True, return_tensors="np")),
        )
    texts = generate(params, fsm, prompts).text
    return [sum(text.strip(" .") == city for text, city in zip(texts, CAPITALS.values(), strict=True))]


def run(rounds: int) -> Iterator[Comparison]:
    for name, params in {"SmolLM2": subjects.smollm(), "GPT-2": jfsm.load("openai-community/gpt2")}.items():
        params.tokenizer.pad_token = params.tokenizer.eos_token
        right = functools.partial(_right, params)
        sides = {
            "no trailing space": right(" is", r" [A-Z][a-z]+\."),
            "a trailing space": right(" is ", r"[A-Z][a-z]+\."),
            "a trailing space, under jit": right(" is ", r"[A-Z][a-z]+\.", is_traced=True),
            "a trailing space, not healed": right(" is ", r"[A-Z][a-z]+\.", heal=False),
            "a marker": right("", r" [A-Z][a-z]+\.", think_until=" is", think_tokens=0),
            "a marker with a trailing space": right("", r"[A-Z][a-z]+\.", think_until=" is ", think_tokens=0),
        }
        yield Comparison(f"Right answers to {len(CAPITALS)} questions, {name}", "", sides)

    # The model is tiny, so that its own time does not hide the rest.
    params = subjects.random_params(
        {**subjects.TINY, "hidden_size": 16, "intermediate_size": 16}, subjects.smollm().vocabulary
    )
    call = functools.partial(jfsm.generate, params, jfsm.regex("[A-Z][a-z]{9,}"), max_tokens=4)
    sides = {
        "not healed": timer(functools.partial(call, "It is:")),
        "healed after a colon": timer(functools.partial(call, "It is:", heal=True)),
        "healed after a space": timer(functools.partial(call, "It is ")),
    }
    yield compare("A warm call of 4 tokens", "ms", sides, 20 * rounds)

    def build(seed: int) -> Any:
        rng = random.Random(seed)
        stops = tuple("".join(rng.choices(ascii_lowercase + " ", k=12)).encode() for _ in range(1000))
        return stop_matchers(stops, True, subjects.tekken())

    subjects.tekken()
    times = [seconds(functools.partial(build, seed)) for seed in range(rounds)]
    yield Comparison("1,000 stop strings on 131,072 tokens", "s", {"jfsm": times})
    tracemalloc.start()
    build(rounds)
    yield Comparison(
        "Their peak memory on the host", "MB", {"jfsm": [tracemalloc.get_traced_memory()[1] / 1e6]}
    )
    tracemalloc.stop()
