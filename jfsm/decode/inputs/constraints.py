"""Reads `fsm`, `stop_at` and `think_until`, and combines them with healing into a call's one matcher."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm._errors import Error, UnsatisfiableError, raised_by
from jfsm._tracing import arrays_for, is_traced
from jfsm._values import NATURAL
from jfsm.decode.inputs.contexts import Given
from jfsm.decode.inputs.options import Constraints, Options
from jfsm.decode.model import AdaptedModel
from jfsm.matchers import (
    NO_TOKEN,
    EachPrompt,
    EndOfText,
    Healing,
    Marker,
    Matcher,
    SharedHealing,
    Table,
    Then,
    Together,
    marker_matcher,
    stop_matchers,
    with_shared_crossings,
)
from jfsm.tokens import (
    FREE_START,
    UNREACHABLE,
    Start,
    TokenFSM,
    Vocabulary,
    check_encodable,
    compile,
    fewest_tokens,
    has_frames,
    has_items,
    joins_every_byte,
    spellings,
    stack,
    stack_from,
    stacked_rows,
    start_of_table,
    suffixes,
    with_eos_ids,
    with_equal_states,
)
from jfsm.tools import ToolCalls, after_prompt


class Guide(NamedTuple):
    """What the rows of a call must write: free text up to the marker, if there is one, and then a match."""

    # No table for free text, one for each prompt if the host cannot stack them, and otherwise one.
    tables: list[TokenFSM]
    marker: Marker | None
    vocabulary: Vocabulary
    first: int = 0  # the index of the first row, for error messages

    @property
    def begins_with_catalogue(self) -> bool:
        return self.marker is None and any(map(has_items, self.tables))

    @property
    def is_free(self) -> Bool[Array | np.ndarray, "#prompts"]:
        return self._replace(marker=None).start().is_free

    def start(self) -> Start:
        """Returns how the rows begin. A row that thinks begins as free text, and needs its marker too."""
        starts = [start_of_table(table, self.vocabulary) for table in self.tables] or [FREE_START]
        start = Start(*map(arrays_for(starts).concatenate, zip(*starts, strict=True)))
        if self.marker is None:
            return start
        marker = fewest_tokens(self.marker.table)
        return FREE_START._replace(fewest_tokens=start.fewest_tokens.clip(max=UNREACHABLE - marker) + marker)

    def must_cross(
        self, taken: Int[Array | np.ndarray, "prompts"], max_tokens: Int[Array | np.ndarray, "prompts"]
    ) -> Bool[Array | np.ndarray, "prompts"]:
        """Whether each row's first token must hold both the taken token and the start of the answer.

        That is so if `max_tokens` just fits the shortest match, and the taken token forms a token with every
        byte that a match can begin with. With one token for "A" or "B" after "Answer: ", a row writes " A" or
        " B", and never the space alone.
        """
        start = self.start()
        return (start.fewest_tokens == max_tokens) & joins_every_byte(taken, start, self.vocabulary)


def fitted_to_prompts(fsm: Constraints, given: Given, vocabulary: Vocabulary) -> Constraints:
    """Adapts tool-call constraints to their prompts: a turn must close any thinking that its prompt opens."""
    count = len(given.unread)
    each: list[Any] = list(fsm) if isinstance(fsm, list | tuple) else [fsm] * count
    if len(each) != count or not any(isinstance(own, ToolCalls) for own in each) or is_traced(given.prompts):
        return fsm
    fitted = [
        after_prompt(own, vocabulary, tokens[mask].tolist()) if isinstance(own, ToolCalls) else own
        for own, tokens, mask in zip(
            each, np.asarray(given.prompts.tokens), np.asarray(given.prompts.mask), strict=True
        )
    ]
    return fitted[0] if not isinstance(fsm, list | tuple) and len(set(map(id, fitted))) == 1 else fitted


def read_guide(
    fsm: Constraints, prompts: int, model: AdaptedModel, options: Options, first: int = 0
) -> Guide:
    vocabulary = model.vocabulary
    with raised_by("`fsm`"):
        tables = _read_tables(fsm, prompts, vocabulary, first)
    may_be_crossed = not any(map(has_items, tables))
    marker = _read_marker(options.get("think_until"), options.get("think_tokens"), may_be_crossed, vocabulary)
    return Guide(tables, marker, vocabulary, first)


def build_matcher(guide: Guide, given: Given, options: Options) -> Matcher:
    (tables, marker, vocabulary, first), taken, stops = guide, given.taken, given.stops
    if options.get("close_in_budget") and not is_traced(given.max_tokens):
        _check_budget(tables, marker, taken, given.max_tokens, first)
    parts: list[Matcher] = [EndOfText(vocabulary.eos_ids)]
    if tables:
        each = tuple(Table(with_eos_ids(table, vocabulary.eos_ids)) for table in tables)
        parts.append(each[0] if len(each) == 1 else EachPrompt(each))
    # A constrained call always has a stop matcher, so that adding a stop string compiles nothing.
    if any(stops.lists) or tables:
        parts += stop_matchers(stops, options.get("include_stop", True), vocabulary)
    matcher: Matcher = Together(tuple(parts))
    is_shared = (
        len(tables) < 2 and len(stops.lists) == 1 and all(stacked_rows(table) is None for table in tables)
    )
    if marker is not None:
        matcher = (
            with_shared_crossings(Then(marker, matcher), vocabulary) if is_shared else Then(marker, matcher)
        )
    if taken is None:
        return matcher
    cuts = suffixes(vocabulary)
    fields = taken, guide.must_cross(taken, given.max_tokens), spellings(vocabulary), cuts
    if is_shared and len(taken) * len(cuts.slot_size) > len(cuts.size):  # Then sharing takes fewer slots.
        # The shared slots depend only on whether any row heals. So one row stands for all, and every batch
        # size uses the same program.
        healing = SharedHealing(*fields)
        one = healing._replace(taken=taken.max(keepdims=True), must_cross=healing.must_cross[:1])
        return with_shared_crossings(Then(one, matcher), vocabulary)._replace(first=healing)
    return Then(Healing(*fields), matcher)


def _read_tables(fsm: Constraints, prompts: int, vocabulary: Vocabulary, first: int) -> list[TokenFSM]:
    if fsm is None:
        return []
    if not isinstance(fsm, list | tuple):
        table = compile(fsm, vocabulary)  # type: ignore[arg-type]
        if (rows := stacked_rows(table)) is not None:
            check_count(rows, prompts)
        return [table]
    if any(isinstance(each, str) for each in fsm):
        raise Error(
            "A list holds a constraint for each row, and a str is not one. "
            "Use `jfsm.choice([text, ...])` for one of several texts, or `jfsm.regex(pattern)` for a pattern."
        )
    check_count(len(fsm), prompts)
    if all(each is None for each in fsm):
        return []
    if not is_traced(fsm):
        return [stack_from(first, fsm, vocabulary)]
    tables = [stack([None], vocabulary) if each is None else compile(each, vocabulary) for each in fsm]
    if any(stacked_rows(table) not in (None, 1) for table in tables):
        raise Error("A row takes one constraint, not a stack of them. Pick one with `table[index]`.")
    return with_equal_states(tables)


def check_count(constraints: int, prompts: int) -> None:
    if constraints != prompts:
        raise Error(
            f"There are {constraints} constraints for {prompts} prompts. Give one for all the prompts, or a "
            "list of the same length."
        )


def _read_marker(
    think_until: Any, think_tokens: Any, may_be_crossed: bool, vocabulary: Vocabulary
) -> Marker | None:
    if think_until is None:
        if think_tokens is not None:
            raise Error("`think_tokens` needs `think_until`, the marker that ends the thinking.")
        return None
    marker: bytes | int
    if isinstance(think_until, str) and think_until:
        check_encodable(think_until)
        marker = think_until.encode()
    elif isinstance(think_until, bool) or not isinstance(think_until, numbers.Integral):
        raise Error(
            f"`think_until` must be a string that is not empty, or a token's id, not {think_until!r}."
        )
    elif not 0 <= (marker := int(think_until)) < len(vocabulary):
        raise Error(f"`think_until`={think_until} is out of range: ids are 0 to {len(vocabulary) - 1}.")
    most = NATURAL.read("think_tokens", UNREACHABLE if think_tokens is None else think_tokens)
    return marker_matcher(marker, most, may_be_crossed, vocabulary)


def _check_budget(
    tables: list[TokenFSM],
    marker: Marker | None,
    taken: Int[Array | np.ndarray, "prompts"] | None,
    max_tokens: Int[np.ndarray, "prompts"],
    first: int,
) -> None:
    needed = np.ravel(fewest_tokens(tables[0]) if tables and not is_traced(tables) else 0).astype(np.int64)
    needed += 0 if marker is None else fewest_tokens(marker.table)
    if isinstance(taken, np.ndarray):
        needed = needed + (taken != NO_TOKEN)
    if (excess := needed - max_tokens).max() > 0:
        row = excess.argmax()
        more = {"the token that `heal` writes again": taken, "the marker of `think_until`": marker}
        counted = "".join(f", with {name}" for name, value in more.items() if value is not None)
        counted += (
            ", as it counts: a token for each closing bracket, and some to spare for distinct items"
            * any(map(has_frames, tables))
        )
        where = f" of row {first + row}" if len(needed) > 1 or np.ptp(max_tokens) else ""
        raise UnsatisfiableError(
            f"No match fits in max_tokens={max_tokens[row]}, as `close_in_budget` asks: the shortest{where} "
            f"takes {excess[row] + max_tokens[row]} tokens{counted}."
        )
