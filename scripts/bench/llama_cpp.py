"""SmolLM2 at batch 1 beside llama.cpp's server, in float32 and at 8 bits. Both are greedy."""

import contextlib
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx

import jfsm
from bench import gguf_file, subjects, tasks
from bench.drafts import TOKENS, answer, decoding_timer
from bench.timing import Comparison, compare, rate

FORMS = {"float32": ("F32", None), "8 bits": ("Q8_0", "int8")}
# Its defaults match runs of 12 tokens or more, which these short answers never have.
SPECULATION = [
    "none",
    "ngram-cache --spec-draft-n-max 7",
    "ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4",
    "ngram-map-k --spec-ngram-map-k-size-n 2 --spec-ngram-map-k-size-m 4",
    *(
        f"ngram-mod --spec-ngram-mod-n-match {match} --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max {most}"
        for match in (1, 2, 3)
        for most in (3, 7)
    ),
]
Ask = Callable[..., dict[str, Any]]


def run(rounds: int, program: str) -> Iterator[Comparison]:
    for form, (kind, quantize) in FORMS.items():
        params = jfsm.load(subjects.SMOLLM, dtype="float32", quantize=quantize)
        with tempfile.TemporaryDirectory() as folder:
            gguf_file.write(subjects.SMOLLM, Path(folder, "model.gguf"), kind)
            server = functools.partial(_server, program, Path(folder))
            with server("none") as ask:
                yield _free_text(params, ask, form, rounds)
            yield from _extractions(params, server, form, rounds)


def _free_text(params: Any, ask: Ask, form: str, rounds: int) -> Comparison:
    ids, ours = params.tokenizer(subjects.PROMPT)["input_ids"], functools.partial(jfsm.generate, heal=False)
    if form == "float32" and ask(ids)["tokens"][:16] != ours(params, None, ids).tokens[:16].tolist():
        raise RuntimeError("llama.cpp gives other tokens, so it is not running the same model.")

    def theirs() -> float:
        """By the server's own clock, which starts at the first token."""
        timings = ask(ids)["timings"]
        return 1e3 * (timings["predicted_n"] - 1) / timings["predicted_ms"]

    milliseconds = decoding_timer(params, None, ids, draft_tokens=0)
    sides = {"llama.cpp": theirs, "jfsm, draft_tokens=0": lambda: 1e3 / milliseconds()}
    return compare(f"Free text, {form}, decoding", "tokens/s", sides, 2 * rounds)


def _extractions(params: Any, server: Any, form: str, rounds: int) -> Iterator[Comparison]:
    def ids(chat: Any) -> list[int]:
        return params.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def theirs(some: list[tasks.Task], speculation: str) -> float:
        """With a new server, since one would remember the last round's answers."""
        with server(speculation) as ask:
            ask(ids(tasks.PROSE[0]), n_predict=8)
            return rate(lambda: sum(len(ask(ids(x.chat), json_schema=x.schema)["tokens"]) for x in some))()

    tried = {each: [theirs(tasks.SHIPMENTS, each)] for each in SPECULATION}
    yield Comparison(f"llama.cpp's kinds of speculation, {form}", "tokens/s", tried)
    best = max(tried, key=tried.__getitem__)
    for name in ("shipments", "bug reports"):
        some = tasks.WORKLOADS[name]
        ours = rate(lambda some=some: int(answer(params, some, batch_size=1).lengths.sum()))
        ours()
        sides = {"llama.cpp": functools.partial(theirs, some, best), "jfsm": ours}
        yield compare(f"A dozen {name} with their prompts, {form}", "tokens/s", sides, rounds, warm=False)


@contextlib.contextmanager
def _server(program: str, folder: Path, speculation: str) -> Iterator[Ask]:
    socket, log = folder / "server.sock", folder / "log"
    socket.unlink(missing_ok=True)
    options = f"--offline --parallel 1 --ctx-size 512 --threads {os.cpu_count()} --spec-type {speculation}"
    command = [program, "--model", folder / "model.gguf", "--host", socket, *options.split()]
    with contextlib.ExitStack() as stack:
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

        def ask(ids: list[int], **more: Any) -> dict[str, Any]:
            fields = {"n_predict": TOKENS, "temperature": 0, "cache_prompt": True, "return_tokens": True}
            return client.post("/completion", json=fields | more | {"prompt": ids}).raise_for_status().json()

        yield ask
