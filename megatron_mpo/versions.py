"""Refuse libraries that are too old or too new. pip does not, after an install with --no-deps."""

import importlib.metadata
import importlib.util
from collections.abc import Iterable

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from megatron_mpo.errors import UserError

SUPPORTED = {
    "torch": ">=2.11",
    "transformers": ">=5.17,<6",
    "megatron-core": ">=0.16.1,<0.22",
    "transformer-engine": ">=2.10",
    "fla-core": ">=0.6.2,<0.7",
}
"""As in pyproject.toml."""


def check_versions(names: Iterable[str] = ("torch", "transformers", "megatron-core")) -> None:
    """A library that was not installed by pip, such as a checkout on the path, has no version to check."""
    for name in names:
        if (version := _release_of(name)) and version not in SpecifierSet(SUPPORTED[name]):
            raise UserError(
                f"This environment has {name} {version}, and megatron_mpo needs {name}{SUPPORTED[name]}. "
                "Install such a version, or use a newer container."
            )


def check_transformer_engine() -> None:
    """Refuse a Transformer Engine that is too old for megatron-core 0.21. Earlier ones set no floor."""
    if _has("megatron-core", ">=0.21"):
        check_versions(["transformer-engine"])


def deep_ep_fault() -> str | None:
    """Why megatron-core cannot use DeepEP, if it cannot."""
    if not importlib.util.find_spec("deep_ep"):
        return "it is not installed"
    if _has("deep_ep", ">=2") and _has("megatron-core", "<0.21"):
        return "DeepEP 2 needs megatron-core 0.21"
    return None


def _has(name: str, versions: str) -> bool:
    return (version := _release_of(name)) is not None and version in SpecifierSet(versions)


def _release_of(name: str) -> str | None:
    """The installed version, without the mark of a pre-release that NVIDIA's containers have, as in 2.11.0a0."""
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    return Version(found.version).base_version if found else None
