"""Draws texts from an automaton."""

import collections
import random


def samples(dfa, count, seed=0, lengths=(4, 12, 40)):
    """Random walks, which head for a match once they have taken one of `lengths` steps."""
    rng = random.Random(seed)
    rows = [[(sorted(chars), target) for chars, target in row] for row in dfa.rows()]
    sources = collections.defaultdict(list)
    for state, row in enumerate(rows):
        for _, target in row:
            sources[target].append(state)
    order = dfa.accepting.nonzero()[0].tolist()
    distance = dict.fromkeys(order, 0)
    for state in order:
        for source in sources[state]:
            if source not in distance:
                distance[source] = distance[state] + 1
                order.append(source)

    for _ in range(count if rows else 0):
        state, text, length = 0, "", rng.choice(lengths)
        while rows[state] and (len(text) < length or distance[state]):
            edges = rows[state]
            if len(text) >= length:
                edges = [edge for edge in edges if distance[edge[1]] < distance[state]]
            ranges, state = rng.choice(edges)
            low, high = rng.choice(ranges)
            text += chr(rng.choice([low, high, rng.randint(low, high)]))
        yield text
