"""Sample on the run's own ranks, each with a whole copy of the policy as a transformers model."""

from collections.abc import Callable, Sequence

from megatron_mpo.generation.generator import Outcome, Request, Sampling
from megatron_mpo.generation.hf_model import model_of_tensors
from megatron_mpo.generation.local import TransformersGenerator
from megatron_mpo.training.exporting import stream_weights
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
        world, config = self._context.world, self._context.config
        shards = stream_weights(self._trainer, receivers=range(min(world.size, len(requests))))
        tensors = {name: tensor for shard in shards for name, tensor in shard.items()}
        own: list[Outcome] = []
        with world.sync_errors("Sampling"):
            if tensors:
                model = model_of_tensors(config.model.folder, tensors, world.device, config.spec.dtype)
                size = config.cfg.generation.concurrency
                generator = TransformersGenerator(model, self._context.preprocessor, sampling, batch_size=size)
                own = generator.attempt(requests[world.rank :: world.size])
        sampled = Sampled(world.interleave(own), self._trainer.step)
        return lambda: sampled
