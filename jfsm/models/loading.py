"""`load`: a model from a folder, or by name from the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jfsm._errors import Error
from jfsm.models.checkpoint import read_weights
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config
from jfsm.models.sharding import check_mesh
from jfsm.models.weights import random_weights
from jfsm.tokens import Vocabulary


def load(
    name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None, mesh: Mesh | None = None
) -> Decoder:
    """Loads a GPT-2, Llama, Mistral, Qwen or Gemma model and its tokenizer from Hugging Face safetensors.

    Args:
        name_or_folder: A folder as `save_pretrained` writes it, or a model's name on the Hub.
        dtype: float32, bfloat16 or float16. By default float32 on CPU, and the checkpoint's elsewhere.
        mesh: Devices to spread the model over. An axis named "model", "tensor" or "tp" splits the weights,
            and one named "data", "batch", "dp", "fsdp" or "replica" splits the rows of a batch.

    Returns:
        `params` for `generate`: a Flax NNX module, and a pytree whose leaves are the weights.

    Example:
        >>> params = jfsm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> params.vocabulary
        Vocabulary(49,152 tokens, eos_ids=(2,))
    """
    check_mesh(mesh)
    if dtype is None and jax.default_backend() == "cpu":
        dtype = jnp.float32
    weights_dtype = None if dtype is None else _checked_dtype(dtype)
    source = _Source(name_or_folder)
    fields = source.read_json("config.json")
    if fields is None:
        raise Error(f"{source.name} has no config.json.")
    config = read_config(fields)
    eos_ids = [*_eos_ids(fields), *_eos_ids(source.read_json("generation_config.json") or {})]
    files = source.weight_files()
    vocabulary = Vocabulary.from_tokenizer(source.tokenizer(), eos_ids=eos_ids)
    return Decoder(config, read_weights(config, files, weights_dtype, mesh), vocabulary)


def random_model(
    fields: Mapping[str, Any],
    vocabulary: Vocabulary,
    key: jax.Array,
    dtype: DTypeLike = jnp.float32,
    *,
    mesh: Mesh | None = None,
) -> Decoder:
    """A model with random weights, from the fields of a `config.json`. For benchmarks and tests."""
    check_mesh(mesh)
    config = read_config(fields)
    return Decoder(config, random_weights(config, key, _checked_dtype(dtype), mesh), vocabulary)


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    problem = f"dtype must be float32, bfloat16 or float16, not {dtype!r}."
    try:
        checked = jnp.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise Error(problem) from error
    if checked not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise Error(problem)
    return checked


def _eos_ids(fields: Mapping[str, Any]) -> list[int]:
    ids = fields.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


class _Source:
    """A model's files. Those on the Hub are downloaded when they are asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise Error(f"load takes a model's name or folder, not a {type(name_or_folder).__name__}.")
        self.name = os.path.expanduser(name_or_folder)
        self.is_folder = os.path.isdir(self.name)
        is_path = not isinstance(name_or_folder, str) or self.name.startswith(".") or os.path.isabs(self.name)
        if not self.is_folder and (is_path or os.path.exists(self.name)):
            raise Error(f"{self.name} is not a folder. load takes the folder that holds config.json.")

    def find(self, filename: str) -> Path | None:
        if self.is_folder:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            # Only the config is sure to exist. Offline, any other file that is not cached counts as absent.
            if isinstance(error, errors.EntryNotFoundError) and filename != "config.json":
                return None
            raise Error(
                f"{self.name!r} is not a folder, and its {filename} could not be fetched from the "
                f"Hugging Face Hub: {error}"
            ) from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise Error(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise Error(f"{path} must hold a JSON object.")
        return fields

    def weight_files(self) -> list[Path]:
        if whole := self.find("model.safetensors"):
            return [whole]
        index = self.read_json("model.safetensors.index.json")
        if index is None:
            raise Error(
                f"Found neither model.safetensors nor model.safetensors.index.json in {self.name}. "
                "jfsm reads only safetensors, which save_pretrained in transformers writes."
            )
        if not isinstance(index.get("weight_map"), dict):
            raise Error(f"model.safetensors.index.json in {self.name} has no weight_map.")
        shards = []
        for filename in sorted(set(index["weight_map"].values())):
            shard = self.find(filename)
            if shard is None:
                raise Error(f"{self.name} lacks {filename}, which model.safetensors.index.json lists.")
            shards.append(shard)
        return shards

    def tokenizer(self) -> Any:
        # Given no files, transformers makes an empty tokenizer without a word.
        if not any(map(self.find, ("tokenizer.json", "vocab.json", "tokenizer.model"))):
            raise Error(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
        logger = logging.getLogger("transformers")
        logger.addFilter(_is_not_about_torch)
        try:
            from transformers import AutoTokenizer
        finally:
            logger.removeFilter(_is_not_about_torch)
        try:
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
            raise Error(f"The tokenizer of {self.name} could not be loaded: {error}") from error


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()
