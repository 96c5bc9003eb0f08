"""The ways in which a run's weights reach vLLM. In each, a rank holds one shard of the model at a time."""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.util
import shutil
import socket
import urllib.parse
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from megatron_mpo.config.schema import WeightSyncConfig
from megatron_mpo.errors import UserError
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.parallel.signals import in_thread
from megatron_mpo.parallel.world import World
from megatron_mpo.rollout.client import SHORT_TIMEOUT, RequestFailed, WorldSize
from megatron_mpo.rollout.sampler import PolicyWeights
from megatron_mpo.rollout.vllm import REPLACED, ServerLost, Vllm, start_request

T = TypeVar("T")
SLOWEST_READ = 50e6  # bytes a second, at which a server that loads a folder is still taken to be working
_OPEN = " (unfinished)"  # ends the label while vLLM has an update over NCCL open


def sync_mode(mode: str | None, adapter: Adapter | None, *, is_online: bool) -> str:
    """The --weight-sync-mode, which by default depends on the adapter."""
    obstacle = adapter.vllm_obstacle if adapter else "the run has no LoRA"
    if mode == "adapter" and obstacle:
        raise UserError(f"--weight-sync-mode adapter cannot be used, because {obstacle}. Leave it out.")
    # Only an online run compares log-probs, which would show an adapter on the wrong base.
    return mode or ("adapter" if is_online and not obstacle else "disk")


class WeightSender(ABC):
    """`prepare` and `send` are collectives. The other methods are for rank 0."""

    adapter_name: str | None = None  # the model to ask the server for, if it is not the one that it started with
    _label_start = REPLACED

    def __init__(self, policy: PolicyWeights, vllm: Vllm, world: World) -> None:
        self._policy, self._vllm, self._world = policy, vllm, world

    def connect(self, label: str) -> None:  # noqa: B027
        """Begin with a server that is new to this run or has restarted, and has `label`."""

    def new_label(self, version: int) -> str:
        """The label that the server is to have as the next update begins."""
        return f"{self._label_start} {version} {uuid.uuid4().hex[:8]}"

    def prepare(self, version: int) -> None:  # noqa: B027
        """Do what needs no pause."""

    @abstractmethod
    def send(self) -> None:
        """Give the paused server the policy's weights."""

    @abstractmethod
    def close(self) -> None: ...

    def request(self, work: Callable[[], T]) -> T:
        """Do `work` with the server on rank 0. It is a collective, which raises `ServerLost` if that is the cause."""
        return start_request(self._world, self._vllm.noticing_loss()(work))()


class _ThroughFolder(WeightSender):
    _merges = True  # whether the folder gets the whole model, and not only an adapter

    def __init__(
        self, policy: PolicyWeights, vllm: Vllm, world: World, options: WeightSyncConfig, save: str | None
    ) -> None:
        super().__init__(policy, vllm, world)
        self._wait_seconds = 60 * options.server_wait_minutes
        # Runs may share --weight-sync-dir. One that resumes must find what it left there when it was killed.
        run = hashlib.sha256(bytes(Path(save).resolve())).hexdigest() if save else uuid.uuid4().hex
        root = Path(str(options.weight_sync_dir or save)).resolve() / f"server-weights-{run[:12]}"
        self._root = self._folder = world.broadcast(root)

    def prepare(self, version: int) -> None:
        self._world.on_main(f"Clearing {self._root}", self._clear)
        # A name is never used twice, so that no cache, of a file system or of the server, can hold older weights.
        self._folder = self._root / f"step-{version}-{self._world.broadcast(uuid.uuid4().hex[:8])}"
        self._policy.write(self._folder, for_vllm=self._merges)

    def close(self) -> None:
        self._clear()

    def _load(self, route: str, body: dict[str, Any]) -> None:
        """The server answers only once it has read the folder, which may take as long as its start did."""
        size = sum(file.stat().st_size for file in self._folder.iterdir())
        seconds = self._wait_seconds + size / SLOWEST_READ
        try:
            self._vllm.call(route, body, timeout=seconds)
        except RequestFailed as error:
            if error.timed_out:
                raise UserError(
                    f"The server has not loaded {self._folder} in {seconds / 60:.3g} minutes. If it is only slow, put "
                    "--weight-sync-dir on faster storage, or raise --server-wait-minutes."
                ) from None
            self._vllm.raise_if_lost(error)
            raise UserError(
                f"The server could not load {self._folder}. It must serve the same model, and see that folder under "
                f"the same path: see --weight-sync-dir. {error}"
            ) from None

    def _clear(self) -> None:
        if self._root.exists():
            shutil.rmtree(self._root)


class DiskSender(_ThroughFolder):
    def send(self) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        start_request(self._world, lambda: self._load("/collective_rpc", body))()


class AdapterSender(_ThroughFolder):
    """An adapter's folder stays until the next is written, because the server may drop it and read it again."""

    _label_start, _merges = "megatron_mpo adapter", False

    def connect(self, label: str) -> None:
        self.adapter_name = None

    def send(self) -> None:
        body = {"lora_name": self._folder.name, "lora_path": str(self._folder)}
        self.request(self._unload)
        start_request(self._world, lambda: self._load("load_lora_adapter", body))()
        self.adapter_name = self._folder.name

    def close(self) -> None:
        super().close()
        with contextlib.suppress(ServerLost), self._vllm.noticing_loss():  # a lost server has lost the adapter too
            self._unload()

    def _unload(self) -> None:
        if self.adapter_name:
            self._vllm.call("unload_lora_adapter", {"lora_name": self.adapter_name}, timeout=SHORT_TIMEOUT)
            self.adapter_name = None


class NcclSender(WeightSender):
    """Rank 0 broadcasts to the server's workers, in a group that only vLLM's own code can form."""

    def __init__(self, policy: PolicyWeights, vllm: Vllm, world: World) -> None:
        super().__init__(policy, vllm, world)
        self._group: Any = None
        if not world.on_main("Looking for vLLM", lambda: bool(importlib.util.find_spec("vllm"))):
            raise UserError(
                "--weight-sync-mode nccl needs the server's version of vllm installed here too. Install it, or use "
                "--weight-sync-mode disk."
            )

    def connect(self, label: str) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self.close()
        if label.endswith(_OPEN):  # vLLM would refuse to start another
            try:
                self._finish(label)
            except RequestFailed as error:
                raise UserError(
                    f"An update of the server was cut off and cannot be ended. Restart it. {error}"
                ) from None
        address, port = _rendezvous(self._vllm.server.url)
        size = 1 + self._vllm.call("/get_world_size", read=WorldSize.read).world_size
        info = {"master_address": address, "master_port": port, "world_size": size}
        body = {"init_info": info | {"rank_offset": 1, "packed": False}}
        self._group = self._with_server("/init_weight_transfer_engine", body, lambda: trainer_init(info))

    def new_label(self, version: int) -> str:
        return super().new_label(version) + _OPEN

    def send(self) -> None:
        self.request(lambda: self._vllm.call("/start_weight_update", {}))
        for shard in self._policy.stream(receivers=[0], for_vllm=True):
            self.request(functools.partial(self._send_shard, shard))
        self.request(lambda: self._finish(str(self._vllm.label)))

    def close(self) -> None:
        if self._group:
            self._group.destroy()  # this also ends a broadcast that waits for a dead server
            self._group = None

    def _finish(self, label: str) -> None:
        self._vllm.call("/finish_weight_update", {"weight_version": label.removesuffix(_OPEN)})
        self._vllm.label = label.removesuffix(_OPEN)

    def _send_shard(self, shard: dict[str, Tensor]) -> None:
        device, group = self._world.device, self._group

        def broadcast() -> None:
            module = torch.get_device_module(device)
            for tensor in shard.values():
                group.broadcast(tensor.to(device), src=0, stream=module.current_stream())
                module.synchronize()

        info = {
            "names": list(shard),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in shard.values()],
            "shapes": [list(each.shape) for each in shard.values()],
        }
        self._with_server("/update_weights", {"update_info": info}, broadcast)

    def _with_server(self, route: str, body: dict[str, Any], collective: Callable[[], T]) -> T:
        """The request and our side of its collective each block until the other is done, or for ever if it fails."""
        device = self._world.device

        def our_side() -> T:
            torch.get_device_module(device).set_device(device)  # each thread has its own
            try:
                return collective()
            except RuntimeError as error:
                raise UserError(f"NCCL failed between rank 0 and the server: {error}") from error

        ours, theirs = in_thread(our_side, "server"), in_thread(lambda: self._vllm.call(route, body), "server")
        both: list[concurrent.futures.Future[Any]] = [ours, theirs]
        done, waiting = concurrent.futures.wait(both, self._vllm.server.timeout, concurrent.futures.FIRST_EXCEPTION)
        if waiting:
            self.close()
        for future in done:
            future.result()
        if waiting:
            raise UserError(f"{self._vllm.url(route)} and its NCCL transfer did not finish within --timeout.")
        return ours.result()


def _rendezvous(url: str) -> tuple[str, int]:
    """This machine's address on its route to the server, and a free port there. Nothing is sent."""
    parts = urllib.parse.urlsplit(url)
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as listener:
        route.connect((parts.hostname, parts.port or 80))
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()
