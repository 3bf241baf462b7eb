"""SmolLM2 at batch 1 beside llama.cpp's server, in float32 and at 8 bits. Both are greedy."""

import contextlib
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

import jfsm
from bench import gguf_file, subjects, tasks
from bench.drafts import TOKENS, decoding_timer
from bench.timing import Comparison, Timer, compare, rate

FORMS = {"float32": ("F32", None), "8 bits": ("Q8_0", "int8")}


def run(rounds: int, program: str) -> Iterator[Comparison]:
    for form, (kind, quantize) in FORMS.items():
        params = jfsm.load(subjects.SMOLLM, dtype="float32", quantize=quantize)
        with _server(program, kind) as client:
            ask = functools.partial(_ask, client)
            ids = params.tokenizer(subjects.PROMPT)["input_ids"]
            if (
                quantize is None
                and ask(ids)["tokens"][:16]
                != jfsm.generate(params, None, ids, heal=False).tokens[:16].tolist()
            ):
                raise RuntimeError("llama.cpp gives other tokens, so it is not running the same model.")
            sides = {
                "llama.cpp": functools.partial(_decoding_rate, ask, ids),
                "jfsm, draft_tokens=0": _inverse(decoding_timer(params, [(None, ids)], draft_tokens=0)),
            }
            yield compare(f"Free text, {form}, decoding", "tokens/s", sides, 3 * rounds)
            yield from _on_json(params, ask, form)


def _on_json(params: Any, ask: Any, form: str) -> Iterator[Comparison]:
    """The sides take turns on each task, and the tasks stand in for rounds."""

    def measure(task: tasks.Task) -> tuple[dict[str, list[float]], ...]:
        ids = params.tokenizer.apply_chat_template(task.chat, add_generation_prompt=True)["input_ids"]
        fsm = jfsm.json_schema(task.schema)
        theirs = functools.partial(ask, json_schema=task.schema)
        decoding = {
            "llama.cpp": functools.partial(_decoding_rate, theirs, ids),
            "jfsm": _inverse(decoding_timer(params, [(fsm, ids)])),
        }
        whole = {
            "llama.cpp": rate(lambda: len(theirs(ids)["tokens"])),
            "jfsm": rate(lambda: int(jfsm.generate(params, fsm, ids, max_tokens=TOKENS).lengths)),
        }
        return tuple(compare("", "", sides, 1).samples for sides in (decoding, whole))

    for what, each in zip(
        ("decoding", "with the prompt"), zip(*map(measure, tasks.TASKS), strict=True), strict=True
    ):
        yield Comparison(
            f"JSON, {form}, {what}", "tokens/s", {name: [one[name][0] for one in each] for name in each[0]}
        )


def _inverse(milliseconds: Timer) -> Timer:
    return lambda: 1e3 / milliseconds()


def _decoding_rate(ask: Any, ids: list[int]) -> float:
    """By the server's own clock, which starts at the first token."""
    timings = ask(ids)["timings"]
    return 1e3 * (timings["predicted_n"] - 1) / timings["predicted_ms"]


def _ask(client: httpx.Client, ids: list[int], **options: Any) -> dict[str, Any]:
    fields = {
        "prompt": ids,
        "n_predict": TOKENS,
        "temperature": 0,
        "cache_prompt": False,
        "return_tokens": True,
    }
    return client.post("/completion", json=fields | options).raise_for_status().json()


@contextlib.contextmanager
def _server(program: str, kind: str) -> Iterator[httpx.Client]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model, socket, log = (Path(folder, name) for name in ("model.gguf", "server.sock", "log"))
        gguf_file.write(subjects.SMOLLM, model, kind)
        options = f"--offline --parallel 1 --ctx-size 512 --cache-ram 0 --threads {os.cpu_count()}".split()
        command = [program, "--model", model, "--host", socket, *options]
        output = stack.enter_context(log.open("w"))
        server = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
        stack.callback(server.terminate)
        transport = httpx.HTTPTransport(uds=str(socket))
        client = stack.enter_context(
            httpx.Client(transport=transport, base_url="http://localhost", timeout=120)
        )
        while not (socket.exists() and client.get("/health").is_success):
            if server.poll() is not None:
                raise RuntimeError(f"{program} has stopped:\n{log.read_text()}")
            time.sleep(0.2)
        yield client
