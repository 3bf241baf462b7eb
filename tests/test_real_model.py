import functools
import io
import os
import pathlib
import re
import subprocess
import sys
from unittest import mock

import pytest

import jfsm
from jfsm import cli
from scripts.template_coverage import calls_in
from tests.test_docs import blocks

pytestmark = pytest.mark.hub
DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
MODELS = pathlib.Path(__file__).parents[1] / "models"


@pytest.mark.slow
def test_the_command_prints_a_date(capsys):
    assert cli.main(["Apollo 11 landed on ", "--regex", DATE]) == 0
    assert re.fullmatch(DATE + "\n", capsys.readouterr().out)


@pytest.mark.slow
def test_the_command_takes_choices_and_stop_strings(capsys):
    arguments = ["The capital of France is", "--choice", " Rome, Italy", "--choice", " Paris, France"]
    assert cli.main([*arguments, "--stop-at", ","]) == 0
    assert capsys.readouterr().out == " Paris,\n"


@pytest.mark.slow
def test_the_command_heals_its_prompt_at_no_cost_in_tokens(capsys):
    arguments = ["The capital of France is ", "--regex", "[A-Z][a-z]{4}"]
    assert cli.main(arguments) == 0
    assert capsys.readouterr().out == "Paris\n"
    assert cli.main(["Apollo 11 landed on the Moon in ", "--regex", "[0-9]{4}", "--max-tokens", "4"]) == 0
    with mock.patch.object(jfsm, "generate", side_effect=jfsm.Error) as generate:
        for flags in ([], ["--no-heal"]):
            cli.main([*arguments, "--max-tokens", "256", *flags])
    calls = [(call.kwargs.get("heal"), call.kwargs["max_tokens"]) for call in generate.call_args_list]
    assert calls == [(None, [257]), (False, [256])]


@pytest.mark.slow
def test_the_commands_token_for_healing_is_added_only_where_it_is_spent_and_fits(capsys):
    model = ["--model", str(MODELS / "gpt2")]
    assert cli.main(["a", *model, "--regex", "[0-9]{9}", "--max-tokens", "2"]) == 1
    assert len(capsys.readouterr().out.strip()) == 2
    assert cli.main(["ab c", *model, "--heal", "--regex", "[0-9]{2}", "--max-tokens", "124"]) == 0


@pytest.mark.slow
def test_a_second_run_of_the_command_compiles_nothing(tmp_path):
    def programs_after(prompt, pattern):
        command = [
            sys.executable,
            "-c",
            "from jfsm.cli import main; exit(main())",
            prompt,
            "--regex",
            pattern,
        ]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        subprocess.run([*command, "--model", MODELS / "llama"], env=environment, check=True)
        return {path.name for path in (tmp_path / "jfsm").glob("*-cache")}

    first = programs_after("Born in ", "[0-9]{4}")
    assert any("_run" in name for name in first)
    assert programs_after("It was ", "(red|blue)") == first


def test_the_command_reports_bad_input_and_unfinished_text(capsys):
    assert cli.main(["x", "--regex", r"(a)\1"]) == 2
    assert "reference" in capsys.readouterr().err
    short = ["x", "--model", str(MODELS / "llama"), "--max-tokens", "9", "--regex"]
    assert cli.main([*short, "[0-9]{30}"]) == 1
    assert "--max-tokens" in capsys.readouterr().err
    assert cli.main([*short, "[0-9]{9}[0-9]{4}|[0-9]{9}"]) == 1


@pytest.mark.parametrize(
    "typed", [b"Ana is\n31 ", b"Ana is\n31 \n", b"\xef\xbb\xbfAna is\r\n31 \r\n", b"\xff"]
)
def test_the_command_reads_standard_input(typed, monkeypatch, capsys):
    def generate(params, fsm, prompt, **options):
        raise jfsm.Error(f"Given {prompt!r}.")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", newline="\n"))
    monkeypatch.setattr(jfsm, "generate", generate)
    assert cli.main(["-", "--model", str(MODELS / "llama")]) == 2
    assert ("not text" if typed == b"\xff" else "Given 'Ana is\\n31 '.") in capsys.readouterr().err


@pytest.mark.slow
def test_strings_and_chats_equal_their_ids(smollm):
    chat = [{"role": "user", "content": "Name a colour."}]
    tokenizer = smollm.tokenizer
    ids = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"],
        tokenizer.encode("Hi"),
    ]
    given, expected = (jfsm.generate(smollm, None, prompt, max_tokens=5) for prompt in ([chat, "Hi"], ids))
    assert given.tokens.tolist() == expected.tokens.tolist()
    assert given.text == tokenizer.batch_decode(expected.tokens.tolist(), skip_special_tokens=True)


@pytest.mark.slow
def test_an_empty_prompt_begins_from_the_start_token(smollm):
    empty, start = (
        jfsm.generate(smollm, None, p, max_tokens=3) for p in ("", [smollm.tokenizer.bos_token_id])
    )
    assert empty.tokens.tolist() == start.tokens.tolist()


@functools.cache
def smollm3():
    return jfsm.load("HuggingFaceTB/SmolLM3-3B")


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("JFSM_LARGE_MODELS"), reason="It needs 18 GB and a quarter of an hour."
)
@pytest.mark.parametrize("keep_context", [False, True])
@pytest.mark.parametrize("thinking", [False, True])
def test_the_manuals_agent_finishes_its_task_on_smollm3(thinking, keep_context):
    setup, loop, *_ = blocks(MODELS.parent / "docs" / "tools.md", "python")
    assert len(loop.strip().splitlines()) <= 15
    generate, turns = jfsm.generate, []

    def turn(*arguments, **options):
        options |= {"keep_context": keep_context, "context": turns[-1].context if turns else None}
        turns.append(generate(*arguments, **options, chat_options={"enable_thinking": thinking}))
        return turns[-1]

    with mock.patch.multiple(jfsm, load=mock.Mock(return_value=smollm3()), generate=turn):
        exec(setup + "format = params" + loop, scope := {})
    messages = [message for message in scope["chat"] if message["role"] == "assistant"]
    print(messages)
    assert list(map(calls_in, messages)) == [
        [("find_city", {"name": "Grace"})],
        [("get_weather", {"city": "Oslo"})],
        [],
    ]
    assert "rain" in messages[-1]["content"]
    # The last turn may give its answer inside its thought, which then is the content.
    assert all(("reasoning_content" in message) == thinking for message in messages[:-1])
