"""Tokens per second beside `transformers`, on the same model in float32, with the prompts' reading.

Both sides are greedy. jfsm has its default options, and `transformers` each of the settings that may speed it
up. Prompt lookup takes only one row, and XGrammar's processor cannot take back a guess.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

import jfsm
from bench import drafts, subjects, tasks
from bench.timing import Comparison, Timer, compare, rate

PROSE_TOKENS = 48


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(subjects.SMOLLM, dtype=torch.float32)
    info = xgrammar.TokenizerInfo.from_huggingface(params.tokenizer, vocab_size=model.config.vocab_size)
    compiler = xgrammar.GrammarCompiler(info)
    theirs = functools.partial(_transformers, model, params.tokenizer)

    def their_json(some: list[tasks.Task], **options: Any) -> int:
        grammars = [compiler.compile_json_schema(task.schema, any_whitespace=False) for task in some]
        chats = [task.chat for task in some]
        return theirs(chats, drafts.TOKENS, logits_processor=[LogitsProcessor(grammars)], **options)

    def our_json(some: list[tasks.Task]) -> int:
        return int(drafts.answer(params, some).lengths.sum())

    def their_prose(chats: list[Any], **options: Any) -> int:
        return theirs(chats, PROSE_TOKENS, **options)

    def our_prose(chats: list[Any]) -> int:
        return int(jfsm.generate(params, None, chats, max_tokens=PROSE_TOKENS).lengths.sum())

    # Prose comes first, since the static cache keeps the greatest length that it has had.
    kinds = {
        "prose": (tasks.PROSE, their_prose, our_prose, 96),
        "JSON": (tasks.TASKS, their_json, our_json, 320),
    }
    for kind, (rows, peer, ours, slots) in kinds.items():
        for batches in [[row] for row in rows[:4]], [rows]:
            size, timed = len(batches[0]), functools.partial(_over_batches, batches)
            settings = {"transformers": {}, "with torch.compile": _compiled(slots)}
            if kind == "prose" and size == 1:
                settings["with prompt lookup"] = {"prompt_lookup_num_tokens": 3}
            sides = {name: timed(functools.partial(peer, **options)) for name, options in settings.items()}
            yield compare(f"Batch {size}, {kind}", "tokens/s", sides | {"jfsm": timed(ours)}, rounds)


def _over_batches(batches: list[Any], generate: Callable[[Any], int]) -> Timer:
    return rate(lambda: sum(map(generate, batches)))


def _compiled(slots: int) -> dict[str, Any]:
    """A cache with room for every prompt and its answer, so that torch compiles once."""
    config = transformers.CompileConfig(mode="default", dynamic=False)
    config._compile_all_devices = True  # By default it compiles only for accelerators.
    return {"cache_implementation": "static", "max_cache_len": slots, "compile_config": config}


@torch.no_grad()
def _transformers(model: Any, tokenizer: Any, chats: list[Any], most: int, **options: Any) -> int:
    """The tokens of each row up to its end-of-text, and that one."""
    padding = {"padding": True, "return_tensors": "pt", "tokenizer_kwargs": {"padding_side": "left"}}
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **padding)
    tokens = model.generate(**ids, max_new_tokens=most, do_sample=False, **options)
    written = tokens[:, ids["input_ids"].shape[1] :]
    has_ended = (written == model.generation_config.eos_token_id).cumsum(dim=1) > 0
    return int((~has_ended).sum() + has_ended[:, -1].sum())
