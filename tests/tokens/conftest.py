import pytest

import jfsm
from jfsm.tokens.layouts import PackedRows


def packed(table):
    return table._from_host(table._to_host("pack"), table._token_digest, table._eos_ids, PackedRows)


# Each entry turns a compiled table into one layout. Every test that takes `compile_` runs on them all.
LAYOUTS = {"classes": lambda table: table, "dense": jfsm.TokenFSM.dense, "packed": packed}


@pytest.fixture(params=LAYOUTS)
def in_layout(request):
    return LAYOUTS[request.param]


@pytest.fixture
def compile_(in_layout):
    """`jfsm.compile` for each layout in turn. It takes a pattern too."""

    def compile_(constraint, vocabulary):
        constraint = jfsm.regex(constraint) if isinstance(constraint, str) else constraint
        return in_layout(jfsm.compile(constraint, vocabulary))

    return compile_
