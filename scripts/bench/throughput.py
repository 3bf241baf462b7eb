"""Tokens per second beside `transformers`, on the same model in float32, prefill included."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, rate

TOKENS = 48


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    model = transformers.AutoModelForCausalLM.from_pretrained(subjects.SMOLLM, dtype=torch.float32)
    info = xgrammar.TokenizerInfo.from_huggingface(params.tokenizer, vocab_size=model.config.vocab_size)
    grammar = xgrammar.GrammarCompiler(info).compile_regex(subjects.WORDS)
    for batch in (1, 16):
        ids = params.tokenizer([subjects.PROMPT] * batch, return_tensors="pt")
        sides = {
            "transformers with XGrammar": rate(functools.partial(_transformers, model, ids, grammar)),
            "transformers, no constraint": rate(functools.partial(_transformers, model, ids, None)),
            "jfsm": rate(functools.partial(_jfsm, params, jfsm.regex(subjects.WORDS), batch)),
        }
        yield compare(f"SmolLM2, batch {batch}, {subjects.WORDS}", "tokens/s", sides, rounds)


def _jfsm(params: Any, fsm: jfsm.Automaton, batch: int) -> int:
    return int(jfsm.generate(params, fsm, [subjects.PROMPT] * batch, max_tokens=TOKENS).lengths.sum())


@torch.inference_mode()
def _transformers(model: Any, ids: Any, grammar: Any) -> int:
    options = {"logits_processor": [LogitsProcessor(grammar)]} if grammar else {"min_new_tokens": TOKENS}
    tokens = model.generate(**ids, max_new_tokens=TOKENS, do_sample=False, **options)
    return tokens.numel() - ids["input_ids"].numel()
