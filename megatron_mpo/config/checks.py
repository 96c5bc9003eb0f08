"""Checks that span several options, and need nothing but the config."""

from collections.abc import Iterator

from megatron_mpo.config.complaints import ConfigErrors
from megatron_mpo.config.schema import Config, SchedulerConfig
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError


def check_config(cfg: Config, *, needs_data: bool = True) -> None:
    """Refuse options that are missing or contradict each other."""
    if not cfg.checkpoint.pretrained_checkpoint:
        raise UserError("Give the starting weights with --pretrained-checkpoint.")
    if needs_data and not (cfg.dataset.data_path or cfg.dataset.mock_data):
        raise UserError("Give the training examples with --data-path.")
    if cfg.train.train_iters is None and cfg.train.epochs is None:
        raise UserError("Give the length of the run with --train-iters or --epochs.")
    ConfigErrors(message for _, message in contradictions(cfg)).raise_if_any()


def check_evaluation(cfg: Config) -> None:
    """Refuse an `eval` that lacks an option which it needs."""
    data = cfg.dataset
    if not cfg.checkpoint.pretrained_checkpoint:
        raise UserError("Give the model to evaluate, or the base of --lora-adapter, with --pretrained-checkpoint.")
    if not (data.data_path if data.valid_fraction else data.valid_data_path):
        raise UserError(
            "Give the examples with --valid-data-path. For those that a run held out with --valid-fraction, give "
            "its --data-path."
        )
    if cfg.online.on_policy and not cfg.generation.rewards:
        raise UserError("With --on-policy, eval only generates and rewards responses. Give --rewards.")


def contradictions(cfg: Config) -> Iterator[tuple[str, str]]:
    """Yield each option that contradicts another, with the message for it."""
    if (weights := cfg.dataset.data_weights) and (paths := len(cfg.dataset.data_path)) not in (0, len(weights)):
        yield "data_weights", f"--data-weights has {len(weights)} values, but --data-path has {paths}."
    for one, other in (("train_iters", "epochs"), ("lr_warmup_iters", "lr_warmup_fraction")):
        if cfg.section_of(one).given(one) and cfg.section_of(other).given(other):
            yield other, f"Give {cfg.flag_of(one)} or {cfg.flag_of(other)}, not both."
    if cfg.optimizer.min_lr > cfg.optimizer.lr:
        yield "min_lr", f"--min-lr {cfg.optimizer.min_lr:g} is above --lr {cfg.optimizer.lr:g}."
    if cfg.scheduler.lr_decay_style == "WSD" and not cfg.scheduler.lr_wsd_decay_iters:
        yield "lr_decay_style", "--lr-decay-style WSD needs the length of its decay. Add --lr-wsd-decay-iters."
    yield from cfg.optimizer.stalled_moments()
    yield from _longer_than_schedule(cfg.scheduler, cfg.train.train_iters)


def check_warmup(cfg: Config, steps: int | None) -> None:
    """Refuse a warm-up or a final decay that does not fit in the schedule of a run of `steps`."""
    ConfigErrors(message for _, message in _longer_than_schedule(cfg.scheduler, steps)).raise_if_any()


def _longer_than_schedule(options: SchedulerConfig, steps: int | None) -> Iterator[tuple[str, str]]:
    if not (length := options.lr_decay_iters or steps):
        return
    schedule = f"--lr-decay-iters {length}" if options.lr_decay_iters else f"the run's {length} steps"
    if (warmup := options.lr_warmup_iters or 0) >= length:
        yield "lr_warmup_iters", f"--lr-warmup-iters {warmup} is not below {schedule}."
    if options.lr_decay_style == "WSD" and (decay := options.lr_wsd_decay_iters or 0) > length:
        yield "lr_wsd_decay_iters", f"--lr-wsd-decay-iters {decay} is more than {schedule}."


def turn_on(cfg: Config, name: str, *, needed_by: str) -> None:
    """Turn on a switch that something else depends on. It is an error if the user turned it off."""
    section = cfg.section_of(name)
    if section.given(name) and not getattr(section, name):
        raise UserError(f"{needed_by} needs {flag(name)}, which was turned off.")
    section.set_default(name, True)
