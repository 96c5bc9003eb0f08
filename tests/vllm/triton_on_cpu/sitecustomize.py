"""vLLM runs a draft only with Triton, and looks for a CPU back end before it will use Triton's interpreter."""

import types

import triton.backends

triton.backends.backends.setdefault("cpu", types.SimpleNamespace(driver=types.SimpleNamespace(is_active=lambda: True)))
