"""Write a file that others may be reading."""

import uuid
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: Any) -> None:
    """Write through a temporary file, so that a reader sees the old content or the new, and never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
