"""The base class of the config's sections, and the types that options are declared with."""

import json
import os
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidatorFunctionWrapHandler,
    field_validator,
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


def is_url(location: str | None) -> bool:
    return (location or "").startswith(("http://", "https://"))


def as_none(value: Any) -> Any:
    return None if value == "none" else value


Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Locations = Annotated[list[Location], BeforeValidator(as_list)]
TemplateArguments = Annotated[dict[str, Any], BeforeValidator(_from_json), AfterValidator(_template_arguments)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    """A group of options that refuses unknown names and wrong values, and remembers which options the user gave.

    A value that came from the schema or from a built-in recipe is a default: an alternative option displaces it, and it
    is no error if the run ignores it.
    """

    model_config = ConfigDict(
        extra="forbid",
        validate_assignment=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    displaces: ClassVar[dict[str, str]] = {}
    """Alternative options: setting the key's option clears the value's option, if that holds a default."""

    _frozen: bool = PrivateAttr(default=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """pydantic would take true, and so YAML's yes, for 1."""
        result = validate(value)
        for given, read in zip(as_list(value), as_list(result), strict=False) if isinstance(value, bool | list) else ():
            if isinstance(given, bool) and type(read) in (int, float):
                raise ValueError("it needs a number")
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        self._assign(name, value)
        other = self.displaces.get(name)
        if other and getattr(self, name) is not None and not self.given(other):
            self.set_default(other, None)

    def given(self, name: str) -> bool:
        """Whether the user set this option to something."""
        return name in self.model_fields_set and getattr(self, name) is not None

    @classmethod
    def default(cls, name: str) -> Any:
        return cls.model_fields[name].get_default(call_default_factory=True)

    def set_default(self, name: str, value: Any) -> None:
        """Set an option without counting it as given."""
        self._assign(name, value)
        self.model_fields_set.discard(name)

    def _assign(self, name: str, value: Any) -> None:
        if self._frozen and name != "_frozen":
            raise TypeError(f"{name} cannot be set: the config is resolved, and frozen. Change an `editable_copy()`")
        super().__setattr__(name, value)


def flag(name: str) -> str:
    """An option's name as the command line spells it."""
    return "--" + name.replace("_", "-")
