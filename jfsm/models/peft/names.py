"""What PEFT calls an adapter's tensors.

After "base_model.model." and a module's name, they are:

- `lora_A.weight` and `lora_B.weight`, or for an embedding `lora_embedding_A` and `lora_embedding_B`.
- `weight` and `bias`, for a module in `modules_to_save`.
- `token_adapter.trainable_tokens_delta`, for the new rows (not differences) of `trainable_token_indices`.
- `base_layer.weight` or the like, for a frozen copy of the embedding or the head. PEFT loads it over the
  model's own, which it usually equals.
"""

import re
from collections.abc import Mapping

from jfsm.models.adapters import Module

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"
FROZEN = ("base_layer.weight", "token_adapter.base_layer.weight", "original_module.weight")
_AFTER_MODULE = r"\.(lora_|token_adapter\.|base_layer\.|original_module\.|modules_to_save\.|weight$|bias$).*"


def full_names(available: Mapping[str, Module], prefix: str) -> dict[str, str]:
    """The name of each module in the `transformers` model."""
    return {name: "lm_head" if name in ("lm_head", "embed_out") else prefix + name for name in available}


def module_of(tensor_name: str) -> str:
    return re.sub(_AFTER_MODULE, "", tensor_name)


def is_embedding(module: Module) -> bool:
    """To PEFT an embedding's inputs are the tokens, so its A is our `b.T`, and its B our `a.T`."""
    return module.path == ("embedding",)


def lora_names(module: Module) -> tuple[str, str]:
    if is_embedding(module):
        return "lora_embedding_A", "lora_embedding_B"
    return "lora_A.weight", "lora_B.weight"
