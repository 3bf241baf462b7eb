"""The models, vocabularies and constraints that the sections share."""

import base64
import functools
import importlib.metadata
import json
from typing import Any

import jax

import jfsm
from jfsm.models.loading import random_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "([a-z]+ ){300}"  # cannot end within a run, so every side makes the same number of tokens
PROMPT = "Here is a long list of English words, each followed by a space, that goes on: "
TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


@functools.cache
def smollm() -> Any:
    return jfsm.load(SMOLLM, dtype="float32")


def tekken_path() -> str:
    package = importlib.metadata.distribution("mistral-common")
    return str(package.locate_file("mistral_common/data/tekken_240911.json"))


@functools.cache
def tekken() -> jfsm.Vocabulary:
    """Mistral's 131,072 tokens. The first thousand are special."""
    with open(tekken_path(), "rb") as file:
        fields = json.load(file)
    special, size = (fields["config"][name] for name in ("default_num_special_tokens", "default_vocab_size"))
    tokens = [base64.b64decode(entry["token_bytes"]) for entry in fields["vocab"][: size - special]]
    return jfsm.Vocabulary([None] * special + tokens, eos_ids=2)


def random_params(fields: dict[str, Any], vocabulary: jfsm.Vocabulary, dtype: str = "float32") -> Any:
    return random_model({"vocab_size": len(vocabulary), **fields}, vocabulary, jax.random.key(0), dtype)
