"""Checks jfsm on a GPU, with no network: the tests that matter there, then the benchmark on random weights.

Each section runs alone in a process of its own, and its figures are saved as they come. Needs the `test`
extra, and for `headline` and `rival` also mistral-common.
"""

import argparse
import os
import pathlib
import subprocess
import sys
import time

from bench import record

ROOT = pathlib.Path(__file__).resolve().parent.parent
# The most valuable first.
SECTIONS = [
    "headline",
    "tests",
    "graphs",
    "groups",
    "shapes",
    "wide_passes",
    "rival",
    "sampling",
    "long_prompts",
]
TESTS = [
    "tests/models/test_attention.py",
    "tests/models/test_layers.py",
    "tests/test_platforms.py",
    "tests/models/test_quantized.py",
    "tests/test_pinned.py",
    "tests/models/test_decoder.py",
    "tests/decode/test_sampling.py",
    "tests/decode/test_scoring.py",
    "tests/decode/test_beams.py",
    "tests/decode/test_drafts.py",
    "tests/decode/test_refilling.py",
    "tests/decode/test_contexts.py",
    "tests/tokens/test_against_byte_walk.py",
]
TINY_TEST = "tests/test_hlo.py"


def command(section: str, path: pathlib.Path, tiny: bool) -> list[str]:
    if section != "tests":
        return ["scripts/benchmark.py", section, "--json", str(path), *["--tiny", "--rounds", "1"] * tiny]
    workers = str(min(os.cpu_count() or 1, 14))
    return ["-m", "pytest", "-q", "-m", "not hub", *([TINY_TEST] if tiny else ["-n", workers, *TESTS])]


def run(arguments: list[str], tiny: bool, seconds: float) -> str:
    environment = {
        **os.environ,
        # Naming the platform makes JAX fail, where it would otherwise fall back to the CPU.
        "JAX_PLATFORMS": "cpu" if tiny else "cuda,cpu",
        "HF_HUB_OFFLINE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The tests' workers share the card.
    }
    try:
        process = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "timed out"
    return "failed" if process.returncode else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=pathlib.Path, help="write the figures here, beside any it holds")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (all)")
    parser.add_argument("--seconds", type=float, default=230, help="the most for each section (default: 230)")
    parser.add_argument(
        "--tiny", action="store_true", help="try this script on a CPU, at sizes that tell nothing"
    )
    options = parser.parse_intermixed_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    path, outcomes = options.json.resolve(), []
    for section in options.sections or SECTIONS:
        started = time.monotonic()
        outcomes.append(run(command(section, path, options.tiny), options.tiny, options.seconds))
        seconds = round(time.monotonic() - started)
        record.update(path, section, outcome=outcomes[-1], seconds=seconds)
        print(f"{section}: {outcomes[-1]} in {seconds} s", flush=True)
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
