"""The files beside a model's weights: its config, tokenizer and processor."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.compat.huggingface import MLA_MODULE, read_config
from megatron_mpo.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
EXPORT_NOTE, CARD, SYSTEM_PROMPT = "megatron_mpo.json", "README.md", "system_prompt.txt"
TRACKER = "latest_checkpointed_iteration.txt"  # the same file name as in Megatron-LM
VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
LOADED_FILES = (
    *("config.json", "generation_config.json", ADAPTER_CONFIG),
    *(*VOCABULARIES, *TOKENIZER_SETTINGS, "merges.txt", "tiktoken.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
)
"""What transformers, its processors and vLLM read beside the weights."""
ACCOMPANYING_FILES = ("LICENSE*", "NOTICE*", "modeling_*.py", "configuration_*.py", "tokenization_*.py")
"""The model's licence, and the code that its config may name. They are copied, and never run."""
_OF_THE_WEIGHTS = (
    "*.safetensors",
    "*.index.json",
    "*.distcp",
    "common.pt",
    "metadata.json",
    ".*",
    EXPORT_NOTE,
    TRACKER,
)


def known_files(folder: Path) -> list[Path]:
    """The only files that a checkpoint or an export takes from `folder`. Others may hold a trainer's paths or keys."""
    found = {path for pattern in (*LOADED_FILES, *ACCOMPANYING_FILES) for path in folder.glob(pattern)}
    if folder / "config.json" in found:
        found.discard(folder / ADAPTER_CONFIG)  # transformers would look for that adapter's weights
    if (folder / f"{MLA_MODULE}.py").exists():
        found.add(folder / CARD)  # it says how to load a converted MLA model
    return sorted(path for path in found if path.is_file())


def left_out(folder: Path) -> tuple[str, ...]:
    """A remark that names the files of `folder` which are not copied, if there are any."""
    unknown = {path for path in folder.iterdir() if path.is_file()}.difference(known_files(folder))
    if (folder / EXPORT_NOTE).is_file():  # they are written anew from it
        unknown -= {folder / CARD, folder / SYSTEM_PROMPT}
    if not (names := sorted(path.name for path in unknown if not any(map(path.match, _OF_THE_WEIGHTS)))):
        return ()
    return (f"These files of {folder} are no part of the model, and are not copied: {', '.join(names)}.",)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_note(folder: Path) -> dict[str, Any] | None:
    """How the weights in `folder` were trained, if this package exported them."""
    return read_json(path) if (path := folder / EXPORT_NOTE).is_file() else None


def read_valid_config(folder: Path) -> Any:
    """transformers' config of the model in `folder`. Raises `UserError` if transformers refuses it."""
    try:
        return read_config(folder)
    except Exception as error:  # transformers' validators raise classes of several libraries
        raise UserError(f"{folder / 'config.json'}: transformers does not accept it: {error}") from error


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """Write each file by its name: a string as text, and anything else as JSON."""
    for name, content in files.items():
        if isinstance(content, str):
            (folder / name).write_text(content, encoding="utf-8")
        else:
            write_json(folder / name, content)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
