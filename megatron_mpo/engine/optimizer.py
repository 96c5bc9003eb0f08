"""Megatron's DDP, distributed optimizer and learning-rate schedule, as one object."""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import (
    OptimizerConfig,
    ParamKey,
    ParamPredicate,
    get_megatron_optimizer,
    get_standard_config_overrides,
)
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megatron_mpo.compat.upstream import refuse_non_finite_grad_norm
from megatron_mpo.config import schema
from megatron_mpo.data.cache.indexer import share_of_cores
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.models.vision.replication import sum_encoder_gradients

MOMENTS = ("exp_avg", "exp_avg_sq")
_PIECE = 2**25  # values that are updated at once, which bounds the float32 copies of the moments to 256 MiB
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Optimizer:
    """Wraps a model in DDP, and updates its weights.

    Build it after the weights are loaded, because it makes its float32 master copy of them at once.
    """

    def __init__(
        self, model: ShardedModel, options: schema.OptimizerConfig, schedule: schema.SchedulerConfig, *, steps: int
    ) -> None:
        self.updates = 0
        self._overlaps_param_gather = options.overlap_param_gather
        self._is_offloaded = options.optimizer_cpu_offload
        self._has_master_copy = model.spec.dtype != torch.float32
        self.stages = _data_parallel(model, options)
        self._moment_dtypes = {name: _DTYPES[getattr(options, f"{name}_dtype")] for name in MOMENTS}
        self._own_rates = own_rates(options)
        config = _optimizer_config(model, options)
        overrides = get_standard_config_overrides(config)
        overrides |= {_parameters_of(model, part): rates for part, rates in self._own_rates.items()}
        with torch.no_grad():  # otherwise the offloaded slices of fp32 weights would not be leaf tensors
            self._megatron = get_megatron_optimizer(config, self.stages, overrides)
        if options.use_precision_aware_optimizer:
            for each in self._distributed_optimizers():
                each.optimizer = CompactAdamW(each.optimizer.param_groups, self._moment_dtypes)
        refuse_non_finite_grad_norm(self._megatron)
        for adam in self._adams():
            if isinstance(adam, torch.optim.AdamW):  # Megatron's choice without Transformer Engine or apex
                for group in adam.param_groups:
                    group["fused"] = True
            if self._is_offloaded:
                adam.register_step_pre_hook(_take_decoupled_gradients)
        self._schedule = schedule_of(self._megatron, options, schedule, steps)

    def zero_grad(self) -> None:
        for stage in self.stages:
            stage.zero_grad_buffer()
        self._megatron.zero_grad()

    def set_rates(self, step: int) -> dict[str, float]:
        """Set the learning rates of `step`, which counts from 1, and return them as metrics."""
        self._schedule.step(step - 1 - self._schedule.num_steps)
        own = {f"lr/{part}": self._schedule.get_lr(rates) for part, rates in self._own_rates.items()}
        return {"lr": self._schedule.get_lr({}), **own}

    def update(self) -> float:
        """Clip and step. Returns the gradient's norm before clipping."""
        with _on_own_cores() if self._is_offloaded else contextlib.nullcontext():
            done, norm, _ = self._megatron.step()
        assert done, "Megatron skips a step only under options that we do not set"
        self.updates += 1
        return float(norm)

    def gather_weights(self) -> None:
        """Finish any overlapped all-gather of the weights. Call it before anything but a training step reads them."""
        if self._overlaps_param_gather:
            for stage in self.stages:
                stage.start_param_sync(force_sync=True)

    def state(self) -> Iterator[tuple[nn.Parameter, int, dict[str, Tensor]]]:
        """Yield each parameter that this rank updates a shard of, the shard's offset in it, and its optimizer state.

        The state's tensors are the live ones, so writing to them restores a checkpoint.
        """
        for distributed in self._distributed_optimizers():
            owners = {p: adam for adam in _inner(distributed.optimizer) for g in adam.param_groups for p in g["params"]}
            on_host = getattr(distributed.optimizer, "param_to_inner_param", {})
            buckets = (
                bucket for buffer in distributed.gbuf_ranges for of_type in buffer.values() for bucket in of_type
            )
            for parameter, ranges in (pair for bucket in buckets for pair in bucket["param_map"].items()):
                group, index = distributed.model_param_group_index_map[parameter]
                master = distributed.optimizer.param_groups[group]["params"][index]
                master = on_host.get(master, master)
                state = owners[master].state[master]
                if not state:
                    state.update({name: torch.zeros_like(master, dtype=self._moment_dtypes[name]) for name in MOMENTS})
                    if isinstance(owners[master], torch.optim.AdamW):
                        state["step"] = master.new_zeros(())
                tensors = {name: state[name] for name in MOMENTS}
                if self._has_master_copy:
                    tensors["master"] = master.data
                yield parameter, ranges["param"].start, tensors

    def set_updates(self, updates: int) -> None:
        """Set Adam's step count, after the tensors of `state` have been filled.

        torch's AdamW keeps the count in a tensor for each parameter, and the fused Adams keep it in each group.
        """
        self.updates = updates
        for adam in self._adams():
            if isinstance(adam, torch.optim.AdamW):
                for state in adam.state.values():
                    state["step"].fill_(updates)
            else:
                for group in adam.param_groups:
                    group["step"] = updates

    def _distributed_optimizers(self) -> list[Any]:
        """Megatron's optimizers for the dense parameters and for the experts, where this rank trains any."""
        return [each for each in self._megatron.chained_optimizers if not each.is_stub_optimizer]

    def _adams(self) -> list[torch.optim.Optimizer]:
        return [adam for each in self._distributed_optimizers() for adam in _inner(each.optimizer)]


def learning_rate(
    options: schema.OptimizerConfig, scheduler: schema.SchedulerConfig, *, steps: int, step: int
) -> float:
    """The rate that `step` has in a run of `steps`."""
    schedule = schedule_of(types.SimpleNamespace(param_groups=[]), options, scheduler, steps)
    schedule.step(step - 1)
    return schedule.get_lr({})


def schedule_of(optimizer: Any, options: schema.OptimizerConfig, schedule: schema.SchedulerConfig, steps: int) -> Any:
    length = schedule.lr_decay_iters or steps
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=options.lr,
        min_lr=options.min_lr,
        lr_warmup_steps=schedule.lr_warmup_iters or (schedule.lr_warmup_fraction or 0) * length,
        lr_decay_steps=length,
        lr_decay_style=schedule.lr_decay_style,
        wsd_decay_steps=schedule.lr_wsd_decay_iters,
        lr_wsd_decay_style=schedule.lr_wsd_decay_style,
        start_wd=options.weight_decay,
        end_wd=options.weight_decay,
        wd_incr_steps=steps,
        wd_incr_style="constant",
    )


@contextlib.contextmanager
def _on_own_cores() -> Iterator[None]:
    """Let torch use this rank's share of the cores. torchrun gives it one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, share_of_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _take_decoupled_gradients(adam: torch.optim.Optimizer, *_: Any) -> None:
    """Megatron 0.16 hands no gradient to the fp32 weights that a partial offload leaves on the GPU."""
    for parameter in (each for group in adam.param_groups for each in group["params"]):
        parameter.grad = getattr(parameter, "decoupled_grad", parameter.grad)


def own_rates(options: schema.OptimizerConfig) -> dict[str, dict[str, float]]:
    """The ends of the schedule for each part that has a rate of its own. They are in the ratio of --lr and --min-lr."""
    peaks = {"vision": options.vision_lr, "projector": options.projector_lr}
    floor = options.min_lr / options.lr if options.lr else 0.0
    return {part: {"max_lr": peak, "min_lr": floor * peak} for part, peak in peaks.items() if peak is not None}


def _parameters_of(model: ShardedModel, part: str) -> ParamKey:
    """Selects this rank's parameters of the vision encoder or the projector, with the LoRA matrices inside it."""
    encoder = model.vision
    held = set((encoder.projector if part == "projector" else encoder.backbone).parameters()) if encoder else set()
    return ParamKey(predicate=ParamPredicate(name=part, fn=held.__contains__))


def _inner(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The optimizers that hold the state: the sub-optimizers of a CPU-offloading one, or else `optimizer` itself."""
    return getattr(optimizer, "sub_optimizers", [optimizer])


def _data_parallel(model: ShardedModel, options: schema.OptimizerConfig) -> list[Any]:
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=options.overlap_grad_reduce,
        overlap_param_gather=options.overlap_param_gather,
    )
    stages = [
        DistributedDataParallel(model.config, ddp, stage, disable_bucketing=number > 0)
        for number, stage in enumerate(model.stages)
    ]
    model.config.finalize_model_grads_func = _finalize_gradients
    if options.overlap_grad_reduce:
        model.config.no_sync_func = [stage.no_sync for stage in stages] if len(stages) > 1 else stages[0].no_sync
    return stages


def _finalize_gradients(stages: list[nn.Module], *args: Any, **kwargs: Any) -> None:
    """Reduce the gradients over ranks. Megatron's schedule calls this after the step's last backward pass."""
    finalize_model_grads(stages, *args, **kwargs)
    sum_encoder_gradients(stages)


def _optimizer_config(model: ShardedModel, options: schema.OptimizerConfig) -> OptimizerConfig:
    bf16 = model.spec.dtype == torch.bfloat16
    shared = {"lr", "min_lr", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps"}
    return OptimizerConfig(
        **options.model_dump(include=shared),
        bf16=bf16,
        params_dtype=model.spec.dtype,
        use_distributed_optimizer=True,
        overlap_param_gather=options.overlap_param_gather,
        optimizer_cpu_offload=options.optimizer_cpu_offload,
        optimizer_offload_fraction=options.optimizer_offload_fraction if options.optimizer_cpu_offload else 0.0,
        # Without it, a second float32 copy of the weights would stay on the GPU.
        use_precision_aware_optimizer=options.optimizer_cpu_offload,
    )


class CompactAdamW(torch.optim.AdamW):
    """AdamW with its moments stored in a narrower type. Megatron's own needs Transformer Engine, and so a GPU.

    It updates flat float32 parameters in float32, and then rounds each moment to its type in `dtypes`.
    """

    def __init__(self, groups: list[dict[str, Any]], dtypes: Mapping[str, torch.dtype]) -> None:
        super().__init__(groups)
        self._dtypes = dtypes

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                self._update(parameter, group)

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state.update({name: torch.zeros_like(parameter, dtype=dtype) for name, dtype in self._dtypes.items()})
            state["step"] = parameter.new_zeros(())
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        tensors = parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
        for weight, gradient, *stored in zip(*(each.split(_PIECE) for each in tensors), strict=True):
            first, second = (moment.float() for moment in stored)
            adamw([weight], [gradient], [first], [second], [], [state["step"].clone()], fused=True, **settings)
            stored[0].copy_(first)
            stored[1].copy_(second)
        state["step"] += 1
