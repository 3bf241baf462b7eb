"""The command's flags, and its `main`."""

import argparse
import contextlib
import hashlib
import itertools
import os
import pathlib
import sys
from collections.abc import Sequence

import jax

import jfsm
from jfsm._values import read_count
from jfsm.cli.answers import Job, Language, failure, warnings_about
from jfsm.cli.files import open_input, run_file
from jfsm.decode.inputs.checksums import checksums
from jfsm.grammars import looks_like_gbnf
from jfsm.models.decoder import Decoder, loaded
from jfsm.tokens import encoder_digest

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCHEMA_DIALECTS, _LARK_DIALECTS = ("json-schema", "openapi"), ("lark", "llguidance")
_CACHE_BYTES = 1 << 30
_FEW_WEIGHTS = 1 << 29  # With fewer, drafts save one prompt less time than their program takes to load.
# The names of files, and the batch size, so that a run that ran out of memory can go on with a smaller one.
_NOT_IN_DIGEST = {"input", "output", "model", "schema", "grammar", "batch_size"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jfsm",
        description="Continues a prompt under a constraint and prints the text, or runs a file of prompts.",
        epilog="Exit status: 1 if a constraint's text was cut off or a line failed, 2 for other bad input.",
    )
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("prompt", nargs="?", help="the text to continue, or - for standard input")
    prompts.add_argument(
        "--input",
        metavar="FILE",
        help="JSON Lines, or - for standard input. Each line has a `prompt` or `messages`, and may have an "
        "`id`, and a `schema`, `pattern` or `choices` of its own",
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        default="-",
        help="for the answers to --input. Run the same command again to go on with an unfinished file "
        "(default: -, which is standard output)",
    )
    parser.add_argument(
        "--batch-size", metavar="N", type=int, default=16, help="lines of --input at once (default: 16)"
    )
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


def _grammar(arguments: argparse.Namespace) -> Language:
    text, suffix = arguments.grammar.read_bytes(), arguments.grammar.suffix.lower()
    if not arguments.dialect and (suffix == ".gbnf" or (suffix != ".lark" and looks_like_gbnf(text))):
        return jfsm.from_gbnf(text, arguments.start or "root")
    return jfsm.from_lark(
        text, arguments.start or "start", dialect=arguments.dialect, import_paths=arguments.import_path or ()
    )


def _constraint(arguments: argparse.Namespace) -> Language | None:
    if arguments.grammar is None and (arguments.start or arguments.import_path):
        raise jfsm.Error("--start and --import-path need --grammar.")
    if arguments.dialect in (_SCHEMA_DIALECTS if arguments.grammar else _LARK_DIALECTS):
        raise jfsm.Error(
            f"--dialect {arguments.dialect} needs --{'schema' if arguments.grammar else 'grammar'}."
        )
    if (path := arguments.schema or arguments.grammar) is not None:
        with warnings_about(path):
            if arguments.grammar is None:
                return jfsm.json_schema(path.read_bytes(), dialect=arguments.dialect)
            return _grammar(arguments)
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


def _job(arguments: argparse.Namespace, constraint: Language | None) -> Job:
    options = {name: getattr(arguments, name) for name in ("max_tokens", "heal", "stop_at", "temperature")}
    if arguments.max_tokens is not None:
        read_count("--max-tokens", arguments.max_tokens)
    if arguments.input is not None:
        options["batch_size"] = read_count("--batch-size", arguments.batch_size)
    return Job(
        jfsm.load(arguments.model),
        constraint,
        arguments.schema is not None,
        arguments.dialect if arguments.dialect in _SCHEMA_DIALECTS else None,
        arguments.chat,
        arguments.seed,
        {name: value for name, value in options.items() if value is not None},
    )


def _run_prompt(text: str, job: Job) -> int:
    prompt = job.as_prompt(text)
    options = job.options_for(job.constraint, prompt, job.key())
    if sum(leaf.size for leaf in jax.tree.leaves(job.params)) < _FEW_WEIGHTS:
        options["draft_tokens"] = 0
    generation = jfsm.generate(job.params, job.constraint, prompt, **options)
    print(generation.text)
    if error := failure(jfsm.Finish(int(generation.finish_reason)), job.constraint):
        print(f"jfsm: {error}", file=sys.stderr)
    return 1 if error else 0


def _run_digest(arguments: argparse.Namespace, params: Decoder) -> str:
    """Of all that the answers depend on. Files count by their contents, since training overwrites a model."""
    flags = {name: value for name, value in vars(arguments).items() if name not in _NOT_IN_DIGEST}
    imported = [sorted(pathlib.Path(folder).rglob("*.lark")) for folder in arguments.import_path or ()]
    paths = itertools.chain((arguments.schema, arguments.grammar), *imported)
    *_, origin = loaded(params, "jfsm")
    model = checksums(params).tolist(), origin.config, origin.generation_config
    tokenizer = encoder_digest(params.vocabulary), params.vocabulary.eos_ids, params.tokenizer.chat_template
    whole = sorted(flags.items()), [path and path.read_bytes() for path in paths], model, tokenizer
    return hashlib.sha256(ascii(whole).encode()).hexdigest()


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.input is None and arguments.output != "-":
        parser.error("--output needs --input")
    if argv is None:  # The process is ours to configure.
        _keep_programs()
    try:
        # The model comes last, so that a bad pattern or a missing file fails before a download.
        constraint = _constraint(arguments)
        if arguments.input is None:
            return _run_prompt(_prompt(arguments.prompt), _job(arguments, constraint))
        with open_input(arguments.input, arguments.output) as source:
            job = _job(arguments, constraint)
            return run_file(job, source, arguments.output, _run_digest(arguments, job.params))
    except (jfsm.Error, OSError) as error:
        print(f"jfsm: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
