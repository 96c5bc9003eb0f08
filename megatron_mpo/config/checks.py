"""Checks that span several options, and need nothing but the config."""

from megatron_mpo.config.schema import Config
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError


def check_config(cfg: Config, *, needs_data: bool = True) -> None:
    """Refuse options that are missing or contradict each other."""
    if not cfg.checkpoint.pretrained_checkpoint:
        raise UserError("Give the starting weights with --pretrained-checkpoint.")
    if needs_data and not (cfg.dataset.data_path or cfg.dataset.mock_data):
        raise UserError("Give the training examples with --data-path.")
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
    """Turn on a switch that something else depends on. It is an error if the user turned it off."""
    section = cfg.section_of(name)
    if section.given(name) and not getattr(section, name):
        raise UserError(f"{needed_by} needs {flag(name)}, which was turned off.")
    section.set_default(name, True)
