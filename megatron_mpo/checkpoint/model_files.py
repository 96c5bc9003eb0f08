"""The files beside a model's weights: its config, tokenizer and processor."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """Write each file by its name: a string as text, and anything else as JSON."""
    for name, content in files.items():
        if isinstance(content, str):
            (folder / name).write_text(content, encoding="utf-8")
        else:
            write_json(folder / name, content)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
