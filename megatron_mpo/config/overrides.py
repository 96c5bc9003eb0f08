"""Apply options from a YAML file or the command line to a config, and write a config as YAML."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from megatron_mpo.config.schema import SECTION_OF, Config
from megatron_mpo.config.section import flag
from megatron_mpo.errors import ConfigErrors, UserError

FORMAT_VERSION = 1


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 010 as octal and 1:30 in base 60. Here they stay text, which is read as on the command line."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_odd_number = node.tag.endswith((":int", ":float")) and re.search(r"^[-+]?0[\d_]|:", str(node.value))
        return node.value if is_odd_number else super().construct_object(node, deep)


def override(cfg: Config, options: Mapping[str, Any]) -> None:
    """Set each option by its leaf name.

    A new value displaces an earlier value of its alternative, as --epochs does --train-iters.
    """
    for name in options:
        section = cfg.section_of(name)
        if other := section.displaces.get(name):
            section.set_default(other, getattr(section, other))
    complaints = ConfigErrors()
    for name, value in options.items():
        try:
            setattr(cfg.section_of(name), name, value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            typed = cfg.command_line.spellings.get(name, flag(name))
            complaints.add(f"{typed} ({SECTION_OF[name]}.{name}) cannot be {value!r}. {reason}.")
    complaints.raise_if_any()


def leaf_name(path: str) -> str:
    """An option's name without its section, such as `lr` for `optimizer.lr`."""
    section, _, leaf = path.replace("-", "_").rpartition(".")
    if SECTION_OF.get(leaf) == section:
        return leaf
    close = [leaf] if leaf in SECTION_OF else difflib.get_close_matches(leaf, SECTION_OF, n=1)
    hint = f"Did you mean {SECTION_OF[close[0]]}.{close[0]}?" if close else "--help lists the options."
    raise UserError(f"There is no option {path}. {hint}")


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file of sections, and return its options by leaf name."""
    try:
        sections = yaml.load(text := path.read_bytes(), _Loader) or {}
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"--config {path} cannot be read: {error}") from None
    if name := repeated_key(text):
        raise UserError(f"{path} has {name} twice. Merge the two.")
    if not isinstance(sections, dict):
        raise UserError(f"{path} must map section names to their options.")
    if (version := sections.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade megatron_mpo."
        )

    options: dict[str, Any] = {}
    complaints = ConfigErrors()
    for name, section in sections.items():
        if not isinstance(section, dict | None) or name not in Config.model_fields:
            complaints.add(f"{name} is not a section of options. Sections: {', '.join(Config.model_fields)}.")
            continue
        for option, value in (section or {}).items():
            with complaints.collecting():
                options[leaf_name(f"{name}.{option}")] = value
    ConfigErrors(f"{path}: {message}" for message in complaints.messages).raise_if_any()
    return options


def to_yaml(cfg: Config, *, omit: Collection[str] = ()) -> str:
    """The config as YAML that `read_yaml` can read, without the options in `omit`."""
    sections = {name: section.model_dump(exclude=set(omit)) for name, section in cfg.sections()}
    filled = {name: options for name, options in sections.items() if options}
    return yaml.safe_dump({"format_version": FORMAT_VERSION, **filled}, sort_keys=False)


def repeated_key(text: str | bytes) -> str | None:
    """The first duplicate key in the top-level mapping or in a mapping directly inside it. A loader keeps the last."""
    top = yaml.compose(text, yaml.SafeLoader)
    inner = [value for _, value in top.value] if isinstance(top, yaml.MappingNode) else []
    for mapping in (node for node in (top, *inner) if isinstance(node, yaml.MappingNode)):
        seen = set()
        for name in (
            str(key.value).replace("-", "_") if mapping is not top else str(key.value) for key, _ in mapping.value
        ):
            if name in seen:
                return name
            seen.add(name)
    return None
