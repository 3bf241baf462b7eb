"""Takes a table through given texts, and through random ones, in tokens that cross every boundary of JSON."""

import decimal
import functools
import itertools
import json

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np

import jfsm

decimal.getcontext().prec = 1000  # for `multipleOf` on 1e300

_LONGER = """{" ": ", "," ":" "} "] [" }] }} ]] ], }, },{" ],[" ":[" ":{" "]} "}, "" "","" "a" a" a","
    a","a" "a": b":1," ab abab aaaaaaa 1, ,1 1,1 1,2] 12 [1 [] {} ":[],"
    ]],[[" "],["a"," \\n \\" true, ,null é é" aé"""
PIECES = [bytes([byte]) for byte in range(256)] + [text.encode() for text in _LONGER.split()]
PIECES += [b' "', b'": "', b'", "', b",\n  ", b"\n  ", b"    ", b"a" * 500, b'"\n}', b"a\xc3", b'\xa9"', b"a"]
VOCABULARY = jfsm.Vocabulary([None, *PIECES], eos_ids=0)
_SIZES = sorted(set(map(len, PIECES)))
_IDS = {piece: id_ for id_, piece in enumerate(PIECES, 1)}
# Walks favour a few letters, so that keys and items often try to repeat.
_BIAS = np.array([3.0] + [6.0 * any(c in piece for c in b'"]},ab1\xc3\xa9') for piece in PIECES], np.float32)
ROWS, STEPS = 32, 96


@functools.cache
def _noise():
    return jnp.asarray(np.random.default_rng(0).gumbel(size=(STEPS, ROWS, len(VOCABULARY))), jnp.float32)


@jax.jit
def _walk(table, noise, budget):
    """The last rows have a budget, and the others as good as none."""

    def step(carry, noise):
        state, left = carry
        allowed = table.allowed(state, tokens_left=left)
        tokens = jnp.argmax(jnp.where(allowed, _BIAS[None] + noise, -jnp.inf), axis=1)
        return (table.advance(state, tokens), left - 1), jnp.where(allowed.any(axis=1), tokens, -1)

    return jax.lax.scan(step, (table.init(ROWS), budget), noise)[1].T


def random_texts(table):
    """Those of the rows that end. None may meet a dead end, and each that has a budget must end within it."""
    fewest = int(table.distance(table.init(1))[0])
    budget = np.where(np.arange(ROWS) < ROWS // 2, 1 << 20, fewest + np.arange(ROWS) % 16 * 2).astype(
        np.int32
    )
    texts = set()
    for row, left in zip(_walk(table, _noise(), budget).tolist(), budget.tolist(), strict=True):
        tokens = list(itertools.takewhile(lambda token: token > 0, row))
        text = b"".join(PIECES[token - 1] for token in tokens)
        assert -1 not in row, f"a dead end after {text}, with {left - len(tokens)} tokens left"
        assert len(tokens) <= left
        texts |= {text.decode()} if len(tokens) < STEPS else set()
    return texts


@jax.jit
def _read(table, carry, tokens):
    def step(carry, token):
        state, is_sound = carry
        is_allowed = table.allowed(state)[jnp.arange(len(token)), token]
        moved = table.advance(state, token)
        is_sound &= (token < 0) | (is_allowed == (table.distance(moved) < 1 << 30))
        keep = lambda new, old: jnp.where((token < 0).reshape(-1, *[1] * (old.ndim - 1)), old, new)  # noqa: E731
        return (jax.tree.map(keep, moved, state), is_sound), None

    return jax.lax.scan(step, carry, tokens.T)[0]


def verdicts(table, texts, rng):
    """Whether the table accepts each of up to `ROWS` texts, in random tokens, as its masks must agree."""
    rows = []
    for rest in map(str.encode, texts):
        rows.append([])
        while rest:
            fitting = [rest[:size] for size in _SIZES if rest[:size] in _IDS]
            piece = fitting[-1] if rng.random() < 0.7 else rng.choice(fitting)
            rows[-1].append(_IDS[piece])
            rest = rest[len(piece) :]
    size = 4 if len(rows) <= 4 else ROWS
    tokens = np.full((size, max(map(len, rows)) // 32 * 32 + 32), -1, np.int32)
    for padded, row in zip(tokens, rows, strict=False):
        padded[: len(row)] = row
    state, is_sound = table.init(size), jnp.ones(size, bool)
    for block in np.hsplit(tokens, tokens.shape[1] // 32):
        state, is_sound = _read(table, (state, is_sound), block)
    assert is_sound.all(), [text for text, sound in zip(texts, is_sound, strict=False) if not sound]
    return table.accepting(state).tolist()[: len(rows)]


class Pairs(dict):
    """An object that remembers its keys as they were written."""

    def __init__(self, pairs):
        super().__init__(pairs)
        self.written = [key for key, _ in pairs]


def loads(text):
    return json.loads(text, parse_float=decimal.Decimal, object_pairs_hook=Pairs)


def validator_of(schema):
    kind = jsonschema.validators.validator_for(schema)
    exact = json.loads(json.dumps(schema), parse_float=decimal.Decimal)
    return kind(exact, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
