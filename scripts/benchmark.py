"""Times jfsm beside its peers. Needs the `bench` extra; docs/performance.md explains each section."""

import argparse
import importlib
import json
import pathlib

from bench import report

SECTIONS = ["step", "throughput", "compiling", "sampling"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)} (all)")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each side (default: 5)")
    parser.add_argument("--json", type=pathlib.Path, help="write the figures here, beside any it holds")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")

    path = arguments.json
    results = json.loads(path.read_text()) if path and path.exists() else {}
    for name in arguments.sections or SECTIONS:
        print(f"\n== {name}", flush=True)
        comparisons = importlib.import_module(f"bench.{name}").run(arguments.rounds)
        results[name] = {"machine": report.machine(), "comparisons": list(map(report.show, comparisons))}
        if path:
            path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
