"""A subclass of tunix's trainer that applies each batch's masks between the model and the loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from tunix.rl.trainer import Trainer

from jfsm.tunix.masks import MaskedModel, Masks


class _MaskedExample(NamedTuple):
    example: Any
    # tunix shards the first axis of every leaf, but every device needs the whole table. So each leaf of the
    # masks gets an extra leading axis of size 1.
    masks: Masks

    @property
    def is_update_step(self) -> Any:
        return getattr(self.example, "is_update_step", None)


class MaskedTrainer(Trainer):
    masks_of: Callable[[Any, Any], Masks]  # takes the ids of the prompts and of the completions
    temperature: float

    def with_loss_fn(self, loss_fn: Callable[..., Any], has_aux: bool = False) -> "MaskedTrainer":
        def masked_loss(model: nnx.Module, inputs: dict[str, Any], masks: Masks) -> Any:
            masks = jax.tree.map(lambda leaf: leaf[0], masks)
            return loss_fn(MaskedModel(model, masks, self.temperature), **inputs)

        return super().with_loss_fn(masked_loss, has_aux)

    def with_gen_model_input_fn(self, gen_model_input_fn: Callable[[Any], Any]) -> "MaskedTrainer":
        return super().with_gen_model_input_fn(
            lambda given: {"inputs": gen_model_input_fn(given.example), "masks": given.masks}
        )

    def _prepare_inputs(self, input_data: Any) -> _MaskedExample:
        masks = self.masks_of(input_data.prompt_ids, input_data.completion_ids)
        return _MaskedExample(input_data, jax.tree.map(lambda leaf: leaf[None], masks))
