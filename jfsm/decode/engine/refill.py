"""The sampling loop over more rows than run at once: a finished row's slot goes to the next.

Prompts are read a few at a time into a staging cache, since reading them one by one would be slow. From there
each is copied to the slots of its samples. A model without cursors starts all its slots at the same time.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import where_rows
from jfsm.decode.engine import loop
from jfsm.decode.engine.drafts import no_draft
from jfsm.decode.engine.loop import Batch, Carry, first_batch, fits, run_while
from jfsm.decode.engine.randomness import draw_uniforms
from jfsm.decode.engine.reading import read
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import as_generation, first_rows
from jfsm.decode.model import Model, cursors_of, optional_members, take_rows
from jfsm.decode.results.generation import RUNNING, Finish, Generation


class _Staged(NamedTuple):
    first: Int[Array, ""]  # prompt
    logits: Float[Array, "staged logits"]
    cache: PyTree


class Queue(NamedTuple):
    slots: Carry
    occupant: Int[Array, "slots"]  # the row that each holds or last held, or one past all the rows
    waiting: Int[Array, ""]  # the first row that has had no slot
    staged: _Staged
    written: Generation  # of all the rows. Those that wait hold zeros, so they are `RUNNING`.
    kept: PyTree  # with `keep_cache`, that of all the rows

    @property
    def step(self) -> Int[Array, ""]:
        return self.slots.step


def begin(params: Model, request: Request, sizes: Sizes) -> Queue:
    """With every slot free, and nothing read."""
    assert sizes.slots is not None
    request, cursors, max_len = (
        request.with_row_keys(),
        cursors_of(params),
        sizes.cache_length(request.prompts),
    )
    count, occupant = len(request.prompts.tokens) * (sizes.samples or 1), jnp.zeros(sizes.slots, jnp.int32)
    staged = _blank(jax.eval_shape(functools.partial(_stage, sizes=sizes), params, request, jnp.int32(0)))
    own = request.take(occupant)
    rows = first_rows(own, sizes._replace(samples=None))
    like = as_generation(own.rules, rows)
    written = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), like)
    rows = rows._replace(finish=jnp.full_like(rows.finish, Finish.END))
    draft = no_draft(rows, sizes.drafting) if sizes.drafting.tokens else None
    batch = Batch(occupant, rows, draw_uniforms(None, None, sizes.slots, sizes.capacity), draft)
    length = sizes.stage_length(request.prompts)
    cache = cursors.new_cache(sizes.slots, length) if cursors else take_rows(params, staged.cache, occupant)
    return Queue(
        slots=Carry(jnp.int32(0), cache, batch),
        occupant=occupant + count,
        waiting=jnp.int32(0),
        staged=staged._replace(first=jnp.int32(-sizes.staged)),
        written=written,
        kept=cursors.new_cache(count, max_len) if cursors and sizes.keep_cache else None,
    )


def run(params: Model, request: Request, sizes: Sizes, queue: Queue, until: Int[Array, ""]) -> Queue:
    request, copies, cursors = request.with_row_keys(), sizes.samples or 1, cursors_of(params)
    total = copies * (len(request.prompts.tokens) if request.real is None else request.real)

    def has_room(slots: Carry, waiting: Int[Array, ""]) -> Bool[Array, ""]:
        return (waiting < total) & (~slots.running.all() if cursors else ~slots.running.any())

    def may_go_on(slots: Carry) -> Bool[Array, ""]:
        return (slots.step < until) & fits(request, sizes, slots)

    def turn(queue: Queue) -> Queue:
        """Fills the free slots, and runs until one is free again."""
        admits = has_room(queue.slots, queue.waiting)
        # A loop that runs once or not at all, since a branch would copy the cache. Its body must depend on
        # its state, or XLA moves it out and runs it every time.
        staged = lax.while_loop(
            lambda staged: admits & (queue.waiting >= copies * (staged.first + sizes.staged)),
            lambda staged: _stage(params, request, staged.first + sizes.staged, sizes),
            queue.staged,
        )
        ready = jnp.where(
            admits, jnp.minimum(copies * (staged.first + sizes.staged), total) - queue.waiting, 0
        )
        rank = jnp.cumsum(~queue.slots.running, dtype=jnp.int32) - 1
        enters = ~queue.slots.running & (rank < ready)
        occupant = jnp.where(enters, queue.waiting + rank, queue.occupant)
        waiting = queue.waiting + enters.sum(dtype=jnp.int32)
        own = request.take(jnp.minimum(occupant, total - 1) // copies).for_batch()
        slots = _admit(params, own, sizes, queue.slots, staged, occupant, enters)
        were_running = enters | queue.slots.running

        def goes_on(slots: Carry) -> Bool[Array, ""]:
            return slots.running.any() & ~has_room(slots, waiting) & may_go_on(slots)

        slots = run_while(params, own, sizes, slots, goes_on)
        written = jax.tree.map(
            lambda every, some: every.at[occupant].set(some, mode="drop"),
            queue.written,
            as_generation(own.rules, slots.batch.rows),
        )
        kept = queue.kept
        if sizes.keep_cache:
            kept = _copied(
                params, kept, occupant, slots.cache, jnp.arange(len(rank)), were_running & ~slots.running
            )
        return Queue(slots, occupant, waiting, staged, written, kept)

    def is_unfinished(queue: Queue) -> Bool[Array, ""]:
        return (queue.slots.running.any() | (queue.waiting < total)) & may_go_on(queue.slots)

    return lax.while_loop(is_unfinished, turn, queue)


def grow(params: Model, request: Request, sizes: Sizes, queue: Queue) -> Queue:
    return queue._replace(slots=loop.grow(params, request, sizes, queue.slots))


def results(request: Request, queue: Queue) -> Generation:
    return queue.written


def _stage(params: Model, request: Request, first: Int[Array, ""], sizes: Sizes) -> _Staged:
    last = len(request.prompts.tokens) - 1
    own = request.take(jnp.minimum(first + jnp.arange(sizes.staged, dtype=jnp.int32), last))
    spare_last = own.rules.finish(*own.rules.start(own.prompts, 1)) != RUNNING if sizes.keep_cache else None
    may_be_short = cursors_of(params) and not optional_members(params).needs_exact_shapes
    max_len = own.prompts.tokens.shape[1] if may_be_short else sizes.cache_length(own.prompts)
    return _Staged(first, *read(params, own.prompts, own.past, max_len, sizes.chunks, spare_last))


def _admit(
    params: Model,
    own: Request,
    sizes: Sizes,
    slots: Carry,
    staged: _Staged,
    occupant: Int[Array, "slots"],
    enters: Bool[Array, "slots"],
) -> Carry:
    """Gives the rows that enter their cache and their first token. `own` has the prompt of each slot."""
    prompt, sample = jnp.divmod(occupant, sizes.samples or 1)
    source = (prompt - staged.first).clip(0, sizes.staged - 1)
    if cursors_of(params):
        cache = _copied(params, slots.cache, jnp.arange(len(source)), staged.cache, source, enters)
    else:
        times = enters.any().astype(jnp.int32)
        cache = lax.fori_loop(0, times, lambda *_: take_rows(params, staged.cache, source), slots.cache)
    uniforms = draw_uniforms(own.key, None if sizes.samples is None else sample, len(source), sizes.capacity)
    fresh = first_batch(
        own, sizes, first_rows(own, sizes._replace(samples=None)), uniforms, staged.logits[source]
    )
    return Carry(slots.step + enters.any(), cache, where_rows(enters, fresh, slots.batch))


def _copied(
    params: Model,
    cache: PyTree,
    rows: Int[Array, "slots"],
    source: PyTree,
    source_rows: Int[Array, "slots"],
    wanted: Bool[Array, "slots"],
) -> PyTree:
    """Copies the wanted rows one by one, since as a rule they are few."""
    cursors, order = cursors_of(params), jnp.argsort(~wanted)
    assert cursors is not None

    def copy(index: Int[Array, ""], cache: PyTree) -> PyTree:
        slot = order[index][None]
        return cursors.put(cache, rows[slot], take_rows(params, source, source_rows[slot]))

    return lax.fori_loop(0, wanted.sum(), copy, cache)


def _blank(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
