"""Times jfsm beside its peers. Needs the `bench` extra; docs/performance.md explains each section."""

import argparse
import gzip
import importlib
import json
import pathlib
from typing import Any

from bench import plots, record, report

NEEDS = {
    "schemas": "schemas",
    "maskbench": "schemas",
    "tools": "schemas",
    "grammars": "grammars",
    "llama_cpp": "llama_server",
    "revision": "against",
}  # A section's flag.
TINY_SECTIONS = ["headline", "graphs", "groups", "shapes", "wide_passes", "rival", "sampling", "long_prompts"]
SECTIONS = [
    "step",
    "throughput",
    "drafts",
    "draft_model",
    "batches",
    "files",
    "sharing",
    "quantized",
    "experts",
    "searches",
    "scoring",
    "harness",
    "compiling",
    "sampling",
    "catalogues",
    "headline",
    "graphs",
    "groups",
    "shapes",
    "wide_passes",
    "rival",
    "long_prompts",
    "overheads",
    "rollouts",
    *NEEDS,
]


def read_cases(path: str) -> list[dict[str, Any]]:
    with gzip.open(path) as lines:
        return list(map(json.loads, lines))


def read_schemas(path: str) -> dict[str, object]:
    return {case["id"]: case["schema"] for case in read_cases(path)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (all)")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each side (default: 5)")
    parser.add_argument("--json", type=pathlib.Path, help="write the figures here, beside any it holds")
    parser.add_argument(
        "--schemas",
        type=read_schemas,
        help="MaskBench as a .jsonl.gz file, with `id` and `schema` on each line",
    )
    parser.add_argument(
        "--grammars",
        type=read_cases,
        help="a .jsonl.gz file, with `id`, `syntax` and `grammar` on each line",
    )
    parser.add_argument("--llama-server", metavar="PROGRAM", help="llama.cpp's server, to time beside jfsm")
    parser.add_argument("--against", metavar="REVISION", help="a git revision to time this tree beside")
    parser.add_argument("--plots", type=pathlib.Path, metavar="FOLDER", help="draw the figures here")
    parser.add_argument(
        "--tiny", action="store_true", help=f"only try {', '.join(TINY_SECTIONS)}, at toy sizes"
    )
    arguments = parser.parse_args()
    known = TINY_SECTIONS if arguments.tiny else SECTIONS
    if unknown := set(arguments.sections) - set(known):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    path = arguments.json
    results = record.read(path)
    for name in arguments.sections or known:
        print(f"\n== {name}", flush=True)
        data = [getattr(arguments, NEEDS[name])] if name in NEEDS else []
        if None in data:
            print(f"Skipped: it needs --{NEEDS[name].replace('_', '-')}.")
            continue
        sizes = {"tiny": True} if arguments.tiny else {}
        results[name] = {"machine": report.machine(), "tiny": arguments.tiny, "comparisons": []}
        for comparison in importlib.import_module(f"bench.{name}").run(arguments.rounds, *data, **sizes):
            results[name]["comparisons"].append(report.show(comparison))
            if path:
                record.update(path, name, **results[name])
    if arguments.plots:
        plots.draw(results, arguments.plots)


if __name__ == "__main__":
    main()
