"""Run a step's micro-batches through a model with Megatron's schedule, and cancel Megatron's averaging of the loss."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megatron_mpo.errors import RankError, is_out_of_memory
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.records import PackedBatch

T = TypeVar("T")


def run_micro_batches(
    stages: Sequence[nn.Module],
    micro_batches: Sequence[PackedBatch],
    layout: ParallelDims,
    loss_func: Callable[[int, Any], Tensor | None],
    *,
    train: bool,
    inputs: Callable[[int], Any] | None = None,
) -> None:
    """Run each micro-batch forward through `stages`, and with `train` also backward.

    On the last pipeline stage, `loss_func` gets each micro-batch's index and output. In training it returns that
    micro-batch's share of the step's loss: the shares of all micro-batches on all data-parallel ranks add up to the
    loss whose gradient is left in the stages.

    `inputs`, if given, maps a micro-batch's index to the model's input, in place of the micro-batch itself.
    """
    # The schedule divides by the number of micro-batches, and DDP averages over DP and CP ranks. We want sums.
    undo_averaging = len(micro_batches) * layout.data * layout.context
    one = torch.ones((), dtype=torch.int, device=micro_batches[0].tokens.device)

    started: list[int] = []

    def forward(indices: Iterator[int], stage: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
        started.append(index := next(indices))
        output = stage(inputs(index) if inputs else micro_batches[index])
        if not isinstance(output, Tensor):
            share = loss_func(index, output)
            output = torch.zeros((), device=one.device) if share is None else share * undo_averaging
        return output, lambda loss: (loss, one, {})  # Megatron divides the loss by this token count

    for stage in stages:
        stage.train(train)
    indices = [iter(range(len(micro_batches))) for _ in stages]
    with torch.set_grad_enabled(train), _explain_out_of_memory(lambda: micro_batches[started[-1] if started else 0]):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=indices,
            model=list(stages),
            num_microbatches=len(micro_batches),
            # Only pipeline parallelism uses this, and there all of a step's micro-batches have the same length.
            seq_length=len(micro_batches[0].tokens),
            micro_batch_size=1,
            forward_only=not train,
        )


@contextlib.contextmanager
def _explain_out_of_memory(latest: Callable[[], PackedBatch]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        micro_batch, advice = latest(), "a lower --seq-length, --recompute-granularity full, --reference cache"
        size = f"{len(micro_batch.tokens):,} tokens"
        if micro_batch.media:
            grids = micro_batch.media.grids
            size += f", of whose images and clips it encodes {len(grids)} with {sum(map(math.prod, grids)):,} patches"
            advice += ", a lower --max-pixels, --freeze-vision-model"
        raise RankError(
            f"Rank {torch.distributed.get_rank()} ran out of memory in a micro-batch of {size}. Try {advice}, or more "
            f"tensor or context parallelism. `megatron-mpo plan` lists the layouts that fit. ({str(error)[:400]})"
        ) from error


def forward_only_pass(
    model: ShardedModel, micro_batches: Sequence[PackedBatch], read: Callable[[LastHiddenStates], T]
) -> dict[int, T]:
    """Run the micro-batches without gradients, and return `read` of each one's output, by its index.

    The result is empty on all pipeline stages but the last.
    """
    results: dict[int, T] = {}
    run_micro_batches(
        model.stages, micro_batches, model.spec.layout, lambda n, out: results.__setitem__(n, read(out)), train=False
    )
    return results
