"""Refuse libraries that are too old or too new. pip does not, after an install with --no-deps."""

import importlib.metadata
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
    if (_release_of("megatron-core") or "0") in SpecifierSet(">=0.21"):
        check_versions(["transformer-engine"])


def _release_of(name: str) -> str | None:
    """The installed version, without the mark of a pre-release that NVIDIA's containers have, as in 2.11.0a0."""
    found = next(iter(importlib.metadata.distributions(name=name)), None)
    return Version(found.version).base_version if found else None
