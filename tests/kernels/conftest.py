import pytest

from megatron_mpo.kernels import backends, tiling
from megatron_mpo.kernels.head_tiles import CppTiles, TorchTiles

INSTRUCTION_SETS = backends.extension().instruction_sets()


@pytest.fixture(params=["torch", *INSTRUCTION_SETS])
def layer_device(request, device, monkeypatch):
    """The device for a layer's kernels: a CPU with each instruction set, and `device` without the C++ kernels."""
    if request.param == "torch":
        monkeypatch.setattr(backends, "extension", lambda: None)
        return device
    monkeypatch.setattr(backends, "instruction_set", lambda: request.param)
    return "cpu"


@pytest.fixture(params=["torch", "triton", *INSTRUCTION_SETS])
def backend(request, device, monkeypatch):
    """A tile backend and its device. Tiles are made small, so that there are many."""
    monkeypatch.setattr(tiling, "TILE_BYTES", {"cpu": 2**16, "cuda": 2**16})
    monkeypatch.setattr(tiling, "KEPT_TILE_BYTES", {"cpu": 2**17, "cuda": 2**17})
    if request.param in INSTRUCTION_SETS:
        monkeypatch.setattr(backends, "instruction_set", lambda: request.param)
        return CppTiles(), "cpu"
    from megatron_mpo.kernels.head_triton import TritonTiles

    return {"torch": TorchTiles, "triton": TritonTiles}[request.param](), device
