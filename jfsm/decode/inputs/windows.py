"""A long run as several refilled calls, so that the device holds only some of its prompts and constraints."""

import contextvars
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jfsm._progress import building, quietly, track
from jfsm._tracing import arrays_for, is_traced
from jfsm.decode.inputs.call import Call, fit_given, healed_request, planned, read_request
from jfsm.decode.inputs.constraints import Guide, build_matcher, check_count, read_guide
from jfsm.decode.inputs.contexts import joined
from jfsm.decode.inputs.given import Given, read_given
from jfsm.decode.inputs.healing import Taken, healed, tokens_to_heal, unless_none
from jfsm.decode.inputs.options import Constraints, Options, Prompt
from jfsm.decode.inputs.passes import with_past, with_shared_prefix
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model
from jfsm.decode.results.generation import Generation

# Slots stand idle only at a window's end, while its last rows finish.
_BATCHES, _BATCHES_OF_CONSTRAINTS = 32, 4
_MANY_CONSTRAINTS = 128


class Windows:
    """Checks all the input when it is made, and builds each window's call only when that is asked for."""

    def __init__(self, params: Model, fsm: Constraints, prompt: Prompt, options: Options, batch: int) -> None:
        """Each window holds a whole number of times `batch` prompts."""
        self._params, self._options = params, options
        given, _ = fit_given(params, read_given(params, prompt, options, options.max_tokens), options)
        given = given._replace(single=False)
        self._each = list(fsm) if isinstance(fsm, list | tuple) and are_many(fsm) else []
        self.prompts = len(given.prompts.tokens)
        batches = max(_BATCHES_OF_CONSTRAINTS, _MANY_CONSTRAINTS // batch) if self._each else _BATCHES
        # A window keeps the cache of all its rows, so then it is small.
        self._size = min(self.prompts, batch * (1 if options.keep_context else batches))
        self._firsts = range(0, self.prompts, self._size)
        self._limits = contextvars.copy_context()
        if self._each:
            check_count(len(self._each), self.prompts)
            with building():
                taken = [self._check(given, first) for first in track(self._firsts, "checking constraints")]
            self._given = healed(given, arrays_for(taken).concatenate(taken)[: self.prompts])
            request = read_request(
                params, read_guide(None, self.prompts, params.vocabulary, options), self._given, options
            )
        else:
            self._given, request = healed_request(params, fsm, given, options)
        self.request = with_shared_prefix(params, with_past(request, given.past)).with_row_keys()

    def __iter__(self) -> Iterator[Call]:
        return map(self._call, self._firsts)

    def _call(self, first: int) -> Call:
        rows, options = self._rows(first), self._options
        request, given = self.request.take(rows), self._given.take(rows)
        if self._each:
            guide = self._limits.run(self._guide, first)
            matcher = self._limits.run(build_matcher, guide, given.taken, self._params.vocabulary, options)
            request = request._replace(rules=dataclasses.replace(request.rules, matcher=matcher))
        prompts = request.prompts.trimmed() if request.prompts.on_host else request.prompts
        prompts, capacity = fit_shapes(self._params, prompts, options.max_tokens)
        request = request._replace(prompts=prompts, real=np.int32(min(self._size, self.prompts - first)))
        return planned(self._params, request, given, capacity, options, self.prompts)

    def _rows(self, first: int) -> Int[np.ndarray, "size"]:
        """The last window repeats its last prompt, so that it runs the same program."""
        return np.arange(first, first + self._size).clip(max=self.prompts - 1)

    def _guide(self, first: int) -> Guide:
        fsm = [self._each[row] for row in self._rows(first)]
        with quietly():  # The whole run has a bar, and each window would flash another.
            return read_guide(fsm, len(fsm), self._params.vocabulary, self._options, first)

    def _check(self, given: Given, first: int) -> Taken:
        """Raises what building this window would. Gives the tokens that healing takes from its prompts."""
        guide, vocabulary = self._guide(first), self._params.vocabulary
        taken = tokens_to_heal(given.take(self._rows(first)), guide, self._options, vocabulary)
        build_matcher(guide, unless_none(taken), vocabulary, self._options)
        return taken


def are_many(fsm: Constraints) -> bool:
    """Whether it is a list with too many different constraints to stack them all."""
    return isinstance(fsm, list | tuple) and len(set(map(id, fsm))) > _MANY_CONSTRAINTS and not is_traced(fsm)


def joined_results(params: Model, results: Sequence[Generation]) -> Generation:
    if len(results) == 1:
        return results[0]
    contexts = [each.context for each in results if each.context is not None]
    bare = [dataclasses.replace(each, context=None) for each in results]
    whole = jax.tree.map(lambda *parts: jnp.concatenate(parts), *bare)
    return dataclasses.replace(whole, context=joined(params, contexts) if contexts else None)
