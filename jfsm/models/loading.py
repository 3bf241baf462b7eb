"""`load`: a model from a folder, or by name from the Hugging Face Hub."""

import itertools
import os
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jfsm._errors import Error
from jfsm._values import read_flag
from jfsm.models.checkpoints.dequantizing import read_quantization
from jfsm.models.checkpoints.files import ADAPTER_CONFIG, weight_files
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.tensors import open_tensors, read_weights
from jfsm.models.checkpoints.tokenizer import read_tokenizer
from jfsm.models.decoder import Decoder
from jfsm.models.families import read_config, text_fields
from jfsm.models.generation_config import read_settings, suppressed_ids
from jfsm.models.origin import Origin
from jfsm.models.sharding import check_mesh
from jfsm.models.weights import random_weights
from jfsm.tokens import Vocabulary


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    quantize: Literal["int8"] | None = None,
    mesh: Mesh | None = None,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    ignore_adapter: bool = False,
) -> Decoder:
    """Loads a language model and its tokenizer from Hugging Face safetensors.

    A checkpoint that is already quantized is dequantized as it loads, one tensor at a time. Its weights then
    take the memory of `dtype`, or one byte each with `quantize="int8"`. Activations are not rounded, so the
    logits are those of `transformers` with `dequantize=True`. These values of `quant_method` are read:

    - `fp8` (as DeepSeek, Qwen and Mistral publish it), `mxfp8`, `fbgemm_fp8`, and `compressed-tensors` with
      8-bit float weights. There may be a scale for each block, each row or each tensor.
    - `mxfp4`, as gpt-oss stores its experts.

    Any other, such as AWQ, GPTQ or bitsandbytes, is refused by name.

    Args:
        name_or_folder: A folder as `save_pretrained` writes it, or a model's name on the Hub.
        dtype: float32, bfloat16 or float16. By default float32 on CPU, and the checkpoint's elsewhere.
        quantize: "int8" rounds each matrix to 8 bits, with a scale for each row. The rest stays in `dtype`.
        mesh: Devices to spread the model over. An axis named "model", "tensor" or "tp" splits the weights,
            and one named "data", "batch", "dp", "fsdp" or "replica" splits the rows of a batch.
        revision: A branch, a tag or a commit's hash on the Hub. By default, the main branch.
        subfolder: Where in the repository or folder the checkpoint's files are.
        token: For a private or gated model. By default, the one that you logged in with; False sends none.
        ignore_adapter: Reads the weights alone from a checkpoint that also holds an adapter. By default such
            a checkpoint is refused, since its weights may or may not include the adapter.

    Returns:
        `params` for `generate`: a Flax NNX module, and a pytree whose leaves are the weights. Two loads of
        one checkpoint share compiled programs while their tokenizers have the same settings. If a jitted
        function returns both, they come back with one tokenizer object.

    Example:
        >>> params = jfsm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> params.vocabulary
        Vocabulary(49,152 tokens, eos_ids=(2,))
    """
    check_mesh(mesh)
    if quantize not in (None, "int8"):
        raise Error(f'quantize must be "int8" or None, not {quantize!r}.')
    if dtype is None and jax.default_backend() == "cpu":
        dtype = jnp.float32
    weights_dtype = None if dtype is None else _checked_dtype(dtype)
    source = Source(name_or_folder, revision, subfolder, token)
    fields = source.read_json("config.json") or {}
    config, stored_as = read_config(fields), read_quantization(fields)
    generation_config = source.read_json("generation_config.json")
    given = {"config.json": text_fields(fields), "generation_config.json": generation_config or {}}
    eos_ids_by_file = {filename: _eos_ids(filename, settings) for filename, settings in given.items()}
    if not read_flag("ignore_adapter", ignore_adapter) and source.find(ADAPTER_CONFIG):
        raise Error(
            f"{source.name} also holds an adapter, and nothing says whether its weights include it. To "
            "read the weights alone, pass `ignore_adapter=True`. To add the adapter, as transformers does, "
            "then give them to `jfsm.lora.load` with the same name."
        )
    files = weight_files(source)
    if fields["model_type"] == "mistral3":  # transformers says that these are tied even when it saves a head.
        has_head = "lm_head.weight" in open_tensors(files, config)
        fields["tie_word_embeddings"] = not has_head and text_fields(fields).get("tie_word_embeddings", True)
        config = read_config(fields)
    tokenizer = read_tokenizer(source, fields)
    vocabulary = _vocabulary(tokenizer, eos_ids_by_file)
    suppressed = suppressed_ids(
        read_settings(fields, generation_config), min(len(vocabulary), config.vocab_size)
    )
    weights = read_weights(config, files, stored_as, weights_dtype, mesh, quantize is not None)
    return Decoder(
        config, weights, vocabulary, Origin(source.checkpoint, fields, generation_config, suppressed)
    )


def random_model(
    fields: Mapping[str, Any],
    vocabulary: Vocabulary,
    key: jax.Array,
    dtype: DTypeLike = jnp.float32,
    *,
    mesh: Mesh | None = None,
    quantized: bool = False,
) -> Decoder:
    """A model with random weights, from the fields of a `config.json`. For benchmarks and tests."""
    check_mesh(mesh)
    config = read_config(fields)
    weights = random_weights(config, key, _checked_dtype(dtype), mesh, quantized)
    return Decoder(config, weights, vocabulary, Origin("", dict(fields)))


def _checked_dtype(dtype: DTypeLike) -> np.dtype:
    problem = f"dtype must be float32, bfloat16 or float16, not {dtype!r}."
    try:
        checked = jnp.dtype(dtype)
    except (TypeError, ValueError) as error:
        raise Error(problem) from error
    if checked not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise Error(problem + ' For 8-bit weights, give quantize="int8".' * (checked.itemsize == 1))
    return checked


def _eos_ids(filename: str, settings: Mapping[str, Any]) -> list[int]:
    given = settings.get("eos_token_id")
    ids = [] if given is None else given if isinstance(given, list) else [given]
    if any(type(id_) is not int for id_ in ids):
        raise Error(
            f"In {filename}, eos_token_id must be a token's id or a list of them, not {reprlib.repr(given)}."
        )
    return ids


def _vocabulary(tokenizer: Any, eos_ids_by_file: Mapping[str, list[int]]) -> Vocabulary:
    """Adds the end-of-text ids that each config file names, and warns of those that are no token."""
    try:
        return Vocabulary.from_tokenizer(tokenizer, eos_ids=itertools.chain(*eos_ids_by_file.values()))
    except Error:
        size = len(Vocabulary.from_tokenizer(tokenizer))
    for filename, ids in eos_ids_by_file.items():
        if outside := [id_ for id_ in ids if not 0 <= id_ < size]:
            warnings.warn(
                f"In {filename}, eos_token_id has {outside[0]}, but the tokenizer's ids are 0 to {size - 1}. "
                "No such token can be written, so it is left out.",
                stacklevel=3,
            )
    inside = (id_ for ids in eos_ids_by_file.values() for id_ in ids if 0 <= id_ < size)
    return Vocabulary.from_tokenizer(tokenizer, eos_ids=inside)
