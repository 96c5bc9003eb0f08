"""Find the checkpoint that a run resumes from, and check that it belongs to the same run."""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.checkpoint import locate, native
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.model_files import ADAPTER_CONFIG
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, read_yaml
from megatron_mpo.config.schema import (
    ACCEPTING_OPTIONS,
    CORRECTION_OPTIONS,
    EPISODE_OPTIONS,
    GRPO_FUNCTIONS,
    LAYOUT_OPTIONS,
    SECTION_OF,
    CheckpointConfig,
    DraftConfig,
    EpisodeConfig,
    JudgeConfig,
    ObjectiveConfig,
    SchedulerConfig,
)
from megatron_mpo.config.section import flag
from megatron_mpo.config.user_code import source_checksum, users_functions
from megatron_mpo.data.batch_source import BatchOrder
from megatron_mpo.errors import UserError
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.training.log import CONFIG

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
# These say how a run is computed, limited or evaluated, and not what it learns. Data and models have fingerprints.
_FREE_SECTIONS = ("dataset", "validation", "performance", "weight_sync")
_FREE = {
    *LAYOUT_OPTIONS,
    *(name for name in SECTION_OF if name.startswith(("recompute_", "overlap_")) or "timeout" in name),
    *("optimizer_cpu_offload", "optimizer_offload_fraction", "reference", "lora_adapter", "merge_in_fp32"),
    *("max_lost_fraction", "max_skipped_steps", "loss_spike_factor", "max_logprob_gap", "engine"),
    *("server", "served_model_name", "concurrency", "retries", "log_prompts", "groups_in_flight"),
    *("judge_server", "judge_prompt", "judge_max_failures", "threaded_rewards", "reward_model"),  # they have identities
}
_BEFORE_THEY_EXISTED: dict[str, Any] = {"pairs_per_prompt": 1, "loss_turns": "all", "loss_scale": "default"}
_BEFORE_THEY_EXISTED |= dict.fromkeys(("chat_template", "chat_template_kwargs", "system_prompt")) | {"on_policy": False}
_BEFORE_THEY_EXISTED |= dict.fromkeys(GRPO_FUNCTIONS) | {
    "teacher_advantage": 0.0,
    "teacher_column": None,
    "engine": "auto",
}
_BEFORE_THEY_EXISTED |= {
    name: ObjectiveConfig.default(name)
    for name in (*CORRECTION_OPTIONS[1:3], "delta", "off_policy_mask_threshold", "multi_objective_aggregation")
}
_BEFORE_THEY_EXISTED |= {name: EpisodeConfig.default(name) for name in EPISODE_OPTIONS}
_SAME_EXAMPLES = {"data_path", "valid_data_path", "media_root", "data_cache_path", "num_workers", "on_bad_row"}
_SAME_EXAMPLES |= set(ACCEPTING_OPTIONS)
_CHANGE_EVALUATIONS = {"eval_iters", "rewards", "max_new_tokens", "answer_column", "format_pattern", *EPISODE_OPTIONS}
_CHANGE_EVALUATIONS |= {"eval_prompts_path", "soft_punish_cache"} | JudgeConfig.model_fields.keys() - _FREE
_SCHEDULE = {"lr", "min_lr", "train_iters", "epochs", "num_iterations", *SchedulerConfig.model_fields}
# Keys of the manifest
WHOLE_GROUPS, HAS_OPTIMIZER, HELD_OUT, USER_CODE = "whole_groups", "has_optimizer", "held_out", "user_code"


def find_checkpoint(options: CheckpointConfig) -> DistributedStore | None:
    """The checkpoint to resume from, or None to start afresh. A run that is already in --save is never overwritten."""
    save, load = (Path(path) if path else None for path in (options.save, options.load))
    if save is None:
        return _open(load, "--load") if load else None
    if load is None or load.resolve() == save.resolve() or _began_from(load, save):
        if (latest := locate.latest_checkpoint(save)) == save:
            raise UserError(f"--save {save} is a checkpoint. Name a run's folder.")
        return _open(save, "--save") if latest or (load and save.exists()) else None
    if load.resolve().parent != save.resolve() and locate.latest_checkpoint(save):
        raise UserError(f"--save {save} already holds a run. To resume that one, drop --load. Or name a new folder.")
    store = _open(load, "--load")
    step = store.manifest["step"] if store else 0
    if later := [each for number, each in locate.checkpoints(save).items() if number > step]:
        raise UserError(
            f"--save {save} holds later checkpoints, from {later[0].name}. Move them, or name a new folder."
        )
    return store


def _began_from(load: Path, save: Path) -> bool:
    """Whether an earlier attempt with this very --load has saved in `save`, so that the run goes on from there."""
    for latest in list(locate.checkpoints(save).values())[-1:]:
        if (latest / CONFIG).is_file() and (before := read_yaml(latest / CONFIG).get("load")):
            return Path(before).resolve() == load.resolve()
    return False


def _open(folder: Path, given_as: str) -> DistributedStore | None:
    """The checkpoint that `folder` is, or the latest that it holds, if that can resume a run."""
    if not folder.is_dir():
        raise UserError(f"{given_as} {folder} is not a folder.")
    if iteration := locate.native_checkpoint(str(folder)):
        native.open_reader(iteration)  # it may instead be a checkpoint of a run that has lost its manifest
        raise UserError(
            f"{given_as} {folder} is a native Megatron checkpoint, whose weights can start a run but not resume one. "
            "Give it as --pretrained-checkpoint."
        )
    if (path := locate.own_checkpoint(folder)) is None:
        for file in (p for p in folder.glob("[!.]*") if p.suffix in (".safetensors", ".distcp") or p.name == "hf"):
            raise UserError(
                f"{given_as} {folder} is not a run's folder or a whole checkpoint, yet it has {file.name}. "
                "To start from a model's weights, use --pretrained-checkpoint."
            )
        return None
    store = DistributedStore(path)
    if "step" not in store.manifest:
        raise UserError(f"{given_as} {path} holds weights and no training state. Give it as --pretrained-checkpoint.")
    if not store.manifest.get(HAS_OPTIMIZER, True):
        raise UserError(
            f"{path} was saved with --no-save-optim, so it cannot resume the run. To begin a new run from its weights, "
            f"give it as {_starting_flag(store)}, with a new --save."
        )
    return store


def check_same_run(
    checkpoint: DistributedStore, cfg: Config, *, frozen: Mapping[str, WeightStore], start: WeightTable
) -> None:
    """Refuse to resume if the frozen weights, an option in `FIXED`, or the set of trained tensors has changed.

    Unless --load names the checkpoint, also refuse any other change to what the run learns.
    `frozen` has the weights that the run reads and never saves, by the option that names them.
    """
    for name, store in frozen.items():
        if name not in checkpoint.manifest["frozen"]:
            raise UserError(f"{checkpoint.path} was trained without {flag(name)}, and cannot resume with it.")
        if difference := store.difference_from(checkpoint.manifest["frozen"][name]):
            raise UserError(
                f"{checkpoint.path} was trained from {difference} than {store.path} has. "
                f"{flag(name)} is not saved with a run, so it must stay the run's original model."
            )
    if dropped := checkpoint.manifest["frozen"].keys() - frozen.keys():
        raise UserError(f"{checkpoint.path} was trained with {flag(min(dropped))}, and cannot resume without it.")
    for name, before, now in changed_options(checkpoint, cfg):
        if name in FIXED:
            raise UserError(
                f"{checkpoint.path} was saved with {flag(name)} {before}, and cannot resume with {now}. "
                f"To begin a new run from its weights, give it as {_starting_flag(checkpoint)}."
            )
    if unmatched := (checkpoint.tensors.keys() ^ start.tensors.keys()) - set(start.carried):
        raise UserError(
            f"{checkpoint.path} is from another kind of run: only one of the two has the tensor {min(unmatched)}."
        )
    load, path = cfg.checkpoint.load, checkpoint.path.resolve()
    if not (load and Path(load).resolve() in (path, path.parent)):
        _refuse_changes(checkpoint, cfg)


def _refuse_changes(checkpoint: DistributedStore, cfg: Config) -> None:
    """A new experiment in an old folder must not go on from the old one's weights, or export them."""
    if changes := [
        f"{flag(name)} was {before} and is {now}"
        for name, before, now in changed_options(checkpoint, cfg)
        if name not in _FREE and SECTION_OF[name] not in _FREE_SECTIONS
    ]:
        run = checkpoint.path.parent
        raise UserError(
            f"{run} already holds a run with other options: {', '.join(changes)}. For a new run, name a new folder. "
            f"To go on from its step {checkpoint.manifest['step']} with the new options, pass --load {run}."
        )


def user_code_of(cfg: Config) -> dict[str, str]:
    """The checksum of each reward, loss, tool and environment of the user's, by its name."""
    return {name: source_checksum(name) for name in users_functions(cfg)}


def check_same_code(checkpoint: DistributedStore, user_code: Mapping[str, str], *, accepted: int | None) -> None:
    """Refuse to resume with other code, served models or columns, unless --accept-code names them as they are now."""
    recorded = checkpoint.manifest.get(USER_CODE, {})
    is_other_teacher = {name for name in user_code.keys() ^ recorded.keys() if name.startswith("the teacher")}
    changed = [
        name if name.startswith("the ") else f"the code of {name}"
        for name in {**recorded, **user_code}
        if name in is_other_teacher or (name in recorded and user_code.get(name, recorded[name]) != recorded[name])
    ]
    if changed and accepted != (number := zlib.crc32(json.dumps(user_code, sort_keys=True).encode())):
        raise UserError(
            f"T{' and '.join(changed)[1:]} has changed since {checkpoint.path} was saved. To go on from there with "
            f"the change, as after mending a crash, add --accept-code {number}. Or undo it, or name a new folder for a "
            "new run."
        )


def keeps_groups_whole(checkpoint: DistributedStore | None) -> bool:
    """Whether the run began with a release that left out each group of rollouts that did not fit in one micro-batch.

    It must go on with the examples that it began with. Those releases' manifests do not have the key.
    """
    return checkpoint is not None and checkpoint.manifest.get(WHOLE_GROUPS, True)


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


def run_length(cfg: Config, order: BatchOrder) -> int:
    steps_per_epoch = order.steps_per_epoch * cfg.online.num_iterations
    return cfg.train.train_iters or max(1, math.ceil(round((cfg.train.epochs or 0) * steps_per_epoch, 9)))


def change_of_rate(
    checkpoint: DistributedStore, cfg: Config, order: BatchOrder, rate: Callable[..., float]
) -> str | None:
    """Describe what new options do to the learning rate, if they change that of the next step.

    `rate` is the engine's `learning_rate`.
    """
    saved, step = Config(), checkpoint.manifest["step"]
    override(saved, {name: value for name, value in saved_options(checkpoint).items() if name in _SCHEDULE})
    steps_before, steps = run_length(saved, order), run_length(cfg, order)
    before, planned = (rate(saved.optimizer, saved.scheduler, steps=steps_before, step=x) for x in (step, step + 1))
    now = rate(cfg.optimizer, cfg.scheduler, steps=steps, step=step + 1)
    if step >= steps or (step < steps_before and math.isclose(now, planned)):
        return None
    return f"the schedule has changed. The learning rate was {before:.3g} at step {step}, and is {now:.3g} at the next"


def _starting_flag(checkpoint: DistributedStore) -> str:
    """The flag that starts a new run from this checkpoint's weights."""
    return "--lora-adapter" if (checkpoint.model_files / ADAPTER_CONFIG).is_file() else "--pretrained-checkpoint"


def saved_options(checkpoint: DistributedStore) -> dict[str, Any]:
    return _BEFORE_THEY_EXISTED | read_yaml(checkpoint.path / CONFIG)


def changed_options(checkpoint: DistributedStore, cfg: Config) -> Iterator[tuple[str, Any, Any]]:
    """Yield (name, saved value, new value) for each option that affects training and has changed."""
    for name, before in saved_options(checkpoint).items():
        now = cfg.value_of(name)
        is_output = SECTION_OF[name] in ("checkpoint", "logger", "profiling")
        if now != before and not is_output and not name.startswith("exit_"):
            yield name, before, now
