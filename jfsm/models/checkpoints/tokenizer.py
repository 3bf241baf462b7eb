"""Opens a checkpoint's tokenizer as its `tokenizer.json` describes it, or else Mistral's `tekken.json`.

Only older files go through `AutoTokenizer`. It picks a class by the model's family, and that class keeps only
the file's vocabulary. The class splits and normalises text in its own way, which may not be how the model was
trained.
"""

import inspect
import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jfsm._errors import Error
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.tekken import ROLES, mistral_chat_template, read_tekken
from jfsm.models.checkpoints.writing import write_json

_OLDER_FORMS = ("vocab.json", "tokenizer.model")
SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "additional_chat_templates/rag.jinja",
)
# save_pretrained writes these only if the tokenizer was made with them, and not if they were set later.
_ATTRIBUTES = (
    "padding_side",
    "truncation_side",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
    "model_input_names",
)


def read_tokenizer(source: Source, config: Mapping[str, Any]) -> Any:
    """transformers is given only a folder: it would take some of the Hub's failures for missing files."""
    whole = source.find("tokenizer.json")
    tekken = None if whole else source.find("tekken.json")
    files = [one] if (one := whole or tekken) else list(filter(None, map(source.find, _OLDER_FORMS)))
    if not files:  # transformers would silently make an empty tokenizer.
        raise Error(f"{source.name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    files += filter(None, map(source.find, SETTINGS if one else (*SETTINGS, "merges.txt")))
    settings = source.read_json("tokenizer_config.json") or {}
    transformers = _import_quietly()
    try:
        if whole:
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source.folder)
        elif tekken:
            tokenizer = _from_tekken(transformers, files, settings)
        else:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
        fault = _first_fault([*files, source.folder / "config.json"]) or f"{files[0]}: {error}"
        raise Error(f"The tokenizer of {source.name} could not be loaded. {fault}") from error
    if whole:
        _take_defaults(tokenizer, _named_class(transformers, settings, config))
    for template in templates_of(tokenizer).values():
        if isinstance(template, str) and template.startswith("\ufeff"):
            raise Error(
                f"A chat template of {source.name} starts with a byte-order mark, which would go into every "
                "prompt. Save its .jinja file as UTF-8 without one."
            )
    tokenizer.name_or_path = source.root
    return tokenizer


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_bytes())
    if settings.get("tokenizer_class") == "TokenizersBackend":  # transformers 4 knows only its older name.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(path, settings | {name: getattr(tokenizer, name) for name in _ATTRIBUTES})


def templates_of(tokenizer: Any) -> dict[str, Any]:
    """The chat templates, by name."""
    templates = tokenizer.chat_template or {}
    return templates if isinstance(templates, dict) else {"default": templates}


def stored_templates(source: Source) -> set[str]:
    """The names of a folder's chat templates. Files take the place of any in tokenizer_config.json."""
    names = {path.stem for path in source.folder.glob("additional_chat_templates/*.jinja")}
    if source.find("chat_template.jinja"):
        names.add("default")
    inline = (source.read_json("tokenizer_config.json") or {}).get("chat_template") or []
    if isinstance(inline, list):
        inline = {entry["name"]: entry for entry in inline}
    return names or (set(inline) if isinstance(inline, dict) else {"default"})


def _from_tekken(transformers: Any, files: list[Path], settings: Mapping[str, Any]) -> Any:
    """`files` are tekken.json and the settings. transformers reads them from a temporary folder."""
    tekken, *others = files
    with tempfile.TemporaryDirectory() as folder:
        read_tekken(tekken, settings.get("add_bos_token", True)).save(
            str(Path(folder, "tokenizer.json")), pretty=False
        )
        for file in others:
            (copy := Path(folder, file.relative_to(tekken.parent))).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        roles = {role: name for role, name in ROLES.items() if role not in settings}
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **roles)
    tokenizer.chat_template = tokenizer.chat_template or mistral_chat_template(tekken)
    return tokenizer


def _named_class(transformers: Any, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    """The class that `AutoTokenizer` would pick."""
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    auto, family = transformers.models.auto.tokenization_auto, config["model_type"]
    if not name or family in getattr(auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ()):
        name = auto.TOKENIZER_MAPPING_NAMES.get(family)
    if name == "MistralCommonBackend":  # It has no defaults, and takes seconds to import.
        return None
    return getattr(transformers, str(name).removesuffix("Fast"), None)


def _take_defaults(tokenizer: Any, named_class: Any) -> None:
    """Checkpoints leave out their class's defaults. For example, GPT-2's files name no special token."""
    if named_class is None:
        return
    backend = tokenizer.backend_tokenizer
    parameters = inspect.signature(named_class.__init__).parameters
    for role in parameters.keys() & set(tokenizer.SPECIAL_TOKENS_ATTRIBUTES) - tokenizer.init_kwargs.keys():
        name = parameters[role].default
        if isinstance(name, str) and backend.token_to_id(name) is not None:
            setattr(tokenizer, role, name)
    if "padding_side" not in tokenizer.init_kwargs:
        tokenizer.padding_side = vars(named_class).get("padding_side", tokenizer.padding_side)


def _first_fault(files: list[Path]) -> str | None:
    """transformers does not say which file it could not read."""
    for path in files:
        try:
            if path.suffix == ".json":
                json.loads(path.read_text("utf-8"))
            elif path.suffix != ".model":
                path.read_text("utf-8")
        except ValueError as error:
            return f"{path} must be valid, and in UTF-8 without a byte-order mark: {error}"
    return None


def _import_quietly() -> Any:
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_not_about_torch)
    try:
        import transformers
    finally:
        logger.removeFilter(_is_not_about_torch)
    return transformers


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()
