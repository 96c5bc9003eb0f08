"""Estimate a run's memory on each rank, whether it fits on a GPU, and how long it takes."""

import functools
import math
from dataclasses import dataclass

from megatron_mpo.config.gpus import GIB, GPUS_IN_A_NODE, Gpu
from megatron_mpo.data.batching.loader import DEVICE_PIXEL_BYTES
from megatron_mpo.jobs.plan import activations
from megatron_mpo.jobs.plan.activations import MicroBatchShape
from megatron_mpo.jobs.plan.parameters import Counts, count_parameters, quantized_copy_bytes, whole_parameters
from megatron_mpo.jobs.plan.timing import FAST, SLOW, StepTime, StepTimer
from megatron_mpo.jobs.plan.workload import LARGEST_IMAGE, Workload
from megatron_mpo.resolve.flops import FlopCount
from megatron_mpo.resolve.resolved import ResolvedConfig

RESERVED_BYTES, RESERVED_SHARE = 3 * GIB, 0.08  # for CUDA and NCCL; for allocator fragmentation
SERVER_BYTES = 3 * GIB  # of a vLLM worker beside its weights and cache, which it keeps when it sleeps


@dataclass(frozen=True)
class RankMemory:
    """One rank's memory in bytes, and its number of `parameters`."""

    parameters: int
    weights: float
    gradients: float
    optimizer: float
    reference: float
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.reference + self.activations


class Estimate:
    """Memory must hold a full micro-batch, which may be one long example. Time is that of the workload's examples."""

    def __init__(self, config: ResolvedConfig, workload: Workload) -> None:
        self.config, self.workload = config, workload
        cfg, layout, example = config.cfg, config.spec.layout, workload.example
        examples, most = math.ceil(cfg.train.global_batch_size / layout.data), cfg.train.micro_batch_size or math.inf
        in_one = min(examples, cfg.dataset.seq_length / example.tokens, most)
        self.micro_batches = math.ceil(examples / in_one / layout.micro_batch_multiple) * layout.micro_batch_multiple
        self._fullest = _full_micro_batch(config, workload, examples=in_one)
        self._parameters = [count_parameters(config, rank) for rank in range(layout.pipeline)]

    @functools.cached_property
    def ranks(self) -> list[RankMemory]:
        """One for each pipeline rank, which stands for all the GPUs at that rank."""
        return [self._rank_memory(rank, *counts) for rank, counts in enumerate(self._parameters)]

    @property
    def needed(self) -> float:
        asleep = SERVER_BYTES if self.config.cfg.weight_sync.server_sleep else 0
        peaks = (rank.total + max(asleep, self.sampler - rank.activations) for rank in self.ranks)
        return max(peaks) * (1 + RESERVED_SHARE) + RESERVED_BYTES

    @property
    def between_steps(self) -> float:
        """What the fullest rank keeps while a sampler has its GPU."""
        return max(rank.total - rank.activations for rank in self.ranks) * (1 + RESERVED_SHARE) + RESERVED_BYTES

    @functools.cached_property
    def sampler(self) -> float:
        """The bytes that sampling takes on each rank's GPU, in place of activations: weights, and a cache."""
        cfg, layout = self.config.cfg, self.config.spec.layout
        if not cfg.generates or (cfg.generation.server and not cfg.weight_sync.server_sleep):
            return 0
        example, options = self.workload.example, cfg.generation
        tokens = options.concurrency * (example.tokens - example.labels + options.max_new_tokens)
        whole = self.model_bytes + tokens * self.cache_bytes
        return SERVER_BYTES + whole / min(layout.world, GPUS_IN_A_NODE) if options.server else whole

    @functools.cached_property
    def model_bytes(self) -> float:
        return self.config.spec.dtype.itemsize * whole_parameters(self.config.spec.arch)

    @property
    def checkpoint_bytes(self) -> float:
        """The weights that a run saves, and the optimizer's state."""
        config, layout, size = self.config, self.config.spec.layout, self.config.spec.dtype.itemsize
        trained = layout.world // layout.pipeline * sum(counts.updated(layout) for counts, _ in self._parameters)
        is_whole = not (config.draft or config.cfg.peft.lora_rank)
        return (
            self.model_bytes if is_whole else size * trained
        ) + config.cfg.checkpoint.save_optim * self._state * trained

    @property
    def _state(self) -> int:
        """The optimizer's bytes for a parameter, with any float32 master weight."""
        options = self.config.cfg.optimizer
        moments = sum(2 if dtype == "bf16" else 4 for dtype in (options.exp_avg_dtype, options.exp_avg_sq_dtype))
        return moments + (4 if self.config.spec.dtype.itemsize < 4 else 0)

    @property
    def cache_bytes(self) -> float:
        """Of a sampler's keys and values, for one token."""
        arch, size = self.config.spec.arch, self.config.spec.dtype.itemsize
        return size * sum(not mixer.is_recurrent for mixer in arch.mixers) * 2 * arch.kv_heads * arch.head_size

    def fits(self, gpu_gib: float) -> bool:
        return self.needed <= gpu_gib * GIB

    def step_times(self, gpu: Gpu) -> tuple[StepTime, StepTime]:
        """The fast and the slow end of the range."""
        counts = [each for each, _ in self._parameters]
        timer = StepTimer(self.config, self.workload.example, micro_batches=self.micro_batches, counts=counts)
        return timer(gpu, FAST), timer(gpu, SLOW)

    @functools.cached_property
    def _trained_vision(self) -> frozenset[str]:
        return FlopCount(self.config).trained_vision_parts

    def _rank_memory(self, rank: int, counts: Counts, frozen_model: int) -> RankMemory:
        config, options, size = self.config, self.config.cfg.optimizer, self.config.spec.dtype.itemsize
        on_gpu = 1 - options.optimizer_offload_fraction if options.optimizer_cpu_offload else 1
        return RankMemory(
            parameters=counts.total,
            weights=size * counts.total + quantized_copy_bytes(config, rank),
            gradients=4 * (counts.dense + counts.experts),
            optimizer=self._state * on_gpu * counts.updated(config.spec.layout),
            reference=size * frozen_model,
            activations=_activations(config, rank, self._fullest, self.micro_batches, self._trained_vision),
        )


def _full_micro_batch(config: ResolvedConfig, workload: Workload, *, examples: float) -> MicroBatchShape:
    """--seq-length tokens, of which images and supervised tokens have the workload's shares."""
    example, tokens, layout = workload.example, config.cfg.dataset.seq_length, config.spec.layout
    image_tokens = 0.0
    if (vision := config.spec.arch.vision) and example.grids:
        image_tokens = tokens * example.patches / vision.merge**2 / example.tokens
        largest = max(LARGEST_IMAGE, *(rows * columns / vision.merge**2 for _, rows, columns in example.grids))
        images = math.ceil(round(examples * sum(example.grids.values()), 1)) if examples > 1 else 0
        images = max(images, math.ceil(image_tokens / largest))
        image_tokens *= math.ceil(images / (layout.tensor * layout.context)) / images  # each goes whole to one rank
    return MicroBatchShape(tokens, image_tokens, tokens * example.labels / example.tokens, examples)


def _activations(
    config: ResolvedConfig, rank: int, micro_batch: MicroBatchShape, micro_batches: int, trained_vision: frozenset[str]
) -> float:
    """What is saved for the backward pass, and the larger of what one layer and the output layer need meanwhile."""
    spec, layout, pixels, head = config.spec, config.spec.layout, 0.0, 0.0
    working = max(activations.layer_bytes(spec, layer, micro_batch) for layer in (0, spec.arch.layers - 1))
    if (vision := spec.arch.vision) and rank == 0:
        of_one = spec.dtype.itemsize * math.prod(vision.patch) * vision.merge**2 * micro_batch.image_tokens
        pixels = min(micro_batches * of_one, DEVICE_PIXEL_BYTES)
    if config.draft:
        kept, slots = activations.draft_bytes(spec, config.draft, micro_batch)
        return pixels + kept + max(working, activations.head_bytes(spec, slots, models=2, weight_trains=False))

    # The forward passes that still wait for their backward pass, in the order of Megatron's schedules.
    later_ranks = layout.pipeline - rank - 1
    in_flight = later_ranks + 1 if layout.virtual == 1 else 2 * later_ranks + (layout.virtual - 1) * layout.pipeline + 1
    stages = (
        rank + layout.pipeline * (n // layout.pipeline % layout.virtual)
        for n in range(min(in_flight, micro_batches * layout.virtual))
    )
    total = sum(activations.stage_bytes(spec, stage, micro_batch, trained_vision=trained_vision) for stage in stages)
    if not later_ranks:
        trains = config.trains("head.weight") and not config.cfg.peft.lora_rank
        tokens, models = micro_batch.supervised / layout.context, 2 if config.teacher else 1
        head = activations.head_bytes(spec, tokens, models=models, weight_trains=trains)
    return pixels + total + max(working, head)
