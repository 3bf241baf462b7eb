"""What the tests of drafts, refilling and contexts share."""

import dataclasses
import functools
import pathlib

import jax
import numpy as np

import jfsm

MODELS = pathlib.Path(__file__).parents[2] / "models"


@functools.cache
def model(name):
    """`gemma3-text` has a layer with a window of 4 tokens, and `gpt2` has 128 learned positions."""
    return jfsm.load(MODELS / name)


def assert_same(found, expected):
    """In all but the passes that they took."""
    found, expected = (dataclasses.replace(each, steps=None, context=None) for each in (found, expected))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, strict=True), found, expected)
