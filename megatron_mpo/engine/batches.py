"""Load this rank's micro-batches, and run them through a model with Megatron's schedule."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from megatron_mpo.data.batch_source import OnSkip
from megatron_mpo.data.batching.balancing import CostModel
from megatron_mpo.data.batching.loader import Batch, Loader, RankInfo
from megatron_mpo.data.batching.routing import Routing
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.errors import RankError, UserError, is_out_of_memory
from megatron_mpo.models import work
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Example, PackedBatch, TokenLogprobs
from megatron_mpo.resolve.resolved import ResolvedConfig

T = TypeVar("T")
Key = tuple[int, ...]


def refuse_to_skip(problem: SkippedExample) -> NoReturn:
    """The `OnSkip` for work that cannot leave out an example, such as filling the reference cache."""
    raise UserError(f"{problem}. It passed the check a moment ago: start again, and it will be checked anew.")


def cost_model(arch: Architecture, *, encoder_trains: bool, on_gpu: bool = True) -> CostModel:
    """What ranks are levelled on."""
    if arch.generic:  # in tokens. A GPU's pass also waits for its kernels' launches and FSDP's gathers; that is a guess
        return CostModel(micro_batch=2048 if on_gpu else 64)
    vision = arch.vision
    passes = 1 if encoder_trains else 1 / 4  # one forward pass, against the decoder's two and its backward pass
    return CostModel(
        token=work.per_token(arch),
        attended=work.per_attended_key(arch),
        label=arch.hidden * arch.vocab,
        media=lambda grid: passes * vision.cost(grid) if vision else 0.0,
    )


class RankLoader:
    """Loads this rank's part of each batch, according to its place in Megatron's process groups."""

    def __init__(self, config: ResolvedConfig, preprocessor: Preprocessor, world: World) -> None:
        self.preprocessor, self.world, self._options = preprocessor, world, config.cfg.dataset
        cfg, spec, example_kind = config.cfg, config.spec, config.objective.example_kind
        vision = spec.arch.vision if parallel_state.get_pipeline_model_parallel_rank() == 0 else None
        first_of_context = parallel_state.get_context_parallel_rank() * spec.layout.tensor
        self._rank = RankInfo(
            layout=spec.layout,
            data_rank=parallel_state.get_data_parallel_rank(),
            vision_rank=first_of_context + parallel_state.get_tensor_model_parallel_rank(),
            vision_cost=vision.cost if vision else None,
            patch_bytes=math.prod(vision.patch) * spec.dtype.itemsize if vision else 0,
            prefetch_bytes=cfg.performance.prefetch_gb * 2**30,
            token_multiple=spec.token_multiple,
            micro_batch_size=cfg.train.micro_batch_size,
            dtype=spec.dtype,
            completions=example_kind.completions,
            has_rollouts=example_kind.is_rollouts or cfg.online.on_policy,
            shares_prompts=cfg.dataset.share_prompt,
            routing=Routing(list(cfg.checkpoint.teachers), cfg.objective.teacher_column),
            pads_sequences=bool(spec.arch.generic),
            reads_last_token=spec.arch.is_reward_model,
            cost=cost_model(
                spec.arch, encoder_trains=config.trains("vision.backbone."), on_gpu=spec.platform.device.type == "cuda"
            ),
        )

    def load(self, steps: Iterable[list[Example]], on_skip: OnSkip = refuse_to_skip) -> Generator[Batch, None, None]:
        return Loader(self._options, self.preprocessor.media, self._rank, self.world, on_skip=on_skip).load(steps)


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


def gather_logprobs(batch: Batch, scores: dict[int, TokenLogprobs], world: World) -> dict[int, np.ndarray]:
    """The log-probs of each example's responses, end to end, by its index in the batch. See `deliver`."""
    parts = dict(deliver(batch, [] if is_duplicate_rank() else list(_by_item(batch, scores).items()), world))
    by_example = itertools.groupby(sorted(parts), key=lambda key: key[0])
    return {number: np.concatenate([parts[key] for key in keys]) for number, keys in by_example}


def deliver(batch: Batch, parts: list[tuple[Key, T]], world: World) -> list[tuple[Key, T]]:
    """Give each example's parts to its holder, or to every rank if it has none. A key begins with its index."""
    if all(example.holder is None for example in batch.examples):
        return list(itertools.chain(*world.all_gather(parts)))
    outgoing: list[list[tuple[Key, T]]] = [[] for _ in range(world.size)]
    for key, value in parts:
        outgoing[batch.examples[key[0]].holder or 0].append((key, value))
    return list(itertools.chain(*world.exchange(outgoing)))


def _by_item(batch: Batch, scores: dict[int, TokenLogprobs]) -> dict[Key, np.ndarray]:
    """The log-probs of this rank's items, by their `example` and `first_label`."""
    found: dict[Key, np.ndarray] = {}
    for number, each in scores.items():
        items, values = batch.items[number], each.logprobs.flatten()[batch.micro_batches[number].response_indices]
        for item, logprobs in zip(items, values.cpu().split([item.labels for item in items]), strict=True):
            found[item.example, item.first_label] = logprobs.numpy()
    return found


def is_duplicate_rank() -> bool:
    """Tensor- and context-parallel ranks all hold the same results, so only the first reports them."""
    return bool(parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank())
