"""The ways in which a run's weights reach vLLM. In each, a rank holds one shard or bucket of the model at a time."""

import concurrent.futures
import contextlib
import functools
import hashlib
import importlib.util
import itertools
import shutil
import socket
import urllib.parse
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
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
from megatron_mpo.rollout.vllm import OPEN, REPLACED, ServerLost, Vllm, on_each, start_request

T = TypeVar("T")
SLOWEST_READ = 50e6  # bytes a second, at which a server that loads a folder is still taken to be working


def sync_mode(mode: str | None, adapter: Adapter | None, *, is_online: bool) -> str:
    """The --weight-sync-mode, which by default depends on the adapter."""
    obstacle = adapter.vllm_obstacle if adapter else "the run has no LoRA"
    if mode == "adapter" and obstacle:
        raise UserError(f"--weight-sync-mode adapter cannot be used, because {obstacle}. Leave it out.")
    # Only an online run compares log-probs, which would show an adapter on the wrong base.
    return mode or ("adapter" if is_online and not obstacle else "disk")


class WeightSender(ABC):
    """`prepare`, `send` and `request` are collectives. The other methods are for rank 0."""

    adapter_name: str | None = None  # the model to ask the servers for, if it is not the one that they started with
    _label_start = REPLACED

    def __init__(self, policy: PolicyWeights, replicas: Sequence[Vllm], world: World) -> None:
        self._policy, self._replicas, self._world = policy, replicas, world

    def connect(self, labels: Sequence[str]) -> None:  # noqa: B027
        """Begin with servers that are new to this run or of which one has restarted, and that have these `labels`."""

    def new_label(self, version: int) -> str:
        """The label that the servers are to have as the next update begins."""
        return f"{self._label_start} {version} {uuid.uuid4().hex[:8]}"

    def prepare(self, version: int, *, oldest: int) -> None:  # noqa: B027
        """Do what needs no pause. No request that is under way began before the version `oldest`."""

    @abstractmethod
    def send(self, label: str) -> None:
        """Give the paused servers the policy's weights."""

    @abstractmethod
    def close(self) -> None: ...

    def request(self, work: Callable[[Vllm], T]) -> list[T]:
        """Do `work` with each replica, from rank 0. It raises `ServerLost` if that is the cause of a failure."""
        return start_request(self._world, lambda: on_each(self._replicas, lambda x: x.noticing_loss()(work)(x)))()


class _ThroughFolder(WeightSender):
    _merges = True  # whether the folder gets the whole model, and not only an adapter

    def __init__(
        self, policy: PolicyWeights, replicas: Sequence[Vllm], world: World, options: WeightSyncConfig, save: str | None
    ) -> None:
        super().__init__(policy, replicas, world)
        self._wait_seconds = 60 * options.server_wait_minutes
        # Runs may share --weight-sync-dir. One that resumes must find what it left there when it was killed.
        run = hashlib.sha256(bytes(Path(save).resolve())).hexdigest() if save else uuid.uuid4().hex
        root = Path(str(options.weight_sync_dir or save)).resolve() / f"server-weights-{run[:12]}"
        self._root = self._folder = world.broadcast(root)

    def prepare(self, version: int, *, oldest: int) -> None:
        self._world.on_main(f"Clearing {self._root}", lambda: self._clear(kept=self._in_use(oldest)))
        # A name is never used twice, so that no cache, of a file system or of the server, can hold older weights.
        self._folder = self._root / f"step-{version}-{self._world.broadcast(uuid.uuid4().hex[:8])}"
        self._policy.write(self._folder, for_vllm=self._merges)

    def close(self) -> None:
        if self._root.exists():
            shutil.rmtree(self._root)

    def _in_use(self, oldest: int) -> Collection[str]:
        """The folders that a server may still read."""
        return ()

    def _load(self, route: str, body: dict[str, Any]) -> None:
        """A server answers only once it has read the folder, which may take as long as its start did."""

        def load(vllm: Vllm) -> None:
            size = sum(file.stat().st_size for file in self._folder.iterdir())
            seconds = self._wait_seconds + size / SLOWEST_READ
            try:
                vllm.call(route, body, timeout=seconds)
            except RequestFailed as error:
                if error.timed_out:
                    raise UserError(
                        f"The server has not loaded {self._folder} in {seconds / 60:.3g} minutes. If it is only slow, "
                        "put --weight-sync-dir on faster storage, or raise --server-wait-minutes."
                    ) from None
                vllm.raise_if_lost(error)
                raise UserError(
                    f"The server could not load {self._folder}. It must serve the same model, and see that folder "
                    f"under the same path: see --weight-sync-dir. {error}"
                ) from None

        start_request(self._world, lambda: on_each(self._replicas, load))()

    def _clear(self, *, kept: Collection[str]) -> None:
        for path in self._root.glob("*"):
            if path.name not in kept:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


class DiskSender(_ThroughFolder):
    def send(self, label: str) -> None:
        self._load("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}})


class AdapterSender(_ThroughFolder):
    """An adapter and its folder stay while a request may use it, because a server may drop it and read it again."""

    _label_start, _merges = "megatron_mpo adapter", False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._loaded: dict[str, int] = {}  # each adapter's version, by its name
        self._version = self._oldest = 0

    def prepare(self, version: int, *, oldest: int) -> None:
        self._version, self._oldest = version, oldest
        super().prepare(version, oldest=oldest)

    def send(self, label: str) -> None:
        kept = {name: self._loaded[name] for name in self._in_use(self._oldest)}
        self.request(lambda vllm: _unload(vllm, self._loaded.keys() - kept))
        self._loaded = kept | {self._folder.name: self._version}
        self._load("load_lora_adapter", {"lora_name": self._folder.name, "lora_path": str(self._folder)})
        self.adapter_name = self._folder.name

    def close(self) -> None:
        for vllm in self._replicas:
            with contextlib.suppress(ServerLost), vllm.noticing_loss():  # a lost server has lost the adapters too
                _unload(vllm, self._loaded)
        super().close()

    def _in_use(self, oldest: int) -> Collection[str]:
        return [name for name, version in self._loaded.items() if version >= oldest]


def _unload(vllm: Vllm, names: Iterable[str]) -> None:
    for name in names:
        try:
            vllm.call("unload_lora_adapter", {"lora_name": name}, timeout=SHORT_TIMEOUT)
        except RequestFailed as error:
            if error.status != 404:  # which a server gives that has restarted
                raise


class NcclSender(WeightSender):
    """Rank 0 broadcasts to the workers of all the replicas at once, in a group that only vLLM's own code can form."""

    def __init__(self, policy: PolicyWeights, replicas: Sequence[Vllm], world: World, bucket_gb: float | None) -> None:
        super().__init__(policy, replicas, world)
        self._group: Any = None
        self._bucket_bytes = round(bucket_gb * 1e9) if bucket_gb else None
        if not world.on_main("Looking for vLLM", lambda: bool(importlib.util.find_spec("vllm"))):
            raise UserError(
                "--weight-sync-mode nccl needs the server's version of vllm installed here too. Install it, or use "
                "--weight-sync-mode disk."
            )

    def connect(self, labels: Sequence[str]) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self.close()
        for vllm, label in zip(self._replicas, labels, strict=True):
            try:
                if label.endswith(OPEN):  # vLLM would refuse to start another
                    _finish(vllm, label)
            except RequestFailed as error:
                raise UserError(
                    f"An update of the server was cut off and cannot be ended. Restart it. {error}"
                ) from None
        address, port = _rendezvous(self._replicas[0].server.url)
        workers = (vllm.call("/get_world_size", read=WorldSize.read).world_size for vllm in self._replicas)
        *offsets, size = itertools.accumulate(workers, initial=1)
        info = {"master_address": address, "master_port": port, "world_size": size}
        bodies = [{"init_info": info | {"rank_offset": offset, "packed": False}} for offset in offsets]
        self._group = self._with_servers("/init_weight_transfer_engine", bodies, lambda: trainer_init(info))

    def new_label(self, version: int) -> str:
        return super().new_label(version) + OPEN

    def send(self, label: str) -> None:
        self.request(lambda vllm: vllm.call("/start_weight_update", {}))
        for bucket in self._policy.buckets_for_vllm(self._bucket_bytes):
            start_request(self._world, functools.partial(self._send_bucket, bucket))()
            del bucket
        self.request(lambda vllm: _finish(vllm, label))

    def close(self) -> None:
        if self._group:
            self._group.destroy()  # this also ends a broadcast that waits for a dead server
            self._group = None

    def _send_bucket(self, bucket: dict[str, Tensor]) -> None:
        module, group = torch.get_device_module(self._world.device), self._group

        def broadcast() -> None:
            for tensor in bucket.values():
                group.broadcast(tensor, src=0, stream=module.current_stream())
            module.synchronize()

        info = {
            "names": list(bucket),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in bucket.values()],
            "shapes": [list(each.shape) for each in bucket.values()],
        }
        with contextlib.ExitStack() as watching:
            for vllm in self._replicas:
                watching.enter_context(vllm.noticing_loss())
            self._with_servers("/update_weights", [{"update_info": info}] * len(self._replicas), broadcast)

    def _with_servers(self, route: str, bodies: Sequence[dict[str, Any]], collective: Callable[[], T]) -> T:
        """The requests and our side of their collective block until all are done, or for ever if one fails."""
        device, first = self._world.device, self._replicas[0]

        def our_side() -> T:
            torch.get_device_module(device).set_device(device)  # each thread has its own
            try:
                return collective()
            except RuntimeError as error:
                raise UserError(f"NCCL failed between rank 0 and the server: {error}") from error

        calls = (functools.partial(vllm.call, route, body) for vllm, body in zip(self._replicas, bodies, strict=True))
        futures = [in_thread(our_side, "server"), *(in_thread(call, "server") for call in calls)]
        done, waiting = concurrent.futures.wait(futures, first.server.timeout, concurrent.futures.FIRST_EXCEPTION)
        if waiting:
            self.close()
        for future in done:
            future.result()
        if waiting:
            raise UserError(f"{first.url(route)} and its NCCL transfer did not finish within --timeout.")
        return futures[0].result()


def _finish(vllm: Vllm, label: str) -> None:
    vllm.call("/finish_weight_update", {"weight_version": label.removesuffix(OPEN)})


def _rendezvous(url: str) -> tuple[str, int]:
    """This machine's address on its route to the server, and a free port there. Nothing is sent."""
    parts = urllib.parse.urlsplit(url)
    with socket.socket(type=socket.SOCK_DGRAM) as route, socket.socket() as listener:
        route.connect((parts.hostname, parts.port or 80))
        listener.bind((route.getsockname()[0], 0))
        return listener.getsockname()
