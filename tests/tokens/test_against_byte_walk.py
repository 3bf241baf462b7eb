"""Every reachable state and every token of random tables, against a walk that shares no code with them."""

import itertools
import random

import interegular
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm.tokens import compiler
from jfsm.tokens.lowering import lower

CHARACTERS = "abcé🦊"
EOS_IDS = (1, 6)
BUDGET = 2
ENDED = "ended"


class ByteWalk:
    """A DFA over characters, fed bytes. A state is (DFA state, bytes of an unfinished character), or None."""

    def __init__(self, edges, finals, tokens):
        self.edges, self.finals, self.tokens = edges, finals, tokens
        begun = {c.encode()[:n] for c in CHARACTERS for n in range(len(c.encode()))}
        states = list(itertools.product(edges, begun))
        self.distance = {(state, b""): 0 for state in finals}
        for distance in range(1, len(states)):
            near = set(self.distance)
            for state in set(states) - near:
                if any(self.walk(state, token) in near for token in tokens if token):
                    self.distance[state] = distance
            if len(near) == len(self.distance):
                break
        self.distance[ENDED] = 0

    def walk(self, state, token):
        node, pending = state
        for byte in token:
            pending += bytes([byte])
            moves = {character.encode(): target for character, target in self.edges[node].items()}
            if pending in moves:
                node, pending = moves[pending], b""
            elif not any(spelling.startswith(pending) for spelling in moves):
                return None
        return node, pending

    def advance(self, state, id_):
        if id_ in EOS_IDS:
            return ENDED if self.distance.get(state) == 0 else None
        if state in (None, ENDED) or not self.tokens[id_]:
            return None
        following = self.walk(state, self.tokens[id_])
        return following if following in self.distance else None


def random_tokens(seed):
    """Cuts through characters, repeats itself, and leaves out some single bytes, which makes dead ends."""
    rng = random.Random(seed)
    tokens = [bytes([byte]) for byte in CHARACTERS.encode() if rng.random() < 0.6]
    while len(tokens) < 36:
        text = "".join(rng.choices(CHARACTERS, k=4)).encode()
        start = rng.choice([0, 0, rng.randrange(len(text))])
        tokens.append(text[start : start + rng.randint(2, 5)])
    tokens += [None, b"", b"\xff", tokens[0]]
    rng.shuffle(tokens)
    for id_ in EOS_IDS:
        tokens.insert(id_, b"a")  # End-of-text is special whatever its bytes.
    return tokens


def random_dfa(rng):
    states = range(rng.randint(2, 7))
    edges = {s: {c: rng.choice(states) for c in CHARACTERS if rng.random() < 0.6} for s in states}
    return edges, {rng.choice(states), rng.choice(states)}


def as_interegular(edges, finals):
    key = {character: index for index, character in enumerate(CHARACTERS)}
    moves = {state: {key[c]: target for c, target in row.items()} for state, row in edges.items()}
    return interegular.FSM(interegular.fsm.Alphabet(key), set(edges), 0, finals, moves)


@jax.jit
def probe(table, state):
    """All that a table says of one state."""
    vocab = table.allowed(state).shape[1]
    copies = jax.tree.map(lambda leaf: jnp.repeat(leaf, vocab, axis=0), state)
    return {
        "allowed": table.allowed(state)[0],
        "accepting": table.accepting(state)[0],
        "following": table.advance(copies, jnp.arange(vocab)),
        "distance": table.distance(state)[0],
        "final": table.exhausted(state)[0],
        "in_budget": table.allowed(state, tokens_left=BUDGET)[0],
    }


def compare(table, oracle):
    queue = [((0, b""), jax.device_get(table.init(1)))]
    seen = set()
    for ours, theirs in queue:
        got = jax.device_get(probe(table, theirs))
        following = [oracle.advance(ours, id_) for id_ in range(len(oracle.tokens))]
        accepting = oracle.distance.get(ours) == 0
        by_text = [None if state == ENDED else state for state in following]
        assert got["allowed"].tolist() == [state is not None for state in following]
        assert got["accepting"] == accepting
        assert got["distance"] == oracle.distance.get(ours, np.iinfo(np.int32).max)
        assert got["final"] == (accepting and not any(by_text))
        fits = [oracle.distance.get(state, BUDGET) < BUDGET for state in following]
        assert got["in_budget"].tolist() == fits
        for id_, state in enumerate(following):
            row = jax.tree.map(lambda leaf, id_=id_: leaf[id_ : id_ + 1], got["following"])
            pair = state, *(leaf.tobytes() for leaf in jax.tree.leaves(row))
            if pair not in seen:
                seen.add(pair)
                queue.append((state, row))


@pytest.mark.parametrize("seed", range(3))
def test_masks_and_transitions(compile_, seed):
    tokens = random_tokens(seed)
    vocabulary = jfsm.Vocabulary(tokens, EOS_IDS)
    spelling = [None if id_ in EOS_IDS else token for id_, token in enumerate(tokens)]
    rng = random.Random(seed)
    compared = 0
    while compared < 7:
        edges, finals = random_dfa(rng)
        oracle = ByteWalk(edges, finals, spelling)
        if (0, b"") in oracle.distance:
            compare(compile_(as_interegular(edges, finals), vocabulary), oracle)
            compared += 1
        else:
            with pytest.raises(jfsm.UnsatisfiableError):
                compile_(as_interegular(edges, finals), vocabulary)


def test_a_table_whose_states_are_split_into_parts(in_layout, monkeypatch, tmp_path):
    monkeypatch.setattr(lower, "_MAX_MOVES_IN_ONE_PART", 0)
    monkeypatch.setattr(lower, "_WIDE_ROW", 2)
    monkeypatch.setattr(lower, "_MIN_STATES_OF_A_SHAPE", 1)
    compiler.cache.clear()
    tokens, rng = random_tokens(0), random.Random(3)
    spelling = [None if id_ in EOS_IDS else token for id_, token in enumerate(tokens)]
    parts = []
    for edges, finals in (random_dfa(rng) for _ in range(6)):
        oracle = ByteWalk(edges, finals, spelling)
        if (0, b"") in oracle.distance:
            table = jfsm.compile(as_interegular(edges, finals), jfsm.Vocabulary(tokens, EOS_IDS))
            parts.append(len(table._to_host("count").token_class))
            in_layout(table).save(tmp_path / "table")
            compare(jfsm.TokenFSM.load(tmp_path / "table"), oracle)
    assert max(parts) > 2


@pytest.mark.parametrize("length", [65_533, 65_535])
def test_counting_on_both_sides_of_16_bit_states(compile_, length):
    steps = np.array([1, 2, 255])
    vocabulary = jfsm.Vocabulary([None, *(b"a" * step for step in steps)], 0)
    table = compile_(f"a{{{length}}}", vocabulary)

    def step(state, token):
        return table.advance(state, token[None]), table.allowed(state)[0]

    ids = np.array([3] * (length // 255 - 1) + [1] * (255 + length % 255) + [0])
    _, masks = jax.lax.scan(step, table.init(1), ids)
    left = length - np.r_[0, steps[ids[:-1] - 1].cumsum()]
    np.testing.assert_array_equal(masks, np.c_[left == 0, steps <= left[:, None]])
