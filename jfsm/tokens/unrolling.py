"""Turns a table with a stack into one without, for `TokenFSM.dense`.

Each pair of a state and a stack that a row can reach becomes a state of the new table.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm._errors import LimitError, UnsupportedError
from jfsm._progress import track
from jfsm.tokens.host_table import DEAD, ENDED, START, HostTable
from jfsm.tokens.lowering.lower import distances_of

_ROWS = 512  # How many moves are taken at once. Fixed text has few at each level, and the rest is padding.
_MOVE_WORK = 10


def without_stack(
    table: HostTable, start: Any, moved: Callable[[Any, Int[np.ndarray, "rows"]], Any]
) -> HostTable:
    """Explores the table from each row's `start`. `moved` returns the `State` after a token."""
    assert table.frames
    vocab, exits = table.token_class.shape[1], table.frames.returns.shape[1]
    token_class = np.arange(vocab)[None] if table.frames.items else table.token_class
    found: list[Any] = []
    numbers: dict[bytes, int] = {}

    def numbered(states: Any) -> list[int]:
        states = _canonical(jax.device_get(states))
        rows = np.hstack([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(states)])
        result = []
        for index, row in enumerate(rows):
            if states.position[index] != DEAD and (name := row.tobytes()) not in numbers:
                returns = states.stack.frames[index, 1 : states.stack.depth[index] + 1, :exits]
                if len(returns) > len(set(map(bytes, returns))):
                    raise UnsupportedError(
                        "This table has no dense form, since its texts nest without end. For a schema, give "
                        "`max_depth=` and `max_free_depth=`."
                    )
                numbers[name] = START + len(found)
                found.append(jax.tree.map(lambda leaf: leaf[index].copy(), states))  # noqa: B023
            result.append(DEAD if states.position[index] == DEAD else numbers[name])
        return result

    def parts_of(states: list[Any]) -> Int[np.ndarray, "n"]:
        return table.part[[each.position for each in states]] * (len(token_class) > 1)

    examples = [np.unique(row, return_index=True) for row in token_class]
    first, done, tried = numbered(start), 0, 0
    moves = [np.zeros((3, 0), int)]
    for _ in track(iter(range(_limits.current().max_states)), "unrolling a table"):
        if done == len(found):
            break
        level, pairs = found[done : done + 64], []
        for index, (state, part) in enumerate(zip(level, parts_of(level), strict=True)):
            (column, token), own = examples[part], table.move_class[table.source == state.position]
            is_move = np.isin(table.token_class[table.part[state.position], token], own)
            pairs.append(np.stack([np.full(is_move.sum(), index), column[is_move], token[is_move]]))
        index, column, token = np.hstack(pairs)
        _check(len(found), vocab, tried := tried + len(index))
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *level)
        for at in range(0, len(index), _ROWS):
            rows = np.resize(np.arange(at, min(at + _ROWS, len(index))), _ROWS)
            after = moved(jax.tree.map(lambda leaf: leaf[index[rows]], stacked), token[rows])  # noqa: B023
            rows = rows[: len(index) - at]
            targets = numbered(jax.tree.map(lambda leaf: np.asarray(leaf)[: len(rows)], after))  # noqa: B023
            moves.append(np.stack([START + done + index[rows], column[rows], targets]))
        done += len(level)
    source, move_class, target = (joined := np.hstack(moves))[:, joined[2] != DEAD]
    position = np.array([DEAD, ENDED, *(each.position for each in found)])
    distance = distances_of(source, target, table.distance[position] == 0)
    item = None if table.item is None else table.item[position]
    starts = None if table.start is None else np.array(first, np.int32).reshape(table.start.shape)
    return HostTable(
        token_class, np.pad(parts_of(found), (START, 0)), distance, source, move_class, target, starts, item
    )


def _canonical(states: Any) -> Any:
    """Zeroes the unused frames and sorts the earlier items, so that equal stacks have equal arrays."""
    stack = states.stack
    is_used = np.arange(stack.frames.shape[1]) <= stack.depth[:, None]
    items = stack.items
    if items:
        is_item = np.arange(items.earlier.shape[1]) < items.length[:, None]
        earlier = np.sort(np.where(is_item, items.earlier, np.iinfo(np.int32).max), axis=1)
        items = items._replace(earlier=earlier)
    frames, distance = stack.frames * is_used[..., None], 0 * stack.distance
    return states._replace(stack=stack._replace(frames=frames, distance=distance, items=items))


def _check(states: int, vocab: int, moves: int) -> None:
    try:
        _limits.check("max_table_bytes", 5 * states * (vocab + 1), "A dense table")
        _limits.check("max_work", _MOVE_WORK * (moves + 50 * states), "The work of making a dense table")
    except LimitError as error:
        error.args = (
            f"{error}. It has a state for each count and each set of keys: give the schema "
            '`key_order="declared"`, or a lower `max_length=` or `max_items=`.',
        )
        raise
