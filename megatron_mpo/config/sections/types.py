"""The types that options are declared with, and how each reads its value."""

import json
import os
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

RESERVED_TEMPLATE_ARGUMENTS = frozenset(
    {"messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"}
    | {"padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"}
)
"""The arguments of `apply_chat_template` that are not the template's own."""


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _template_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    if reserved := arguments.keys() & RESERVED_TEMPLATE_ARGUMENTS:
        raise ValueError(f"{min(reserved)} is not an argument of the template")
    return arguments


def _as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def as_none(value: Any) -> Any:
    return None if value == "none" else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
TemplateArguments = Annotated[dict[str, Any], BeforeValidator(_from_json), AfterValidator(_template_arguments)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
