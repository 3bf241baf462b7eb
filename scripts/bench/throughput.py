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
from bench import drafts, subjects, tasks
from bench.timing import Comparison, compare, rate

TOKENS = 32
_jitted_generate = jax.jit(functools.partial(jfsm.generate, max_tokens=TOKENS))


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(subjects.SMOLLM, dtype=torch.float32)
    info = xgrammar.TokenizerInfo.from_huggingface(params.tokenizer, vocab_size=model.config.vocab_size)
    compiler = xgrammar.GrammarCompiler(info)
    fsm, grammar = jfsm.regex(subjects.WORDS), compiler.compile_regex(subjects.WORDS)
    for batch in (1, 16):
        prompts = [subjects.PROMPT] * batch
        ids = params.tokenizer(prompts, return_tensors="pt")
        for name, top_p in {"greedy": None, "top-p": 0.9}.items():
            theirs = functools.partial(_transformers, model, ids, top_p, TOKENS)
            sides = {
                "transformers with XGrammar": rate(functools.partial(theirs, grammar)),
                "jfsm": rate(functools.partial(_jfsm, params, fsm, prompts, top_p)),
            }
            if top_p is None:
                sides["transformers, no constraint"] = rate(functools.partial(theirs, None))
                arguments = params, jfsm.compile(fsm, params), ids["input_ids"].numpy()
                sides["jfsm under jit"] = rate(functools.partial(_jfsm_under_jit, *arguments))
            yield compare(f"Batch {batch}, words, {name}", "tokens/s", sides, rounds)
        yield _on_json(params, model, compiler, tasks.TASKS[:batch], rounds)


def _on_json(params: Any, model: Any, compiler: Any, some: list[tasks.Task], rounds: int) -> Comparison:
    """Each row has its own prompt and schema."""
    grammars = [compiler.compile_json_schema(task.schema, any_whitespace=False) for task in some]
    options = {"padding": True, "return_tensors": "pt", "tokenizer_kwargs": {"padding_side": "left"}}
    ids = params.tokenizer.apply_chat_template([x.chat for x in some], add_generation_prompt=True, **options)
    sides = {
        "transformers with XGrammar": rate(lambda: _transformers(model, ids, None, drafts.TOKENS, grammars)),
        "jfsm": rate(lambda: int(drafts.answer(params, some).lengths.sum())),
    }
    return compare(f"Batch {len(some)}, JSON, greedy", "tokens/s", sides, rounds)


def _jfsm(params: Any, fsm: jfsm.Automaton, prompts: list[str], top_p: float | None) -> int:
    sampling = {"key": jax.random.key(0), "top_p": top_p} if top_p else {}
    out = jfsm.generate(params, fsm, prompts, max_tokens=TOKENS, **sampling)
    return int(jax.device_get(out.lengths).sum())


def _jfsm_under_jit(params: Any, table: jfsm.TokenFSM, ids: Any) -> int:
    """Traced prompts are not padded to a bucket."""
    return int(jax.device_get(_jitted_generate(params, table, ids).lengths).sum())


@torch.inference_mode()
def _transformers(model: Any, ids: Any, top_p: float | None, most: int, grammar: Any) -> int:
    """The tokens of each row up to its end-of-text, and that one."""
    options = {"logits_processor": [LogitsProcessor(grammar)]} if grammar else {"min_new_tokens": most}
    sampling = {"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {"do_sample": False}
    tokens = model.generate(**ids, max_new_tokens=most, **sampling, **options)[:, ids["input_ids"].shape[1] :]
    has_ended = (tokens == model.generation_config.eos_token_id).cumsum(dim=1) > 0
    return int((~has_ended).sum() + has_ended[:, -1].sum())
