"""Reads the arguments that beams and particles share."""

from collections.abc import Mapping

from jaxtyping import ArrayLike, Bool

from jfsm._errors import UnsupportedError
from jfsm.decode.engine.request import Sizes
from jfsm.decode.inputs.call import Call, healed_request
from jfsm.decode.inputs.given import read_given
from jfsm.decode.inputs.memory import check_memory
from jfsm.decode.inputs.options import Constraints, Options, Prompt
from jfsm.decode.inputs.passes import unread_width, with_chunks, with_past, with_shared_prefix
from jfsm.decode.inputs.remembered import inputs_to_keep
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model
from jfsm.decode.results.unpad import result_shape

_MIN_CAPACITY = 16  # small, because an accelerator moves this many tokens of each row when it reorders them


def refuse_options(given: Mapping[str, object], reason: str) -> None:
    if names := [name for name, value in given.items() if value is not None and value is not False]:
        raise UnsupportedError(f"`{names[0]}` is not supported, since {reason}")


def read_search(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    options: Options,
    width: int,
    width_name: str,
    is_valid: Bool[ArrayLike, ""],
) -> Call:
    """A call with `width` rows for each prompt."""
    given = read_given(params, prompt, options, options.max_tokens)
    prompts, capacity = fit_shapes(params, given.prompts, options.max_tokens, _MIN_CAPACITY)
    given, request = healed_request(params, fsm, given._replace(prompts=prompts.requiring(is_valid)), options)
    sizes, count = Sizes(capacity, width), len(prompts.tokens)
    check_memory(params, prompts, sizes, f"Lower `{width_name}` or `max_tokens`.")
    request = with_shared_prefix(params, with_past(request, given.past))
    sizes = with_chunks(params, request, sizes, unread_width(params, request, given.width))
    inputs = inputs_to_keep(given, request.sampler, options, count * width)
    return Call(request.for_batch(), sizes, result_shape(count, given.single, width), options, inputs)
