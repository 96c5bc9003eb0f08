"""The weights as checkpoints and exports hold them, which a bf16 run's parameters may hold only rounded.

A frozen tensor is then read from its source again. A float32 one that trains comes from the optimizer's master copy.
"""

from collections.abc import Iterator

import torch

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.trainer import Trainer


def saved_tensors(context: TrainContext) -> dict[str, TensorInfo]:
    """The shapes and dtypes of `weight_chunks`."""
    return context.weights.initial.table.trained_in(context.config.spec.dtype, copied=_copied(context))


def weight_chunks(trainer: Trainer) -> Iterator[Chunk]:
    """This rank's share of the weights that the run saves. Every rank must call it."""
    trainer.optimizer.gather_weights()
    context, weights = trainer.context, trainer.context.weights.initial
    copied, wide = _copied(context), _trained_in_float32(context)
    skipped = set(copied)
    for shard in trainer.policy.shards.values():
        for chunk in weights.table.with_tied(shard.chunks()):
            if chunk.name not in skipped and not (chunk.name in wide and shard.parameter.requires_grad):
                yield chunk
    yield from weights.table.with_tied(_master_chunks(trainer, copies=False))
    for name in copied[context.world.rank :: context.world.size]:
        yield Chunk(name, (0,) * len(weights.table.tensors[name].shape), weights.store.read(name))


def load_master_weights(trainer: Trainer, store: WeightStore) -> None:
    """Give the optimizer the float32 values of `store`, which the policy has loaded rounded."""
    store.fill(_master_chunks(trainer, copies=True))


def _master_chunks(trainer: Trainer, *, copies: bool) -> Iterator[Chunk]:
    """`copies` says whether to include the parameters that are marked as a copy of another rank's."""
    if not (wide := _trained_in_float32(trainer.context)):
        return
    shards = {shard.parameter: shard for shard in trainer.policy.shards.values()}
    for parameter, start, state in trainer.optimizer.state():
        if copies or not getattr(parameter, "shared", False):
            yield from (chunk for chunk in shards[parameter].flat_chunks(state["master"], start) if chunk.name in wide)


def _trained_in_float32(context: TrainContext) -> set[str]:
    table = context.weights.initial.table
    rounded = set(table.rounded_in(context.config.spec.dtype)) - set(_copied(context))
    return {name for name in rounded if table.tensors[name].dtype == torch.float32}


def _copied(context: TrainContext) -> list[str]:
    """The tensors to read from the source: those that are no part of the model, and frozen ones that it rounds."""
    config, table = context.config, context.weights.initial.table
    if config.draft or context.weights.adapter:
        return []
    frozen = {source.name for name, rule in table.rules.items() if not config.trains(name) for source in rule.sources}
    frozen |= {copy for name, copy in table.tied_weights.items() if name in frozen}
    return [*table.carried, *(name for name in table.rounded_in(config.spec.dtype) if name in frozen)]
