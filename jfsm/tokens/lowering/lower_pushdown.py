"""Turns an automaton with a stack into a table over tokens, on the host."""

import bisect
import functools

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse
from scipy.sparse import csgraph

from jfsm import _limits
from jfsm._progress import track
from jfsm.automata import DEAD, ENDED, START, from_dfa, to_byte_dfa
from jfsm.grammars import Pushdown
from jfsm.tokens.host_frames import FAR, NO_EXIT, HostFrames
from jfsm.tokens.host_table import UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.lowering.lower import joined_moves, lower, moves_by_part, unspellable
from jfsm.tokens.lowering.rests import RestClasses
from jfsm.tokens.lowering.stack_steps import StackSteps
from jfsm.tokens.vocabulary import Vocabulary


def lower_pushdown(pushdown: Pushdown, vocabulary: Vocabulary) -> HostTable:
    dfa = to_byte_dfa(from_dfa(pushdown.dfa))
    if not len(pushdown.entries):
        return lower(dfa, vocabulary)
    steps = StackSteps(dfa, pushdown)
    part, moves = moves_by_part(dfa, steps, steps.plain, vocabulary)
    rests = RestClasses(steps, moves, vocabulary)
    moves = [rests.resolved(index, each) for index, each in enumerate(moves)]
    exits = [rests.pop(exit_, 0) for exit_ in range(steps.returns.shape[1])]
    token_class = np.array([each.token_class for each in moves])
    source, move_class, target = joined_moves(moves)
    del moves

    states = steps.states + len(rests.pops)
    frame, inner, exit_, rest = np.zeros((4, states), np.int32)
    frame[list(steps.pushes)], inner[list(steps.pushes)] = np.array([*steps.pushes.values()]).T
    frame[list(steps.pushes)] += 1  # Frame 0 is the bottom.
    exit_[:] = NO_EXIT
    exit_[steps.states :], rest[steps.states :] = np.array(list(rests.pops)).T
    resumes, returns = np.column_stack(rests.resumes), np.pad(rests.returns, ((1, 0), (0, 0)))
    is_used, most_pushes = _used(states, [steps.plain, target, resumes], inner)
    pushes = np.flatnonzero(is_used & (frame > 0))
    accepting = np.flatnonzero(dfa.accepting)
    returned = resumes[returns[frame[pushes]], 0]
    tokens, levels = _ways_out(source, target, pushes, inner[pushes], returned, exits, accepting, states)
    if tokens[START, 0] == FAR:
        raise unspellable(dfa, vocabulary)

    tokens[exit_ != NO_EXIT], tokens[ENDED, 0] = FAR, 0
    distance = np.where(exit_ == NO_EXIT, tokens.min(axis=1), 1)
    is_kept = is_used & (distance < FAR)
    is_kept[:START], distance[DEAD] = True, UNREACHABLE
    kept = np.flatnonzero(is_kept)
    new = np.zeros(states, index_dtype(len(kept)))
    new[kept] = np.arange(len(kept))
    # A row that can only pop in the middle of a token is dead, though it has moves.
    lives = is_kept[source] & is_kept[target]
    height = _limits.current().stack_depth + levels[steps.plain].max()
    frames = HostFrames(
        frame=frame[kept],
        inner=new[inner[kept]],
        exit=exit_[kept],
        rest=rest[kept],
        returns=returns,
        resumes=new[resumes],
        exit_tokens=tokens[kept],
        exit_levels=levels[kept],
        bounds=np.array([height, rests.most_pops, most_pushes]),
    )
    # Pushes and pops have no moves, so among several parts they get one that has no columns to fill.
    parts = np.full(states, len(token_class) if len(token_class) > 1 else 0, np.uint16)
    parts[steps.plain] = part[steps.plain]
    token_class = np.pad(token_class, ((0, int(parts.max()) + 1 - len(token_class)), (0, 0)))
    return HostTable(
        token_class=token_class.astype(move_class.dtype),
        part=parts[kept],
        distance=distance[kept].astype(np.int32),
        source=new.take(source[lives]),
        move_class=move_class[lives],
        target=new.take(target[lives]),
        frames=frames,
    )


def unsplittable(pushdown: Pushdown, vocabulary: Vocabulary) -> str:
    """The grammar's characters that the vocabulary has only inside longer tokens.

    Distances count every pop as the end of a token. With none of these, that rules out no text.
    """
    bounds = pushdown.dfa.bounds if len(pushdown.entries) else []
    return "".join(
        character
        for character in _only_inside_tokens(vocabulary)
        if any(bisect.bisect(each, ord(character)) % 2 for each in bounds)
    )


@functools.lru_cache(maxsize=8)
def _only_inside_tokens(vocabulary: Vocabulary) -> list[str]:
    tokens = set(filter(None, vocabulary.tokens))
    lacking = {byte for byte in set(vocabulary._trie.byte[1:]) if bytes([byte]) not in tokens}
    characters = set(b"".join(sorted(tokens)).decode(errors="ignore")) if lacking else set()
    return sorted(c for c in characters if c.encode() not in tokens and not lacking.isdisjoint(c.encode()))


def _used(
    states: int, named: list[Int[np.ndarray, "..."]], inner: Int[np.ndarray, "states"]
) -> tuple[Bool[np.ndarray, "states"], int]:
    """The states that are named or lie inside a push that is, and the most pushes in a row among them."""
    is_used = np.zeros(states, bool)
    for array in named:
        is_used[array] = True
    level, pushes = np.flatnonzero(is_used), 0
    while len(level := np.setdiff1d(inner[level], [DEAD])):
        is_used[level], pushes = True, pushes + 1
    return is_used, pushes


def _ways_out(
    source: Int[np.ndarray, "moves"],
    target: Int[np.ndarray, "moves"],
    pushes: Int[np.ndarray, "pushes"],
    inner: Int[np.ndarray, "pushes"],
    returned: Int[np.ndarray, "pushes exits"],
    exits: list[int],
    accepting: Int[np.ndarray, "matches"],
    states: int,
) -> tuple[Int[np.ndarray, "states exits"], Int[np.ndarray, "states exits"]]:
    """The fewest tokens from each state to each exit, and the free levels that the stack needs for them.

    A push leads to where its frame returns, at the cost of getting out of it. Each round takes that cost
    from the round before, and so allows one more level.
    """
    match, shape = states, (states + 1,) * 2  # one more state, a token after every match
    _limits.check("max_table_bytes", 24 * states * len(exits), "The memory to build the token table")
    moves = sparse.csr_array((np.ones(len(source), bool), (target, source)), shape)
    matches = sparse.csr_array((np.ones(len(accepting)), (np.full(len(accepting), match), accepting)), shape)
    backwards = moves.astype(np.float64) + matches
    pairs, pair = np.unique(returned.astype(np.int64) * states + pushes[:, None], return_inverse=True)
    tokens, levels = np.full((states, len(exits)), FAR, np.int32), np.zeros((states, len(exits)), np.int32)
    for level in track(range(FAR), "measuring distances"):
        cost = np.full(len(pairs), FAR)
        np.minimum.at(cost, pair.ravel(), tokens[inner].ravel())
        known = cost < FAR
        calls = sparse.csr_array((cost[known].astype(np.float64), np.divmod(pairs[known], states)), shape)
        *found, to_match = csgraph.dijkstra(backwards + calls, indices=[*exits, match])[:, :states]
        found[0] = np.minimum(found[0], to_match - 1)
        fewer = np.column_stack(found).clip(max=FAR).astype(np.int32)
        if not (fewer < tokens).any():
            break
        levels[fewer < tokens], tokens = level, fewer
    return tokens, levels
