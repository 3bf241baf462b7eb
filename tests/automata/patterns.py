"""Random patterns, texts to try them on, and a check of minimality that shares no code with jfsm."""

import itertools
import re

import numpy as np

from jfsm.automata import START, to_byte_dfa

PLAIN = ["a", "b", "a", "b", "c", ".", "[ab]", "[^a]", r"\n", " ", ""]
UNICODE = [
    *["k", "K", "s", "ſ", "ß", "İ", "ı", "i", "σ", "ς", "é", "٣", "🦊", "𐐀", ".", r"\n", "_"],
    *[r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", r"[\D\S]", r"[^\W\d]", "[]k]", "[^k]", "[a-z]", "[^α-ω]"],
    *["[𐐀-𐐧]", "[s𐐨]", r"[\x7f-\u0800]", r"[\ud7ff-\U00010000]", r"\N{KELVIN SIGN}"],
]
UNICODE_LETTERS = "kK\u212asSſßẞİıiIσςΣéÉ٣7🦊𐐀𐐨_] \n\x1c\x7f\x80\u07ff\u0800\ud7ff\ue000\uffff\U0010ffff"
ANCHORS = ["^", "$", r"\A", r"\Z", r"\b", r"\B"]
QUANTIFIERS = ["*", "+", "?", "{2}", "{0}", "{,2}", "{1,3}", "{2,3}", "{2,}"]
FLAGS = [re.ASCII, re.DOTALL, re.IGNORECASE, re.MULTILINE]


def random_pattern(rng, atoms, depth, *, looks=False):
    def inner():
        return random_pattern(rng, atoms, depth - 1, looks=looks)

    def fixed_width(depth):
        """What a lookbehind may hold."""
        parts = [rng.choice(atoms) for _ in range(rng.randint(0, 2))]
        if depth > 0 and rng.random() < 0.5:
            nested = [
                rng.choice(ANCHORS),
                f"(?{rng.choice('=!')}{inner()})",
                f"(?<!{fixed_width(depth - 1)})",
            ]
            parts.insert(rng.randint(0, len(parts)), rng.choice(nested))
        return "".join(parts)

    if depth == 0:
        return rng.choice(ANCHORS if looks and rng.random() < 0.15 else atoms)
    match rng.randrange(10 if looks else 7):
        case 0 | 1:
            return inner() + inner()
        case 2 | 3:
            return f"(?:{inner()}|{inner()})"
        case 4 | 5:
            return f"(?:{inner()}){rng.choice(QUANTIFIERS)}{rng.choice(['', '?'])}"
        case 6:
            return f"(?{rng.choice([':', 'i:', '-i:', 's:', 'm:', 'a:', 'u:'])}{inner()})"
        case 7:
            return f"(?{rng.choice('=!')}{inner()}){inner()}"
        case 8:
            return f"{inner()}(?{rng.choice('=!')}{inner()})"
    return f"{inner()}(?<{rng.choice('=!')}{fixed_width(depth)})"


def random_flags(rng):
    return sum(flag for flag in FLAGS if rng.random() < 0.3)


def all_texts(letters, longest):
    return ["".join(text) for size in range(longest + 1) for text in itertools.product(letters, repeat=size)]


def random_texts(rng, letters, count, longest):
    return ["".join(rng.choices(letters, k=rng.randint(0, longest))) for _ in range(count)]


def byte_table(automaton):
    """The next state for each state and byte, and which states accept. Numbered as in `ByteDFA`."""
    dfa = to_byte_dfa(automaton)
    table = np.zeros((max(START + 1, dfa.states), 256), np.int32)
    for source, low, high, target in zip(dfa.source, dfa.low, dfa.high, dfa.target, strict=True):
        table[source, low : high + 1] = target
    accepting = np.zeros(len(table), bool)
    accepting[: dfa.states] = dfa.accepting
    return table, accepting


def count_distinct_states(table, accepting):
    """Moore's algorithm."""
    block, count = accepting.astype(np.int32), 0
    while True:
        names = {}
        rows = np.column_stack([block, block[table]])
        block = np.array([names.setdefault(row.tobytes(), len(names)) for row in rows], np.int32)
        if len(names) == count:
            return count
        count = len(names)
