"""The file of figures, which holds an entry for each section."""

import json
import pathlib
from typing import Any


def read(path: pathlib.Path | None) -> dict[str, Any]:
    return json.loads(path.read_text()) if path and path.exists() else {}


def update(path: pathlib.Path, section: str, **fields: Any) -> None:
    """A run that is killed here leaves the file as it was."""
    results = read(path)
    results.setdefault(section, {}).update(fields)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)
