import pytest

import jfsm

# Each entry turns a compiled table into one layout. Every test that takes `compile_` runs on them all.
LAYOUTS = {"classes": lambda table: table, "dense": jfsm.TokenFSM.dense}


@pytest.fixture(params=LAYOUTS)
def compile_(request):
    """`jfsm.compile` for each layout in turn. It takes a pattern too."""

    def compile_(constraint, vocabulary):
        constraint = jfsm.regex(constraint) if isinstance(constraint, str) else constraint
        return LAYOUTS[request.param](jfsm.compile(constraint, vocabulary))

    return compile_
