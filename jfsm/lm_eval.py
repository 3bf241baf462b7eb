"""A back end for EleutherAI's lm-evaluation-harness. Importing this module registers it as "jfsm"."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from tqdm.auto import tqdm

from jfsm import processors
from jfsm._errors import Error, LimitError, UnsupportedError, raised_by
from jfsm._harness.likelihoods import likelihoods
from jfsm._harness.prefixes import Ids, by_prefix
from jfsm._values import read_count, read_flag
from jfsm.decode import Finish, Model, generate_batches
from jfsm.decode.inputs.options import Constraint
from jfsm.decode.model import optional_members, require_model
from jfsm.models import load
from jfsm.tokens import compile, encoder_digest, tokenizer_of

try:
    from lm_eval import utils
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models import utils as model_utils  # It registers the harness's own back ends too.
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'jfsm.lm_eval needs the `lm-eval` extra: pip install "jfsm[lm-eval]" ({error})', name=error.name
    ) from error

__all__ = ["JfsmLM"]

_BATCH_SIZE = 16
_BATCHES_APART = 4  # Prompts with a prefix of their own may compile a loop of their own, so it takes many.
_LOADING = ("dtype", "quantize", "mesh", "revision", "subfolder", "token")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_PROCESSORS: dict[str, Callable[[Any], processors.Processor]] = {
    "repetition_penalty": processors.repetition_penalty,
    "presence_penalty": processors.presence_penalty,
    "frequency_penalty": processors.frequency_penalty,
    "min_new_tokens": processors.min_tokens,
}
_KNOWN = ("until", "max_gen_toks", "do_sample", "close_in_budget", *_SAMPLING, *_PROCESSORS)

_logger = logging.getLogger(__name__)


@register_model("jfsm")
class JfsmLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. It tokenises and truncates as the harness's `hf` back end does.

    Args:
        pretrained: `params`, or a name or a folder for `jfsm.load`.
        constraint: For every generation request, or a function that gives a constraint or None for a request.
            That has the document as `.doc`, and a `.task_name`. Likelihoods are always the raw model's.
        batch_size: How many rows run at once. "auto" is 16.
        max_batch_size: A bound on "auto".
        max_length: The most tokens that the model reads. By default its `context_length`.
        add_bos_token: Whether text gets the tokenizer's special tokens. By default it does.
        chat_options: Arguments for the chat template, such as `enable_thinking`.
        seed: For the tasks that sample.
        device: The harness passes it, but JAX chooses the device. Another kind is logged as a warning.
        **loading: For `jfsm.load`, such as `dtype` and `revision`.

    Example:
        >>> from lm_eval.api.instance import Instance
        >>> model = JfsmLM(params, constraint=jfsm.regex("[0-9]{4}"))
        >>> request = Instance("generate_until", {}, ("Born in ", {"max_gen_toks": 8}), 0)
        >>> [len(text) for text in model.generate_until([request])]
        [4]
    """

    def __init__(
        self,
        pretrained: Model | str | os.PathLike[str],
        *,
        constraint: Constraint | Callable[[Instance], Constraint] = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        chat_options: Mapping[str, object] | None = None,
        seed: int = 0,
        device: str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        with raised_by("JfsmLM"):
            self.batch_size = _read_batch_size(batch_size, max_batch_size)
            self._adds_special = add_bos_token is None or read_flag("add_bos_token", add_bos_token)
            self._key = jax.random.key(read_count("seed", seed, most=2**32 - 1, least=0))
            if not isinstance(chat_options, Mapping | None):
                raise Error(f"`chat_options` must be a dict, not {chat_options!r}.")
            self._chat_options = dict(chat_options or {})
            self.params = _read_model(pretrained, loading)
            self.tokenizer = tokenizer_of(self.params.vocabulary)
            if not hasattr(self.tokenizer, "apply_chat_template"):
                raise Error("The model's vocabulary must have been made from a `transformers` tokenizer.")
            most = optional_members(self.params).context_length
            default = most or model_utils.resolve_max_length(None, self.tokenizer)
            self.max_length = default if max_length is None else read_count("max_length", max_length)
            if most and self.max_length > most:
                raise LimitError(f"max_length={max_length} is past the model's context_length of {most}.")
            # A class is callable too, but it is a schema that has yet to go through `json_schema`.
            is_function = callable(constraint) and not isinstance(constraint, type)
            self._constraint: Any = constraint
            if constraint is not None and not is_function:
                self._constraint = compile(self._constraint, self.params.vocabulary)
        backend = jax.default_backend()
        if device is not None and str(device).partition(":")[0].replace("cuda", "gpu") != backend:
            _logger.warning("JAX runs on %s, not on device=%s. JAX_PLATFORMS chooses it.", backend, device)

    @property
    def eot_token_id(self) -> int:
        own = self.tokenizer.eos_token_id
        if own is None and not self.params.vocabulary.eos_ids:
            raise Error("The tokenizer has no start or end-of-text token, which a text is scored after.")
        return self.params.vocabulary.eos_ids[0] if own is None else own

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps built prompts under this name, so it holds all that they depend on."""
        settings = f"{encoder_digest(self.params.vocabulary)} {sorted(self._chat_options.items())}"
        return f"jfsm-{utils.hash_string(settings)[:16]}"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if not self.tokenizer.chat_template:
            raise Error("The model has no chat template. Leave out `apply_chat_template`.")
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._chat_options,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template has written the start token already.
            start = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = self._adds_special and not model_utils.has_bos_prefix(string, start)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        with raised_by("loglikelihood"):
            pairs = [self._fitted(*request) for request in requests]
            cut = sum(len(pair[0]) < len(request[1]) for pair, request in zip(pairs, requests, strict=True))
            self._warn_of_cuts(cut)
            answers = [(0.0, False)] * len(pairs)
            found = likelihoods(self.params, pairs, self.batch_size)
            for index, logprob, is_greedy in tqdm(found, "Scoring", len(pairs), disable=disable_tqdm):
                answers[index] = logprob, is_greedy
                if (texts := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, answers[index])
            return answers

    def _fitted(self, texts: Any, context: list[int], continuation: list[int]) -> tuple[Ids, Ids]:
        if not continuation:
            raise Error(f"The continuation {texts[1]!r} adds no token to its context, so it has no score.")
        room = self.max_length + 1 - len(continuation)  # The last token is not read.
        if room < 1:
            raise LimitError(
                f"A continuation's {len(continuation)} tokens are past max_length={self.max_length}."
            )
        return tuple(context[-room:] or [self.prefix_token_id]), tuple(continuation)

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                context, continuation = utils.make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(
            owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True
        ):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        with raised_by("generate_until"):
            runs = self._runs(requests)
        texts = [""] * len(requests)
        with tqdm(desc="Generating", total=len(requests), disable=disable_tqdm) as bar:
            for indices, prompts, constraints, options in runs:
                fsm = constraints if callable(self._constraint) else self._constraint
                batches = generate_batches(
                    self.params, fsm, prompts, batch_size=self.batch_size, progress=False, **options
                )
                rows = (
                    row
                    for out in map(jax.device_get, batches)
                    for row in zip(out.text, out.tokens, out.lengths, out.finish_reason, strict=True)
                )
                for index, constraint, (text, ids, length, finish) in zip(
                    indices, constraints, rows, strict=True
                ):
                    if finish == Finish.ERROR:
                        raise Error(
                            f"generate_until: In request {index}, no allowed token had a finite logit."
                        )
                    if (
                        constraint is None
                    ):  # As `hf` decodes, which may drop a first space that a match needs.
                        text = self.tokenizer.decode(ids[:length].tolist(), skip_special_tokens=True)
                        text = model_utils.postprocess_generated_text(text, options["stop_at"], None)
                    texts[index] = text
                    self.cache_hook.add_partial("generate_until", requests[index].args, text)
                    bar.update()
        return texts

    def _runs(
        self, requests: Sequence[Instance]
    ) -> list[tuple[list[int], list[Ids], list[Any], dict[str, Any]]]:
        """The indices, prompts, constraints and options of each call. All are read before the first runs."""
        alike: dict[str, list[int]] = {}
        for index, request in enumerate(requests):
            if not isinstance(settings := request.args[1], Mapping):
                raise Error(f"A request's generation arguments must be a dict, not {settings!r}.")
            alike.setdefault(repr(sorted(settings.items())), []).append(index)
        runs = []
        for indices in alike.values():
            options, samples = _read_settings(requests[indices[0]].args[1])
            room = self.max_length - options["max_tokens"]
            if room < 1:
                raise LimitError(
                    f"max_gen_toks={options['max_tokens']} leaves no room for a prompt in "
                    f"max_length={self.max_length}."
                )
            whole = [self.tok_encode(requests[index].args[0]) or [self.prefix_token_id] for index in indices]
            self._warn_of_cuts(sum(len(ids) > room for ids in whole))
            prompts = [tuple(ids[-room:]) for ids in whole]
            for _, members in by_prefix(prompts, _BATCHES_APART * self.batch_size):
                if samples:
                    self._key, key = jax.random.split(self._key)
                    options = options | {"key": key}
                chosen = [indices[member] for member in members]
                constraints = [self._constraint_of(requests[index]) for index in chosen]
                runs.append((chosen, [prompts[member] for member in members], constraints, options))
        return runs

    def _constraint_of(self, request: Instance) -> Constraint:
        return self._constraint(request) if callable(self._constraint) else self._constraint

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            _logger.warning("%d contexts lost their start, to fit max_length=%d.", count, self.max_length)


def _read_model(pretrained: Any, loading: dict[str, Any]) -> Model:
    loading.pop("trust_remote_code", None)  # The harness passes on its flag for data sets.
    if unknown := loading.keys() - set(_LOADING):
        raise Error(f"There is no argument `{min(unknown)}`. Those for loading are {', '.join(_LOADING)}.")
    if isinstance(pretrained, str | os.PathLike):
        if "revision" in loading:  # The harness reads `revision=1000` as a number.
            loading["revision"] = loading["revision"] and str(loading["revision"])
        return load(pretrained, **loading)
    if loading:
        raise Error(f"`{min(loading)}` is for loading a model by name, but `pretrained` is loaded already.")
    require_model(pretrained)
    return pretrained


def _read_batch_size(size: Any, most: Any) -> int:
    """The harness's command gives it as a string."""
    if isinstance(size, str) and size.partition(":")[0] == "auto":
        return _BATCH_SIZE if most is None else min(_BATCH_SIZE, read_count("max_batch_size", most))
    return read_count("batch_size", int(size) if isinstance(size, str) and size.isdecimal() else size)


def _read_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """A task's generation arguments as those of `generate`, and whether it samples."""
    given = {name: value for name, value in given.items() if value is not None}
    try:
        settings = model_utils.normalize_gen_kwargs(given)
    except (TypeError, ValueError) as error:
        raise Error(f"`max_gen_toks` and `temperature` must be numbers: {error}") from None
    for name in ("num_beams", "num_return_sequences"):
        if settings.get(name) == 1:
            del settings[name]
    if unknown := settings.keys() - set(_KNOWN):
        named = ", ".join(f"`{name}`={settings[name]!r}" for name in sorted(unknown))
        raise UnsupportedError(f"jfsm cannot honour {named}. It takes {', '.join(_KNOWN)}.")
    if not all(isinstance(stop, str) for stop in settings["until"]):
        raise Error(f"`until` must be a string or a list of them, not {given['until']!r}.")
    options = {
        "max_tokens": read_count("max_gen_toks", settings["max_gen_toks"]),
        "stop_at": [stop for stop in settings["until"] if stop] or None,
        "include_stop": False,
        "close_in_budget": settings.get("close_in_budget", False),
        "processors": [make(settings[name]) for name, make in _PROCESSORS.items() if name in settings],
    }
    if settings.get("top_k") in (0, -1):  # Other back ends turn it off so.
        del settings["top_k"]
    samples = read_flag("do_sample", settings["do_sample"])
    return options | {name: settings[name] for name in _SAMPLING if samples and name in settings}, samples


if __name__ == "__main__":  # The harness's own command, which now knows this back end.
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
