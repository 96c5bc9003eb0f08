"""Run a step's packs through a model with Megatron's schedule. The loss is scaled here and nowhere else."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megatron_mpo.parallel.layout import Layout
from megatron_mpo.records import PackedBatch, Scores


def run_packs(
    stages: Sequence[nn.Module],
    packs: Sequence[PackedBatch],
    layout: Layout,
    consume: Callable[[int, Scores], Tensor | None],
    *,
    train: bool,
) -> None:
    """At the last stage, `consume` gets each pack's number and scores.

    To train, it returns that pack's share of the step's loss: the shares of all packs on all data-parallel ranks
    add up to the loss whose gradient is left in the stages.
    """
    # The schedule divides by the number of packs, and DDP averages over data and context ranks. We want sums.
    undo_averaging = len(packs) * layout.data * layout.context
    one = torch.ones((), dtype=torch.int, device=packs[0].tokens.device)

    def forward(numbers: Iterator[int], stage: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
        number = next(numbers)
        output = stage(packs[number])
        if isinstance(output, Scores):
            share = consume(number, output)
            output = output.logprobs.new_zeros(()) if share is None else share * undo_averaging
        return output, lambda loss: (loss, one, {})  # a count of one: Megatron divides the loss by it

    for stage in stages:
        stage.train(train)
    numbers = [iter(range(len(packs))) for _ in stages]
    with torch.set_grad_enabled(train):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=numbers,
            model=list(stages),
            num_microbatches=len(packs),
            seq_length=len(packs[0].tokens),  # only a pipeline uses it, and there a step's packs have one length
            micro_batch_size=1,
            forward_only=not train,
        )
