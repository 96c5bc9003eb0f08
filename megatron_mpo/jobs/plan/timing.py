"""Estimate the seconds of a step, from its FLOPs, the bytes that it moves and sends, and the kernels that it launches.

The fast end takes the rates of an H100's kernels, which the trace uses too, and the slow end those of a mediocre
cluster. docs/time_model.md says where each figure is from. `python -m benchmarks.rates` measures them on your GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.config.gpus import GPUS_IN_A_NODE, Gpu
from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.jobs.plan.activations import MicroBatchShape, layer_bytes
from megatron_mpo.jobs.plan.parameters import Counts
from megatron_mpo.models import work
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.resolve.flops import FlopCount, Flops
from megatron_mpo.resolve.resolved import ResolvedConfig

PEAK_FLOPS, MULTIPROCESSORS = 989e12, 132

LAUNCH_SECONDS = 75e-6  # of the host, for each kernel of a step, with all the Python around it

GEMM_FLOPS = 760e12  # sustained, on a product that is large in every dimension
GEMM_TILE = 128, 256
GEMM_EXTRA_DEPTH = 100  # starting a tile and storing it cost as much as this many more terms in each of its sums

QUERY_TILE = 128
# A masked kernel computes whole tiles on the diagonal. Heads above 128 have narrower ones.
CAUSAL_SPEED, CAUSAL_EXTRA_KEYS = 0.93, 100

# The next three are read from traces. A pass moves a multiple of the bytes that its layer saves.
FORWARD_TRAFFIC, BACKWARD_TRAFFIC = 1.8, 3.0
DENSE_LAUNCHES, SPARSE_LAUNCHES = 14, 30  # in a layer's forward pass. Its backward pass has about twice as many
PARALLEL_LAUNCHES, LORA_LAUNCHES = 11, 19  # more, where ranks share the layer, and where it has an adapter
HIDDEN_SHARE = 0.3  # of a micro-batch's time, behind which DDP's overlapped traffic can hide
UPDATE_BYTES, OFFLOADED_UPDATES = 46, 0.5e9  # moved for each parameter; parameters a second, over PCIe and on the CPU
SPEED_OF_GEMMS = {"bf16": 1.0, "fp8": 1.3, "fp32": 1 / 15}


def gemm_seconds(rows: float, columns: float, depth: float, *, count: float = 1) -> float:
    """An H100's time for `count` bf16 products of [rows, depth] and [depth, columns] in one kernel, memory aside."""
    sides = sorted([rows, columns])  # a narrow side gets a narrow tile
    padded = math.prod(math.ceil(side / multiple) * multiple for side, multiple in zip(sides, (16, 64), strict=True))
    idle = MULTIPROCESSORS / 4 * math.prod(GEMM_TILE)  # in the last wave, which cuBLAS's choice of tile keeps short
    work = count * padded + min(idle, count * padded)  # few tiles are split along their depth
    return 2 * work * (depth + GEMM_EXTRA_DEPTH) / GEMM_FLOPS


@dataclass(frozen=True)
class Curve:
    """An attention kernel's rate is `tflops` x keys / (keys + `extra_keys`), for the mean keys that a query sees."""

    tflops: float
    extra_keys: float


_FA3 = {
    64: (Curve(507, 275), Curve(515, 450)),
    128: (Curve(665, 200), Curve(585, 410)),
    256: (Curve(780, 290), Curve(585, 410)),
}
ATTENTION = {
    "FA2": {
        64: (Curve(326, 80), Curve(296, 250)),
        72: (Curve(227, 100), Curve(198, 275)),
        128: (Curve(374, 100), Curve(329, 275)),
        256: (Curve(328, 90), Curve(329, 275)),
    },
    "FA3": _FA3,
    "FA4": _FA3 | {64: (Curve(460, 275), Curve(544, 450)), 72: (Curve(428, 200), Curve(428, 410))},
}
"""By version and head size, the forward and the backward pass. The latter counts 2.5 times the former's FLOPs."""


def attention_rate(version: str, *, head_size: int, keys: float, causal: bool, backward: bool) -> float:
    """An H100's FLOPs a second. Another head size is padded to a multiple of 32, and runs at the next size's rate."""
    curves, padded = ATTENTION[version], head_size + -head_size % 32
    size = head_size if head_size in curves else min((each for each in curves if each >= padded), default=max(curves))
    curve = curves[size][backward]
    rate = curve.tflops * 1e12 * keys / (keys + curve.extra_keys + causal * CAUSAL_EXTRA_KEYS * min(1, 128 / size))
    return rate * (CAUSAL_SPEED if causal else 1) * (1 if size == head_size else head_size / padded)


@dataclass(frozen=True, kw_only=True)
class Efficiency:
    """Fractions of a GPU's peak rates, and for `compute` of the kernels' rates above."""

    compute: float
    memory: float
    within_node: float
    between_nodes: float
    launch_seconds: float
    busiest_experts: float  # their rank's tokens, over the mean


FAST = Efficiency(
    compute=1,
    memory=0.9,
    within_node=0.78,
    between_nodes=1,
    launch_seconds=LAUNCH_SECONDS,
    busiest_experts=1,
)
SLOW = Efficiency(
    compute=0.75, memory=0.7, within_node=0.5, between_nodes=0.6, launch_seconds=1e-4, busiest_experts=1.3
)


@dataclass(frozen=True)
class StepTime:
    seconds: float
    bubble: float  # the fraction of the micro-batches' time for which the mean pipeline rank waits
    first_rank: float  # the seconds for which the first pipeline rank is busy


def pipeline_seconds(ranks: Sequence[float], *, micro_batches: float, virtual: int) -> float:
    """`ranks` has each one's seconds for a micro-batch. The slowest sets the pace, once the others have filled in."""
    return micro_batches * max(ranks) + (sum(ranks) - max(ranks)) / virtual


class StepTimer:
    """Times a step of `micro_batches` on each data-parallel rank. `counts` has each pipeline rank's parameters."""

    def __init__(
        self, config: ResolvedConfig, example: BatchStats, *, micro_batches: int, counts: Sequence[Counts]
    ) -> None:
        self._config, self._spec, self._layout = config, config.spec, config.spec.layout
        self._count, self._micro_batches, self._counts = FlopCount(config), micro_batches, counts
        examples = math.ceil(config.cfg.train.global_batch_size / self._layout.data)
        self._load = example.times(examples / micro_batches)
        self._ranks = self._layout.tensor * self._layout.context  # that divide a micro-batch

    def __call__(self, gpu: Gpu, efficiency: Efficiency) -> StepTime:
        layout, rates = self._layout, _Rates(gpu, efficiency, self._spec)
        stages = [self._stage(number, rates) for number in range(len(self._spec.stages))]
        ranks = [sum(stages[rank :: layout.pipeline]) for rank in range(layout.pipeline)]
        busy = pipeline_seconds(ranks, micro_batches=self._micro_batches, virtual=layout.virtual)
        updates = [self._update(counts, rates, seconds) for counts, seconds in zip(self._counts, ranks, strict=True)]
        bubble = 1 - self._micro_batches * sum(ranks) / len(ranks) / busy
        return StepTime(busy + max(updates), max(bubble, 0.0), self._micro_batches * ranks[0] + updates[0])

    def _stage(self, number: int, rates: "_Rates") -> float:
        """One micro-batch through one stage: the reference, forward, any recomputation, and backward."""
        spec, load, layers = self._spec, self._load, self._spec.stages[number]
        kinds = [(spec.arch.is_sparse(n), spec.arch.mixers[n], spec.recomputes(n - layers.start)) for n in layers]
        seconds = sum(
            kinds.count(kind) * self._layer(layers[kinds.index(kind)], rates, is_recomputed=kind[2])
            for kind in dict.fromkeys(kinds)
        )
        again = 4 / 3 if self._config.draft and spec.recompute == "full" else 1  # a forward pass on top of three
        seconds += again * self._in_decoder(self._count.other_model(load), rates) / len(spec.stages)
        if number == 0:
            seconds += self._vision(rates)
        if number == len(spec.stages) - 1:
            logits = 4 * load.labels * spec.arch.head_rows * (2 * self._count.forward_passes + 3)
            shape = load.labels / self._layout.context, spec.arch.head_rows / self._layout.tensor, spec.arch.hidden
            seconds += (self._count.head(load).gemm / rates.linear(*shape) + logits / rates.memory) / self._ranks
        if len(spec.stages) > 1 and not spec.tuning.overlap_p2p_comm:
            sent = spec.dtype.itemsize * load.tokens * spec.arch.hidden / self._layout.token_multiple
            seconds += (self._count.forward_passes + 1) * sent / rates.link(self._layout.world)
        return seconds

    def _layer(self, layer: int, rates: "_Rates", *, is_recomputed: bool) -> float:
        spec, load, arch = self._spec, self._load, self._spec.arch
        backward, is_sparse = 0 if self._config.draft else 1, arch.is_sparse(layer)
        recomputed = backward * is_recomputed
        forward = self._count.forward_passes + recomputed
        flops = self._count.layers(load, range(layer, layer + 1))
        in_mixer = 2 * work.in_mixers(arch, load, [layer])
        flops = Flops(flops.gemm + recomputed * 2 * load.tokens * work.per_token(arch, [layer]), forward * in_mixer)
        saved = layer_bytes(spec, layer, MicroBatchShape(load.tokens, 0, 0, 0))
        device = self._in_decoder(flops, rates, backward=backward * in_mixer, is_sparse=is_sparse)
        device += saved * (FORWARD_TRAFFIC * forward + BACKWARD_TRAFFIC * backward) / rates.memory
        passes = forward + bool(self._config.teacher) + backward
        device += self._collectives(layer, rates, passes)
        if is_sparse and self._layout.expert > 1:
            device *= rates.efficiency.busiest_experts
        is_shared = self._ranks > 1 or (is_sparse and self._layout.expert > 1)
        launches = (SPARSE_LAUNCHES if is_sparse else DENSE_LAUNCHES) + is_shared * PARALLEL_LAUNCHES
        launches += LORA_LAUNCHES if self._config.cfg.peft.lora_rank else 0
        return max(device, launches * (passes + backward) * rates.efficiency.launch_seconds)

    def _in_decoder(self, flops: Flops, rates: "_Rates", *, backward: float = 0.0, is_sparse: bool = False) -> float:
        """A rank's seconds for `flops`, and for the backward pass of `backward` FLOPs of attention.

        The GEMMs run at the rate of the MLP's, which are the most.
        """
        arch, layout, load = self._spec.arch, self._layout, self._load
        rows, width, count = load.tokens / layout.context, arch.ffn / layout.tensor, 1
        if is_sparse and arch.experts:
            count, width = arch.experts.count // layout.expert, arch.experts.ffn / layout.expert_tensor
            rows *= arch.experts.top_k * layout.expert_tensor / layout.tensor / count / (2 if layout.expert > 1 else 1)
        shape = {"head_size": arch.head_size, "keys": load.attended / load.tokens, "causal": True}
        seconds = flops.gemm / rates.linear(rows, 1.5 * width, arch.hidden, count=count)
        return (seconds + rates.attention(flops.attention, backward, **shape)) / self._ranks

    def _collectives(self, layer: int, rates: "_Rates", passes: int) -> float:
        """The seconds for which a layer's collectives hold it up."""
        arch, layout, size = self._spec.arch, self._layout, self._spec.dtype.itemsize
        states, is_sparse = size * arch.hidden * self._load.tokens / layout.context, arch.is_sparse(layer)
        # Half of a backward pass's tensor-parallel collectives are hidden behind its GEMMs.
        seconds = (passes - 0.5) * (2 if is_sparse else 4) * rates.exchange(states, layout.tensor, span=layout.tensor)
        around_attention = size * arch.mixers[layer].exchanged_width(arch, layout) * self._load.tokens / layout.context
        seconds += passes * rates.exchange(around_attention, layout.context, span=self._ranks)
        if is_sparse and arch.experts:
            routed, group = states / layout.tensor * arch.experts.top_k, layout.expert * layout.expert_tensor
            each_way = rates.exchange(routed * layout.expert_tensor, group, span=group)
            # Half of the tokens travel while the experts work on the other half.
            in_experts = 6 * routed / size * arch.experts.ffn / rates.linear(4096, 4096, 4096)
            seconds += passes * (2 * each_way - (0 if self._spec.transformer_engine else min(each_way, in_experts)))
        return seconds

    def _vision(self, rates: "_Rates") -> float:
        spec, load, vision = self._spec, self._load, self._spec.arch.vision
        if not (vision and (images := sum(load.grids.values()))):
            return 0.0
        share = math.ceil((whole := max(1, round(images))) / self._ranks) / whole  # of the busiest rank
        flops, trains = self._count.vision(load), "backbone" in self._count.trained_vision_parts
        passes = self._count.forward_passes + 2 if trains else 1
        recomputed = trains and spec.recompute == "full"
        attention = 2 * sum(count * vision.attention_cost(grid) for grid, count in load.grids.items())
        keys = attention / (4 * vision.hidden * vision.depth * load.patches)
        seconds = flops.gemm * (1 + recomputed / passes) / rates.linear(share * load.patches, vision.ffn, vision.hidden)
        shape = {"head_size": vision.hidden // vision.heads, "keys": keys, "causal": False}
        seconds += rates.attention((passes - 2 * trains + recomputed) * attention, trains * attention, **shape)
        saved = spec.dtype.itemsize * load.patches * vision.saved_values(backbone_trains=True, recompute=None)
        return share * (seconds + saved * FORWARD_TRAFFIC / rates.memory * (passes + recomputed))

    def _update(self, counts: Counts, rates: "_Rates", micro_batch_seconds: float) -> float:
        """The seconds to reduce the gradients, update, and gather the weights."""
        layout, options = self._layout, self._config.cfg.optimizer
        size, stage_ranks = self._spec.dtype.itemsize, layout.world // layout.pipeline
        traffic = rates.exchange((4 + size) * counts.dense, layout.data * layout.context, span=stage_ranks)
        traffic += rates.exchange((4 + size) * counts.experts, layout.expert_copies, span=stage_ranks)
        if options.overlap_grad_reduce:
            traffic = max(0.0, traffic - HIDDEN_SHARE * micro_batch_seconds)
        updated = counts.updated(layout)
        offloaded = options.optimizer_offload_fraction * updated if options.optimizer_cpu_offload else 0.0
        return traffic + UPDATE_BYTES * updated / rates.memory + offloaded / OFFLOADED_UPDATES


@dataclass(frozen=True)
class _Rates:
    gpu: Gpu
    efficiency: Efficiency
    spec: ModelSpec

    @property
    def memory(self) -> float:
        return self.gpu.memory_bandwidth * self.efficiency.memory

    def linear(self, rows: float, outputs: float, inputs: float, *, count: int = 1) -> float:
        """The FLOPs a second of `count` linear layers in one kernel, over the forward and the backward pass."""
        rows = max(rows, 1)
        shapes = (rows, outputs, inputs), (rows, inputs, outputs), (outputs, inputs, rows)
        on_h100 = 6 * count * rows * outputs * inputs / sum(gemm_seconds(*x, count=count) for x in shapes)
        speed = SPEED_OF_GEMMS[self.spec.precision] * self.gpu.flops / PEAK_FLOPS
        return on_h100 * speed * self.efficiency.compute

    def attention(self, forward: float, backward: float, **shape: Any) -> float:
        """The seconds of `forward` FLOPs of attention, and of the backward pass of `backward` more."""
        version = self.spec.tuning.flash_attention if self.gpu.has_later_flash else "FA2"
        speed = self.gpu.fa2_speed if version == "FA2" else self.gpu.flops / PEAK_FLOPS
        speed *= min(SPEED_OF_GEMMS[self.spec.precision], 1) * self.efficiency.compute
        rates = [speed * attention_rate(version, backward=each, **shape) for each in (False, True)]
        return forward / rates[0] + 2.5 * backward / rates[1]

    def link(self, span: int) -> float:
        """The bytes a second within a group whose ranks lie among `span` consecutive ones."""
        if span <= GPUS_IN_A_NODE:
            return self.gpu.within_node * self.efficiency.within_node
        return self.gpu.between_nodes * self.efficiency.between_nodes

    def exchange(self, size: float, ranks: int, *, span: int) -> float:
        """The seconds of an all-gather, a reduce-scatter or an all-to-all of `size` bytes in all."""
        return size * (ranks - 1) / ranks / self.link(span)


def as_range(low: float, high: float) -> str:
    """Both ends to two significant figures."""
    return " to ".join(f"{float(f'{each:.2g}'):,g}" for each in (low, high))
