"""Extractions and function calls, as chats with their schemas, and prompts for prose. The texts are made up.

They were written after the guessers, which were not tuned on them. Tune on other tasks, or replace these.
"""

from typing import Any, NamedTuple

import jfsm

TEXT, COUNT, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))


class Task(NamedTuple):
    chat: list[dict[str, str]]
    schema: dict[str, Any]


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _extractions(texts: str, **fields: Any) -> list[Task]:
    """One for each line."""
    start = f"Read the note, and give its {', '.join(fields)} as JSON.\n\n"
    chats = [[{"role": "user", "content": start + line.strip()}] for line in texts.strip().splitlines()]
    return [Task(chat, _object(**fields)) for chat in chats]


def _calls(requests: str, **tools: dict[str, Any]) -> list[Task]:
    """One for each line, which may call any of the tools."""
    listed = "\n".join(f"{name}: {jfsm.schema_text(arguments)}" for name, arguments in tools.items())
    system = {"role": "system", "content": f"Reply with one JSON call of a function:\n{listed}"}
    schema = {"anyOf": [_object(name={"const": name}, arguments=each) for name, each in tools.items()]}
    lines = requests.strip().splitlines()
    return [Task([system, {"role": "user", "content": line.strip()}], schema) for line in lines]


SHIPMENTS = _extractions(
    """
    Nordhavn Freight sent 14 pallets of ceramic tiles from Aarhus to Gdansk.
    A load of frozen peas, 9 pallets in all, left Lincoln for Rotterdam with Fenland Haulage.
    From Izmir, Ege Cargo is taking 22 pallets of dried figs to Hamburg.
    Carrier: Pampa Lines. Goods: wool blankets. 6 pallets, Rosario to Santos.
    We booked Atlas Road for 31 pallets of olive oil going from Meknes to Lyon.
    The 3 pallets of lab glassware reached Tartu from Jena on a Baltic Express truck.
    Kestrel Air flew 2 pallets of cut flowers out of Nairobi, bound for Amsterdam.
    Going to Denver from Tacoma: 18 pallets of cedar shingles, with Cascade Motor.
    Red Dune Transport picked up 27 pallets of solar panels in Perth for Darwin.
    Bicycle frames, on 11 pallets, go by Formosa Marine from Taichung to Oakland.
    Yesterday Alpen Spedition moved 5 pallets of cheese from Bern to Milan.
    Maple Rail has 40 pallets of printer paper on the way from Quebec to Chicago.
    """,
    carrier=TEXT, goods=TEXT, pallets=COUNT, origin=TEXT, destination=TEXT,
)  # fmt: skip
REPORTS = _extractions(
    """
    The export button crashes the app on Android, version 4.2. Nobody can get their invoices out.
    On Windows, in 7.0, the tooltip of the print icon has a typo. It is only cosmetic.
    Since 2.8 the search box is slow on Linux. It takes ten seconds, which is annoying.
    Login loops forever on iOS with version 5.1, so all our staff are locked out.
    The dark theme makes links hard to read. Seen on macOS, 3.3.
    Version 1.9 for Linux loses unsaved notes when the laptop sleeps.
    The calendar shows the wrong week number on Windows (6.4).
    Uploads over 2 GB fail without a message, on macOS with release 8.0.
    Android 4.4 build: the notification sound plays twice.
    After updating to 5.6 on iOS, the camera scanner shows a black screen.
    The settings page scrolls sideways on small Windows tablets, version 7.2.
    Sync deletes shared folders on Linux in 2.9. We lost a week of work.
    """,
    component=TEXT, platform={"enum": ["Android", "iOS", "Linux", "macOS", "Windows"]}, version=TEXT,
    severity={"enum": ["low", "medium", "high"]}, data_lost=FLAG,
)  # fmt: skip
TRAINS = _calls(
    """
    Two second class tickets from Ghent to Lille, please.
    I need to get from Kyoto to Nagoya, first class, just me.
    Book 4 seats, Leeds to Glasgow, in second class.
    Can three of us ride first class to Zurich from Stuttgart?
    One cheap ticket out of Seville to Madrid.
    We are 6 people going from Boston to New Haven in second class.
    First class for 2, leaving Vienna, arriving in Budapest.
    Get me a train to Bergen. I am in Oslo, alone, and second class is fine.
    5 passengers, Naples to Florence, first class.
    From Toronto to Montreal for a family of 4, second class.
    A single first class seat from Delhi to Jaipur.
    Reserve 8 second class places from Krakow to Prague.
    """,
    book_train=_object(
        origin=TEXT, destination=TEXT, passengers=COUNT, travel_class={"enum": ["first", "second"]}
    ),
)  # fmt: skip
HOME = _calls(
    """
    Dim the kitchen lights to 30 percent.
    Play Blue Train in the living room.
    Set a timer for 12 minutes for the pasta.
    Make the bedroom lights as bright as they go.
    I want to hear Clair de Lune in the study.
    Remind me in 45 minutes about the laundry.
    Hallway lights at 10 percent, please.
    Put on Here Comes the Sun in the garden.
    Start a 3 minute timer called green tea.
    Turn the garage lights off.
    In the bathroom, play Purple Rain.
    Time the bread for 35 minutes.
    """,
    set_lights=_object(room=TEXT, brightness=COUNT),
    play_song=_object(title=TEXT, room=TEXT),
    start_timer=_object(minutes=COUNT, label=TEXT),
)  # fmt: skip
WORKLOADS = {"shipments": SHIPMENTS, "bug reports": REPORTS, "one tool": TRAINS, "three tools": HOME}
TASKS = [task for each in zip(*WORKLOADS.values(), strict=True) for task in each][:16]  # in turn from each
PROSE = [
    [{"role": "user", "content": request}]
    for request in (
        "Why do cats purr?",
        "Write a letter that thanks a neighbour for watering the plants.",
        "Tell me how paper is made.",
        "Give some advice to a student who is nervous before an exam.",
        "What causes the seasons?",
        "Describe a harbour at dawn.",
        "How do I keep bread fresh?",
        "Explain what a mortgage is to a child.",
        "Why did the Roman Empire fall?",
        "Tell a short story about a lost umbrella.",
        "What should I pack for a week of hiking?",
        "Compare trains and planes for a long trip.",
        "How does a vaccine work?",
        "Write a toast for a friend's retirement.",
        "What makes a good password?",
        "Suggest a way to learn the guitar as an adult.",
    )
]
