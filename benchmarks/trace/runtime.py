"""Make torch and Triton believe that this machine has an H100. It needs torch's CUDA build and g++."""

import contextlib
import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from benchmarks.trace import collectives, fla, flex
from benchmarks.trace.device import FakeDevice
from megatron_mpo.compat import platform
from megatron_mpo.files import cache_root

CAPABILITY = (9, 0)
DRIVER = Path(__file__).with_name("driver.cpp")


@functools.cache
def install() -> FakeDevice:
    """Patch this process for good, and return the mode to run under. Call it before Megatron is imported."""
    device = FakeDevice()
    ctypes.CDLL(str(_built_driver())).pretend_cuda()
    _replace_cuda_module(device)
    _replace_tensor_plumbing(device)
    _replace_compilers(device)
    platform.installed_flash_attentions = lambda generation: ("FA2",)  # the others have no fake kernels
    collectives.install(device)
    flex.install(device)
    fla.install(device)
    torch.autograd.set_multithreading_enabled(
        False
    )  # so that the backward pass's nodes are numbered with the forward's
    return device


def _built_driver() -> Path:
    key = hashlib.sha256(DRIVER.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    if not (library := cache_root(None) / "trace" / f"{key}.so").exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        root, staging = Path(torch.__file__).parent, library.with_suffix(".partial")
        command = ["g++", "-std=c++20", "-shared", "-fPIC", DRIVER, f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", staging], check=True)
        staging.replace(library)
    return library


def _replace_cuda_module(device: FakeDevice) -> None:
    class Stream:
        """A stream or an event. All work is taken to be on one stream, so only the host's waits matter."""

        def __init__(self, *_: Any, **__: Any) -> None:
            pass

        def __getattr__(self, name: str) -> Any:
            return Stream

        def synchronize(self) -> None:
            device.host_sync("synchronize")

    def rng_state(*_: Any, **__: Any) -> Tensor:
        return torch.zeros(16, dtype=torch.uint8)

    def constant(value: Any) -> Any:
        return lambda *_, **__: value

    replaced = {
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), Stream),
        **dict.fromkeys(("set_device", "manual_seed", "manual_seed_all", "_lazy_init"), constant(None)),
        **dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), constant(0)),
        "is_available": constant(True),
        "is_current_stream_capturing": constant(False),
        "device_count": constant(8),
        "get_device_capability": constant(CAPABILITY),
        "get_device_properties": constant(SimpleNamespace(major=9, minor=0, total_memory=80 * 2**30)),
        "get_device_name": constant("NVIDIA H100 80GB HBM3"),
        "get_rng_state": rng_state,
        "set_rng_state": constant(None),
        "stream": constant(contextlib.nullcontext()),
        "synchronize": lambda *_: device.host_sync("synchronize"),
    }
    vars(torch.cuda).update(replaced)
    torch.cuda.random.get_rng_state = rng_state
    torch.accelerator.current_accelerator = fake_tensor.init_gpu_context = constant(None)


def _replace_tensor_plumbing(device: FakeDevice) -> None:
    """Mend the ways in which tensors are made, moved and read that go around a dispatch mode."""
    real_tensor, real_empty = torch.tensor, torch.empty

    def tensor(data: Any, **options: Any) -> Tensor:
        return real_tensor(tree_map_only(FakeTensor, lambda each: each.item(), data), **options)

    def move(module: nn.Module, target: torch.device) -> nn.Module:
        """torch's own would make new parameters, without Megatron's attributes and without their ties."""
        copies: dict[Tensor, Tensor] = {}
        for part in module.modules():
            for table in (part._parameters, part._buffers):
                for name, old in table.items():
                    if old is not None and not isinstance(old, FakeTensor):
                        if old not in copies:
                            copies[old] = old.detach().to(target).requires_grad_(old.requires_grad)
                            vars(copies[old]).update(vars(old), _is_param=isinstance(old, nn.Parameter))
                        table[name] = copies[old]
        return module

    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then makes its result on the host, and uploads it
    torch.tensor, nn.Module.to = tensor, move
    torch.empty = lambda *args, pin_memory=False, **options: real_empty(*args, **options)
    Tensor.pin_memory = lambda self: self
    FakeTensor.tolist = lambda self: self.cpu().tolist()
    FakeTensor.data_ptr = lambda self: 256 * self.untyped_storage()._cdata + self.storage_offset() * self.itemsize


def _replace_compilers(device: FakeDevice) -> None:
    target = GPUTarget("cuda", 10 * CAPABILITY[0] + CAPABILITY[1], 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: device.launch_triton(run, *args, **options)
    torch.compile = lambda function=None, **_: device.compiled(function) if function else device.compiled
