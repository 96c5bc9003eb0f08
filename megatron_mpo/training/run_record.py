"""What a checkpoint or an export records of its run, so that `eval` can score it as the run did.

It is under "run" in the note, which an export publishes. So it has no path, and examples only as content keys: those
of the held-out examples, and none of the training data's others.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.distributed import MANIFEST, MODEL_FILES, DistributedStore
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, read_json
from megatron_mpo.config.option_groups import MEDIA_OPTIONS, RECORDED_OPTIONS
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.training import resume, selection
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.serving import REQUEST_OPTIONS

FORMAT_VERSION = 1


def for_evaluation(context: TrainContext, objective: Objective) -> dict[str, Any]:
    """The note's part for `eval`."""
    cfg = context.config.cfg
    options = {name: getattr(cfg.section_of(name), name) for name in sorted(RECORDED_OPTIONS - context.config.ignored)}
    for name in options.keys() & {"loss_types", "rewards"}:  # a user's function is named without its folder
        options[name] = [each.rpartition("/")[2] for each in options[name]]
    record = {"format_version": FORMAT_VERSION, "options": options, "objective": objective.state_dict()}
    for name in ("held_out", "overlapping") if cfg.dataset.valid_fraction else ("overlapping",):
        record[name] = base64.b64encode(context.start.keys[name].astype("<u8").tobytes()).decode()
    return {"run": record}


@dataclass(frozen=True)
class RunRecord:
    path: Path
    note: Mapping[str, Any]
    checkpoint: DistributedStore | None  # a run's own, which also has its paths and all that it trained on

    @classmethod
    def find(cls, name: str | None) -> Self | None:
        """The record of the model or the adapter `name`, or None if no run of this package made it."""
        if not name:
            return None
        native = locate.native_checkpoint(name)
        path = native.parent if native else locate.model_files(name)
        if path.name == MODEL_FILES and (path.parent / MANIFEST).is_file():
            store = DistributedStore(path := path.parent)
            note, checkpoint = store.manifest.get("note"), store if "step" in store.manifest else None
        else:
            note, checkpoint = read_json(path / EXPORT_NOTE) if (path / EXPORT_NOTE).is_file() else None, None
        if not note or "loss" not in note:
            return None
        if note.get("run", {}).get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{path} is from a later release of megatron_mpo. Evaluate it with that.")
        return cls(path, note, checkpoint)

    @property
    def is_complete(self) -> bool:
        """False for an export of release 835be89 or de7c3b7, which has only the loss's terms and the prompts' form."""
        return bool(self.checkpoint) or "run" in self.note

    def options(self) -> dict[str, Any]:
        if self.checkpoint:
            options = resume.saved_options(self.checkpoint)
        else:
            options = {name: self.note[name] for name in (*MEDIA_OPTIONS, *REQUEST_OPTIONS) if name in self.note}
            terms = [term.split(" ", 1) for term in self.note["loss"].split(" + ")]
            weights = [float(weight) for weight, _ in terms]
            options["loss_types"] = [name for _, name in terms]
            options["loss_weights"] = None if set(weights) == {1} else weights
            options |= self.note.get("run", {}).get("options", {})
        if "run" not in self.note:  # those releases' kto had no KL term
            options["loss_types"] = ["apo_zero_unpaired" if each == "kto" else each for each in options["loss_types"]]
        return options

    @property
    def objective_state(self) -> dict[str, float]:
        return (self.checkpoint.manifest if self.checkpoint else self.note.get("run", {})).get("objective", {})

    def keys(self, which: str) -> np.ndarray:
        """The content keys of the prompts that were "held_out", or of the "overlapping" prompts and images."""
        return np.frombuffer(base64.b64decode(self.note.get("run", {}).get(which, "")), "<u8")

    def start(self) -> selection.DataSnapshot | None:
        has_start = self.checkpoint and (self.path / selection.FILE).is_file()
        return selection.DataSnapshot.read(self.checkpoint) if self.checkpoint and has_start else None
