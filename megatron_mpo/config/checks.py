"""Checks that span several options, and need nothing but the config."""

from collections.abc import Iterator, Mapping

from megatron_mpo.config.schema import SECTION_OF, Config
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError

_OFF_AT_ZERO = ("min_lr", "label_smoothing", "moe_aux_loss_coeff", "simpo_gamma")


def check_config(cfg: Config, *, needs_data: bool = True) -> None:
    """Refuse options that are missing or contradict each other."""
    if not cfg.checkpoint.pretrained_checkpoint:
        raise UserError("Give the starting weights with --pretrained-checkpoint.")
    if needs_data and not cfg.dataset.data_path:
        raise UserError("Give the training rows with --data-path.")
    if (weights := cfg.dataset.data_weights) and len(cfg.dataset.data_path) not in (0, len(weights)):
        raise UserError(f"--data-weights has {len(weights)} values, but --data-path has {len(cfg.dataset.data_path)}.")
    for one, other in (("train_iters", "epochs"), ("lr_warmup_iters", "lr_warmup_fraction")):
        if cfg.section_of(one).given(one) and cfg.section_of(other).given(other):
            raise UserError(f"Give {flag(one)} or {flag(other)}, not both.")
    if cfg.train.train_iters is None and cfg.train.epochs is None:
        raise UserError("Give the length of the run with --train-iters or --epochs.")
    if cfg.optimizer.min_lr > cfg.optimizer.lr:
        raise UserError(f"--min-lr {cfg.optimizer.min_lr:g} is above --lr {cfg.optimizer.lr:g}.")
    check_warmup(cfg, cfg.train.train_iters)


def check_warmup(cfg: Config, steps: int | None) -> None:
    if steps and (warmup := cfg.scheduler.lr_warmup_iters or 0) >= steps:
        raise UserError(f"--lr-warmup-iters {warmup} is not below the run's {steps} steps.")


def turn_on(cfg: Config, name: str, *, needed_by: str) -> None:
    """Set a switch that something else depends on, unless the user turned it off."""
    section = cfg.section_of(name)
    if section.given(name) and not getattr(section, name):
        raise UserError(f"{needed_by} needs {flag(name)}, which was turned off.")
    section.set_default(name, True)


def unused_options(cfg: Config) -> Iterator[tuple[str, str]]:
    """Each option that the other options leave without effect, and why."""
    if not (cfg.dataset.valid_data_path or cfg.dataset.valid_fraction):
        for name in ("eval_interval", "eval_at_start"):
            yield name, "there is no --valid-data-path or --valid-fraction"
    if cfg.scheduler.lr_decay_style == "constant" and cfg.optimizer.min_lr != cfg.optimizer.lr:
        yield "min_lr", "--lr-decay-style is constant"
    if cfg.model.tensor_model_parallel_size == 1:
        yield "sequence_parallel", "--tensor-model-parallel-size is 1"
    if cfg.model.pipeline_model_parallel_size == 1:
        for name in ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"):
            yield name, "--pipeline-model-parallel-size is 1"
        yield "virtual_pipeline_model_parallel_size", "--pipeline-model-parallel-size is 1"
    if cfg.model.train_only_attention:
        for name in ("freeze_vision_model", "freeze_vision_projection", "freeze_language_model", "moe_aux_loss_coeff"):
            yield name, "--train-only-attention decides what trains"
    if not cfg.draft.markov_rank:
        for name in ("markov_head_type", "confidence_head_with_markov"):
            yield name, "--markov-rank is 0"
    if not cfg.logger.wandb_project:
        yield "wandb_exp_name", "there is no --wandb-project"
    if not cfg.checkpoint.save:
        for name in ("tensorboard", "save_interval", "most_recent_k", "exit_interval", "exit_duration_in_mins"):
            yield name, "there is no --save"


def drop_unused(cfg: Config, unused: Mapping[str, str]) -> None:
    """Refuse an unused option that the user gave, and undo one that a recipe set."""
    for name, reason in unused.items():
        section = cfg.section_of(name)
        if section.given(name) and not _asks_for_nothing(name, getattr(section, name)):
            advice = f"Remove it ({SECTION_OF[name]}.{name} in a config)"
            raise UserError(f"{flag(name)} would have no effect, because {reason}. {advice}.")
        section.set_default(name, type(section).model_fields[name].default)


def _asks_for_nothing(name: str, value: object) -> bool:
    """A switch that is off, say, is honoured even by a run that has no use for it."""
    return (
        value == 1
        if name.endswith("_parallel_size")
        else value is False or value in ("none", "model") or (value == 0 and name in _OFF_AT_ZERO)
    )
