"""What a row may write next, and when it ends: tables, stop strings, markers, and ways to join them."""

from jfsm.matchers.combinators import EachPrompt, Then, Together
from jfsm.matchers.end_of_text import EndOfText
from jfsm.matchers.marker import Marker, marker_table
from jfsm.matchers.matcher import Matcher, Status
from jfsm.matchers.stops import Stops, stop_matcher
from jfsm.matchers.table import Table

__all__ = [
    "EachPrompt",
    "EndOfText",
    "Marker",
    "Matcher",
    "Status",
    "Stops",
    "Table",
    "Then",
    "Together",
    "marker_table",
    "stop_matcher",
]
