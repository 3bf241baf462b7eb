"""How often SmolLM3-3B makes the right call, with `tool_calls` and without. Questions are model-written.

Both sides get the same prompts and decode greedily. The free side is read leniently: any JSON object that
stands between the tags is a call.
"""

import contextlib
import json
import re
import string
from collections.abc import Iterator
from typing import Any, Literal

import jsonschema

import jfsm
from bench.timing import Comparison


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius", days: int = 1) -> None:
    """Gives the forecast for a city."""


def convert_currency(amount: float, source: str, target: str) -> None:
    """Converts money between two currencies, given by their ISO codes."""


def set_light(room: Literal["kitchen", "bedroom", "hall"], on: bool, percent: int = 100) -> None:
    """Switches a light, and sets its brightness."""


def search_files(pattern: str, folder: str, limit: int | None = None) -> None:
    """Finds the files whose text has a pattern."""


def add_event(title: str, date: str, guests: list[str]) -> None:
    """Adds an event to the calendar. The date is YYYY-MM-DD."""


def mean(numbers: list[float]) -> None:
    """Gives the mean of some numbers."""


def translate(text: str, language: str) -> None:
    """Translates a text into the language of that English name."""


TOOLS = [get_weather, convert_currency, set_light, search_files, add_event, mean, translate]
CITIES = ["Oslo", "São Paulo", "Zürich", "Nairobi", "St. John's"]
ROOMS = ["kitchen", "bedroom", "hall", "bedroom", "kitchen"]
TITLES = ["Budget review", "Lunch", "Q3 kick-off", "Zoë's party", "Retro"]
DATES = ["2027-03-04", "2027-11-30", "2028-01-09", "2027-06-21", "2027-02-14"]
GUESTS = [["Ana"], ["Bo", "Chen"], ["Dara", "Eli", "Femi"], ["José"], ["Kim", "Lars"]]
TEXTS = ["Good morning", "Where is the station?", "It's 5 o'clock", "Ça va bien", "Thanks, see you!"]
LANGUAGES = ["German", "Japanese", "Spanish", "English", "Swahili"]
PATTERNS, FOLDERS = (
    ["TODO", "import os", "404", "a+b", "main()"],
    ["/src", "docs", "/var/log", "~/a", "./lib"],
)
# A tool, a question, and five values for each of its fields. Arguments that it does not name come last.
QUESTIONS: list[tuple[Any, str, list[list[Any]], dict[str, Any]]] = [
    (get_weather, "What is the weather like in {city}?", [CITIES], {}),
    (get_weather, "I need the {days}-day forecast for {city}.", [[3, 5, 7, 10, 2], CITIES], {}),
    (get_weather, "How warm is {city}, in Fahrenheit?", [CITIES], {"unit": "fahrenheit"}),
    (
        convert_currency,
        "Convert {amount} {source} to {target}.",
        [
            [100, 12.5, 0.99, 25000, 7],
            ["USD", "EUR", "GBP", "JPY", "CHF"],
            ["EUR", "NOK", "INR", "USD", "CAD"],
        ],
        {},
    ),
    (
        convert_currency,
        "How many euros are {amount} US dollars?",
        [[1, 49.95, 300, 1250.5, 80]],
        {"source": "USD", "target": "EUR"},
    ),
    (
        convert_currency,
        "In {target}, what do I get for {amount} yen?",
        [["USD", "GBP", "AUD", "SEK", "KRW"], [500, 10000, 1200, 98000, 60]],
        {"source": "JPY"},
    ),
    (set_light, "Turn the {room} light on.", [ROOMS], {"on": True}),
    (set_light, "Lights out in the {room}, please.", [ROOMS], {"on": False}),
    (set_light, "Have the light on at {percent}% in the {room}.", [[10, 55, 80, 5, 30], ROOMS], {"on": True}),
    (search_files, "Which files in {folder} mention '{pattern}'?", [FOLDERS, PATTERNS], {}),
    (
        search_files,
        "Find at most {limit} files with '{pattern}' under {folder}",
        [[3, 10, 1, 50, 20], PATTERNS, FOLDERS[::-1]],
        {},
    ),
    (add_event, 'Add "{title}" on {date} with {guests}.', [TITLES, DATES, GUESTS], {}),
    (add_event, 'Invite {guests} on {date}, and call it "{title}".', [GUESTS[::-1], DATES, TITLES], {}),
    (add_event, 'Put "{title}" in my calendar for {date}, with no guests.', [TITLES, DATES], {"guests": []}),
    (mean, "Use the tool to average {numbers}.", [[[1, 2], [4, 8, 15], [9] * 4, [100, 0], [3, 1, 4, 1]]], {}),
    (mean, "Compute the mean of {numbers}.", [[[1.5, 2.25], [-3, 7], [0.001, 2], [1e6, 5], [-0.5, -2]]], {}),
    (translate, 'Translate "{text}" into {language}.', [TEXTS, LANGUAGES], {}),
    (translate, 'Use the tool: in {language}, how do I say "{text}"?', [LANGUAGES[::-1], TEXTS], {}),
    (translate, 'Get me a French translation of "{text}"', [TEXTS], {"language": "French"}),
    (get_weather, "Forecast for {city} for a week, in Celsius?", [CITIES], {"days": 7}),
    (search_files, "Search {folder} for the text {pattern}", [FOLDERS, PATTERNS[::-1]], {}),
]
DEFAULTS = {"unit": "celsius", "days": 1, "percent": 100, "limit": None}


def cases() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each question, and the right call."""
    for tool, question, columns, others in QUESTIONS:
        fields = [field for _, field, _, _ in string.Formatter().parse(question) if field]
        for row in zip(*columns, strict=True):
            values = dict(zip(fields, row, strict=True))
            shown = {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in values.items()}
            yield question.format(**shown), {"name": tool.__name__, "arguments": values | others}


def free_calls(text: str) -> list[Any]:
    with contextlib.suppress(ValueError):
        return list(map(json.loads, re.findall(r"(?s)<tool_call>(.*?)</tool_call>", text)))
    return [None]


def is_right(made: list[Any], wanted: dict[str, Any]) -> bool:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        (call,) = made
        return (
            call["name"] == wanted["name"] and DEFAULTS | call["arguments"] == DEFAULTS | wanted["arguments"]
        )
    return False


def is_valid(call: Any, tools: list[dict[str, Any]]) -> bool:
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    with contextlib.suppress(KeyError, TypeError, jsonschema.ValidationError):
        properties = schemas[call["name"]]["properties"]
        given = {
            k: v for k, v in call["arguments"].items() if not (v is None and "nullable" in properties[k])
        }
        jsonschema.validate(given, schemas[call["name"]] | {"additionalProperties": False})
        return True
    return False


def masked(table: jfsm.TokenFSM, ids: list[int]) -> bool:
    state = table.init(1)
    for id_ in ids:
        if not table.allowed(state)[0, id_]:
            return True
        state = table.advance(state, [id_])
    return False


def run(rounds: int) -> Iterator[Comparison]:
    params, options = jfsm.load("HuggingFaceTB/SmolLM3-3B"), {"enable_thinking": False}
    calls = jfsm.tool_calls(TOOLS, params, chat_options=options)
    questions, wanted = zip(*cases(), strict=True)
    chats = [[{"role": "user", "content": question}] for question in questions]
    settings: dict[str, Any] = {"max_tokens": 96, "batch_size": 20}
    free = jfsm.generate(params, None, chats, chat_options=options | {"tools": calls.tools}, **settings)
    messages = jfsm.generate(params, calls, chats, **settings).parse(calls, errors="none")
    made = {
        "free": list(map(free_calls, free.text)),
        "constrained": [
            [call["function"] for call in message.get("tool_calls", [])] if message else [None]
            for message in messages
        ],
    }
    right = {side: list(map(is_right, turns, wanted)) for side, turns in made.items()}
    for row, question in enumerate(questions):
        if not (right["free"][row] and right["constrained"][row]):
            print(f"{question}\n  free: {free.text[row]!r}\n  constrained: {made['constrained'][row]}")
    yield Comparison(f"Right among {len(chats)} questions", "turns", {s: [sum(r)] for s, r in right.items()})

    valid = {
        side: [is_valid(call, calls.tools) for turn in turns for call in turn] for side, turns in made.items()
    }
    yield Comparison(
        "Valid calls", "%", {side: [100 * sum(each) / len(each)] for side, each in valid.items()}
    )

    table = jfsm.compile(calls, params)
    rows = [
        ids[:n] for ids, n, ok in zip(free.tokens.tolist(), free.lengths, right["free"], strict=True) if ok
    ]
    sides: dict[str, list[float]] = {"all": [len(rows)], "masked": [sum(masked(table, ids) for ids in rows)]}
    yield Comparison("Free turns that are right", "turns", sides)
