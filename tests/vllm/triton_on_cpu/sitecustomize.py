"""Let vLLM's second model runner, which drafts, experts and nuclei need, run on Triton's interpreter."""

import sys
import types
from unittest import mock

import triton.backends

# vLLM looks for a CPU back end before it will use the interpreter.
triton.backends.backends.setdefault("cpu", types.SimpleNamespace(driver=types.SimpleNamespace(is_active=lambda: True)))
# The interpreter cannot run its kernel for top-p, so it gets its own version in plain torch.
sys.modules["vllm.v1.sample.ops.topk_topp_triton"] = mock.MagicMock(
    apply_top_k_top_p_triton=lambda *given: sys.modules[
        "vllm.v1.sample.ops.topk_topp_sampler"
    ].apply_top_k_top_p_pytorch(*given)
)
