"""Checks jfsm on a GPU, with no network: the tests that matter there, then the benchmark on random weights.

Needs the `test` extra. The host-mask rival also needs llguidance and mistral-common, from `bench`.
"""

import argparse
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).resolve().parent.parent
TESTS = [
    f"tests/decode/test_{name}.py" for name in ("beams", "budget", "generate", "sampling", "scoring", "stops")
]
TESTS += ["tests/models/test_decoder.py", "tests/tokens/test_against_byte_walk.py"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=pathlib.Path, help="where to write the figures")
    path = parser.parse_args().json.resolve()
    started = time.monotonic()

    def run(*arguments: str, **variables: str) -> int:
        # Naming the platform makes JAX fail, where it would otherwise fall back to the CPU.
        environment = {**os.environ, "JAX_PLATFORMS": "cuda,cpu", "HF_HUB_OFFLINE": "1", **variables}
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode

    if run("-c", "import jax; print(jax.devices('cuda')[0].device_kind)"):
        return 2
    workers = str(min(os.cpu_count() or 1, 12))
    failed = run(
        "-m", "pytest", "-q", "-n", workers, "-m", "not hub", *TESTS, XLA_PYTHON_CLIENT_PREALLOCATE="false"
    )
    sections = ["shapes", "sampling"]
    if all(map(importlib.util.find_spec, ("llguidance", "mistral_common"))):
        sections.append("rival")
    else:
        print("Skipping the host-mask rival, which needs llguidance and mistral-common.")
    crashed = run("scripts/benchmark.py", *sections, "--json", str(path))

    results = json.loads(path.read_text()) if path.exists() else {}
    results["gpu_check"] = {"tests_passed": not failed, "seconds": round(time.monotonic() - started)}
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(results["gpu_check"])
    return int(bool(failed or crashed))


if __name__ == "__main__":
    sys.exit(main())
