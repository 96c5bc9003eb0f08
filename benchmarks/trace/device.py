"""A dispatch mode that runs CUDA operations on fake tensors, and records them. Host tensors stay real."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.trace import operations
from benchmarks.trace.events import Event, HostSync, Kernel, View
from benchmarks.trace.operations import require, size_of
from benchmarks.trace.values import Values

aten = torch.ops.aten
_VIEW = View()
_SHAPED_BY_VALUES = {"nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}


class FakeDevice(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.values, self.live_bytes, self.peak_bytes = Values(), 0, 0
        self.on_host_sync: Callable[[str], None] = lambda cause: None
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._storages: set[int] = set()
        self._is_muted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        kwargs = kwargs or {}
        is_for_device = str(kwargs.get("device")).startswith("cuda")
        if not is_for_device and not any(isinstance(each, FakeTensor) for each in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
        name = func._opname
        require(func.namespace != "c10d", f"the trace has no model of the collective {name}")
        if func.is_view or name in operations.VIEWS_BY_NAME or name in operations.ALLOCATIONS:
            self.record(_VIEW)
            with self._fake:
                return self.hold(None if name == "record_stream" else func(*args, **kwargs))
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        operations.check(name, named, self.values.read)
        out = self._run(func, args, kwargs, named)
        if func is not aten._local_scalar_dense.default:
            self.record(operations.kernel_of(name, named, out, self.values.read))
        return self.hold(out)

    def _run(self, func: Any, args: tuple, kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        if func is aten._local_scalar_dense.default:
            self.host_sync("item")
            return self.values.read(args[0]).item()
        if func in (aten._to_copy.default, aten.copy_.default) and (out := self._transfer(func, named)) is not None:
            return out
        if _is_shaped_by_values(func._opname, named):
            self.host_sync(func._opname)
            return tree_map_only(Tensor, self.upload, self.values.on_host(func, args, kwargs))
        with self._fake:
            out = func(*args, **kwargs)
        self.values.follow(func, args, kwargs, out)
        return out

    def _transfer(self, func: Any, named: dict[str, Any]) -> Tensor | None:
        """The result of a copy between host and device, or None for another copy."""
        source, target = (named["src"], named["self"]) if func is aten.copy_.default else (named["self"], None)
        destination = target.device if target is not None else named.get("device") or source.device
        if (is_upload := not isinstance(source, FakeTensor)) != (destination.type == "cuda"):
            return None
        if not named.get("non_blocking"):
            self.host_sync("a blocking copy to the GPU" if is_upload else "a copy to the host")
        dtype = named.get("dtype") or source.dtype
        if not is_upload:
            values = self.values.read(source)
            return values.to(dtype, copy=True) if target is None else target.copy_(values)
        if target is None:
            return self.upload(source, dtype)
        self.values.write(target, source)
        return target

    def upload(self, source: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with self._fake:
            out = torch.empty(source.shape, dtype=dtype or source.dtype, device="cuda")
        self.values.write(out, source)
        return out

    def record(self, event: Event) -> None:
        if not self._is_muted:
            self.events.append(event)

    def host_sync(self, cause: str) -> None:
        if not self._is_muted:
            self.record(HostSync(cause))
            self.on_host_sync(cause)

    def hold(self, out: Any) -> Any:
        """Count the memory of the device's tensors in `out` until it is freed."""
        for tensor in () if self._is_muted else tree_leaves(out):
            if isinstance(tensor, FakeTensor) and (storage := tensor.untyped_storage())._cdata not in self._storages:
                self._storages.add(storage._cdata)
                self.live_bytes += storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, self.live_bytes)
                weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        return out

    def _free(self, key: int, size: int) -> None:
        self._storages.remove(key)
        self.live_bytes -= size

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Record neither events nor memory."""
        before, self._is_muted = self._is_muted, True
        try:
            yield
        finally:
            self._is_muted = before

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        """Leave the mode, to work on real or meta tensors from outside an operation."""
        with _disable_current_modes():
            yield

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Stand in for `torch.compile`: the function is one kernel, which reads its inputs and writes its results."""
        if getattr(function, "records_itself", False):
            return function

        def fused(*args: Any, **kwargs: Any) -> Any:
            with self.muted():
                out = function(*args, **kwargs)
            self.record(Kernel(function.__name__, size_of(tree_leaves((args, kwargs, out)))))
            return self.hold(out)

        return fused

    def launch_triton(self, compile_only: Callable[..., Any], kernel: Any, *args: Any, **options: Any) -> None:
        """Bind a launch's arguments as Triton does, and compile the specialisation that it would run."""
        tensors = [each for each in args if isinstance(each, Tensor)]
        require(all(isinstance(each, FakeTensor) for each in tensors), f"{kernel.__name__} has an operand on the host")
        pointers = tree_map_only(Tensor, lambda each: SimpleNamespace(dtype=each.dtype, data_ptr=each.data_ptr), args)
        compile_only(kernel, *pointers, **options | {"warmup": True})
        self.record(operations.triton_kernel(kernel.__name__, dict(zip(kernel.arg_names, args, strict=False))))


def _is_shaped_by_values(name: str, named: dict[str, Any]) -> bool:
    if name == "index":
        return any(each is not None and each.dtype == torch.bool for each in named["indices"])
    return name in _SHAPED_BY_VALUES or (name == "repeat_interleave" and named.get("output_size") is None)
