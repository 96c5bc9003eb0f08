"""Find weights by what the user calls them, and the checkpoints in a run's folder."""

import re
import shutil
from pathlib import Path

from megatron_mpo.checkpoint import folders
from megatron_mpo.checkpoint.distributed import MANIFEST, MODEL_FILES, DistributedStore
from megatron_mpo.checkpoint.huggingface import HuggingFaceStore, download
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.errors import UserError

TRACKER = "latest_checkpointed_iteration.txt"  # Megatron's name for it
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")


def model_files(name: str) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded."""
    folder = _folder(name, weights=False)
    checkpoint = latest_checkpoint(folder)
    return checkpoint / MODEL_FILES if checkpoint else folder


def open_weights(name: str) -> WeightStore:
    """A Hugging Face folder or hub name, a checkpoint, or a run's folder, which stands for its latest checkpoint."""
    folder = _folder(name, weights=True)
    checkpoint = latest_checkpoint(folder)
    return DistributedStore(checkpoint) if checkpoint else HuggingFaceStore(folder)


def _folder(name: str, *, weights: bool) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if not path.exists() and _HUB_NAME.fullmatch(name):
        return download(name, weights=weights)
    raise UserError(f"The checkpoint {name} is not a folder.")


def checkpoint_path(run: Path, step: int) -> Path:
    return run / f"iter_{step:07d}"


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, earliest first. One that was never finished has another name, and is not among them."""
    found = {int(path.name[5:]): path for path in run.glob("iter_*") if path.name[5:].isdigit()}
    return dict(sorted(found.items()))


def latest_checkpoint(folder: Path) -> Path | None:
    """`folder` itself if it is a checkpoint, whole or damaged."""
    if not (folder / "config.json").exists() and any((folder / name).exists() for name in (MANIFEST, ".metadata")):
        return folder
    found = checkpoints(folder)
    if (tracker := folder / TRACKER).is_file():
        noted = tracker.read_text(errors="replace").strip()
        if not noted.isdigit() or int(noted) > max(found, default=-1):
            raise UserError(
                f"{tracker} says that the run saved step {noted}, but that checkpoint is gone. "
                "Restore it, or remove that file to go on from what is left."
            )
    return found[max(found)] if found else None


def note_saved(run: Path, step: int, *, keep: int | None) -> None:
    """Once a checkpoint is whole: point to it, and remove those that are no longer wanted."""
    (draft := run / f".{TRACKER}").write_text(f"{step}\n")
    draft.replace(run / TRACKER)
    for path in list(checkpoints(run).values())[: -keep if keep else 0]:
        path.rename(folders.staging_path(path))  # so that one half removed is never taken for a checkpoint
    for path in run.glob(folders.staging_path(run / "iter_*").name):
        shutil.rmtree(path)
