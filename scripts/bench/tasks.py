"""Extractions and function calls, as chats with their schemas. The texts are made up."""

from typing import Any, NamedTuple

import jfsm

TEXT, COUNT, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))


class Task(NamedTuple):
    chat: list[dict[str, str]]
    schema: dict[str, Any]


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": 4}


def _extraction(text: str, **fields: Any) -> Task:
    content = f"Extract {', '.join(fields)} from this text, as JSON.\n\n{text}"
    return Task([{"role": "user", "content": content}], _object(**fields))


def _call(request: str, function: str, **parameters: Any) -> Task:
    tool = f"You can call {function}, whose arguments are {jfsm.schema_text(_object(**parameters))}"
    chat = [{"role": "system", "content": f"{tool}\nAnswer in JSON."}, {"role": "user", "content": request}]
    return Task(chat, _object(name={"const": function}, arguments=_object(**parameters)))


EXTRACTIONS = [
    _extraction(
        "Marie Curie was a physicist and chemist, born in Warsaw in 1867.",
        full_name=TEXT, occupation=TEXT, birth_city=TEXT, birth_year=COUNT,
    ),
    _extraction(
        "Order 48213: 3 stainless steel water bottles at 18.50 each, shipped by express mail.",
        order_id=COUNT, product=TEXT, quantity=COUNT, unit_price=NUMBER, shipping_method=TEXT,
    ),
    _extraction(
        "The quarterly planning meeting is on 2024-03-12 in the east conference room, and lasts 90 minutes.",
        title=TEXT, date={"type": "string", "format": "date"}, location=TEXT, duration_minutes=COUNT,
    ),
    _extraction(
        "These wireless headphones sound great, but the battery died after two weeks. 2 stars.",
        product=TEXT, rating=COUNT, sentiment={"enum": ["positive", "negative", "mixed"]}, complaint=TEXT,
    ),
    _extraction(
        "Pride and Prejudice, by Jane Austen, was published in 1813 by Thomas Egerton.",
        title=TEXT, author=TEXT, publication_year=COUNT, publisher=TEXT,
    ),
    _extraction(
        "Flight BA117 leaves London Heathrow at 08:25 and lands at New York JFK. It is on time.",
        flight_number=TEXT, origin=TEXT, destination=TEXT, departure_time=TEXT, delayed=FLAG,
    ),
    _extraction(
        "For pancakes, whisk 200 grams of flour, 300 grams of milk and 50 grams of butter.",
        dish=TEXT, ingredients=_list(_object(name=TEXT, grams=COUNT)),
    ),
    _extraction(
        "We are hiring a senior data engineer in Lisbon. You need 5 years of Python, SQL and Spark.",
        job_title=TEXT, city=TEXT, years_of_experience=COUNT, skills=_list(TEXT),
    ),
]  # fmt: skip
CALLS = [
    _call(
        "What will the weather be in San Francisco for the next 3 days, in Celsius?",
        "get_weather_forecast", location=TEXT, days=COUNT, unit={"enum": ["celsius", "fahrenheit"]},
    ),
    _call(
        "How much is 250 USD in EUR?",
        "convert_currency", amount=NUMBER, from_currency=TEXT, to_currency=TEXT,
    ),
    _call(
        "Book a table for 4 at the Golden Dragon tomorrow at 19:30.",
        "reserve_table", restaurant_name=TEXT, party_size=COUNT, time=TEXT,
    ),
    _call(
        "I borrow 20000 at 4.5 percent for 60 months. What do I pay each month?",
        "calculate_loan_payment", principal=NUMBER, interest_rate=NUMBER, term_months=COUNT,
    ),
    _call(
        "Remind me to water the tomato plants at 18:00, every day.",
        "create_reminder", message=TEXT, time=TEXT, repeat={"enum": ["never", "daily", "weekly"]},
    ),
    _call(
        "Find the 5 newest papers about protein structure prediction.",
        "search_papers", query=TEXT, max_results=COUNT, sort_by={"enum": ["date", "relevance"]},
    ),
    _call(
        "Translate 'Where is the train station?' from English into German.",
        "translate_text", text=TEXT, source_language=TEXT, target_language=TEXT,
    ),
    _call(
        "Show me flights from Madrid to Tokyo for 2 adults, direct only.",
        "search_flights", origin=TEXT, destination=TEXT, passengers=COUNT, direct_only=FLAG,
    ),
]  # fmt: skip
TASKS = EXTRACTIONS + CALLS
