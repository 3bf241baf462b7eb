"""Tool calls in a model's own format: as a constraint, back to a message, and in the history of a chat.

A `Format` is data, which `formats` lists by name and `probing` reads off a chat template. `turn` and
`notations` make an automaton of it, `messages` and `values` read what that allows, and `writing` writes it.
`history` gives a template the messages that it can read, and `conversations` encodes them.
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
