"""The `jfsm` command, which runs one prompt or a file of them under a constraint."""

from jfsm.cli.command import main

__all__ = ["main"]
