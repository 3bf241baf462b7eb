"""What a row may write next, and when it ends: tables, stop strings, markers, and ways to join them."""

from jfsm.matchers.combinators import EachPrompt, Together
from jfsm.matchers.end_of_text import EndOfText
from jfsm.matchers.healing import Healing, SharedHealing, past_healing
from jfsm.matchers.marker import Marker, marker_matcher
from jfsm.matchers.matcher import NO_TOKEN, Matcher, Status
from jfsm.matchers.stops import StopLists, stop_beginnings, stop_matchers
from jfsm.matchers.table import Table
from jfsm.matchers.then import Then, with_crossings, with_shared_crossings

__all__ = [
    "NO_TOKEN",
    "EachPrompt",
    "EndOfText",
    "Healing",
    "Marker",
    "Matcher",
    "SharedHealing",
    "Status",
    "StopLists",
    "Table",
    "Then",
    "Together",
    "marker_matcher",
    "past_healing",
    "stop_beginnings",
    "stop_matchers",
    "with_crossings",
    "with_shared_crossings",
]
