"""Resolve a path or Hub name to weights, and find the checkpoints in a run's folder."""

import re
import shutil
from pathlib import Path

from megatron_mpo.checkpoint import folders, native
from megatron_mpo.checkpoint.distributed import MANIFEST, MODEL_FILES, DistributedStore
from megatron_mpo.checkpoint.huggingface import HuggingFaceStore, download, has_weights
from megatron_mpo.checkpoint.model_files import ADAPTER_CONFIG, TRACKER, read_note
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.errors import UserError
from megatron_mpo.files import write_atomically

BEST = "best_checkpoint.json"
BASE_FINGERPRINT = "base_fingerprint"  # a key of the note of an adapter or a draft
_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")


def model_files(name: str) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded."""
    folder = _folder(config_source(name), weights=False)
    checkpoint = own_checkpoint(folder)
    return checkpoint / MODEL_FILES if checkpoint else folder


def config_source(name: str, hf_model: str | None = None) -> str:
    """The folder or Hub name with a model's config. For a native checkpoint it is `hf_model`, or the one it names."""
    if not (iteration := native_checkpoint(name)):
        return name
    if hf_model:
        return hf_model
    named = native.named_model(iteration)
    if named and (Path(named).is_dir() or _HUB_NAME.fullmatch(named)):
        return named
    native.open_reader(iteration)  # it may have a more basic fault
    which = f"the model {named}, which is not on this machine" if named else "no Hugging Face model"
    raise UserError(
        f"{name} is a native Megatron checkpoint, and names {which}. "
        "Give the folder or Hub name with its config and tokenizer as --hf-model, to train or to convert-checkpoint."
    )


def open_weights(name: str) -> WeightStore:
    """Open a Hugging Face folder, a Hub name, a checkpoint, or the latest checkpoint in a run's folder."""
    if native_checkpoint(name):
        raise UserError(
            f"{name} is a native Megatron checkpoint. Convert it first, with `megatron-mpo convert-checkpoint export`."
        )
    folder = _folder(name, weights=True)
    checkpoint = own_checkpoint(folder)
    return DistributedStore(checkpoint) if checkpoint else HuggingFaceStore(folder)


def recorded_base(store: WeightStore) -> str | None:
    """The fingerprint of the model that an adapter or a draft was trained on, if its checkpoint or export has it."""
    if isinstance(store, DistributedStore):
        return store.manifest.get("frozen", {}).get("pretrained_checkpoint")
    return (read_note(store.path) or {}).get(BASE_FINGERPRINT)


def own_checkpoint(folder: Path) -> Path | None:
    """The latest checkpoint that this package wrote in `folder`, or None if its weights are safetensors."""
    return None if _has_safetensors(folder) and not _has_manifest(folder) else latest_checkpoint(folder)


def native_checkpoint(name: str) -> Path | None:
    """The iteration's folder, if `name` is a checkpoint in any of Megatron's own formats, or the root of some."""
    folder = Path(name).expanduser()
    if not folder.is_dir() or _has_manifest(folder) or _has_safetensors(folder):
        return None
    if any(any(folder.glob(pattern)) for pattern in (".metadata", "*.distcp", "common.pt", "mp_rank_*")):
        return folder
    # Megatron writes into an iteration's final folder, so only the tracker file says which one is complete.
    saved = _tracked(folder)
    iteration = checkpoint_path(folder, int(saved)) if saved.isdecimal() else folder / saved
    if saved and not iteration.is_dir():
        raise _gone(folder)
    return iteration if saved.isdecimal() or saved == "release" else latest_checkpoint(folder)


def _has_safetensors(folder: Path) -> bool:
    """Whether the folder holds a Hugging Face model or a PEFT adapter.

    Those win over the tracker file and the iteration without weights that ms-swift writes beside them.
    """
    return has_weights(folder) or (folder / ADAPTER_CONFIG).is_file()


def _has_manifest(folder: Path) -> bool:
    return any((each / MANIFEST).exists() for each in (folder, *checkpoints(folder).values()))


def lasting_name(name: str) -> str:
    """A model's name that holds in any working directory: its absolute path, or its name on the Hub."""
    return str(path.resolve()) if (path := Path(name).expanduser()).is_dir() else name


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
    """A run's checkpoints by step, earliest first. An unfinished one has a temporary name, and is left out."""
    found = {int(path.name[5:]): path for path in run.glob("iter_*") if path.name[5:].isdigit()}
    return dict(sorted(found.items()))


def latest_checkpoint(folder: Path) -> Path | None:
    """The latest checkpoint in `folder`, or `folder` itself if it is a checkpoint (even a damaged one), or None."""
    if not (folder / "config.json").exists() and any((folder / name).exists() for name in (MANIFEST, ".metadata")):
        return folder
    found = checkpoints(folder)
    saved = _tracked(folder)
    if (folder / TRACKER).is_file() and (not saved.isdecimal() or int(saved) > max(found, default=-1)):
        raise _gone(folder)
    return found[max(found)] if found else None


def _tracked(run: Path) -> str:
    return tracker.read_text(errors="replace").strip() if (tracker := run / TRACKER).is_file() else ""


def _gone(run: Path) -> UserError:
    return UserError(
        f"{run / TRACKER} says that the run saved step {_tracked(run)}, but that checkpoint is gone. "
        "Restore it, or remove that file to go on from the latest remaining checkpoint."
    )


def record_checkpoint(run: Path, step: int) -> None:
    """Point the tracker file at a completed checkpoint, and remove any that were left unfinished."""
    write_atomically(run / TRACKER, f"{step}\n".encode())
    for path in run.glob(folders.staging_path(run / "iter_*").name):
        shutil.rmtree(path)
