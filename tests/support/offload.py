"""Run Megatron's offloading optimizer with no GPU: the weights pass for a GPU's while it makes its own copies."""

from unittest import mock

import torch

from megatron_mpo import train
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.resolve import resolved
from megatron_mpo.resolve.rules import judge


def train_anywhere(cfg):
    if torch.cuda.is_available() or not cfg.optimizer.optimizer_cpu_offload:
        return train(cfg)
    prepare_megatron(Platform.detect())
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    split, copies = HybridDeviceOptimizer._get_sub_optimizer_param_groups, []

    def split_as_on_a_gpu(self, *arguments):
        pinned = set()  # Megatron asks once where the copy is that it has just pinned. All else passes for a GPU's

        def pin_memory(tensor):
            pinned.add(True)
            return tensor

        is_cuda = property(lambda _: not (pinned and pinned.pop()))
        with mock.patch.multiple(torch.Tensor, create=True, is_cuda=is_cuda, pin_memory=pin_memory):
            groups = split(self, *arguments)
        copies.extend(groups[2])
        return groups

    def as_on_a_gpu(job):
        with mock.patch.object(type(job), "on_gpu", True):
            return judge(job)

    with (
        mock.patch.object(HybridDeviceOptimizer, "_get_sub_optimizer_param_groups", split_as_on_a_gpu),
        mock.patch.object(resolved, "judge", as_on_a_gpu),
    ):
        train(cfg)
    assert copies, "nothing was offloaded"
    return None
