"""Fused kernels: one interface each, with torch, C++ and Triton behind it."""

from megatron_mpo.kernels.head import linear_logprobs

__all__ = ["linear_logprobs"]
