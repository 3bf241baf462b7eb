"""Importing jfsm, and making constraints with it, leaves devices and heavy libraries alone."""

import json
import os
import subprocess
import sys

PROGRAM = """
import json, sys

class Watcher:  # It sees attempts too, so the test means the same where torch is not installed.
    def find_spec(name, path, target=None):
        tried.add(name)

tried = set()
sys.meta_path.insert(0, Watcher)
import jfsm

repr(jfsm.regex("a+") | jfsm.json_schema(list[int]))
tried_by_jfsm = sorted(tried)
try:
    sys.modules["jax"].devices()
except RuntimeError as error:
    print(json.dumps({"tried": tried_by_jfsm, "backend": str(error)}))
"""


def test_import_starts_no_backend_and_imports_no_heavy_library():
    # With this platform, whatever starts a backend raises.
    environment = os.environ | {"JAX_PLATFORMS": "no_such_platform"}
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert "no_such_platform" in found["backend"]
    assert "numpy" in found["tried"]
    assert not {"torch", "transformers", "tokenizers", "huggingface_hub", "pydantic"} & set(found["tried"])
