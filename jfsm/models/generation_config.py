"""A checkpoint's settings for `generate` in transformers, as options for jfsm's."""

import math
import reprlib
import warnings
from collections.abc import Callable
from typing import Any

from jfsm._errors import Error, raised_by
from jfsm.models.families.fields import Fields, nested, without_nulls
from jfsm.processors import Processor, logit_bias, min_tokens, repetition_penalty

# Each setting that shapes the output, and the value that transformers takes when it is not set.
_DEFAULTS: dict[str, Any] = {
    "do_sample": False,
    "max_length": 20,
    "top_k": 50,
    **dict.fromkeys(["temperature", "top_p", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["num_beams", "num_return_sequences"], 1),
    **dict.fromkeys(["min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens", "token_healing"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], 0),  # Some checkpoints have them for servers.
    **dict.fromkeys(["max_new_tokens", "max_time", "stop_strings", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"]),
    **dict.fromkeys(["top_h", "dola_layers", "watermarking_config"]),
}


def read_settings(config: Fields, generation_config: Fields | None) -> dict[str, Any]:
    """The settings that differ from their defaults. With no generation config, they are config.json's."""
    if generation_config is None:
        generation_config = nested(config, "text_config") | without_nulls(config)
    return {
        name: value
        for name, value in generation_config.items()
        if name in _DEFAULTS and value not in (None, [], _DEFAULTS[name])
    }


def suppressed_ids(settings: Fields, vocab_size: int) -> tuple[int, ...]:
    """`suppress_tokens`, without ids outside the vocabulary, which are never generated anyway."""
    ids = settings.get("suppress_tokens", [])
    if not isinstance(ids, list) or any(type(id_) is not int for id_ in ids):
        raise Error(
            f"The generation config's suppress_tokens must be a list of tokens' ids, not {reprlib.repr(ids)}."
        )
    return tuple(sorted({id_ for id_ in ids if 0 <= id_ < vocab_size}))


def generation_options(settings: Fields, context_length: int, eos_ids: tuple[int, ...]) -> dict[str, Any]:
    """Warns of each setting that the options leave out."""
    unused = {name: value for name, value in settings.items() if name != "suppress_tokens"}
    options: dict[str, Any] = {"temperature": 0.0}
    if unused.pop("do_sample", False):
        options = {"temperature": unused.pop("temperature", 1.0)}
        filters = {"top_k": _DEFAULTS["top_k"], "top_p": None, "min_p": None}
        options |= {name: value for name, usual in filters.items() if (value := unused.pop(name, usual))}
    # transformers prefers the bounds that do not count the prompt.
    longest = unused.get("max_length")
    if "max_new_tokens" in unused or (isinstance(longest, int) and longest >= context_length):
        unused.pop("max_length", None)
    if "min_new_tokens" in unused:
        unused.pop("min_length", None)
    renamed = {"max_new_tokens": "max_tokens", "num_return_sequences": "num_samples"}
    options |= {ours: unused.pop(theirs) for theirs, ours in renamed.items() if theirs in unused}
    if "stop_strings" in unused:
        options |= {"stop_at": unused.pop("stop_strings"), "include_stop": True}
    with raised_by("The generation config"):
        if processors := _take_processors(unused, eos_ids):
            options["processors"] = processors
    if unused:
        listed = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in unused.items())
        warnings.warn(
            f"`generation_options` leaves out {listed} of the generation config. jfsm has no such option, "
            "or transformers ignores the setting too, as it does a temperature without do_sample.",
            stacklevel=3,
        )
    return options


def _take_processors(unused: dict[str, Any], eos_ids: tuple[int, ...]) -> list[Processor]:
    """The processors, in the order in which transformers applies them. Their settings leave `unused`."""
    processors = []
    if biases := _take_single_tokens(unused, "sequence_bias", lambda entry: entry):
        processors.append(logit_bias(biases))
    if "repetition_penalty" in unused:
        processors.append(repetition_penalty(unused.pop("repetition_penalty")))
    barred = _take_single_tokens(unused, "bad_words_ids", lambda entry: [entry, -math.inf])
    if barred := {id_: bias for id_, bias in barred.items() if id_ not in eos_ids}:
        processors.append(logit_bias(barred))
    if "min_new_tokens" in unused:
        processors.append(min_tokens(unused.pop("min_new_tokens")))
    return processors


def _take_single_tokens(unused: dict[str, Any], name: str, read: Callable[[Any], Any]) -> dict[int, float]:
    """The biases of single tokens. `read` gives an entry's ids and bias. Longer entries stay in `unused`."""
    biases: dict[int, float] = {}
    entries = unused.pop(name, [])
    for entry in entries if isinstance(entries, list) else [entries]:
        match read(entry):
            case [[int(id_)], bias]:
                biases[id_] = bias
            case _:
                unused.setdefault(name, []).append(entry)
    return biases
