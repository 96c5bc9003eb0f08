"""Sample on the job's own ranks, each with a whole copy of the model as a transformers model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.errors import UserError, is_out_of_memory
from megatron_mpo.generation.generator import Request, Sampling
from megatron_mpo.generation.hf_model import model_of_tensors
from megatron_mpo.generation.local import TransformersGenerator
from megatron_mpo.models.lora.applying import add_adapter
from megatron_mpo.models.weights import Weights
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.exporting import adapter_values, stream_weights
from megatron_mpo.training.online.sampler import Sampled, Sampler
from megatron_mpo.training.trainer import Trainer


class LocalSampler(Sampler):
    """The ranks divide the prompts. A copy lives only while it samples, so it shares no memory with activations."""

    likely_causes = (
        "Rounding in bf16 or fp8 can do that, above all with experts: see whether --precision fp32 closes the gap. "
        "So can an image that has changed on disk."
    )

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._context = trainer, trainer.context

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Callable[[], Sampled]:
        context, receivers, model = self._context, range(min(self._context.world.size, len(requests))), None
        if context.weights.adapter:
            trained = adapter_values(self._trainer, receivers=receivers)
        else:
            shards = stream_weights(self._trainer, receivers=receivers)
            trained = {name: tensor for shard in shards for name, tensor in shard.items()}
        with context.world.interruptible("Sampling"), _explain_out_of_memory():
            if trained and context.weights.adapter:
                model = _stored_model(context, context.weights.pretrained, trained)
            elif trained:
                model = _model_of(context, trained)
        del trained  # on a GPU it is a second copy, in the host's memory
        sampled = _sample(context, model, requests, sampling, version=self._trainer.step)
        return lambda: sampled


class StoredSampler(Sampler):
    """Samples with stored `weights`, to which it adds `adapter`: values for the adapter that `context` has."""

    def __init__(self, context: TrainContext, weights: Weights, adapter: WeightStore | None) -> None:
        self._context = context
        with context.world.sync_errors(f"Reading {weights.store.path}"):
            values = {name: adapter.read(name) for name in adapter.tensors} if adapter else None
            self._model = _stored_model(context, weights, values)

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Callable[[], Sampled]:
        sampled = _sample(self._context, self._model, requests, sampling, version=0)
        return lambda: sampled


def _stored_model(context: TrainContext, weights: Weights, adapter: dict[str, Tensor] | None) -> Any:
    """An adapter is not merged, because in bf16 that would round away much of what it has learned."""
    model = _model_of(context, {name: weights.store.read(name) for name in weights.table.tensors})
    if adapter and context.weights.adapter:
        add_adapter(model, context.weights.adapter, adapter)
    return model


def _model_of(context: TrainContext, tensors: dict[str, Tensor]) -> Any:
    return model_of_tensors(context.config.model.folder, tensors, context.world.device, context.config.spec.dtype)


def _sample(
    context: TrainContext, model: Any, requests: Sequence[Request], sampling: Sampling, *, version: int
) -> Sampled:
    """A rank that gets no request needs no `model`."""
    world, size, own = context.world, context.config.cfg.generation.concurrency, []
    with world.interruptible("Sampling"), _explain_out_of_memory():
        if share := requests[world.rank :: world.size]:
            own = TransformersGenerator(model, context.preprocessor, sampling, batch_size=size).attempt(share)
    return Sampled(world.interleave(own), version)


@contextlib.contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "A rank ran out of memory while it sampled, which takes a whole copy of the model and a KV cache. Lower "
            f"--concurrency or --max-new-tokens, or train with a --server. ({str(error)[:400]})"
        ) from error
