import itertools
import json

import pytest

import jfsm
from jfsm.automata import to_dfa
from tests.schema.samples import samples

PATTERNS = [r"(?s).*", r"(?s).{1,2}", r'[\x00-\x0b]"|\\n?|\x1f[0-9a-f]', r"[^\n]\x01*", "", r"é\t|🦊\x08"]
LETTERS = '\x00\x01\x08\t\n\x0b\x1f"\\/né\x7f🦊'


def literals(pattern):
    return to_dfa(jfsm.json_schema({"allOf": [jfsm.regex(pattern)]}))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_string_has_the_spelling_of_json_dumps(pattern):
    language, dfa = jfsm.regex(pattern), literals(pattern)
    for length in range(4):
        for text in map("".join, itertools.product(LETTERS, repeat=length)):
            assert dfa.accepts(json.dumps(text, ensure_ascii=False)) == language.accepts(text)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_no_string_has_a_second_spelling(pattern):
    for literal in samples(literals(pattern), 300):
        text = json.loads(literal)
        assert jfsm.regex(pattern).accepts(text)
        assert literal == json.dumps(text, ensure_ascii=False)
