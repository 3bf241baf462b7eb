"""The models, vocabularies and constraints that the sections share."""

import base64
import functools
import importlib.metadata
import json
import random
from string import ascii_lowercase
from typing import Any

import jax

import jfsm
from jfsm.models.loading import random_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "([a-z]+ ){300}"  # cannot end within a run, so every side makes the same number of tokens
PROMPT = "Here is a long list of English words, each followed by a space, that goes on: "
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "maximum": 120, "minimum": 0},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 8, "maxItems": 8}  # too long to end within a run
_TEXT, _COUNT = {"type": "string"}, {"type": "integer"}
# Its table needs no stack. That of `ORDER` has counters and sets of keys, and that of `TAGS` a set of items
# too.
CONTACT = {"type": "object", "properties": {"name": _TEXT, "age": _COUNT}, "required": ["name", "age"]}
_LINE = {
    "type": "object",
    "properties": {"note": _TEXT, "item": _TEXT, "count": _COUNT},
    "required": ["item"],
}
ORDER = {
    "type": "object",
    "properties": {
        "customer": _TEXT | {"maxLength": 2000},
        "gift": {"type": "boolean"},
        "lines": {"type": "array", "items": _LINE, "minItems": 8, "maxItems": 50},
    },
    "required": ["lines"],
}
TAGS = {"type": "array", "items": _TEXT, "uniqueItems": True, "minItems": 8}
TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TOY = {**TINY, "vocab_size": 512, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMOLLM_SHAPE = {
    **TINY,
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
LLAMA_8B_SHAPE = {
    **TINY,
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
LLAMA_70B_SHAPE = {
    **LLAMA_8B_SHAPE,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_SMALL_SHAPE = {  # Qwen3-0.6B
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_MOE_SHAPE = {  # Qwen3-30B-A3B
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
# XLA's flag that moves a loop into the CUDA graph of its body.
LOOP_IN_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CUDNN,COLLECTIVES,CONDITIONAL,WHILE"
}
QWEN3_5_SHAPE = {"model_type": "qwen3_5_text", "full_attention_interval": 2}  # 9B, but half recurrent


JSON_GRAMMAR = r"""
root   ::= "{" (string ": " value (", " string ": " value)*)? "}"
value  ::= root | "[" (value (", " value)*)? "]" | string | "-"? [0-9]+ | "true" | "false" | "null"
string ::= "\"" ([^"\\\x00-\x1f] | "\\" ["\\bfnrt])* "\""
"""


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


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


@functools.cache
def made_up(size: int) -> jfsm.Vocabulary:
    """End-of-text, every byte, and random words. What a step costs does not depend on their letters."""
    rng = random.Random(0)
    tokens = dict.fromkeys([None, *(bytes([byte]) for byte in range(256))])
    while len(tokens) < size:
        word = rng.choice(["", " ", " ", "_", '"']) + "".join(
            rng.choices(ascii_lowercase, k=rng.randint(2, 9))
        )
        tokens[word.encode()] = None
    return jfsm.Vocabulary(list(tokens), eos_ids=0)


def random_params(
    fields: dict[str, Any], vocabulary: jfsm.Vocabulary | None = None, quantized: bool = False
) -> Any:
    """In float32 on a CPU, and bfloat16 elsewhere."""
    vocabulary, dtype = vocabulary or made_up(fields["vocab_size"]), "float32" if on_cpu() else "bfloat16"
    return random_model(
        {"vocab_size": len(vocabulary), **fields}, vocabulary, jax.random.key(0), dtype, quantized=quantized
    )
