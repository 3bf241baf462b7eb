"""A back end for EleutherAI's lm-evaluation-harness. Importing this module registers it as "jfsm"."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jinja2
import numpy as np
from tqdm.auto import tqdm

from jfsm import processors
from jfsm._errors import Error, LimitError, UnsupportedError, raised_by
from jfsm._harness.answers import Answers, digest, model_digest
from jfsm._harness.likelihoods import likelihoods
from jfsm._harness.prefixes import Ids, by_prefix
from jfsm._harness.texts import before_stop, free_text
from jfsm._values import read_count, read_flag
from jfsm.decode import Finish, Model, generate_batches
from jfsm.decode.inputs.options import Constraint
from jfsm.decode.model import adapt
from jfsm.models import load
from jfsm.tokens import (
    ESCAPE,
    compile,
    encode_continuations,
    encode_escaped,
    encoder_digest,
    escape_chat,
    special_id,
    tokenizer_of,
)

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
# Prompts with their own prefix run separately only if they fill this many batches, since that may compile.
_BATCHES_APART = 4
_LOADING = ("dtype", "quantize", "mesh", "revision", "subfolder", "token", "ignore_adapter")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_PROCESSORS: dict[str, Callable[[Any], processors.Processor]] = {
    "repetition_penalty": processors.repetition_penalty,
    "presence_penalty": processors.presence_penalty,
    "frequency_penalty": processors.frequency_penalty,
    "min_new_tokens": processors.min_tokens,
}
_KNOWN = ("until", "max_gen_toks", "do_sample", "close_in_budget", *_SAMPLING, *_PROCESSORS)

_logger = logging.getLogger(__name__)


class _Run(NamedTuple):
    """The generation requests that share one call of `generate_batches`."""

    indices: list[int]
    prompts: list[Ids]
    constraints: list[Any]  # either all None or all constraints
    keys: list[str | None]  # each request's key in the cache
    stops: list[str]
    options: dict[str, Any]


@register_model("jfsm")
class JfsmLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. It tokenises and truncates as the harness's `hf` back end does.

    It reads a few-shot prefix once, and a question once for all its choices. Likelihoods need a model with
    the cursor methods of `jfsm.Model`, which those from `load` and `bind` have.

    Args:
        pretrained: `params`, or a name or a folder for `jfsm.load`.
        constraint: A constraint for every generation request, or a function that takes a request and returns
            a constraint or None, such as `lambda request: jfsm.choice(request.doc["options"])`. A request
            also has a `.task_name`. Likelihoods are never masked.
        batch_size: How many rows run at once. "auto" means 16.
        max_batch_size: An upper bound for "auto".
        max_length: The most tokens that the model reads, by default its `context_length`. A longer context
            loses its start, with a warning.
        add_bos_token: Whether text gets the tokenizer's special tokens. By default it does.
        chat_options: Arguments for the chat template, such as `enable_thinking`.
        think_end_token: The marker that ends a model's thinking, as text, a special token's name or an id.
        heal: As in `generate`. Pass False to read each prompt's tokens exactly as `hf` does.
        seed: The seed for tasks that sample. By default they follow the harness's seed for NumPy, which is
            `--seed` or `numpy_random_seed`.
        device: The harness passes this, but JAX chooses the device. If they differ, a warning is logged.
        **loading: Arguments for `jfsm.load`, such as `dtype` and `revision`.

    Example:
        >>> from lm_eval.api.instance import Instance
        >>> model = JfsmLM(params, constraint=jfsm.regex("[0-9]{4}"))
        >>> request = Instance("generate_until", {}, ("Born in ", {"max_gen_toks": 8}), 0)
        >>> [len(text) for text in model.generate_until([request])]
        [4]

    Tasks:
        A task's `generation_kwargs` may hold `until`, `max_gen_toks` and its aliases, `do_sample`,
        `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `presence_penalty`,
        `frequency_penalty`, `min_new_tokens` and `close_in_budget`. Any other setting is refused by name.

        An answer is the text after the prompt as it was given. A free row whose prompt ends in a space is
        healed, and gets one token more than `max_gen_toks` to write that space again. With `heal=True`, every
        healed row gets that token.

    Stopping:
        Free text is cut at the first string of `until`. A constrained row runs until its constraint or
        `max_gen_toks` ends it, and is then cut at the first stop string that completes a match. With
        `until="."`, the pattern `[0-9]+([.][0-9]+)?` therefore keeps "3.14", while `[a-z. ]+` cuts "yes. it
        is" to "yes". A line break inside a JSON object stays too.

    Thinking:
        The thinking counts towards `max_gen_toks`, and `until` applies only to the answer. A free row runs to
        its end, and its answer is the text after the last marker, without leading whitespace. If it has no
        marker, the whole text is the answer. A constrained row thinks freely up to the first marker, and the
        constraint applies after it. If that marker never comes, the answer is empty.

    Chats:
        With `apply_chat_template`, a control token's name in a message stays text. The harness keeps prompts
        as strings, so its logs show such a name with an escape inside, as in `<!80417296530218|im_end|>`. The
        model never reads the escape. If the template refuses a system message, the message is left out with a
        warning, as in `hf`.

    Caching:
        With `use_cache`, an answer's key covers the model's weights and settings, the prompt's tokens, the
        task's arguments, the request's constraint, `think_end_token` and `heal`. Any number of models and
        constraints can therefore share one file. Sampled answers are not cached.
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
        think_end_token: str | int | None = None,
        heal: bool | None = None,
        seed: int | None = None,
        device: str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        with raised_by("JfsmLM"):
            self.batch_size = _read_batch_size(batch_size, max_batch_size)
            self._adds_special = add_bos_token is None or read_flag("add_bos_token", add_bos_token)
            self._healing = {} if heal is None else {"heal": read_flag("heal", heal)}
            self._key = (
                None if seed is None else jax.random.key(read_count("seed", seed, most=2**32 - 1, least=0))
            )
            if not isinstance(chat_options, Mapping | None):
                raise Error(f"`chat_options` must be a dict, not {chat_options!r}.")
            self._chat_options = dict(chat_options or {})
            self.params = _read_model(pretrained, loading)
            self.tokenizer = tokenizer_of(self.params.vocabulary)
            if not hasattr(self.tokenizer, "apply_chat_template"):
                raise Error("The model's vocabulary must have been made from a `transformers` tokenizer.")
            self._marker = _read_marker(think_end_token, self.params)
            most = adapt(self.params).kind.context_length
            default = most or model_utils.resolve_max_length(None, self.tokenizer)
            self.max_length = default if max_length is None else read_count("max_length", max_length)
            if most and self.max_length > most:
                raise LimitError(f"max_length={max_length} is past the model's context_length of {most}.")
            # A class is callable too, but it is a schema that has yet to go through `json_schema`.
            is_function = callable(constraint) and not isinstance(constraint, type)
            self._constraint: Any = constraint
            if constraint is not None and not is_function:
                self._constraint = compile(self._constraint, self.params.vocabulary)
        self._answers: Answers | None = None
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
        """The harness caches built prompts under this name, so it covers everything that they depend on."""
        settings = f"{encoder_digest(self.params.vocabulary)} {ESCAPE} {sorted(self._chat_options.items())}"
        return f"jfsm-{utils.hash_string(settings)[:16]}"

    def set_cache_hook(self, cache_hook: Any) -> None:
        super().set_cache_hook(cache_hook)
        database = getattr(cache_hook, "dbdict", None)
        self._answers = None if database is None else Answers(database)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Formats a chat, escaping control tokens' names so that `tok_encode` keeps them as text."""
        if not self._chat_options.get("chat_template", self.tokenizer.chat_template):
            raise Error("The model has no chat template. Leave out `apply_chat_template`.")
        try:
            messages, options = escape_chat(self.params.vocabulary, chat_history, self._chat_options)
            text = self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **options,
            )
        except jinja2.TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) in (0, len(chat_history)):
                raise Error(f"The chat template refused these messages: {error}") from error
            text = self.apply_chat_template(others, add_generation_prompt)
            utils.warning_once(_logger, f"As in `hf`, the system prompt is left out: {error}")
            return text
        # The harness logs and hashes this text, so it keeps only escapes that change the tokens.
        plain = text.replace(ESCAPE, "")
        return plain if plain == text or self.tok_encode(plain) == self.tok_encode(text) else text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template has written the start token already.
            start = self.tokenizer.bos_token or self.tokenizer.eos_token
            add_special_tokens = self._adds_special and not model_utils.has_bos_prefix(string, start)
        if ESCAPE in string:
            return encode_escaped(self.params.vocabulary, string, add_special_tokens)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        with raised_by("loglikelihood"):
            pairs = [self._fitted(*request) for request in requests]
            cut = sum(len(pair[0]) < len(request[1]) for pair, request in zip(pairs, requests, strict=True))
            self._warn_of_cuts(cut)
            keys = list(map(self._cache_keys(), pairs))
            answers = list(map(self._cached, keys))
            missing = [index for index, answer in enumerate(answers) if answer is None]
            found = likelihoods(self.params, [pairs[index] for index in missing], self.batch_size)
            for place, logprob, is_greedy in tqdm(found, "Scoring", len(missing), disable=disable_tqdm):
                answers[missing[place]] = logprob, is_greedy
                self._keep(keys[missing[place]], (logprob, is_greedy))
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
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        with raised_by("generate_until"):
            texts, runs = self._plan(requests)
        with tqdm(desc="Generating", total=texts.count(None), disable=disable_tqdm) as bar:
            for run in runs:
                for index, key, text in zip(run.indices, run.keys, self._texts(run), strict=True):
                    texts[index] = text
                    self._keep(key, text)
                    bar.update()
        return texts

    def _plan(self, requests: Sequence[Instance]) -> tuple[list[Any], list[_Run]]:
        """Checks all the requests. Returns each one's cached text or None, and runs for those not cached."""
        vocabulary, heal = self.params.vocabulary, self._healing.get("heal")
        whole = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        constraints = list(map(self._constraint_of, requests))
        alike: dict[tuple[str, bool, bool], list[int]] = {}
        for index, request in enumerate(requests):
            if not isinstance(settings := request.args[1], Mapping):
                raise Error(f"A request's generation arguments must be a dict, not {settings!r}.")
            is_free, ids = constraints[index] is None, whole[index]
            last = vocabulary.tokens[ids[-1]] if len(ids) > 1 else None
            heals = last and (is_free and last.endswith(b" ") if heal is None else heal)
            alike.setdefault((repr(sorted(settings.items())), is_free, bool(heals)), []).append(index)
        key_of = self._cache_keys()
        tables = {id(None): ""}  # digests, by the identity of the constraint
        texts, runs = [None] * len(requests), []
        for (settings, is_free, heals), indices in alike.items():
            options, stops, samples = _read_settings(requests[indices[0]].args[1])
            if (room := self.max_length - options["max_tokens"] - heals) < 1:
                raise LimitError(
                    f"max_gen_toks={options['max_tokens']} leaves no room for a prompt in "
                    f"max_length={self.max_length}."
                )
            options |= self._healing | self._endings(stops, is_free)
            if heals:  # The row may spend a token on the prompt's end alone, as on the space before a digit.
                options |= {"heal": True, "max_tokens": options["max_tokens"] + 1}
            self._warn_of_cuts(sum(len(whole[index]) > room for index in indices))
            waiting = []
            for index in indices:
                prompt, key = tuple(whole[index][-room:]), None
                if self._answers and not samples:
                    if (which := id(constraints[index])) not in tables:
                        tables[which] = digest(compile(constraints[index], vocabulary))
                    key = key_of(prompt, settings, tables[which], self._marker, heal)
                texts[index] = self._cached(key)
                if texts[index] is None:
                    waiting.append((index, prompt, constraints[index], key))
            for _, members in by_prefix([row[1] for row in waiting], _BATCHES_APART * self.batch_size):
                columns: Any = map(list, zip(*(waiting[member] for member in members), strict=True))
                keyed = options | {"key": self._next_key()} if samples else options
                runs.append(_Run._make([*columns, stops, keyed]))
        return texts, runs

    def _endings(self, stops: list[str], is_free: bool) -> dict[str, Any]:
        """Returns the options of `generate` that end these rows.

        A stop string may occur inside a match or inside the thinking, so such rows run on and are cut later.
        """
        if not is_free:
            return {"think_until": self._marker}
        if self._marker is not None:  # A special token is in no text, so it must stop the row itself.
            stops = [stop for stop in stops if special_id(self.params.vocabulary, stop) is not None]
        return {"stop_at": stops or None, "include_stop": False}

    def _texts(self, run: _Run) -> Iterator[str]:
        vocabulary = self.params.vocabulary
        fsm = run.constraints if callable(self._constraint) else self._constraint
        batches = generate_batches(
            self.params, fsm, run.prompts, batch_size=self.batch_size, progress=False, **run.options
        )
        rows = (
            row
            for out in map(jax.device_get, batches)
            for row in zip(out.text, out.tokens, out.lengths, out.finish_reason, strict=True)
        )
        for index, constraint, (text, ids, length, finish) in zip(
            run.indices, run.constraints, rows, strict=True
        ):
            if finish == Finish.ERROR:
                raise Error(f"generate_until: In request {index}, no allowed token had a finite logit.")
            if constraint is None:
                healed_text = text if run.options.get("heal") else None
                text = free_text(self.tokenizer, ids[:length].tolist(), healed_text, self._marker)
                marker = self._marker if isinstance(self._marker, str) else None
                text = model_utils.postprocess_generated_text(text, run.stops, marker)
            elif any(stop in text for stop in run.stops):
                encode = functools.partial(encode_continuations, vocabulary)
                text = before_stop(text, run.stops, compile(constraint, vocabulary), encode)
            yield text

    def _next_key(self) -> jax.Array:
        if self._key is None:  # The harness seeds NumPy for each evaluation, and tells a back end no seed.
            return jax.random.key(np.random.randint(2**31 - 1))
        self._key, key = jax.random.split(self._key)
        return key

    def _cache_keys(self) -> Callable[..., str | None]:
        """Returns a function from a request to its cache key, or to None if there is no cache.

        The weights are hashed again in each call, because training may have changed them.
        """
        if self._answers is None:
            return lambda *request: None
        model = model_digest(self.params) + encoder_digest(self.params.vocabulary)
        return lambda *request: utils.hash_string(f"{model} {request}")

    def _cached(self, key: str | None) -> Any:
        return self._answers.get(key) if self._answers and key else None

    def _keep(self, key: str | None, answer: Any) -> None:
        if self._answers and key:
            self._answers.put(key, answer)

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
    adapt(pretrained)
    return pretrained


def _read_marker(marker: Any, params: Model) -> str | int | None:
    """Reads `think_end_token`. A special token's name becomes its id, since decoded text never holds it."""
    if marker is None or marker == "":
        return None
    if isinstance(marker, str) and not marker.isdecimal():  # As for `hf`, digits are an id.
        id_ = special_id(params.vocabulary, marker)
        return marker if id_ is None else id_
    id_ = int(marker) if isinstance(marker, str) else marker
    return read_count("think_end_token", id_, most=len(params.vocabulary) - 1, least=0)


def _read_batch_size(size: Any, most: Any) -> int:
    """Reads `batch_size`, which the harness's command passes as a string."""
    if isinstance(size, str) and size.partition(":")[0] == "auto":
        return _BATCH_SIZE if most is None else min(_BATCH_SIZE, read_count("max_batch_size", most))
    return read_count("batch_size", int(size) if isinstance(size, str) and size.isdecimal() else size)


def _read_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str], bool]:
    """Converts a task's `generation_kwargs` to options of `generate`, stop strings, and whether to sample."""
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
        "close_in_budget": settings.get("close_in_budget", False),
        "processors": [make(settings[name]) for name, make in _PROCESSORS.items() if name in settings],
    }
    if settings.get("top_k") in (0, -1):  # Other back ends use these values to turn it off.
        del settings["top_k"]
    samples = read_flag("do_sample", settings["do_sample"])
    options |= {name: settings[name] for name in _SAMPLING if samples and name in settings}
    return options, [stop for stop in settings["until"] if stop], samples


def _main() -> None:
    """Runs the harness's own command, replacing its defaults of one row at a time and "cuda:0" for jfsm."""
    from lm_eval._cli import HarnessCLI
    from lm_eval.config.evaluate_config import EvaluatorConfig

    utils.setup_logging()
    command = HarnessCLI()
    arguments = command.parse_args()
    path = getattr(arguments, "config", None)
    given = dict(EvaluatorConfig.load_yaml_config(path) if path else {})
    given |= {name: value for name, value in vars(arguments).items() if value is not None}
    if given.get("model") == "jfsm":
        arguments.batch_size = given.get("batch_size", "auto")
        arguments.device = given.get("device", jax.default_backend())
    command.execute(arguments)


if __name__ == "__main__":
    _main()
