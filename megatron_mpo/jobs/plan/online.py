"""Estimate a whole step of an online run for each way to sample, and advise how to divide the GPUs.

Decoding is modelled as bound by memory or by arithmetic, whichever is slower. docs/time_model.md has the assumptions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from megatron_mpo.config.gpus import GIB, GPUS_IN_A_NODE, Gpu
from megatron_mpo.jobs.plan.estimate import SERVER_BYTES, Estimate
from megatron_mpo.jobs.plan.timing import FAST, SLOW, Efficiency, as_range
from megatron_mpo.models import work

SERVER_SHARE = 0.9  # of a GPU's memory that vLLM takes by default
CACHE_SHARE = 0.25  # of a replica's memory that its weights must leave
FLOPS_SHARE = 0.5  # of the peak, at the fast end
LAYER_SECONDS = {"vllm": 1e-4, "built in": 1e-3}  # in a decoding step, beside its traffic. vLLM has CUDA graphs
DISK_BYTES = 2e9  # a second, at the fast end
MOST_SEQUENCES = 1024  # in a replica's batch


@dataclass(frozen=True)
class Replicas:
    count: int
    gpus: int  # of each, by tensor parallelism
    room: float  # of each GPU, in bytes


class Round:
    """The seconds of a round's parts, at one end of the range."""

    def __init__(self, estimate: Estimate, gpu: Gpu, efficiency: Efficiency) -> None:
        self._estimate, self._gpu, self._efficiency, cfg = estimate, gpu, efficiency, estimate.config.cfg
        self._prompts, self._group = (
            cfg.train.global_batch_size * cfg.online.steps_per_generation,
            cfg.generation.num_generations,
        )
        self._prompt = estimate.workload.example.tokens - estimate.workload.example.labels
        self._mean, self._longest = estimate.workload.response_tokens, cfg.generation.max_new_tokens
        self.training = estimate.step_times(gpu)[efficiency is SLOW].seconds * cfg.online.round_steps

    def transfer(self, mode: str) -> float:
        """A folder is written and then read. Over NCCL the weights are gathered and then broadcast."""
        rate = DISK_BYTES if mode == "disk" else self._gpu.between_nodes
        return 1.0 if mode == "adapter" else 2 * self._estimate.model_bytes / (rate * self._efficiency.between_nodes)

    def at_once(self, replicas: Replicas) -> int:
        """The responses that a replica can decode together."""
        estimate = self._estimate
        cache = replicas.gpus * (replicas.room - SERVER_BYTES) - estimate.model_bytes
        fitting = cache / self._cache_bytes(replicas.gpus) / (self._prompt / self._group + self._mean)
        return max(1, int(min(fitting, MOST_SEQUENCES, math.ceil(self._prompts / replicas.count) * self._group)))

    def sampling(self, replicas: Replicas, *, waits: bool) -> float:
        """If it `waits` for the longest response, that is decoded almost alone after the others."""
        prompts, batch = math.ceil(self._prompts / replicas.count), self.at_once(replicas)
        tokens = prompts * self._group * self._mean
        busy = self._prefill(prompts, replicas.gpus) + tokens / batch * self._decode(batch, replicas.gpus, "vllm")
        return busy + (self._longest - self._mean) * self._decode(1, replicas.gpus, "vllm") * waits

    def built_in(self) -> float:
        """Each rank decodes a batch until its longest response has ended."""
        config = self._estimate.config
        prompts = math.ceil(self._prompts / config.spec.layout.world)
        together = min(prompts, max(1, config.cfg.generation.concurrency // self._group))
        decoding = math.ceil(prompts / together) * self._longest * self._decode(together * self._group, 1, "built in")
        return self._prefill(prompts, 1) + decoding

    def _cache_bytes(self, gpus: int) -> float:
        """Beyond one key head for each GPU, the heads are copied."""
        return self._estimate.cache_bytes * max(1, gpus / self._estimate.config.spec.arch.kv_heads)

    def _arithmetic(self, tokens: float, gpus: int) -> float:
        arch = self._estimate.config.spec.arch
        flops = 2 * tokens * (work.per_token(arch) + arch.hidden * arch.vocab)
        return flops / (gpus * self._gpu.flops * FLOPS_SHARE * self._efficiency.compute)

    def _prefill(self, prompts: int, gpus: int) -> float:
        return self._arithmetic(prompts * self._prompt, gpus)

    def _decode(self, batch: int, gpus: int, sampler: str) -> float:
        """One token for each of `batch` responses. Only the experts that some token chooses are read."""
        spec, weights = self._estimate.config.spec, self._estimate.model_bytes
        if experts := spec.arch.experts:
            stacks = 3 * len(experts.layers) * experts.count * experts.ffn * spec.arch.hidden * spec.dtype.itemsize
            weights -= stacks * (1 - experts.top_k / experts.count) ** batch
        read = weights + batch * (self._prompt + self._mean / 2) * self._cache_bytes(gpus)
        reading = read / (gpus * self._gpu.memory_bandwidth * self._efficiency.memory)
        return max(reading, self._arithmetic(batch, gpus)) + spec.arch.layers * LAYER_SECONDS[sampler]


def describe_sampling(estimate: Estimate, gpu: Gpu, gpu_gib: float) -> Iterator[str]:
    cfg, world, memory = estimate.config.cfg, estimate.config.spec.layout.world, gpu_gib * GIB
    ends, rows = [Round(estimate, gpu, each) for each in (FAST, SLOW)], dict[str, tuple[int, list[float]]]()
    default = "adapter" if cfg.peft.lora_rank else None
    if estimate.between_steps + estimate.model_bytes * (1 + CACHE_SHARE) <= memory:
        rows["by itself"] = world, [x.training + x.transfer("nccl") + x.built_in() for x in ends]
    if shared := _replicas_in(estimate, memory - estimate.between_steps, most=world):
        shared, mode = Replicas(world // shared.gpus, shared.gpus, shared.room), default or "disk"
        seconds = [x.training + x.transfer(mode) + x.sampling(shared, waits=True) for x in ends]
        rows["--server-sleep"] = world, seconds
    if own := _replicas_in(estimate, SERVER_SHARE * memory, most=2 * GPUS_IN_A_NODE):
        mode = cfg.weight_sync.weight_sync_mode or default or "nccl"

        def overlapped(end: Round, replicas: Replicas) -> float:
            return max(end.training, end.sampling(replicas, waits=False)) + end.transfer(mode)

        choices = (Replicas(count, own.gpus, own.room) for count in range(1, max(2, 8 * world // own.gpus)))
        own = min(choices, key=lambda each: (world + each.count * each.gpus) * overlapped(ends[0], each))
        gpus = world + own.count * own.gpus
        rows["--server"] = gpus, [x.training + x.transfer(mode) + x.sampling(own, waits=True) for x in ends]
        rows["--server --max-staleness"] = gpus, [overlapped(x, own) for x in ends]
    yield "Modelled time of a whole step, without tools and rewards:"
    yield f"{'Sampling':>26}{'GPUs':>7}{'seconds a step':>20}{'GPU-hours for 1,000 steps':>30}"
    for name, (gpus, seconds) in rows.items():
        of_a_step = [each / cfg.online.round_steps for each in seconds]
        yield f"{name:>26}{gpus:>7}{as_range(*of_a_step):>20}{as_range(*(x * gpus / 3.6 for x in of_a_step)):>30}"
    if own:
        yield (
            f"With --max-staleness, a step is cheapest with {own.count * own.gpus} GPUs for --server beside these "
            f"{world}: {_flags(own, ends[0])}, and --weight-sync-mode {mode}."
        )
    if shared:
        share = math.floor(20 * shared.room / memory) / 20
        yield f"With --server-sleep: {_flags(shared, ends[0])}, and vLLM's --gpu-memory-utilization {share:g}."
    else:
        yield "A server that sleeps would not fit on these GPUs beside the weights and the optimizer."


def _replicas_in(estimate: Estimate, room: float, *, most: int) -> Replicas | None:
    """One replica on the fewest GPUs that have that much `room` each, if `most` are enough."""
    sizes = (2**power for power in range(5) if 2**power <= most and estimate.config.spec.arch.heads % 2**power == 0)
    fitting = (size for size in sizes if estimate.model_bytes <= size * (room * (1 - CACHE_SHARE) - SERVER_BYTES))
    return next((Replicas(1, size, room) for size in fitting), None)


def _flags(replicas: Replicas, round_: Round) -> str:
    count = f"{replicas.count} replica{'s' * (replicas.count > 1)}"
    return f"{count} of --tensor-parallel-size {replicas.gpus}, --concurrency {round_.at_once(replicas)}"
