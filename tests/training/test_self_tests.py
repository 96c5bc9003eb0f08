"""The start-up tests of a GPU's kernels pass on right kernels, and refuse wrong ones. A CPU stands in for the GPU."""

import dataclasses
from unittest import mock

import pytest
import torch

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError
from megatron_mpo.kernels.flash import FlashKernel
from tests.support import rows, runs
from tests.support.ranks import on_ranks


class _OwnLogSumExp(FlashKernel):
    """A kernel whose backward pass works out the output and the log-sum-exp again, and ignores the merged ones."""

    def backward(self, grad, qkv, out, lse, part, scale):
        return super().backward(grad, qkv, *self.forward(qkv, part, scale), part, scale)


def _overwrites(inputs, grad_output, main_grad):
    main_grad.copy_(grad_output.T @ inputs)


def _run(cfg, fault):
    """Kernels that get bf16 stand for the GPU's, and those that get float32 for their references."""

    from megatron_mpo.engine import self_tests
    from megatron_mpo.kernels import attention

    grouped_linear = self_tests.grouped_linear

    def leaves_an_empty_group_unwritten(rows, weight, ends):
        if rows.dtype == torch.bfloat16:
            weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([1]), torch.nan))
        return grouped_linear(rows, weight, ends)

    with open_stepper(cfg) as trainer:
        spec = trainer.context.config.spec
        if fault == "log-sum-exp":
            attention.kernel_for = lambda _, dtype, __: _OwnLogSumExp() if dtype == torch.bfloat16 else FlashKernel()
        if fault == "norm":
            norm = self_tests.add_and_norm
            self_tests.add_and_norm = lambda stream, gain, _, **kw: norm(stream, gain, 4.0 - gain.itemsize, **kw)
        if fault == "grouped":
            self_tests.grouped_linear = leaves_an_empty_group_unwritten
        if fault == "raises":
            self_tests.grouped_linear = None
        if fault == "accumulation":
            self_tests.add_weight_gradient = _overwrites
        self_tests.run_self_tests(spec)
        on_engine = dataclasses.replace(spec, transformer_engine=True)
        (permutation,) = (test for test in self_tests.self_tests(on_engine) if "permutation" in test.name)
        assert permutation.error(spec.platform.device, spec.dtype) < self_tests.TOLERANCE
        return [test.name for test in self_tests.self_tests(spec)]


@pytest.fixture
def cfg(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, [0]))
    return lambda **options: runs.config(checkpoint("qwen3_vl_moe"), data, precision="bf16", **options)


def test_right_kernels_pass(cfg):
    names = on_ranks(2, _run, cfg(tp=2), None)[0]
    assert len(names) == 12


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("log-sum-exp", "causal attention"),
        ("norm", "RMSNorm"),
        ("grouped", "grouped GEMM"),
        ("raises", "grouped GEMM.*TypeError"),
        ("accumulation", "--no-gradient-accumulation-fusion"),
    ],
)
def test_a_wrong_kernel_stops_the_run(fault, message, cfg):
    with pytest.raises(UserError, match=f"self-test.*{message}"):
        on_ranks(1, _run, cfg(), fault)


def _with_a_missing_flash_attention(cfg, is_asked_for):

    from megatron_mpo.engine.self_tests import _first_that_passes

    with open_stepper(cfg) as trainer:
        config, said = trainer.context.config, []
        options = config.cfg.editable_copy()
        options.performance.flash_attention_impl = "FA3" if is_asked_for else None
        platform = dataclasses.replace(config.platform, flash_attentions=("FA4", "FA3", "FA2"))
        spec = dataclasses.replace(config.spec, platform=platform)
        config = dataclasses.replace(config, cfg=options, spec=spec)
        with mock.patch.object(trainer.context.console, "say", said.append):
            _first_that_passes(config, trainer.context.world)
        return said


def test_a_broken_flash_attention_gives_way_to_the_next_unless_it_was_asked_for(cfg):
    ((first, second),) = on_ranks(1, _with_a_missing_flash_attention, cfg(), False)
    assert "tries FA3 in place of FA4" in first
    assert "tries FA2 in place of FA3" in second
    with pytest.raises(UserError, match="Cannot load the flash attention FA3"):
        on_ranks(1, _with_a_missing_flash_attention, cfg(), True)
