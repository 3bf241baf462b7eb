import jax
import numpy as np
import pytest

import jfsm
from tests.decode.toys import constant, reciting, vocabulary_of

FOX = "🦊".encode()
VOCABULARY = vocabulary_of("a", "E", "N", "Dx", "xE", FOX[:1], FOX[1:], "|")
KEY = jax.random.key(0)


@pytest.mark.parametrize("chunk_tokens", [1, 3])
@pytest.mark.parametrize("think_until", [None, "|"])
@pytest.mark.parametrize("include_stop", [False, True])
def test_the_pieces_add_up_to_the_text_of_generate(chunk_tokens, think_until, include_stop):
    arguments = constant(VOCABULARY, [0] * 8 + [-3]), None, [[0]] * 200
    options = {"key": KEY, "max_tokens": 20, "stop_at": ["END", "🦊a", "ENa"], "include_stop": include_stop}
    expected = jfsm.generate(*arguments, think_until=think_until, **options)
    stream = jfsm.stream(*arguments, think_until=think_until, chunk_tokens=chunk_tokens, **options)
    assert ["".join(pieces) for pieces in zip(*stream, strict=True)] == expected.text
    assert (expected.finish_reason == jfsm.Finish.STOP).any()
    jax.tree.map(np.testing.assert_array_equal, stream.generation, expected)


def test_text_comes_as_soon_as_it_is_certain():
    params = reciting(VOCABULARY, [0, 5, 6, 4, 2, 0, 1, 2, 3])
    pieces = jfsm.stream(params, None, [0], chunk_tokens=1, stop_at="END", include_stop=False)
    assert list(pieces) == ["a", "🦊", "x", "ENa"]


@pytest.mark.parametrize("function", [jfsm.stream, jfsm.generate_batches])
def test_bad_input_raises_before_anything_is_read(function):
    params = reciting(VOCABULARY, [0])
    with pytest.raises(jfsm.Error, match="Prompt 40 holds"):
        function(params, None, [[0]] * 40 + [[99]])
    with pytest.raises(jfsm.Error, match="cannot be traced"):
        jax.jit(lambda prompt: function(params, None, prompt))(np.array([[0]]))
