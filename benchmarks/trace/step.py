"""Run the trainer on the fake device, with --mock-data and no weights, and add up a whole step."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.stepping import open_stepper
from benchmarks.trace import collectives, runtime
from benchmarks.trace.device import FakeDevice
from benchmarks.trace.events import MicroBatchStart, Totals, add_up, with_micro_batches
from benchmarks.trace.layers import watching_layers
from benchmarks.trace.references import comparing_with_references
from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.config import Config
from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.data.batching.loader import DEVICE_PIXEL_BYTES
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import read_model
from megatron_mpo.models.weights import weight_rules
from megatron_mpo.parallel import world
from megatron_mpo.records import BatchOutput
from megatron_mpo.resolve.flops import FlopCount, Flops
from megatron_mpo.resolve.resolved import ResolvedConfig


@dataclass(frozen=True)
class Trace:
    config: ResolvedConfig
    load: BatchStats  # of the step, over all ranks
    micro_batches: float  # of this rank in a step
    tokens: int  # in a micro-batch
    micro_batch: Totals
    step: Totals
    peak_bytes: int

    @property
    def model_flops(self) -> Flops:
        return FlopCount(self.config)(self.load)


class _NoWeights(WeightStore):
    """The tensors that a config calls for, with no values."""

    fingerprint = ""

    def __init__(self, name: str, *_: Any, **__: Any) -> None:
        self.path = self.model_files = Path(name)
        arch = read_model(self.path).arch
        stacks = (f"{arch.prefix}.layers.{layer}.mlp.experts.gate_up_proj" for layer in range(arch.layers))
        released = dict.fromkeys(stacks, TensorInfo((), torch.bfloat16))  # stacked, and transposed
        sources = (each for rule in weight_rules(arch, released).values() for each in rule.sources)
        self.tensors = {each.name: TensorInfo(each.stored_shape, torch.bfloat16) for each in sources}

    def fill(self, chunks: Iterable[Chunk]) -> None:
        pass


def trace(cfg: Config, *, gpus: int, rank: int = 0) -> Trace:
    """Trace `rank`, in a process that has traced nothing yet."""
    if cfg.objective.reference == "cache":
        raise UserError("--reference cache cannot be traced: it would score all the examples first.")
    device = runtime.install()
    collectives.join(rank=rank, world=gpus)
    with device, as_one_of_many(rank), contextlib.redirect_stdout(io.StringIO()), open_stepper(cfg) as trainer:
        list(trainer.engine.optimizer.state())  # Adam's moments, as from the second step on
        report_a_loss(trainer)
        device.peak_bytes = device.live_bytes
        with watching_layers(device), comparing_with_references(device):
            return _whole_step(trainer, device)


@contextlib.contextmanager
def as_one_of_many(rank: int) -> Iterator[None]:
    """Read no weights, write only two steps' examples, and agree with no other rank.

    The self-tests run, and are held to their shapes alone.
    """
    prepare_megatron(Platform.detect())
    from megatron_mpo.engine import self_tests

    with (
        mock.patch.object(locate, "open_weights", _NoWeights),
        mock.patch("megatron_mpo.data.mock.STEPS", 2),
        mock.patch.object(world, "_gloo_group", lambda _: dist.new_group([rank])),
        mock.patch.object(self_tests, "relative_error", lambda a, b: 0.0 if a.shape == b.shape else math.inf),
    ):
        yield


def report_a_loss(trainer: Any) -> None:
    """The loss comes from a rank of the last pipeline stage, which this one may not be."""
    forward_backward = trainer.engine.forward_backward

    def with_a_loss(*args: Any, **options: Any) -> BatchOutput:
        return dataclasses.replace(forward_backward(*args, **options), metrics={"loss": 1.0})

    trainer.engine.forward_backward, trainer.engine.objective.end_step = with_a_loss, lambda *_: None


def _whole_step(trainer: Any, device: FakeDevice) -> Trace:
    """Under a pipeline, trace it all. Otherwise three full micro-batches tell what any number of them costs."""
    from megatron_mpo.models.model import ModelChunk

    def mark(module: nn.Module, _: Any) -> None:
        if isinstance(module, ModelChunk):
            device.record(MicroBatchStart())

    config, examples = trainer.context.config, trainer.context.order.examples(1)
    layout = config.spec.layout
    (alone,) = trainer.engine.load([examples[:1]])
    full = min(config.cfg.dataset.seq_length // alone.tokens, config.cfg.train.micro_batch_size or len(examples))
    number = len(examples) / (max(full, 1) * layout.data)
    is_whole = layout.pipeline > 1 or number <= 3 or not full
    (batch,) = trainer.engine.load([examples if is_whole else examples[: 3 * full * layout.data]])
    device.events.clear()  # the uploads, which the time model leaves out
    with nn.modules.module.register_module_forward_pre_hook(mark):
        trainer.train_step(batch)
    if is_whole:
        step, number = add_up(device.events), len(batch.micro_batches)
        micro_batch = Totals().plus(step, 1 / number)
    else:
        fewer, more = (add_up(with_micro_batches(device.events, int(number) + extra)) for extra in (0, 1))
        micro_batch = more.plus(fewer, -1)
        step = fewer.plus(micro_batch, number % 1)
        pixels = sum(each.nbytes for one in batch.micro_batches if one.media for each in one.media.pixels)
        of_whole_step = min(int(pixels * number / len(batch.micro_batches)), DEVICE_PIXEL_BYTES)
        device.peak_bytes += max(of_whole_step - pixels, 0)  # the other micro-batches' pixels wait on the device too
    load = batch.load.times(len(examples) / batch.num_examples)
    return Trace(
        config,
        load,
        number,
        max(len(each.tokens) for each in batch.micro_batches),
        micro_batch,
        step,
        device.peak_bytes,
    )
