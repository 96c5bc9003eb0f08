"""Trace a step of online GRPO on the 30B, with router replay and the transfer of its weights. Every time is modelled.

Run it with `python -m benchmarks.trace.online [CASE] [flags of train]`. vLLM's own work is not traced.
"""

import contextlib
import io
import itertools
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import harness, workloads
from benchmarks.stepping import open_stepper
from benchmarks.trace import cases, collectives, runtime, step
from benchmarks.trace.__main__ import in_a_fork
from benchmarks.trace.device import FakeDevice
from benchmarks.trace.events import GPUS_IN_A_NODE, Collective, add_up
from benchmarks.trace.operations import require
from megatron_mpo.config.gpus import GIB
from megatron_mpo.config.overrides import override
from megatron_mpo.data.media.processor import prompt_tokens
from megatron_mpo.engine import Engine
from megatron_mpo.jobs import train
from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.sampler import Outcome, Play, Request, Sampler, Sampling

CASE = "qwen3_vl_30b_a3b_mpo"
FLAGS = "--loss-types grpo --beta 0 --global-batch-size 32 --max-new-tokens 1024 --seq-length 12288 --on-policy"


class _StandIn(Sampler):
    """Sends the weights as `NcclSender` does. Its responses are as long as they may be, and use the experts in turn."""

    likely_causes, ranks, reports_experts = "", (0,), True

    def __init__(self, context: train.RunContext, engine: Engine, device: FakeDevice) -> None:
        self._context, self._engine, self._device = context, engine, device
        self._outcomes: list[Outcome] = []
        self.sizes: list[int] = []  # of the tensors that it has sent

    @contextlib.contextmanager
    def holding(self, version: int) -> Iterator[None]:
        for bucket in self._engine.weights.buckets_for_vllm(None):
            for tensor in bucket.values():
                require(tensor.is_cuda and tensor.is_contiguous(), "NCCL cannot read a tensor for the server")
                self._device.record(Collective("broadcast", (0, GPUS_IN_A_NODE), tensor.nbytes, is_async=False))
                self.sizes.append(tensor.nbytes)
            torch.cuda.synchronize()
            del bucket
        self.transfer, self.peak_bytes = add_up(self._device.events), self._device.peak_bytes
        self._device.events.clear()
        yield

    def submit(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[int]:
        self._outcomes = [[self._response(each, sampling, n) for n in range(each.count)] for each in requests]
        return list(range(len(requests)))

    def poll(self, tickets: Collection[int], *, for_all: bool) -> dict[int, Outcome]:
        return {ticket: self._outcomes[ticket] for ticket in tickets}

    def _response(self, request: Request, sampling: Sampling, number: int) -> Trajectory:
        experts, length = self._context.config.spec.arch.experts, sampling.max_tokens
        assert experts
        inputs = prompt_tokens(request.encoded, self._context.preprocessor.media) + length
        in_turn = (np.arange(inputs * experts.top_k) % experts.count).astype(np.uint8).reshape(inputs, 1, -1)
        return Trajectory(
            text="a" * number,
            token_ids=np.full(length, number, np.int32),
            sampler_logprobs=np.zeros(length),
            routed_experts=(np.broadcast_to(in_turn, (inputs, len(experts.layers), experts.top_k)),),
        )


def trace(name: str, flags: Sequence[str] = ()) -> dict[str, float]:
    device = runtime.install()
    with tempfile.TemporaryDirectory() as scratch:
        cfg, gpus = cases.configure(
            name, [*FLAGS.split(), *cases.FULL_SIZE.get(name, "").split(), *flags], Path(scratch)
        )
        lengths = workloads.Lengths(prompts=(20, 60))
        data = workloads.make_prompts(Path(scratch, "prompts.jsonl"), cfg.train.global_batch_size, lengths)
        override(
            cfg, {"mock_data": False, "data_path": data, "train_iters": 1, "rewards": "benchmarks.workloads:any_reward"}
        )
        collectives.join(rank=0, world=gpus)
        stand_in = mock.patch.object(train, "_sampler", lambda *parts: _StandIn(*parts, device))
        with (
            device,
            step.as_one_of_many(0),
            stand_in,
            contextlib.redirect_stdout(io.StringIO()),
            open_stepper(cfg) as trainer,
        ):
            list(trainer.engine.optimizer.state())  # Adam's moments, as from the second step on
            step.report_a_loss(trainer)
            device.peak_bytes = between_steps = device.live_bytes
            device.events.clear()
            (batch,) = itertools.islice(trainer.batches(), 1)
            sampler, device.peak_bytes = trainer.source.groups.sampler, device.live_bytes
            trainer.train_step(batch)
            training = add_up(device.events)
    return {
        "GPUs": gpus,
        "Thousand tokens in the step": batch.tokens / 1e3,
        "Seconds of the transfer": sampler.transfer["time/FA2"],
        "GB sent to the server": sum(sampler.sizes) / 1e9,
        "GB in the largest tensor": max(sampler.sizes) / 1e9,
        "Copies to the host in the transfer": sampler.transfer["host waits"] - sampler.transfer["waits/synchronize"],
        "GiB that the transfer adds to a rank": (sampler.peak_bytes - between_steps) / GIB,
        "Peak GiB in the transfer": sampler.peak_bytes / GIB,
        "Seconds of training, on FA2": training["time/FA2"],
        "Micro-batches": len(batch.micro_batches),
        "Host waits in training": training["host waits"],
        "Peak GiB in training": device.peak_bytes / GIB,
    }


if __name__ == "__main__":
    case, *given = sys.argv[1:] if sys.argv[1:] and not sys.argv[1].startswith("-") else (CASE, *sys.argv[1:])
    figures = in_a_fork(trace, case, given)
    harness.table("Rank 0 on a modelled H100", ["", case], ([name, f"{value:,.3g}"] for name, value in figures.items()))
