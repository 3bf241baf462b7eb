"""`lora.load`: a model with the adapters in PEFT's files."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jfsm._errors import UnsupportedError
from jfsm.models.adapters import (
    Change,
    embedding_and_head,
    modules,
    with_adapters,
)
from jfsm.models.checkpoints.files import ADAPTER_CONFIG
from jfsm.models.checkpoints.source import Source
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.peft.reading import base_model, read_changes, without_own_copies


def load(
    params: Decoder,
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
) -> Decoder:
    """The same model with the LoRA adapters that PEFT or `jfsm.lora.save` wrote.

    `name_or_folder` is a folder or a name on the Hub, and the options are those of `jfsm.load`. The settings
    below are read as PEFT reads them. Any other that changes the result, such as DoRA or PiSSA, is refused.

    - Ranks and alphas by module, rsLoRA, chosen layers, and LoRA on the embedding or the head.
    - `modules_to_save`, for the embedding, the head, norms, and matrices that jfsm does not fuse with others.
      These become `nnx.LoRAParam`s in the model's dtype, so they train with the rest of the adapter.
    - `trainable_token_indices`. The rows go into the frozen weights, and `lora.save` writes them again.
    - `ensure_weight_tying`. Without it, changing only a tied embedding or its head unties the two.

    An adapter whose modules or shapes are not the model's is an error, and so is a resized vocabulary. One
    that fits, but was made for another model, gives a warning. Two local folders count as one model only if
    they are the same folder. Other names do if they end alike, as `us/tiny` and `/models/tiny` do.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jfsm.lora.save(jfsm.lora.add(params, key=jax.random.key(0)), folder)
        ...     tuned = jfsm.lora.load(params, folder)
        >>> hasattr(tuned.layers[0].qkv, "lora")
        True
    """
    config, weights, origin = loaded(params, "lora.load")
    source = Source(name_or_folder, revision, subfolder, token, ADAPTER_CONFIG)
    available = modules(config, weights)
    settings, changes = read_changes(source, config, available)
    changes = without_own_copies(changes, available)
    embedding, head = embedding_and_head(config)
    of_head, of_embedding = changes.get(head, Change()), changes.get(embedding, Change())
    if config.tied_head and of_head.arrays and of_head.tokens not in ((), of_embedding.tokens):
        # The rows are written over the copy, so `save` could not give PEFT the one matrix that both share.
        raise UnsupportedError(
            f"The adapter in {source.name} replaces the tied embedding, and has other "
            "trainable_token_indices for the head than for the embedding. Merge it with PEFT first."
        )
    if config.tied_head and head in changes and _are_tied(of_embedding, of_head, settings):
        changes[head] = of_embedding
    tuned, base = with_adapters(params, changes), base_model(settings)
    if base and origin.name and not _is_same_model(base, origin.name):
        warnings.warn(f"The adapter fits, but it was made for {base}, not {origin.name}.", stacklevel=2)
    return tuned


def _are_tied(embedding: Change, head: Change, settings: Mapping[str, Any]) -> bool:
    """Both must change alike. Weights that go on training also need `ensure_weight_tying`, as in PEFT."""
    if embedding.replacement != head.replacement or (embedding.lora is None) != (head.lora is None):
        return False
    may_be_tied = settings.get("ensure_weight_tying") or not (embedding.lora or embedding.is_trained)
    return bool(may_be_tied) and jax.tree.all(jax.tree.map(np.array_equal, embedding, head))


def _is_same_model(first: str, second: str) -> bool:
    """Two local folders must be the same one. Other names must end alike, as a mirror's or a copy's do."""
    if os.path.isdir(first) and os.path.isdir(second):
        return os.path.samefile(first, second)

    def endings(name: str) -> set[str]:
        paths = [os.path.abspath(name), os.path.realpath(name)]
        # The Hub's cache keeps a model in models--owner--name/snapshots/commit.
        patterns = r".*/models--(?:[^/]*--)?([^/]+)/snapshots/.*", r".*/([^/]+)"
        found = (re.fullmatch(p, path.replace("\\", "/").lower()) for p in patterns for path in paths)
        return {match[1] for match in found if match}

    return bool(endings(first) & endings(second))
