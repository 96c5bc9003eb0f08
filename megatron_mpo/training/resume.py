"""Find the checkpoint that a run resumes from, and check that it belongs to the same run."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.checkpoint import locate, native
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.store import ADAPTER_CONFIG, WeightStore
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import read_yaml
from megatron_mpo.config.schema import SECTION_OF, CheckpointConfig, DraftConfig
from megatron_mpo.config.section import flag
from megatron_mpo.data.batch_source import FileBatchSource
from megatron_mpo.errors import UserError
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.training.logging.metrics import CONFIG, METRICS

# The position in the data, and the optimizer's state, mean something else if any of these changes.
FIXED = (
    "global_batch_size",
    "seed",
    "shuffle",
    "pairs_per_prompt",
    "on_policy",
    "steps_per_generation",
    "num_iterations",
    "precision",
    "freeze_vision_model",
    "freeze_vision_projection",
    "freeze_language_model",
    "train_only_attention",
    "lora_rank",
    "lora_alpha",
    *(name for name in DraftConfig.model_fields if name != "num_anchors"),
)
_BEFORE_THEY_EXISTED: dict[str, Any] = {"pairs_per_prompt": 1, "loss_turns": "all", "loss_scale": "default"}
_BEFORE_THEY_EXISTED |= dict.fromkeys(("chat_template", "chat_template_kwargs", "system_prompt")) | {"on_policy": False}
_SAME_EXAMPLES = {"data_path", "valid_data_path", "media_root", "data_cache_path", "num_workers", "on_bad_row"}
_CHANGE_EVALUATIONS = {"eval_iters", "rewards", "max_new_tokens", "answer_column", "format_pattern"}
WHOLE_GROUPS, HAS_OPTIMIZER, HELD_OUT = "whole_groups", "has_optimizer", "held_out"  # keys of the manifest


def find_checkpoint(options: CheckpointConfig) -> DistributedStore | None:
    """The checkpoint to resume from, or None to start afresh. A run that is already in --save is never overwritten."""
    save, load = (Path(path) if path else None for path in (options.save, options.load))
    in_place = bool(save and load and save.resolve() in (load.resolve(), load.resolve().parent))
    if save and not in_place and _holds_run(save):
        raise UserError(f"--save {save} already holds a run. Add --load {save} to resume it, or name a new folder.")
    if load is None:
        return None
    if not load.is_dir() and (load.exists() or not save or load.resolve() != save.resolve()):
        raise UserError(f"--load {load} is not a folder.")

    if iteration := locate.native_checkpoint(str(load)):
        native.open_reader(iteration)  # it may instead be a checkpoint of a run that has lost its manifest
        raise UserError(
            f"--load {load} is a native Megatron checkpoint, whose weights can start a run but not resume one. "
            "Give it as --pretrained-checkpoint."
        )
    path = locate.own_checkpoint(load)
    if path is None:
        if weight_files := [
            p.name for p in load.glob("[!.]*") if p.suffix in (".safetensors", ".distcp") or p.name == "hf"
        ]:
            raise UserError(
                f"--load {load} is not a run's folder or a whole checkpoint, yet it has {weight_files[0]}. "
                "To start from a model's weights, use --pretrained-checkpoint."
            )
        step, store = 0, None
    else:
        store = DistributedStore(path)
        if "step" not in store.manifest:
            raise UserError(f"--load {path} holds weights and no training state. Give it as --pretrained-checkpoint.")
        if not store.manifest.get(HAS_OPTIMIZER, True):
            raise UserError(
                f"--load {path} was saved with --no-save-optim, so it cannot resume the run. To begin a new run from "
                f"its weights, give it as {_starting_flag(store)}."
            )
        step = store.manifest["step"]
    if save and (later := [each for number, each in locate.checkpoints(save).items() if number > step]):
        raise UserError(
            f"--save {save} holds later checkpoints, from {later[0].name}. Move them, or name a new folder."
        )
    return store


def _holds_run(folder: Path) -> bool:
    metrics = folder / METRICS
    return (metrics.is_file() and metrics.stat().st_size > 0) or locate.latest_checkpoint(folder) is not None


def check_same_run(
    checkpoint: DistributedStore, cfg: Config, *, frozen: Mapping[str, WeightStore], start: WeightTable
) -> None:
    """Refuse to resume if the frozen weights, an option in `FIXED`, or the set of trained tensors has changed.

    `frozen` has the weights that the run reads and never saves, by the option that names them.
    """
    for name, store in frozen.items():
        if name not in checkpoint.manifest["frozen"]:
            raise UserError(f"{checkpoint.path} was trained without {flag(name)}, and cannot resume with it.")
        if checkpoint.manifest["frozen"][name] != store.fingerprint:
            raise UserError(
                f"{checkpoint.path} was trained from other weights than those in {store.path}. "
                f"{flag(name)} is not saved with a run, so it must stay the run's original weights."
            )
    if dropped := checkpoint.manifest["frozen"].keys() - frozen.keys():
        raise UserError(f"{checkpoint.path} was trained with {flag(min(dropped))}, and cannot resume without it.")
    for name, before, now in changed_options(checkpoint, cfg):
        if name in FIXED:
            raise UserError(
                f"{checkpoint.path} was saved with {flag(name)} {before}, and cannot resume with {now}. "
                f"To begin a new run from its weights, give it as {_starting_flag(checkpoint)}."
            )
    if checkpoint.tensors.keys() != start.tensors.keys():
        unmatched = min(checkpoint.tensors.keys() ^ start.tensors.keys())
        raise UserError(
            f"{checkpoint.path} is from another kind of run: only one of the two has the tensor {unmatched}."
        )


def keeps_groups_whole(checkpoint: DistributedStore | None) -> bool:
    """Whether the run began with a release that left out each group of rollouts that did not fit in one micro-batch.

    It must go on with the examples that it began with. Those releases' manifests do not have the key.
    """
    return checkpoint is not None and checkpoint.manifest.get(WHOLE_GROUPS, True)


def check_same_data(checkpoint: DistributedStore, source: FileBatchSource, cfg: Config) -> None:
    if not source.can_resume(checkpoint.manifest):
        raise other_examples(checkpoint, changed_data_options(checkpoint, cfg))


def other_examples(checkpoint: DistributedStore, reason: str) -> UserError:
    return UserError(
        f"{checkpoint.path} was trained on other examples{reason and f': {reason}'}. So its position in the data is "
        "no longer valid. Restore the data and its options, or begin a new run by giving the checkpoint as "
        f"{_starting_flag(checkpoint)}."
    )


def changed_data_options(checkpoint: DistributedStore, cfg: Config) -> str:
    """Describe the changes to options that decide which examples are selected, or how they are read."""
    return ", ".join(
        f"{flag(name)} was {before} and is {now}"
        for name, before, now in changed_options(checkpoint, cfg)
        if SECTION_OF[name] == "dataset" and name not in _SAME_EXAMPLES
    )


def doubt_about_best(checkpoint: DistributedStore, cfg: Config, *, held_out: str) -> str | None:
    """Why the run's best checkpoint may not be the best of all its steps. `held_out` is that data's fingerprint."""
    if not cfg.validation.best_metric:
        return None
    if not cfg.checkpoint.save or Path(cfg.checkpoint.save).resolve() != checkpoint.path.resolve().parent:
        return f"the evaluations in {checkpoint.path.parent} count towards neither the best checkpoint nor the patience"
    options = (name for name, *_ in changed_options(checkpoint, cfg))
    changed = [flag(name) for name in options if SECTION_OF[name] == "objective" or name in _CHANGE_EVALUATIONS]
    if checkpoint.manifest.get(HELD_OUT, held_out) != held_out:
        changed.append("the held-out examples")
    if not changed:
        return None
    return (
        f"the best checkpoint is chosen among evaluations from before and after the change of {' and '.join(changed)}. "
        "To compare only the later ones, give a new --save"
    )


def _starting_flag(checkpoint: DistributedStore) -> str:
    """The flag that starts a new run from this checkpoint's weights."""
    return "--lora-adapter" if (checkpoint.model_files / ADAPTER_CONFIG).is_file() else "--pretrained-checkpoint"


def saved_options(checkpoint: DistributedStore) -> dict[str, Any]:
    return _BEFORE_THEY_EXISTED | read_yaml(checkpoint.path / CONFIG)


def changed_options(checkpoint: DistributedStore, cfg: Config) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, saved value, new value) for each option that affects training and has changed."""
    for name, before in saved_options(checkpoint).items():
        now = getattr(cfg.section_of(name), name)
        is_output = SECTION_OF[name] in ("checkpoint", "logger", "profiling")
        if now != before and not is_output and not name.startswith("exit_"):
            yield name, before, now
