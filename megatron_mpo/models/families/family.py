"""The interface between a `model_type` and the code that all models share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_mpo.data.media.processor import MediaProcessor, TextOnly
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.native_keys import NativeForm


def _no_native_form(arch: Architecture) -> NativeForm:
    raise UserError(f"Megatron has no model for {arch.name}, and so no keys for it. Use the Hugging Face format.")


@dataclass(frozen=True)
class Family:
    """A family of models. Any module of this package that defines one as `FAMILY` is found automatically."""

    model_types: tuple[str, ...]
    describe: Callable[[Any], Architecture]
    """Reads transformers' config. It names the weights, and picks the token mixers and the vision encoder."""
    media_processor: type[MediaProcessor] = TextOnly
    converts_to_mla: bool = False
    """Whether compat/modeling_mla.py has a class for it."""
    released_config: Callable[[str], dict[str, Any] | None] = lambda name: None
    """The config of a released model by its Hub name, where it is known. The planner then needs no network."""
    native: Callable[[Architecture], NativeForm] = _no_native_form
    """How a native Megatron checkpoint holds it. It raises `UserError` for a model that none can hold."""
    ties_unless_stored: bool = False
    """Whether its config says `tie_word_embeddings` by default, so that only a missing output layer shows a tie."""
    other_forms: Mapping[str, Callable[[Mapping[str, Any]], str]] = field(default_factory=dict)
    """For each `model_type` of the same models that is not read: from its config, what to do instead."""
