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
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        # NVIDIA's containers have pre-releases, such as 2.11.0a0.
        if found and Version(found.version).base_version not in SpecifierSet(SUPPORTED[name]):
            raise UserError(
                f"This environment has {name} {found.version}, and megatron_mpo needs {name}{SUPPORTED[name]}. "
                "Install such a version, or use a newer container."
            )
