"""Continuous batching: samples more rows than run at once, and gives a finished row's slot to the next.

Prompts are read a few at a time into a *pool* of caches, since reading short ones one by one would be slow. A
row starts from a copy of its prompt's cache, or from a fork of it. A prompt keeps its place in the pool for
as long as any row that forked from it is running.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import where_rows
from jfsm.decode.engine.drafts import Drafter, Learnt, new_drafter, next_draft, with_new_rows
from jfsm.decode.engine.driver import Progress, Until, ends_at_once, repeat_while
from jfsm.decode.engine.passes import Carry, first_batch, next_pass, read_and_guess
from jfsm.decode.engine.reading import Level, Past, leaving_out_last, members_of, read_levels
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Batch, as_generation
from jfsm.decode.engine.sampling import sample_keys
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import Finish, Generation


class _Pool(NamedTuple):
    first: Int[Array, ""]  # the index of the first of the prompts that were read last
    place: Int[Array, ""]  # that prompt's place in the pool
    # Those prompts' logits, or their rows if they were read with guesses.
    start: Float[Array, "staged logits"] | Batch
    cache: PyTree


class Queue(NamedTuple):
    """The state of `Refilling`. Its first four fields are those of a `Carry`."""

    step: Int[Array, ""]
    cache: PyTree
    batch: Batch
    drafter: Drafter | None
    occupant: Int[Array, "slots"]  # the row that each slot holds or last held, or one past all the rows
    place: Int[Array, "slots"]  # the place in the pool of each slot's prompt
    waiting: Int[Array, ""]  # the first row that has had no slot
    pool: _Pool
    written: Generation  # of all the rows. Those that wait hold zeros, so they are `RUNNING`.
    kept: PyTree  # with `keep_cache`, the cache of all the rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Refilling:
    """The `Loop` of a call whose `batch_size` is below its number of rows."""

    total: Int[Array, ""] | Any  # the number of real rows. Any later ones are padding.
    slots: int = dataclasses.field(metadata={"static": True})
    free: int = dataclasses.field(metadata={"static": True})  # free slots needed for rows to enter
    max_len: int = dataclasses.field(metadata={"static": True})  # of their cache
    staged: int = dataclasses.field(metadata={"static": True})  # how many prompts are read at once
    # The size of the pool if rows fork from it, or 0 if they copy their caches.
    places: int = dataclasses.field(metadata={"static": True})
    pool_len: int = dataclasses.field(metadata={"static": True})
    chunk: int = dataclasses.field(metadata={"static": True})

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, start: None) -> Queue:
        """Returns the state in which every slot is free, and no prompt has been read."""
        count, zeros = len(request.unread) * sizes.copies, jnp.zeros(self.slots, jnp.int32)
        own = request.take(zeros).for_batch()

        def like() -> tuple[Any, ...]:
            start, cache, _ = self._read(model, request, sizes, zeros[0], None)
            batch = _first_rows(own, sizes, own.keys, start, zeros)
            written = jax.tree.map(lambda x: x[zeros[:1].repeat(count)], as_generation(own.rules, batch.rows))
            slots = model.resized(model.take(cache, zeros), self.slots, self.max_len)
            pool = model.take(cache, zeros[:1].repeat(self.places or self.staged))
            return start, pool, slots, batch, written

        start, pool, cache, batch, written = jax.tree.map(jnp.zeros_like, jax.eval_shape(like))
        if model.has_cursors:  # An empty cache may hold more than zeros.
            cache = model.new_cache(self.slots, self.max_len)
        batch = batch._replace(rows=batch.rows._replace(finish=zeros + Finish.END))
        kept = model.new_cache(count, self.max_len) if sizes.keep_cache else None
        pool = _Pool(jnp.int32(-self.staged), zeros[0], start, pool)
        drafter = new_drafter(own, batch, sizes.drafting, request.learnt) if sizes.drafting.tokens else None
        return Queue(zeros[0], cache, batch, drafter, zeros + count, zeros, zeros[0], pool, written, kept)

    def run(self, model: AdaptedModel, request: Request, sizes: Sizes, queue: Queue, until: Until) -> Queue:
        def turn(queue: Queue) -> Queue:
            """Fills the free slots, and runs until more rows can enter."""
            were_running = queue.batch.running
            queue, own, enters = self._admit(model, request, sizes, queue)
            pasts = tuple(past for past in own.pasts if past.is_shared)
            if self.places:
                row = jnp.where(queue.batch.running, queue.place, self.places)
                members = members_of(row, self.places, min(sizes.copies, self.slots))
                pasts += (Past(queue.pool.cache, queue.place, True, members),)

            def goes_on(carry: Carry) -> Bool[Array, ""]:
                now = queue._replace(**carry._asdict())
                waits = carry.batch.running.any() & ~self._admits(sizes, now)
                return waits & until.allows(self.progress(sizes, now))

            body = functools.partial(next_pass, model, own._replace(pasts=pasts), sizes)
            carry = repeat_while(goes_on, body, Carry(*queue[:4]))
            rows, kept = as_generation(own.rules, carry.batch.rows), queue.kept
            written = jax.tree.map(
                lambda x, new: x.at[queue.occupant].set(new, mode="drop"), queue.written, rows
            )
            if sizes.keep_cache:
                have_ended = (were_running | enters) & ~carry.batch.running
                kept = model.replace(
                    kept, queue.occupant, have_ended, lambda slot: model.take(carry.cache, slot)
                )
            return queue._replace(**carry._asdict(), written=written, kept=kept)

        return lax.while_loop(lambda queue: until.allows(self.progress(sizes, queue)), turn, queue)

    def progress(self, sizes: Sizes, queue: Queue) -> Progress:
        running = queue.batch.running.sum(dtype=jnp.int32)
        is_active = (running > 0) | (queue.waiting < self.total)
        return Progress(is_active, queue.step, queue.batch.longest, finished=queue.waiting - running)

    def results(self, request: Request, sizes: Sizes, queue: Queue) -> Generation:
        return queue.written

    def _must_read(self, sizes: Sizes, queue: Queue) -> Bool[Array, ""]:
        return queue.waiting >= sizes.copies * (queue.pool.first + self.staged)

    def _is_in_use(self, queue: Queue) -> Bool[Array, "places"]:
        lies_at = queue.place[None] == jnp.arange(self.places)[:, None]
        return (lies_at & queue.batch.running[None]).any(axis=1)

    def _admits(self, sizes: Sizes, queue: Queue) -> Bool[Array, ""]:
        admits = (queue.waiting < self.total) & ((~queue.batch.running).sum() >= self.free)
        if self.places:  # The next prompt needs a place too.
            admits &= ~(self._must_read(sizes, queue) & self._is_in_use(queue).all())
        return admits

    def _admit(
        self, model: AdaptedModel, request: Request, sizes: Sizes, queue: Queue
    ) -> tuple[Queue, Request, Bool[Array, "slots"]]:
        """Moves waiting rows into free slots, and gives each its cache and its first token.

        Returns the queue, a request with a prompt for each slot, and which slots got a new row.
        """
        admits, is_free = self._admits(sizes, queue), ~queue.batch.running

        def refilled(both: tuple[_Pool, Learnt | None]) -> tuple[_Pool, Learnt | None]:
            pool, first = both[0], both[0].first + self.staged
            start, cache, learnt = self._read(model, request, sizes, first, both[1])
            if not self.places:
                return _Pool(first, pool.place, start, cache), learnt
            place = self._is_in_use(queue).argmin().astype(jnp.int32)
            return _Pool(first, place, start, model.put(pool.cache, place[None], cache)), learnt

        # A loop that runs once or not at all, since a branch would copy the cache. Its body must depend on
        # its state, or XLA moves it out and runs it every time.
        pool, learnt = lax.while_loop(
            lambda both: admits & self._must_read(sizes, queue._replace(pool=both[0])),
            refilled,
            (queue.pool, queue.drafter and queue.drafter.learnt),
        )
        rank = jnp.cumsum(is_free, dtype=jnp.int32) - 1
        ready = jnp.minimum(sizes.copies * (pool.first + self.staged), self.total)
        enters = admits & is_free & (queue.waiting + rank < ready)
        occupant = jnp.where(enters, queue.waiting + rank, queue.occupant)
        prompt, sample = jnp.divmod(jnp.minimum(occupant, self.total - 1), sizes.copies)
        own, staged = request.take(prompt).for_batch(), (prompt - pool.first).clip(0, self.staged - 1)
        place = jnp.where(enters, pool.place + staged, queue.place)

        def source(slot: Int[Array, "n"]) -> PyTree:
            rows = place[slot]
            return model.fork(pool.cache, rows, 1) if self.places else model.take(pool.cache, rows)

        keys = own.keys if sizes.samples is None else sample_keys(own.keys, sample)
        batch = where_rows(enters, _first_rows(own, sizes, keys, pool.start, staged), queue.batch)
        if (drafter := queue.drafter) is not None and learnt is not None:
            drafter = with_new_rows(own, batch.rows, drafter._replace(learnt=learnt), enters)
            drafter = next_draft(own, batch, drafter, sizes.drafting, enters)
        queue = queue._replace(
            step=queue.step + enters.any(),
            cache=model.replace(queue.cache, jnp.arange(self.slots), enters, source),
            batch=batch,
            drafter=drafter,
            occupant=occupant,
            place=place,
            waiting=queue.waiting + enters.sum(dtype=jnp.int32),
            pool=pool,
        )
        return queue, own, enters

    def _read(
        self, model: AdaptedModel, request: Request, sizes: Sizes, first: Array, learnt: Learnt | None
    ) -> tuple[Any, PyTree, Learnt | None]:
        each = jnp.arange(self.staged, dtype=jnp.int32)
        own = request.take(jnp.minimum(first + each, len(request.unread) - 1))
        tokens, mask, _ = own.prompts
        level = Level(tokens, own.unread, each, Past(None, each), self.pool_len, self.chunk, mask)
        if sizes.drafting.in_prefill:
            carry, pasts = read_and_guess(model, own.for_batch(), sizes, [level], learnt)
            return carry.batch, pasts[-1].cache, carry.drafter and carry.drafter.learnt
        left_out = ends_at_once(own) if sizes.keep_cache else 0
        logits, pasts = read_levels(model, [level], own.pasts, leaving_out_last(left_out))
        return logits, pasts[-1].cache, learnt


def _first_rows(request: Request, sizes: Sizes, keys: Any, start: Any, staged: Int[Array, "slots"]) -> Batch:
    """Starts a row for each of these prompts of the pool. Each row has written at least its first token."""
    start = jax.tree.map(lambda leaf: leaf[staged], start)
    return start if isinstance(start, Batch) else first_batch(request, sizes, keys, start)
