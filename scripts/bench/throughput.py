"""Tokens per second beside `transformers`, on the same model in float32, prefill included."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import torch
import transformers
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, rate

TOKENS = 32
_jitted_generate = jax.jit(functools.partial(jfsm.generate, max_tokens=TOKENS))


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(subjects.SMOLLM, dtype=torch.float32)
    info = xgrammar.TokenizerInfo.from_huggingface(params.tokenizer, vocab_size=model.config.vocab_size)
    compiler = xgrammar.GrammarCompiler(info)
    words = jfsm.regex(subjects.WORDS), compiler.compile_regex(subjects.WORDS)
    people = (
        jfsm.json_schema(subjects.PEOPLE),
        compiler.compile_json_schema(subjects.PEOPLE, any_whitespace=False),
    )
    cases = {"words, greedy": (*words, None), "words, top-p": (*words, 0.9), "JSON, greedy": (*people, None)}
    for batch in (1, 16):
        ids = params.tokenizer([subjects.PROMPT] * batch, return_tensors="pt")
        for name, (fsm, grammar, top_p) in cases.items():
            theirs = functools.partial(_transformers, model, ids, top_p)
            sides = {
                "transformers with XGrammar": rate(functools.partial(theirs, grammar)),
                "jfsm": rate(functools.partial(_jfsm, params, fsm, batch, top_p)),
            }
            if name == "words, greedy":
                sides["transformers, no constraint"] = rate(functools.partial(theirs, None))
            if name == "JSON, greedy":
                arguments = params, jfsm.compile(fsm, params), ids["input_ids"].numpy()
                sides["jfsm under jit"] = rate(functools.partial(_jfsm_under_jit, *arguments))
            yield compare(f"Batch {batch}, {name}", "tokens/s", sides, rounds)


def _jfsm(params: Any, fsm: jfsm.Automaton, batch: int, top_p: float | None) -> int:
    sampling = {"key": jax.random.key(0), "top_p": top_p} if top_p else {}
    out = jfsm.generate(params, fsm, [subjects.PROMPT] * batch, max_tokens=TOKENS, **sampling)
    return int(jax.device_get(out.lengths).sum())


def _jfsm_under_jit(params: Any, table: jfsm.TokenFSM, ids: Any) -> int:
    """Traced prompts are not padded to a bucket."""
    return int(jax.device_get(_jitted_generate(params, table, ids).lengths).sum())


@torch.inference_mode()
def _transformers(model: Any, ids: Any, top_p: float | None, grammar: Any) -> int:
    options = {"logits_processor": [LogitsProcessor(grammar)]} if grammar else {"min_new_tokens": TOKENS}
    sampling = {"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {"do_sample": False}
    tokens = model.generate(**ids, max_new_tokens=TOKENS, **sampling, **options)
    return tokens.numel() - ids["input_ids"].numel()
