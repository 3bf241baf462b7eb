"""Matchers decide which tokens a row may write next, and when the row ends.

`matcher.py` has the protocol. The other modules implement it for token tables, end-of-text ids, stop strings,
token healing and the marker of `think_until`, or combine several matchers into one.
"""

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
