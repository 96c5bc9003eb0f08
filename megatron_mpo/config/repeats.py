"""Find a key that a YAML text has twice, of which a loader keeps only the later."""

import yaml


def repeated_key(text: str | bytes) -> str | None:
    """Among the keys of the top mapping, or of a mapping just inside it."""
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
