import pytest

import jfsm


@pytest.fixture
def compile_(in_layout):
    """`jfsm.compile` for each layout in turn. It takes a pattern too."""

    def compile_(constraint, vocabulary):
        constraint = jfsm.regex(constraint) if isinstance(constraint, str) else constraint
        return in_layout(jfsm.compile(constraint, vocabulary))

    return compile_
