"""How many optional fields SmolLM2-360M gets right under each order of keys. The texts are made up.

The schema declares its keys in alphabetical order, as many generators do, and requires only the one that the
model most often writes first. So a declared order makes the model lose the keys that stand before that one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import jfsm
from bench.timing import Comparison

# Sentences, each with values for its fields. A prompt names them in this order, and the first is required.
TEXTS = {
    "{name} is {age} years old, works as a {job} at {employer}, and lives in {city}, {country}.": [
        ("Ana Duarte", 31, "nurse", "Santa Clara", "Porto", "Portugal"),
        ("Ken Mori", 58, "chef", "Hanabi", "Osaka", "Japan"),
        ("Lena Vogt", 24, "pilot", "Nordflug", "Bremen", "Germany"),
        ("Omar Said", 45, "teacher", "Nile Academy", "Cairo", "Egypt"),
    ],
    "The novel {title} by {author} came out in {published} from {press}. It is a {genre} of {pages} pages.": [
        ("Salt Roads", "Ida Holm", 1998, "Fjord Books", "thriller", 312),
        ("The Ninth Door", "Raj Nair", 2011, "Lotus", "mystery", 280),
        ("Winter Bees", "Eva Kral", 2020, "Vltava", "romance", 190),
        ("Red Harbor", "Tom Quill", 1975, "Anchor Row", "western", 404),
    ],
    "For sale: a {vehicle}, {color}, built in {built}, with {miles} miles and {doors} doors, on {fuel}.": [
        ("van", "white", 2015, 88000, 5, "diesel"),
        ("coupe", "red", 2009, 120500, 2, "petrol"),
        ("sedan", "blue", 2021, 14000, 4, "electricity"),
        ("pickup", "green", 2018, 61000, 2, "diesel"),
    ],
}


def schema_of(fields: dict[str, Any], required: list[str]) -> dict[str, Any]:
    types = {key: {"type": "integer" if isinstance(fields[key], int) else "string"} for key in sorted(fields)}
    return {"type": "object", "properties": types, "required": required}


def run(rounds: int) -> Iterator[Comparison]:
    params = jfsm.load("HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32")
    chats, answers = [], []
    for sentence, rows in TEXTS.items():
        for row in rows:
            answers.append(fields := dict(zip(re.findall(r"{(\w+)}", sentence), row, strict=True)))
            content = f"Extract {', '.join(fields)} from this text, as JSON.\n\n{sentence.format(**fields)}"
            chats.append([{"role": "user", "content": content}])

    def right(count: int, **options: Any) -> list[float]:
        """With the first `count` fields required."""
        schemas = [jfsm.json_schema(schema_of(fields, list(fields)[:count]), **options) for fields in answers]
        texts = jfsm.generate(params, schemas, chats, max_tokens=128, close_in_budget=True).text
        pairs = zip(map(json.loads, texts), answers, strict=True)
        return [
            sum(
                str(got.get(key)).lower() == str(fields[key]).lower()
                for got, fields in pairs
                for key in list(fields)[1:]
            )
        ]

    sides = {
        "every key required": right(6),
        "by default": right(1),
        'key_order="declared"': right(1, key_order="declared"),
    }
    yield Comparison(f"Right among {5 * len(answers)} optional fields", "fields", sides)
