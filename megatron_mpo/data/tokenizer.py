"""Load a model's tokenizer, with its own chat template or the user's."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2
import transformers

from megatron_mpo.errors import UserError


def read_template(path: str) -> str:
    """The chat template in a Jinja file, or in a JSON file under the key `chat_template`."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if path.endswith(".json") else text
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            re.sub(r"(?<=[-% ])(end)?generation(?= *-?%})", r"\1with", template)
        )
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        raise UserError(f"--chat-template {path} cannot be read as a Jinja template: {error!r}") from None
    if "messages" not in template:
        raise UserError(f"--chat-template {path} is not a chat template: it never reads `messages`.")
    return template


def load_tokenizer(folder: Path, *, template: str | None = None) -> Any:
    """`template` is the path of a chat template to use in place of the folder's."""
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        raise UserError(f"{folder} has no tokenizer. Copy the model's tokenizer files into it.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # A processor's template overrides the tokenizer's, and older checkpoints keep it in a JSON file.
        if (legacy := folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
            tokenizer.chat_template = json.loads(legacy.read_bytes())["chat_template"]
    except Exception as error:  # the tokenizers library raises Exception itself
        raise UserError(f"{folder}: its tokenizer cannot be loaded: {error}") from error
    if template:
        tokenizer.chat_template = read_template(template)
    return tokenizer
