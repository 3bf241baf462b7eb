"""Converts Mistral's `tekken.json` to the tokenizer that a `tokenizer.json` would describe.

The file lists the tokens of a BPE in the order of their merges. Special tokens take the ids before them.
`AutoTokenizer` names the start and the end, and puts `<s>` before a text, only if `mistral-common` is
installed. It then gives a kind of tokenizer whose vocabulary jfsm cannot read, so jfsm reads the file itself.
"""

import base64
import contextlib
import importlib
import json
from pathlib import Path
from typing import Any

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
# The first files do not list their special tokens.
_FIRST_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def read_tekken(file: Path, adds_bos: bool) -> Any:
    """A `tokenizers.Tokenizer`."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

    fields = json.loads(file.read_text("utf-8"))
    config, listed = fields["config"], fields.get("special_tokens")
    named = (
        {each["rank"]: each["token_str"] for each in listed} if listed else dict(enumerate(_FIRST_SPECIALS))
    )
    specials = [named.get(id_, f"<SPECIAL_{id_}>") for id_ in range(config["default_num_special_tokens"])]

    # ByteLevel spells a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    spelling = dict(
        zip(sorted(set(range(256)) - set(alphabet)), (c for c in alphabet if c > 255), strict=True)
    )
    used = fields["vocab"][: config["default_vocab_size"] - len(specials)]  # The file may list more.
    tokens = [base64.b64decode(each["token_bytes"]).decode("latin-1").translate(spelling) for each in used]
    ids = {token: id_ for id_, token in enumerate([*specials, *tokens])}

    ordinary = {token: ids[token] for token in tokens}
    merges = []
    for token in tokens:  # Any two tokens may merge into the one that they spell together.
        pairs = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        merges += sorted((p for p in pairs if p[0] in ordinary and p[1] in ordinary), key=lambda p: ids[p[0]])

    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([split, to_bytes]),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(specials)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", ids["<s>"])]
        )
    return tokenizer


def mistral_chat_template(file: Path) -> str | None:
    """The file has no template, but `mistral-common` can write one for its version, if it is installed."""
    with contextlib.suppress(ImportError):
        templates = importlib.import_module("mistral_common.integrations.chat_templates.chat_templates")
        return templates.convert_tokenizer_to_chat_template(file)
    return None
