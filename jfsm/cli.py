"""The `jfsm` command: runs one prompt under a constraint."""

import argparse
import contextlib
import os
import pathlib
import sys
import warnings
from collections.abc import Sequence

import jax

import jfsm
from jfsm.decode.inputs.call import read_call
from jfsm.decode.inputs.options import Constraint, Prompt
from jfsm.grammars import looks_like_gbnf
from jfsm.matchers import NO_TOKEN
from jfsm.models.decoder import Decoder

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCHEMA_DIALECTS, _LARK_DIALECTS = ("json-schema", "openapi"), ("lark", "llguidance")
_CACHE_BYTES = 1 << 30
_FEW_WEIGHTS = 1 << 29  # With fewer, drafts save one prompt less time than their program takes to load.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jfsm",
        description="Continues a prompt under a constraint, and prints the text.",
        epilog="Exit status: 1 if a constraint's text was cut off or the model failed, 2 for bad input.",
    )
    parser.add_argument("prompt", help="the text to continue, or - for standard input")
    parser.add_argument("--model", default=_DEFAULT_MODEL, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's chat message")
    constraint = parser.add_mutually_exclusive_group()
    constraint.add_argument("--regex", metavar="PATTERN", help="the text must match this Python pattern")
    constraint.add_argument(
        "--choice", metavar="TEXT", action="append", help="an option; give it once for each"
    )
    constraint.add_argument(
        "--schema", metavar="FILE", type=pathlib.Path, help="the text must be JSON that fits this JSON Schema"
    )
    constraint.add_argument(
        "--grammar", metavar="FILE", type=pathlib.Path, help="the text must fit this GBNF or Lark grammar"
    )
    parser.add_argument(
        "--start", metavar="RULE", help="of the grammar (default: root in GBNF, start in Lark)"
    )
    parser.add_argument(
        "--import-path", metavar="FOLDER", action="append", help="where a Lark grammar's %%import may look"
    )
    parser.add_argument(
        "--heal",
        action=argparse.BooleanOptionalAction,
        help="let a token span the prompt's end (default: where the vocabulary would join the two)",
    )
    parser.add_argument(
        "--dialect",
        choices=[*_SCHEMA_DIALECTS, *_LARK_DIALECTS],
        help="of a schema, where json-schema is the letter of the standard, or of a Lark grammar "
        "(default: as its author meant it)",
    )
    parser.add_argument("--stop-at", metavar="TEXT", action="append", help="a stop string; may be repeated")
    parser.add_argument("--max-tokens", metavar="N", type=int, help="default: 256, or 4096 with a constraint")
    parser.add_argument(
        "--temperature", metavar="T", type=float, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument(
        "--seed", metavar="N", type=int, default=0, help="for a temperature above 0 (default: 0)"
    )
    return parser


def _grammar(arguments: argparse.Namespace) -> jfsm.Automaton | jfsm.Grammar:
    text, suffix = arguments.grammar.read_bytes(), arguments.grammar.suffix.lower()
    if not arguments.dialect and (suffix == ".gbnf" or (suffix != ".lark" and looks_like_gbnf(text))):
        return jfsm.from_gbnf(text, arguments.start or "root")
    return jfsm.from_lark(
        text, arguments.start or "start", dialect=arguments.dialect, import_paths=arguments.import_path or ()
    )


def _constraint(arguments: argparse.Namespace) -> jfsm.Automaton | jfsm.Grammar | None:
    if arguments.grammar is None and (arguments.start or arguments.import_path):
        raise jfsm.Error("--start and --import-path need --grammar.")
    if arguments.dialect in (_SCHEMA_DIALECTS if arguments.grammar else _LARK_DIALECTS):
        raise jfsm.Error(
            f"--dialect {arguments.dialect} needs --{'schema' if arguments.grammar else 'grammar'}."
        )
    if (path := arguments.schema or arguments.grammar) is not None:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            if arguments.grammar is None:
                constraint = jfsm.json_schema(path.read_bytes(), dialect=arguments.dialect)
            else:
                constraint = _grammar(arguments)
        for warning in caught:
            print(f"jfsm: {path}: {warning.message}", file=sys.stderr)
        return constraint
    if arguments.regex is not None:
        return jfsm.regex(arguments.regex)
    return None if arguments.choice is None else jfsm.choice(arguments.choice)


def _prompt(argument: str) -> str:
    """Standard input loses the line end that `echo` or an editor puts after it."""
    if argument != "-":
        return argument
    try:
        return sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise jfsm.Error(f"Standard input is not text: {error}") from None


def _with_room_to_heal(
    arguments: argparse.Namespace, params: Decoder, constraint: Constraint, prompt: Prompt
) -> int | None:
    """Healing spends a token on the prompt's end, if it takes one back."""
    if (max_tokens := arguments.max_tokens) is None or max_tokens < 1:
        return max_tokens
    given = read_call(
        params, constraint, prompt, {} if arguments.heal is None else {"heal": arguments.heal}
    ).given
    is_taken = given.taken is not None and given.taken[0] != NO_TOKEN
    return max_tokens + bool(is_taken and max_tokens < params.context_length - given.width)


def _keep_programs() -> None:
    """Turns JAX's persistent cache on, unless the user has set it up or there is nowhere to write."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:
        return
    with contextlib.suppress(OSError):
        folder = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jfsm")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if argv is None:  # The process is ours to configure.
        _keep_programs()
    try:
        constraint = _constraint(arguments)  # first, so that a bad pattern fails before a download
        text, params = _prompt(arguments.prompt), jfsm.load(arguments.model)
        prompt = [{"role": "user", "content": text}] if arguments.chat else text
        generation = jfsm.generate(
            params,
            constraint,
            prompt,
            max_tokens=_with_room_to_heal(arguments, params, constraint, prompt),
            heal=arguments.heal,
            stop_at=arguments.stop_at,
            draft_tokens=0 if sum(leaf.size for leaf in jax.tree.leaves(params)) < _FEW_WEIGHTS else None,
            key=jax.random.key(arguments.seed % 2**32) if arguments.temperature else None,
            temperature=arguments.temperature,
        )
    except (jfsm.Error, OSError) as error:
        print(f"jfsm: {error}", file=sys.stderr)
        return 2
    print(generation.text)
    if generation.finish_reason == jfsm.Finish.ERROR:
        print("jfsm: the model gave no usable logit for the allowed tokens.", file=sys.stderr)
        return 1
    if generation.finish_reason == jfsm.Finish.LENGTH and constraint is not None:
        print("jfsm: the text was cut off before its end. Raise --max-tokens.", file=sys.stderr)
        return 1
    return 0
