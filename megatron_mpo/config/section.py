"""The base class of the config's sections."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidatorFunctionWrapHandler, field_validator

from megatron_mpo.config.sections.types import as_list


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
