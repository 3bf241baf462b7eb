"""The path by which pickles from jfsm 0.1 name these classes. Import them from `jfsm`."""

from jfsm.decode.results.generation import Finish, Generation

__all__ = ["Finish", "Generation"]
