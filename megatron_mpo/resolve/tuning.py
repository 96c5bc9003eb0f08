"""Settle the options that change only speed and memory, and refuse those that cannot work in this run."""

import os

from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.checks import turn_on
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.spec import Tuning
from megatron_mpo.parallel.layout import ParallelDims


def settle_overlap(cfg: Config) -> None:
    """Overlapping the gather needs the overlapped reduction. A recipe's choice gives way to the user's."""
    options = cfg.optimizer
    if options.given("overlap_grad_reduce") and not options.given("overlap_param_gather"):
        options.set_default("overlap_param_gather", options.overlap_param_gather and options.overlap_grad_reduce)
    if options.overlap_param_gather:
        turn_on(cfg, "overlap_grad_reduce", needed_by="--overlap-param-gather")


def resolve_tuning(cfg: Config, arch: Architecture, layout: ParallelDims, platform: Platform) -> Tuning:
    options = cfg.performance
    _check_recomputation(cfg)
    for name in ("tp_comm_overlap", "moe_router_fusion", "moe_enable_deepep"):
        if getattr(options, name) and cfg.model.transformer_impl != "transformer_engine":
            raise UserError(f"{flag(name)} needs Transformer Engine's layers, and this run has Megatron's own.")
    if options.moe_router_fusion and arch.experts and arch.experts.sigmoid:
        raise UserError(f"--moe-router-fusion would choose other experts than {arch.name} does. Remove it.")
    if options.moe_enable_deepep and layout.expert == 1:
        raise UserError("--moe-enable-deepep needs an --expert-model-parallel-size above 1.")
    if options.tp_comm_overlap:
        _check_tensor_overlap(cfg, layout)
    _check_machine(cfg, platform)
    return Tuning(
        gradient_accumulation_fusion=options.gradient_accumulation_fusion and not cfg.model.quantize,
        flash_attention=options.flash_attention_impl or platform.flash_attentions[0],
        overlap_p2p_comm=options.overlap_p2p_comm,
        moe_router_fusion=options.moe_router_fusion,
        moe_enable_deepep=options.moe_enable_deepep,
        tp_comm_overlap_tokens=cfg.dataset.seq_length if options.tp_comm_overlap else None,
    )


def check_profiling(cfg: Config, world_size: int) -> None:
    options = cfg.profiling
    if not options.profile:
        return
    if not cfg.checkpoint.save:
        raise UserError("--profile writes its traces under --save. Name that folder.")
    if options.profile_step_end <= options.profile_step_start:
        raise UserError(
            f"--profile-step-end must be above --profile-step-start, which is {options.profile_step_start}."
        )
    if (rank := max(options.profile_ranks)) >= world_size:
        raise UserError(f"--profile-ranks has {rank}, but the job's ranks are 0 to {world_size - 1}.")


def _check_recomputation(cfg: Config) -> None:
    method, layers = cfg.model.recompute_method, cfg.model.recompute_num_layers
    if method == "block" and layers is None:
        raise UserError("--recompute-method block needs --recompute-num-layers.")
    if method == "uniform" and layers not in (None, 1):
        raise UserError(
            f"--recompute-method uniform recomputes each layer on its own, and not {layers} together. Pass "
            f"--recompute-num-layers 1, or --recompute-method block to recompute only {layers} in each pipeline stage."
        )


def _check_machine(cfg: Config, platform: Platform) -> None:
    """The libraries would find these only after the data is checked, or after the weights have loaded."""
    options, this_gpu = cfg.performance, "this one has {}.{}".format(*platform.capability)
    if cfg.model.precision == "fp8" and platform.capability < (8, 9):
        raise UserError(f"--precision fp8 needs a GPU of compute capability 8.9 or more, and {this_gpu}. Use bf16.")
    if options.tp_comm_overlap and platform.capability < (9, 0) and os.environ.get("UB_SKIPMC") != "1":
        raise UserError(
            f"--tp-comm-overlap uses CUDA multicast, which needs a GPU of compute capability 9.0, and {this_gpu}. "
            "Remove it, or set UB_SKIPMC=1 for Transformer Engine's slower way."
        )
    if options.moe_enable_deepep and platform.deep_ep_fault:
        raise UserError(f"--moe-enable-deepep cannot use DeepEP: {platform.deep_ep_fault}.")


def _check_tensor_overlap(cfg: Config, layout: ParallelDims) -> None:
    if not layout.sequence_parallel:
        raise UserError("--tp-comm-overlap needs --sequence-parallel, and a --tensor-model-parallel-size above 1.")
    if cfg.checkpoint.teacher_checkpoint:
        raise UserError("--tp-comm-overlap has buffers for one model's shape, and cannot serve a teacher. Remove it.")
    if cfg.dataset.seq_length % (multiple := 16 * layout.token_multiple):
        raise UserError(
            f"--tp-comm-overlap pads micro-batches to --seq-length, which must be a multiple of {multiple}."
        )
