"""Load this rank's batches, according to its place in Megatron's process groups."""

import math
from collections.abc import Callable, Generator, Iterable
from typing import NoReturn

from megatron.core import parallel_state

from megatron_mpo.data.batching.balancing import CostModel
from megatron_mpo.data.batching.loader import Batch, Loader, RankInfo
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.errors import UserError
from megatron_mpo.models import work
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.records import Example
from megatron_mpo.training.context import TrainContext

OnSkip = Callable[[SkippedExample], None]
"""Called for each example whose media have become unreadable since they were checked, under --on-bad-row skip."""


def refuse_to_skip(problem: SkippedExample) -> NoReturn:
    """The `OnSkip` for work that cannot leave out an example, such as filling the reference cache."""
    raise UserError(f"{problem}. It passed the check a moment ago: start again, and it will be checked anew.")


def cost_model(arch: Architecture, *, encoder_trains: bool) -> CostModel:
    """What ranks are levelled on."""
    vision = arch.vision
    passes = 1 if encoder_trains else 1 / 4  # one forward pass, against the decoder's two and its backward pass
    return CostModel(
        token=work.per_token(arch),
        attended=work.per_attended_key(arch),
        label=arch.hidden * arch.vocab,
        media=lambda grid: passes * vision.cost(grid) if vision else 0.0,
    )


def load_batches(
    context: TrainContext, steps: Iterable[list[Example]], on_skip: OnSkip = refuse_to_skip
) -> Generator[Batch, None, None]:
    cfg, spec = context.config.cfg, context.config.spec
    vision = spec.arch.vision if parallel_state.get_pipeline_model_parallel_rank() == 0 else None
    tensor_rank, context_rank = (
        parallel_state.get_tensor_model_parallel_rank(),
        parallel_state.get_context_parallel_rank(),
    )
    rank = RankInfo(
        layout=spec.layout,
        data_rank=parallel_state.get_data_parallel_rank(),
        vision_rank=context_rank * spec.layout.tensor + tensor_rank,
        vision_cost=vision.cost if vision else None,
        patch_bytes=math.prod(vision.patch) * spec.dtype.itemsize if vision else 0,
        prefetch_bytes=cfg.performance.prefetch_gb * 2**30,
        token_multiple=spec.token_multiple,
        micro_batch_size=cfg.train.micro_batch_size,
        dtype=spec.dtype,
        completions=context.config.objective.example_kind.completions,
        has_rollouts=context.config.objective.example_kind.is_rollouts or cfg.online.on_policy,
        shares_prompts=context.config.shares_prompts,
        cost=cost_model(spec.arch, encoder_trains=context.config.trains("vision.backbone.")),
    )
    return Loader(cfg.dataset, context.preprocessor.media, rank, context.world, on_skip=on_skip).load(steps)
