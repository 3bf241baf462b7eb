"""Tool calls in a model's own format: constraining them, parsing them, and putting them in a chat's history.

- A `Format` describes how a model writes its turn. `formats` lists the named ones, and `probing` infers one
  from a chat template.
- `turn` and `notations` build the automaton of a turn, and `constraint` wraps it as `ToolCalls`.
- `messages` and `values` parse a generated turn into a message. `writing` does the reverse.
- `history` rewrites a chat into the form that its template can read, and `conversations` encodes it.
"""

from jfsm.tools.calls import tool_calls
from jfsm.tools.constraint import MessageParser, ToolCalls, after_prompt
from jfsm.tools.conversations import ChatDigest, Conversation, HeldChat

__all__ = [
    "ChatDigest",
    "Conversation",
    "HeldChat",
    "MessageParser",
    "ToolCalls",
    "after_prompt",
    "tool_calls",
]
