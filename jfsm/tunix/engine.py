"""A subclass of tunix's engine that computes every log-probability under the rollout's masks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int
from tunix.rl import rl_cluster, utils
from tunix.rl.rl_cluster import ClusterConfig, Mode, Role, WeightPlacement
from tunix.sft.sharding_utils import shard_input

from jfsm._errors import Error, UnsupportedError
from jfsm.tunix import settings, weights
from jfsm.tunix.masks import masked_logprobs
from jfsm.tunix.rollout import Rollout
from jfsm.tunix.trainer import MaskedTrainer


class RLEngine(rl_cluster.RLEngine):
    """A replacement for tunix's `RLEngine` or `RLCluster` that trains under the constraint's masks.

    It takes the same arguments. `cluster_config.rollout_engine` must be `Rollout`, or a `functools.partial`
    of it. The policy's, the old and the reference log-probabilities, and the entropy, then follow each row's
    constraint, healing, processors, temperature and filters. The tests run tunix's GRPO and PPO learners. A
    loss of your own works if it goes through tunix's `compute_per_token_logps`.

    - The temperature and the filters are those of the training config, even for rows from an evaluation.
    - A filter such as `top_p` is computed from each model's own logits, and never drops the sampled token.
    - A row's masks are looked up by its ids among the rows of the last two global steps. Any other row is an
      error, and so are the rows of tunix's agentic learners, which join several turns.
    - Two prompts in one step that give the same ids under different masks are an error. That can happen with
      "Q:" and "Q: ".
    - Sequence packing (`max_seq_tokens_per_device`) and several JAX processes are refused. One process may
      use any mesh.
    """

    def __init__(self, *, cluster_config: ClusterConfig, **arguments: Any) -> None:
        _check_cluster(cluster_config)
        super().__init__(cluster_config=cluster_config, **arguments)
        self.rollout._global_step = lambda: self.global_steps
        # tunix makes the trainer itself, and has no hook for its class.
        trainer = self.actor_trainer
        trainer.__class__ = MaskedTrainer
        trainer.masks_of, trainer.temperature = self.rollout._masks, self._temperature

    def get_ref_per_token_logps(
        self,
        prompt_tokens: Int[ArrayLike, "batch width"],
        completion_tokens: Int[ArrayLike, "batch tokens"],
        pad_id: int,
        eos_id: int,
        micro_batch_size: int | None = None,
        **layout: Any,
    ) -> Float[Array, "batch tokens"]:
        """Returns the reference model's log-probabilities under the masks, with 0 past a row's end."""
        reference = self.inference_worker.get_model("reference")
        with self._get_mesh_and_logical_axis_rules_cm(Role.REFERENCE):
            return self._logprobs(
                *nnx.split(reference), prompt_tokens, completion_tokens, micro_batch_size, layout
            )

    def get_actor_per_token_logps(
        self,
        prompt_tokens: Int[ArrayLike, "batch width"],
        completion_tokens: Int[ArrayLike, "batch tokens"],
        pad_id: int,
        eos_id: int,
        micro_batch_size: int | None = None,
        temperature: float | None = None,
        **layout: Any,
    ) -> Float[Array, "batch tokens"]:
        """Returns the actor's masked log-probabilities at the rollout's weights, with 0 past a row's end."""
        if temperature not in (None, self._temperature):
            raise UnsupportedError(f"`temperature` must be the training config's, {self._temperature}.")
        graph, state = nnx.split(self.actor_trainer.model)
        # Learners never sync weights that are shared, so the snapshot that a sync takes would be stale.
        state = state if self._weight_placement is WeightPlacement.SHARED else self._anchor_policy_state
        with self._get_mesh_and_logical_axis_rules_cm(Role.ACTOR):
            return self._logprobs(graph, state, prompt_tokens, completion_tokens, micro_batch_size, layout)

    @property
    def _temperature(self) -> float:
        return self.get_rollout_config(Mode.TRAIN).temperature

    def _get_weight_placement(self, actor: nnx.Module) -> WeightPlacement:
        """Reports when the rollout shares the actor's arrays.

        tunix assumes that any rollout but its own holds a copy, and would overwrite shared weights with old
        ones.
        """
        place = self.r2m[Role.ROLLOUT], self.get_rollout_config(Mode.TRAIN).data_type
        return WeightPlacement.SHARED if weights.can_share(actor, *place) else WeightPlacement.SEPARATE

    def _logprobs(
        self, graph: Any, state: Any, prompts: Any, completions: Any, size: int | None, layout: dict[str, Any]
    ) -> Float[Array, "batch tokens"]:
        # The padding already tells which tokens are real.
        if packed := [name for name, value in layout.items() if value is not None and name != "token_mask"]:
            raise UnsupportedError(f"`{packed[0]}` is not supported, since masks are found for whole rows.")
        state = utils.put_params_on_memory_kind(state, self._default_memory_kind)
        policy = self.rollout._policy(nnx.merge(graph, state))
        prompts, completions, parts = np.asarray(prompts), np.asarray(completions), []
        for rows in utils.chunk_slices_by_size(stop=len(prompts), step=size or len(prompts)):
            masks = self.rollout._masks(prompts[rows], completions[rows])
            own = shard_input(prompts[rows], self.cluster_config.training_config.data_sharding_axis)
            parts.append(masked_logprobs(policy, masks, own))
        return jnp.concatenate(parts)


def _check_cluster(config: ClusterConfig) -> None:
    kind = getattr(config.rollout_engine, "func", config.rollout_engine)
    if not (isinstance(kind, type) and issubclass(kind, Rollout)):
        raise Error(
            f"`rollout_engine` must be `functools.partial(jfsm.tunix.Rollout, fsm=...)`, not {kind!r}. For "
            "another rollout, use tunix's own RLEngine."
        )
    if config.training_config.sequence_packing_enabled:
        raise UnsupportedError(
            "`max_seq_tokens_per_device` is not supported, since sequence packing joins rows, whose masks "
            "are found by their ids."
        )
    if jax.process_count() > 1:
        raise UnsupportedError(
            "Several processes are not supported, since each knows only its own rows' masks."
        )
    each = config.rollout_config
    if isinstance(each, dict) and Mode.TRAIN in each:  # An evaluation may come hours into a run.
        for own in each.values():
            settings.check_config(own, each[Mode.TRAIN])
