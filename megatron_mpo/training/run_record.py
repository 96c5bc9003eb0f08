"""What a checkpoint or an export records of its run, to resume it and to score it as the run did.

What `eval` needs is under "run" in the note, which an export publishes. So it has no path, and examples only as content
keys: those of the held-out examples, and none of the training data's others.
"""

import base64
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.card import public_name
from megatron_mpo.checkpoint.distributed import MANIFEST, MODEL_FILES, DistributedStore
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, read_json
from megatron_mpo.checkpoint.stateful import Stateful
from megatron_mpo.config.schema import GRPO_FUNCTIONS, MEDIA_OPTIONS, RECORDED_OPTIONS, REQUEST_OPTIONS
from megatron_mpo.config.section import flag
from megatron_mpo.data.dataset import Selection
from megatron_mpo.errors import check_format
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.training import resume, selection
from megatron_mpo.training.log import CONFIG, METRICS, read_metrics
from megatron_mpo.training.selection import DataSnapshot

FORMAT_VERSION = 1
_NOT_ON_A_CARD = ("eval/step", "eval/sources/", "eval/loss/", "eval/generated/rewards/")  # a name may hold a path
_RECIPE: tuple[str, ...] = (
    "on_policy",
    "beta",
    "lr",
    "lr_decay_style",
    "global_batch_size",
    "seq_length",
    "lora_rank",
    "lora_alpha",
)
_RECIPE += ("freeze_vision_model", "freeze_vision_projection", "precision", "seed", *MEDIA_OPTIONS)


Note = Callable[[int], dict[str, Any]]
"""Gives the note of the weights after a step."""


@dataclass(frozen=True)
class RunDescription(Stateful):
    """What a run was started with. A checkpoint holds it so that a resume can be checked against it."""

    config: ResolvedConfig
    weights: RunWeights
    data: Selection
    snapshot: DataSnapshot  # the examples that the run began with
    user_code: dict[str, str]  # the checksum of each reward and loss of the user's
    eval_prompts: Selection | None  # those of --eval-prompts-path

    @property
    def held_out_fingerprint(self) -> str:
        return "".join(each.valid.fingerprint for each in (self.data, self.eval_prompts) if each)

    def state_dict(self) -> dict[str, Any]:
        weights = self.weights
        return {
            resume.HELD_OUT: self.held_out_fingerprint,
            resume.WHOLE_GROUPS: resume.keeps_groups_whole(weights.resume_from),
            resume.USER_CODE: self.user_code,
            "frozen": {name: store.fingerprint for name, store in weights.read_only.items()},
            **({"edited_files": dict(weights.pretrained.store.edited_files)} if weights.adapter else {}),
        }

    def files(self) -> dict[str, bytes]:
        return {CONFIG: self.config.yaml.encode(), selection.FILE: self.snapshot.content}

    def note(self, objective: Objective, step: int) -> dict[str, Any]:
        """The training details that someone who serves or evaluates the model should know. They include no paths."""
        config, pretrained = self.config, self.weights.pretrained
        note = {"trained_with": "megatron_mpo", "steps": step, "loss": str(objective)}
        if self.weights.adapter or config.draft:
            note[locate.BASE_FINGERPRINT] = pretrained.store.fingerprint
        if pretrained.table.carried and not config.draft:
            note["untrained_tensors"] = [f"{prefix}*" for prefix in config.spec.arch.unused_prefixes]
        note["run"], note["card"] = self._for_evaluation(objective), self._for_card()
        return note | config.cfg.dataset.model_dump(include={*MEDIA_OPTIONS, *REQUEST_OPTIONS}, exclude_none=True)

    def _for_card(self) -> dict[str, Any]:
        cfg = self.config.cfg
        return {
            "base": public_name(str(cfg.checkpoint.pretrained_checkpoint)),
            "data": list(map(public_name, cfg.dataset.data_path)),
            "recipe": {flag(name): cfg.value_of(name) for name in _RECIPE if name not in self.config.ignored},
            **({"scales_images_to": pixels} if (pixels := self.config.scales_images_to) else {}),
        }

    def _for_evaluation(self, objective: Objective) -> dict[str, Any]:
        cfg = self.config.cfg
        options = {name: cfg.value_of(name) for name in sorted(RECORDED_OPTIONS - self.config.ignored)}
        for name in options.keys() & {"loss_types", "rewards", "tools"}:  # a user's code is named without its folder
            options[name] = [each.rpartition("/")[2] for each in options[name]]
        for name in filter(options.get, ("environment", "preprocess", *GRPO_FUNCTIONS)):
            options[name] = options[name].rpartition("/")[2]
        record = {"format_version": FORMAT_VERSION, "options": options, "objective": objective.state_dict()}
        for name in ("held_out", "overlapping") if cfg.dataset.valid_fraction else ("overlapping",):
            record[name] = base64.b64encode(self.snapshot.keys[name].astype("<u8").tobytes()).decode()
        return record


def with_metrics(note: dict[str, Any], run: Path) -> dict[str, Any]:
    """The note, with the held-out metrics of its step if the `run` has logged any. They come after its checkpoint."""
    lines = (values for _, values in read_metrics(run / METRICS)) if (run / METRICS).is_file() else ()
    line = next((each for each in lines if each and each.get("eval/step", -1) == note.get("steps")), {})
    own = {name.removeprefix("eval/"): x for name, x in line.items() if not name.startswith(_NOT_ON_A_CARD)}
    own = {name: value for name, value in own.items() if math.isfinite(value)}
    return note | {"card": note.get("card", {}) | {"metrics": own}} if own else note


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
        check_format(path, note.get("run", {}).get("format_version", 0), FORMAT_VERSION)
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

    def snapshot(self) -> DataSnapshot | None:
        has_snapshot = self.checkpoint and (self.path / selection.FILE).is_file()
        return DataSnapshot.read(self.checkpoint) if self.checkpoint and has_snapshot else None
