"""Tool calls in a model's own format: as a constraint, and back to a message.

A `Format` is data, which `formats` lists by name and `probing` reads off a chat template. `turn` and
`rewriting` make an automaton of it, and `messages` and `values` read what that allows.
"""

from jfsm.tools.calls import ToolCalls, message_parser, tool_calls

__all__ = ["ToolCalls", "message_parser", "tool_calls"]
