"""The parallel layout of a job, which is known before any process group exists."""

import os
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from megatron_mpo.config.schema import ModelConfig
from megatron_mpo.errors import UserError


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@dataclass(frozen=True)
class ParallelDims:
    """The size of each kind of parallelism. Experts use the same ranks as the other layers, grouped differently."""

    world: int = 1
    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1  # virtual pipeline stages (model chunks) on each pipeline rank
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1
    sequence_parallel: bool = False

    @classmethod
    def of(cls, model: ModelConfig, world: int) -> Self:
        tensor, expert = model.tensor_model_parallel_size, model.expert_model_parallel_size
        return cls(
            world=world,
            tensor=tensor,
            pipeline=model.pipeline_model_parallel_size,
            virtual=model.virtual_pipeline_model_parallel_size or 1,
            context=model.context_parallel_size,
            expert=expert,
            expert_tensor=model.expert_tensor_parallel_size or (tensor if expert == 1 else 1),
            sequence_parallel=model.sequence_parallel,
        )

    def __post_init__(self) -> None:
        self._check_divides({"tensor-model": self.tensor, "pipeline-model": self.pipeline, "context": self.context})
        self._check_divides(
            {"expert-model": self.expert, "expert-tensor": self.expert_tensor, "pipeline-model": self.pipeline}
        )

    def _check_divides(self, sizes: dict[str, int]) -> None:
        first, second, third = sizes.values()
        if self.world % (needed := first * second * third):
            flags = " x ".join(f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1)
            raise UserError(
                f"{flags} needs a multiple of {needed} ranks, but the job has {self.world}. "
                "Change the layout, or torchrun's --nproc-per-node."
            )

    @property
    def data(self) -> int:
        return self.world // (self.tensor * self.pipeline * self.context)

    @property
    def expert_copies(self) -> int:
        """The size of the experts' own data-parallel group."""
        return self.world // (self.expert * self.expert_tensor * self.pipeline)

    @property
    def token_multiple(self) -> int:
        """A micro-batch's token count must be a multiple of this, so that it splits into equal shards."""
        return self.context * (self.tensor if self.sequence_parallel else 1)

    @property
    def micro_batch_multiple(self) -> int:
        """The number of micro-batches must be a multiple of this, for the interleaved pipeline schedule."""
        return self.pipeline if self.virtual > 1 else 1

    def __str__(self) -> str:
        sizes = {"TP": self.tensor, "PP": self.pipeline, "VPP": self.virtual, "CP": self.context, "EP": self.expert}
        names = [f"DP{self.data}", *(f"{name}{size}" for name, size in sizes.items() if size > 1)]
        if self.sequence_parallel:
            names.append("SP")
        return " ".join(names)
