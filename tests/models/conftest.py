import json
import shutil
from pathlib import Path

import pytest

REFERENCES = Path(__file__).parents[2] / "models"


@pytest.fixture(scope="session")
def references():
    return REFERENCES


@pytest.fixture
def checkpoint(references, tmp_path):
    """Copies a tiny checkpoint, with changes to its config. Those under quantized/ get Llama's tokenizer."""

    def copy(family="llama", **changes):
        folder = shutil.copytree(references / family, tmp_path / family)
        if not (folder / "tokenizer.json").exists():
            for path in (references / "llama").glob("tokenizer*"):
                shutil.copy(path, folder)
        fields = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(fields))
        return folder

    return copy
