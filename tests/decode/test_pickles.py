import pathlib
import pickle

import jax
import numpy as np

import jfsm
from tests.decode.toys import constant, vocabulary_of


def test_results_and_tables_that_version_0_1_pickled_still_work():
    saved = pathlib.Path(__file__).with_name("results-0.1.pickle").read_bytes()
    out, scores, ranking, finish, table = pickle.loads(saved)
    assert (out.text, out.top_tokens, scores.top_tokens, ranking.best) == (["ab"], None, None, 0)
    assert finish is jfsm.Finish.END
    assert "'ab'" in repr(out)

    params = constant(vocabulary_of("a", "b"), [0, 0, 0])
    again = jfsm.generate(params, table, [[0]], max_tokens=3)
    assert jax.tree.structure(again) == jax.tree.structure(out)
    np.testing.assert_array_equal(again.tokens, out.tokens)
    np.testing.assert_array_equal(jfsm.score(params, table, [[0]], out).logprobs, scores.logprobs)
    assert pickle.loads(pickle.dumps(again)).text == ["ab"]
