"""Give `eval` the options of the run that trained the model, wherever the user has given none."""

import hashlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.config.schema import (
    EPISODE_OPTIONS,
    GRPO_FUNCTIONS,
    MEDIA_OPTIONS,
    READING_OPTIONS,
    RECORDED_OPTIONS,
    SPLIT_OPTIONS,
    CheckpointConfig,
    DatasetConfig,
    ObjectiveConfig,
)
from megatron_mpo.config.section import as_list, flag
from megatron_mpo.config.user_code import JUDGE, MODEL, ZOOM
from megatron_mpo.data.cache import upkeep
from megatron_mpo.data.cache.indexer import renames_of
from megatron_mpo.data.readers.mapping import benchmark_columns
from megatron_mpo.data.readers.sources import check_locations
from megatron_mpo.data.selecting import Sources
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root, write_atomically
from megatron_mpo.objectives.choice import KIND_OF
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.resolve.resolved import make_objective
from megatron_mpo.rollout.rewards.functions import BUILT_IN
from megatron_mpo.training.run_record import RunRecord

_TEMPLATE = "chat_template.jinja"
_LOSS_SETTINGS = RECORDED_OPTIONS.intersection(ObjectiveConfig.model_fields) - {"loss_types", "loss_weights"}
# Only these are taken from a run, because a downloaded model must not be able to run code.
_BUILT_IN: dict[str, Collection[str]] = {"loss_types": KIND_OF, "rewards": BUILT_IN, "tools": [ZOOM], "environment": []}
_BUILT_IN |= dict.fromkeys((*GRPO_FUNCTIONS, "preprocess"), ())
_ALWAYS = RECORDED_OPTIONS - {*ObjectiveConfig.model_fields, *READING_OPTIONS, *SPLIT_OPTIONS}
_ALWAYS -= {"on_policy", "rewards", "global_batch_size", "seq_length", *EPISODE_OPTIONS}


def is_from_recipe(cfg: Config) -> bool:
    """Whether any of its defaults is not the schema's."""
    return any(
        value != section.default(name)
        for _, section in cfg.sections()
        for name, value in section
        if name not in section.model_fields_set
    )


def with_run_options(cfg: Config, record: RunRecord | None, *, has_recipe: bool) -> Config:
    """A copy of `cfg`. With `has_recipe` the user has chosen a recipe, whose kind of loss then holds."""
    cfg = cfg.editable_copy()
    run = record.options() if record else {}
    if not cfg.generation.given("num_generations"):
        cfg.generation.set_default("num_generations", 1)
    _take_renames(cfg.dataset, run)
    if record:
        _take(cfg, run, _ALWAYS)
        _take_loss(cfg, run, is_chosen=has_recipe or cfg.objective.given("loss_types"))
        _take_data(cfg, run, record.path)
        _take_frozen_models(cfg, run)
    if cfg.peft.lora_adapter and (template := _adapters_template(cfg, record)):
        _take(cfg, {"chat_template": template}, ["chat_template"])
    return cfg


def _is_set(cfg: Config, name: str) -> bool:
    return name in (section := cfg.section_of(name)).model_fields_set and getattr(section, name) != []


def _take(cfg: Config, run: Mapping[str, Any], names: Collection[str]) -> None:
    taken = {name: run[name] for name in names if name in run and not _is_set(cfg, name)}
    for name in taken.keys() & _BUILT_IN.keys():
        functions = as_list(taken[name] or [])
        if name == "rewards" and {JUDGE, MODEL}.intersection(each.partition("=")[0] for each in functions):
            raise UserError(
                f"The run used a judge or a reward model, which it does not record. Give --rewards "
                f"{' '.join(functions)} with their options, or choose other rewards."
            )
        if any(each.partition("=")[0] not in _BUILT_IN[name] for each in functions):
            raise UserError(
                f"The run used a function of your own, and eval imports none unless you name it. Give {flag(name)} "
                f"{' '.join(functions)}, with the function's path on this machine, or choose another."
            )
    override(cfg, taken)
    # As defaults, they are dropped where this job has no use for them. A default pixel limit would only be a cap.
    for name in taken.keys() - {*MEDIA_OPTIONS}:
        cfg.section_of(name).model_fields_set.discard(name)


def _take_renames(data: DatasetConfig, run: Mapping[str, Any]) -> None:
    """The run's, but for the columns that the user's read or give. As a default, they need not all apply."""
    own = renames_of(data)
    inherited = renames_of(DatasetConfig(rename_columns=run.get("rename_columns", [])))
    kept = [f"{old}={new}" for old, new in inherited.items() if old not in own and not (new and new in own.values())]
    data.set_default("rename_columns", [*kept, *data.rename_columns])


def spare_benchmarks(data: DatasetConfig, given: DatasetConfig, record: RunRecord | None, sources: Sources) -> bool:
    """Drop the run's renames of a benchmark's columns, which would turn its reader off, unless the run held it out.

    Returns whether it has dropped any.
    """
    inherited = renames_of(data).keys() - renames_of(given).keys()
    if not (record and inherited) or given.valid_data_path in ([], record.options().get("valid_data_path")):
        return False
    files = (file for location in sources.valid for source in location for file in source.files)
    dropped = inherited & {column for file in files for column in benchmark_columns(file)}
    data.set_default("rename_columns", [each for each in data.rename_columns if each.partition("=")[0] not in dropped])
    return bool(dropped)


def own_renames(cfg: Config, record: RunRecord | None) -> set[str]:
    """The columns that `cfg` renames and the run did not. Only for these is it a mistake if no example has them."""
    run = record.options().get("rename_columns", []) if record else []
    return renames_of(cfg.dataset).keys() - renames_of(DatasetConfig(rename_columns=run)).keys()


def _take_loss(cfg: Config, run: Mapping[str, Any], *, is_chosen: bool) -> None:
    if not is_chosen:
        _take(cfg, run, ["loss_types", "on_policy"])
    ours, theirs = ([Path(each).name for each in names] for names in (cfg.objective.loss_types, run["loss_types"]))
    if ours == theirs:
        _take(cfg, run, ["loss_weights"])
    if KIND_OF.get(ours[0], PreferenceObjective) is KIND_OF.get(theirs[0], PreferenceObjective):
        _take(cfg, run, _LOSS_SETTINGS.difference(GRPO_FUNCTIONS if cfg.online.on_policy else ()))
    if cfg.online.on_policy and run.get("rewards"):
        _take(cfg, run, ["rewards"])
    if cfg.online.on_policy or cfg.has_rewards:
        _take(cfg, run, EPISODE_OPTIONS)
    if run.get("on_policy") or not cfg.online.on_policy:  # another run's length leaves no room for the responses
        _take(cfg, run, ["seq_length"])
    if "kto" in ours or cfg.validation.eval_iters:  # nothing else depends on the batches
        _take(cfg, run, ["global_batch_size"])


def _take_data(cfg: Config, run: Mapping[str, Any], path: Path) -> None:
    """What the run let pass in its files holds only for those files."""
    data, names = cfg.dataset, {*READING_OPTIONS, "media_root", "valid_shares"} - {"rename_columns"}
    if not data.valid_data_path:
        if data.valid_fraction or run.get("valid_fraction"):
            names |= {"data_path", "valid_fraction"}
        if not data.valid_fraction:
            names.add("valid_data_path")
    elif data.valid_fraction:
        names.add("data_path")
    elif data.valid_data_path != run.get("valid_data_path"):
        return
    _take(cfg, run, names)
    try:
        check_locations(data)
    except UserError as error:
        raise UserError(f"{error} The run in {path} read it. Give --valid-data-path or --data-path.") from None


def _take_frozen_models(cfg: Config, run: Mapping[str, Any]) -> None:
    """Only folders, since a path from another working directory would pass for a name on the Hub."""
    if cfg.online.on_policy:
        return
    teachers, found = CheckpointConfig(teacher_checkpoint=run.get("teacher_checkpoint")).teachers, {}
    if teachers and all(Path(each).is_dir() for each in teachers.values()):
        _take(cfg, run, ["teacher_checkpoint"])
    if make_objective(cfg).needs_reference:
        start = None if run.get("lora_rank") else run.get("pretrained_checkpoint")
        found["reference_checkpoint"] = run.get("reference_checkpoint") or start
    _take(cfg, found, [name for name, folder in found.items() if folder and Path(folder).is_dir()])


def _adapters_template(cfg: Config, record: RunRecord | None) -> Path | None:
    """The file of the chat template that the adapter comes with, if any. A whole model has its own among its files."""
    if not (record and record.checkpoint):
        return path if (path := Path(str(cfg.peft.lora_adapter), _TEMPLATE)).is_file() else None
    if not (text := record.checkpoint.manifest.get("edited_files", {}).get(_TEMPLATE)):
        return None
    name = hashlib.sha256(content := text.encode()).hexdigest()[:32]
    path = cache_root(cfg.dataset.data_cache_path) / "templates" / f"{name}.jinja"
    with upkeep.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return path
