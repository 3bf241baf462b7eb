"""A rollout engine for tunix that samples with `generate`."""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int
from tunix.generate import utils
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jfsm._errors import Error, UnsupportedError, raised_by
from jfsm.decode import Finish, Generation, Model, generate
from jfsm.decode.inputs.options import Constraint
from jfsm.tokens import Vocabulary
from jfsm.tunix import settings, weights
from jfsm.tunix.ledger import PAD_ID, Conditions, Ledger, Row
from jfsm.tunix.masks import Masks, masked_logprobs, read_masks
from jfsm.tunix.model import as_policy, for_groups
from jfsm.tunix.vocabulary import ending_at, read_vocabulary


class Rollout(BaseRollout):
    """A tunix rollout engine that samples under a constraint.

    Set `ClusterConfig.rollout_engine` to a `functools.partial` of this class, and train with
    `jfsm.tunix.RLEngine`. tunix passes the first four arguments.

    Args:
        fsm: A constraint for the whole run, or a function that takes a prompt's text and returns a constraint
            or None. The function is called once for each prompt in a step. A prompt that is given as ids is
            decoded for it.
        vocabulary: A `jfsm.Vocabulary`, for a tokenizer that is neither Hugging Face's nor SentencePiece's.
        options: `close_in_budget`, `heal`, `min_p`, `processors`, `stop_at`, `think_tokens` and
            `think_until`, as in `generate`, with one value for all the prompts. Without `close_in_budget`, a
            row may be cut off before it matches.

    Config:
        These fields of tunix's `RolloutConfig` are honoured. Any other is refused by name, unless it has its
        default value.

        - `max_tokens_to_generate`, `max_prompt_length`, `temperature`, `top_k`, `top_p` and `return_logprobs`
          mean what they mean in tunix. Decoding is greedy if `top_p` is None or the temperature is 0.
        - Each call's random key comes from `seed`, the global step, and the number of earlier calls in that
          step.
        - `eos_tokens` replaces the tokenizer's end-of-text id, and must be the same for training and
          evaluation.
        - `data_type` makes the rollout keep a copy of the weights in that dtype. The importance ratio is then
          1 only up to that dtype's rounding.
        - `kv_cache_size` is ignored, because each call's cache has the size that its rows need.

    Results:
        They differ from those of tunix's own sampler in these ways.

        - Padding is -1, because a model may sample its tokenizer's pad token.
        - A completion keeps its end-of-text id, so that the model learns when to end.
        - A healed prompt comes back without its last token, which the completion spells again. The ids
          therefore always join into the sequence that was sampled. The text is what follows the prompt as it
          was given, including any thinking and special tokens.
        - The log-probabilities are those after the mask and the filters.
        - A row whose logits are NaN raises an error.

    Speed:
        On the actor's mesh and in its dtype, the rollout reads the actor's own arrays. Otherwise each sync
        copies them from device to device. New weights compile nothing, but a batch whose prompts or tables
        round up to a new size does. The samples of a prompt read it once. With jfsm's models and tunix's
        Llama 3, Qwen 2 and Qwen 3, they also share its cache. Only jfsm's models use speculative decoding.
    """

    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        rollout_config: RolloutConfig,
        mesh: Mesh | None = None,
        fsm: Constraint | Callable[[str], Constraint] = None,
        vocabulary: Vocabulary | None = None,
        **options: Any,
    ) -> None:
        if isinstance(fsm, list | tuple | str):
            raise Error(
                f"`fsm` must be one constraint, or a function from a prompt's text to one, not a "
                f"{type(fsm).__name__}."
            )
        settings.check_config(rollout_config, rollout_config)
        self._fsm, self._config, self._options = fsm, rollout_config, settings.read_own_options(options)
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        own = read_vocabulary(
            vocabulary or (rollout_actor if isinstance(rollout_actor, Model) else tokenizer)
        )
        self._vocabulary = ending_at(own, rollout_config.eos_tokens or own.eos_ids)
        as_policy(rollout_actor, self._vocabulary)  # It refuses a module that cannot be run.
        place = rollout_actor, mesh, rollout_config.data_type
        self._module = rollout_actor if weights.can_share(*place) else weights.own_copy(*place)
        self._ledger, self._lock = Ledger(), threading.Lock()
        self._calls = itertools.count()
        self._global_step: Callable[[], int] | None = None  # jfsm's engine sets it

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> RolloutOutput:
        """Samples one completion for each prompt. Equal prompts that are adjacent are read once."""
        config, max_tokens = rollout_config, rollout_config.max_tokens_to_generate
        settings.check_config(config, self._config)
        texts = None if prompts is None else [str(each) for each in np.atleast_1d(np.array(prompts, object))]
        encoded = {text: self._encode(text) for text in set(texts or ())}
        rows = [
            tuple(row.tolist()) for row in utils.resolve_prompt_tokens(texts, prompt_token_ids, encoded.get)
        ]
        with self._lock:
            step = self._global_step() if self._global_step else next(self._calls)
            key = jax.random.fold_in(settings.first_key(config), step)
            key = jax.random.fold_in(key, self._ledger.begin_call(step))
            asked = [
                Conditions(row, self._constraint(row, texts and texts[n]), max_tokens)
                for n, row in enumerate(rows)
            ]
        runs = itertools.groupby(asked, lambda own: (own.prompt, id(own.fsm)))
        samples = math.gcd(*(len(list(run)) for _, run in runs))
        model = for_groups(self._policy(self._module), samples, max(map(len, rows)), max_tokens)
        with raised_by("Rollout"):
            generation = generate(
                model,
                _constraints(asked[::samples]),
                [list(row) for row in rows[::samples]],
                key=key,
                max_tokens=max_tokens,
                num_samples=samples if samples > 1 else None,
                **settings.sampling_options(config),
                **self._options,
            )
        return self._output(generation, asked, config)

    def get_per_token_logps(
        self, prompt_tokens: Int[ArrayLike, "batch width"], completion_tokens: Int[ArrayLike, "batch tokens"]
    ) -> Float[Array, "batch tokens"]:
        """Scores rows that this rollout sampled, under their masks and its current weights.

        The result is 0 past a row's end.
        """
        masks = self._masks(prompt_tokens, completion_tokens)
        return masked_logprobs(self._policy(self._module), masks, np.asarray(prompt_tokens))

    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Replaces all the weights, or only those in `params`, such as the adapters."""
        weights.update(self._module, params)

    def pad_id(self) -> int:
        # Every learner calls this before its first update, so a wrong engine is caught in time.
        self._check_engine()
        return PAD_ID

    def eos_id(self) -> int:
        return next(iter(self._vocabulary.eos_ids), PAD_ID)

    def model(self) -> nnx.Module:
        return self._module

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """No cache outlasts a call, so there is none to release."""
        self._check_engine()

    def _check_engine(self) -> None:
        if self._global_step is None:
            raise UnsupportedError(
                "Train with `jfsm.tunix.RLEngine` in place of tunix's RLEngine or RLCluster. Those take "
                "log-probabilities without the masks that this Rollout samples under, so the importance "
                "ratios and the update would be wrong."
            )

    def _policy(self, module: nnx.Module) -> Any:
        return as_policy(module, self._vocabulary)

    def _masks(self, prompt_tokens: Any, completion_tokens: Any) -> Masks:
        """Rebuilds these rows' masks at the training temperature, which tunix assumes for every row."""
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        with self._lock:
            asked = self._ledger.find(prompts, completions)
        options = settings.sampling_options(self._config) | self._options
        options["max_tokens"] = [own.max_tokens for own in asked]
        given = _constraints(asked), [list(own.prompt) for own in asked]
        return read_masks(self._policy(self._module), *given, options, prompts.shape[1], completions)

    def _encode(self, text: str) -> list[int]:
        start = self._tokenizer.bos_id()
        # tunix adds no start token whose id is 0, and SentencePiece gives -1 if it has none.
        return self._tokenizer.dedup_bos_ids(
            [start] * ((start or 0) > 0) + list(self._tokenizer.encode(text))
        )

    def _constraint(self, row: Sequence[int], text: Any) -> Constraint:
        if not callable(self._fsm):
            return self._fsm
        return self._ledger.constraint(self._spelled(row) if text is None else text, self._fsm)

    def _spelled(self, ids: Sequence[int], skip: int = 0) -> str:
        """Decodes ids, with special tokens written by name. The first `skip` bytes are left out."""
        tokens = self._vocabulary.tokens
        parts = (tokens[id_] or self._tokenizer.decode([id_]).encode() for id_ in ids)
        return b"".join(parts)[skip:].decode(errors="replace")

    def _output(
        self, generation: Generation, asked: list[Conditions], config: RolloutConfig
    ) -> RolloutOutput:
        fields = generation.tokens, generation.logprobs, generation.lengths, generation.healed
        tokens, logprobs, lengths, healed = (np.reshape(x, (len(asked), -1)) for x in jax.device_get(fields))
        if (failed := np.flatnonzero(np.asarray(generation.finish_reason) == Finish.ERROR)).size:
            raise Error(
                f"Row {failed[0]} has no token to sample: the model's logits are NaN, or a processor has "
                "removed all that its constraint allows."
            )
        prompts: list[Row] = []
        completions, texts = [row[: int(n)] for row, (n,) in zip(tokens, lengths, strict=True)], []
        for own, completion, (is_healed,) in zip(asked, completions, healed, strict=True):
            prompts.append(np.array(own.prompt[:-1] if is_healed else own.prompt, np.int32))
            repeated = len(self._vocabulary.tokens[own.prompt[-1]] or b"") if is_healed else 0
            ids = [id_ for id_ in completion.tolist() if id_ not in self._vocabulary.eos_ids]
            texts.append(self._spelled(ids, repeated))
            with self._lock:
                self._ledger.add(prompts[-1], completion, own)
        padded, prompt_lengths, _ = utils.left_pad_prompt_tokens(prompts, config.max_prompt_length, PAD_ID)
        unpadded = [row[: len(ids)] for row, ids in zip(logprobs, completions, strict=True)]
        return RolloutOutput(
            text=texts,
            logits=None,
            tokens=completions,
            left_padded_prompt_tokens=padded,
            logprobs=unpadded if config.return_logprobs else None,
            prompt_lengths=prompt_lengths,
        )


def _constraints(asked: Sequence[Conditions]) -> Any:
    each = [own.fsm for own in asked]
    return each[0] if len(set(map(id, each))) == 1 else each
