"""Chooses how to run some of a call's prompts: their shapes, what they share, and how many run at once."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Int

from jfsm._sizes import round_up
from jfsm._tracing import on_host
from jfsm.decode.engine.driver import Loop, Plan
from jfsm.decode.engine.guesser import Guesser
from jfsm.decode.engine.loop import Sampling
from jfsm.decode.engine.reading import Level, Past
from jfsm.decode.engine.refill import Refilling
from jfsm.decode.engine.request import Drafting, Request, Sizes
from jfsm.decode.engine.sampling import sample_keys
from jfsm.decode.engine.tail import Tail
from jfsm.decode.guessers import DraftModel, guessers_for
from jfsm.decode.inputs import memory, tuning
from jfsm.decode.inputs.call import Call
from jfsm.decode.inputs.contexts import USUAL_TOKENS
from jfsm.decode.inputs.sharing import shared_prefixes
from jfsm.decode.results.generation import Generation
from jfsm.tokens import UNREACHABLE

# The least room for new tokens in a search. An accelerator moves this many of each row when it reorders rows.
_LEAST_SEARCH = 16
_LEAST_WIDTH = 512  # tokens


def planned(call: Call, prompts: Int[np.ndarray, "n"], room: int, size: int, search: Loop | None) -> Plan:
    """Plans the run of these prompts, padded to at least `size` prompts."""
    copies, most = call.copies, call.options.get("batch_size")
    slots = most if most is not None and most < size * copies else None
    if not call.given.is_traced:
        rounded = max(size, tuning.rounded_rows(call.model, size * copies) // copies)
        size = rounded if slots or most is None else min(rounded, most // copies)
    planner = _Planner(call, _padded(call, prompts, size), room, call.options.get("num_samples"), slots)
    return planner.plan(search, len(prompts) * copies)


def resumed(call: Call, rows: Int[np.ndarray, "n"], written: Generation, room: int) -> Plan:
    """Plans the run of rows that go on from what they have written. Each becomes a prompt with one row."""
    size = min(tuning.rounded_rows(call.model, len(rows)), call.options.get("batch_size", 2 * len(rows)))
    (prompts, samples), filled = np.divmod(rows, call.copies), np.arange(size).clip(max=len(rows) - 1)
    request = _padded(call, prompts, size)._replace(written=jax.tree.map(lambda x: x[filled], written))
    if "num_samples" in call.options:
        request = request._replace(keys=on_host(sample_keys(request.keys, samples[filled])))
    return _Planner(call, request, room, None, None).plan(None, len(rows))


def _padded(call: Call, prompts: Int[np.ndarray, "n"], size: int) -> Request:
    """Returns the request padded to `size` prompts. The extra ones are invalid, so they end at once."""
    request = call.request_for(prompts[np.arange(size).clip(max=len(prompts) - 1)])
    own = request.prompts.requiring(np.arange(size) < len(prompts))
    return request._replace(prompts=own.trimmed() if own.on_host else own)


class _Planner:
    """The constructor finds what the rows share. `plan` then sizes the arrays, the caches and the passes."""

    def __init__(
        self, call: Call, request: Request, room: int, samples: int | None, slots: int | None
    ) -> None:
        model, (count, width) = call.model, request.prompts.tokens.shape
        self.call, self.model, self.room, self.samples, self.slots = call, model, room, samples, slots
        self.rows = slots or count * (samples or 1)
        self.keeps = model.has_cursors and call.options.get("keep_context", False)
        # A context that is kept holds each row whole, so its rows gain nothing by forking.
        may_fork = model.can_fork(width + room) and not self.keeps
        self.levels, self.request, self.held, self.unread = shared_prefixes(
            model, request, samples or 1, may_fork, slots, call.given.width
        )
        # The pool has twice as many places as the slots hold prompts, since one long sample keeps its
        # prompt's place in use.
        self.places = count if slots is None else min(2 * -(-slots // (samples or 1)) + 1, count)
        saves = 2 * self.places <= self.rows and tuning.is_worth_forking(self.held, self.rows - self.places)
        self.forks = may_fork and saves  # whether rows fork from their own prompts

    def plan(self, search: Loop | None, real_rows: int) -> Plan:
        model, options, given, request = self.model, self.call.options, self.call.given, self.request
        least = _LEAST_SEARCH if search else 64
        left = (model.kind.context_length or UNREACHABLE) - request.prompts.tokens.shape[1]
        prompts, capacity = tuning.fit_shapes(model, request.prompts, min(self.room, left), least)
        whole, sampler = prompts.tokens.shape[1] + capacity, request.sampler
        if not given.is_traced:
            sampler = tuning.sampler(sampler, len(request.unread))
        if model.is_flexible and not given.is_traced:
            capacity = round_up(self.room, least)
            # Beside a cache for every row these arrays are small, so most calls get the same shapes.
            if not (search or self.slots or "top_logprobs" in options):
                prompts = prompts.widened(round_up(prompts.tokens.shape[1], _LEAST_WIDTH))
                capacity = max(capacity, USUAL_TOKENS)
        rules = dataclasses.replace(request.rules, room=np.int32(self.room))
        request = request._replace(prompts=prompts, sampler=sampler, rules=rules)
        asked = 0 if search else options.get("draft_tokens")
        drafting = self._drafting(asked, capacity, whole)
        sizes = Sizes(capacity, self.samples, options.get("top_logprobs", 0), drafting, self.keeps)
        guesses = drafting.tokens * drafting.in_prefill

        held = 0 if self.forks else self.held
        written = 0 if request.written is None else request.written.tokens.shape[1]
        max_len = (self.keeps and given.max_len) or self._length(self.rows, held + self.room, whole)
        again = tuning.chunk(model, self.rows, written) if written else 0
        loop: Loop = search or Sampling()
        levels, tail = self.levels, None
        if self.slots is not None:
            loop = self._refilling(self.slots, real_rows, max_len, whole, guesses)
        else:
            levels += (self._prompts(request, max_len, whole, guesses),)
            few, late = tuning.tail(model, self.rows, self.room)
            if few and asked is None and not drafting.tokens:
                loop, tail = Sampling(few), Tail(few, late)
        if drafting.tokens or tail:
            learnt = self.call.learnt[-1] if self.call.learnt and drafting.tokens else None
            request = request._replace(guessers=self._guessers(drafting.tokens), learnt=learnt)
        plan = Plan(request, loop, sizes, levels, self.rows, max_len, again, not self.slots, tail)
        return (
            dataclasses.replace(plan, loop=Sampling(), tail=None)
            if tail and not memory.fits(model, plan)
            else plan
        )

    def _drafting(self, asked: int | None, capacity: int, whole: int) -> Drafting:
        drafting = tuning.drafting(self.model, self.rows, asked, capacity, self.call.draft_model)
        # A prefill checks one chain for each prompt, and comes before a draft model has read the prompts.
        is_one_row = self.samples is None and self.request.written is None
        if not (drafting.tokens and is_one_row and self.call.draft_model is None and self.model.is_flexible):
            return drafting
        return drafting._replace(in_prefill=self._chunk(self.rows, whole, drafting.tokens) > drafting.tokens)

    def _guessers(self, guesses: int) -> tuple[Guesser, ...]:
        guessers, small = guessers_for(self.model.vocabulary), self.call.draft_model
        if small is None:
            return guessers
        prompts = self.request.prompts
        longest = int(prompts.mask.sum(axis=1).max()) if prompts.on_host else prompts.tokens.shape[1]
        max_len = longest + self.room
        max_len = tuning.cache_length(small, self.rows, max_len) if small.is_flexible else max_len
        chunk = tuning.chunk(small, 1 if self.slots else len(prompts.tokens), round_up(longest, 16))
        max_len = min(max_len, small.kind.context_length or max_len)
        return *guessers, DraftModel(small, max_len, chunk, guesses + 1)

    def _prompts(self, request: Request, max_len: int, whole: int, guesses: int) -> Level:
        each, (tokens, mask, _) = np.arange(len(request.unread), dtype=np.int32), request.prompts
        max_len = max_len if self.rows == len(each) else self._length(len(each), self.held, whole)
        past, chunk = Past(None, each, self.forks), self._chunk(len(each), whole, guesses)
        return Level(tokens, request.unread, each, past, max_len, chunk, mask)

    def _refilling(self, slots: int, real_rows: int, max_len: int, whole: int, guesses: int) -> Refilling:
        staged, free, pool_len = -(-slots // (self.samples or 1)), slots, whole
        if self.model.has_cursors:
            staged, free = 1 if self.forks else tuning.staged_prompts(staged, round_up(self.unread, 16)), 1
        if self.model.is_flexible:
            pool_len = tuning.in_whole_tiles(
                self.model, min(round_up(self.held + guesses, 16, per_doubling=2), whole)
            )
        places, chunk = self.places * self.forks, self._chunk(staged, whole, guesses)
        return Refilling(np.int32(real_rows), slots, free, max_len, staged, places, pool_len, chunk)

    def _length(self, rows: int, tokens: int, whole: int) -> int:
        """Returns the length of a cache for `tokens`. `whole` fits the padded prompts and all new tokens."""
        if not self.model.is_flexible:
            return whole
        if not self.request.prompts.on_host:
            return tuning.in_whole_tiles(self.model, tokens)
        return tuning.cache_length(self.model, rows, tokens, self.call.given.is_traced)

    def _chunk(self, rows: int, whole: int, guesses: int) -> int:
        """Returns the tokens of a prompt to read in each pass, or 0 to have `prefill` read it whole.

        Chunks serve to skip padding. jfsm does not pad traced prompts, so those need chunks only for a
        context or for refilling.
        """
        is_padded = self.model.is_flexible and (self.request.prompts.on_host or self.slots)
        if not (is_padded or self.request.pasts or self.keeps):
            return 0
        return tuning.chunk(
            self.model, rows, self.unread + guesses if self.model.is_flexible else whole - self.room
        )
