"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

from jfsm._errors import Error

# A model loads without these, but may then never stop.
_FILES_WITH_EOS_IDS = ("generation_config.json", "tokenizer_config.json")
_REFUSALS = (401, 403, 407, 451)  # HTTP statuses.


class Source:
    """Files on the Hub are downloaded when they are asked for, all from one commit into one folder."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        subfolder: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        marker: str = "config.json",
    ) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise Error(f"load takes a model's name or folder, not a {type(name_or_folder).__name__}.")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise Error(f"`revision` must be a branch, a tag or a commit's hash, not {revision!r}.")
        if not isinstance(token, str | bool | None):
            raise Error(f"`token` must be a string, True or False, not a {type(token).__name__}.")
        self.root = os.path.expanduser(name_or_folder)
        self._subfolder, self._revision, self._token = _read_subfolder(subfolder), revision, token
        self.name = os.path.join(self.root, *self._subfolder.parts)
        self._on_hub = not os.path.isdir(self.root)
        is_path = not isinstance(name_or_folder, str) or self.root.startswith(".") or os.path.isabs(self.root)
        if self._on_hub and (is_path or os.path.exists(self.root)):
            raise Error(f"{self.root} is not a folder. load takes the folder that holds {marker}.")
        if not self._on_hub and revision is not None:
            raise Error(f"`revision` is for a model on the Hub, but {self.root} is a folder.")
        # The name that a saved adapter gives as its base. A name on the Hub cannot include a subfolder.
        self.checkpoint = self.root if self._on_hub else self.name
        self._commit: str | None = None
        config = self.find(marker)
        if config is None:
            is_adapter = not self._on_hub and self.find("adapter_config.json")
            hint = (
                " It holds an adapter: load its model, and give both to jfsm.lora.load." if is_adapter else ""
            )
            raise Error(f"{self.name} has no {marker}.{hint}")
        self.folder = config.parent
        if self._on_hub:  # The cache keeps each commit's files under its hash.
            self._commit = config.parents[len(self._subfolder.parts)].name

    def find(self, filename: str) -> Path | None:
        """None means that the checkpoint has no such file. One that cannot be reached is an error."""
        if self._on_hub:
            return self._download(filename)
        path = Path(self.name, filename)
        if os.path.lexists(path) and not path.is_file():
            raise Error(f"{path} is not a file, or is a link to one that is gone.")
        return path if path.is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        if path is None:
            return None
        try:
            fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise Error(f"{path} is not valid JSON: {error}") from error
        if not isinstance(fields, dict):
            raise Error(f"{path} must hold a JSON object.")
        return fields

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        in_repo = str(self._subfolder / filename)
        try:
            if self._commit is not None:
                cached = hub.try_to_load_from_cache(self.root, in_repo, revision=self._commit)
                if cached is not None:  # Its path, or the cache's mark that this commit lacks it.
                    return Path(cached) if isinstance(cached, str) else None
            revision = self._commit or self._revision
            return Path(hub.hf_hub_download(self.root, in_repo, revision=revision, token=self._token))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The Hub's client lets through the errors of whichever library it uses.
            is_unknown = isinstance(error, errors.LocalEntryNotFoundError) and self._commit is not None
            # The client reports most answers of the server as a fault of the connection.
            answer = next((e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError)), None)
            status = None if answer is None else answer.response.status_code
            if is_unknown and status == 404:
                return None  # A mirror's 404 lacks the header by which the client knows a missing file.
            if is_unknown and hub.is_offline_mode():
                if filename in _FILES_WITH_EOS_IDS:
                    warnings.warn(
                        f"The Hub is in offline mode, and {filename} of {self.name} is not in the cache. "
                        "If the model has one, its end-of-text ids and other settings are left out.",
                        stacklevel=2,
                    )
                return None
            reason = str(answer or (is_unknown and error.__cause__) or error)
            if status in _REFUSALS:
                reason = (
                    f"access was refused (HTTP {status}). Check the name, that your token may read it, "
                    f"and that you have accepted any terms. A proxy or a mirror may also refuse.\n{reason}"
                )
            hint = "\nTo load only what is in the cache, set HF_HUB_OFFLINE=1." if is_unknown else ""
            raise Error(
                f"{self.root!r} is not a folder, and its {in_repo} could not be fetched from the "
                f"Hugging Face Hub: {reason}{hint}"
            ) from error


def _read_subfolder(subfolder: Any) -> PurePosixPath:
    if subfolder is None:
        return PurePosixPath()
    if (
        not isinstance(subfolder, str | os.PathLike)
        or Path(subfolder).anchor
        or ".." in Path(subfolder).parts
    ):
        raise Error(f"`subfolder` must be a path inside the model's folder, not {subfolder!r}.")
    return PurePosixPath(*Path(subfolder).parts)
