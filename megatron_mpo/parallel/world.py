"""Initialise torch.distributed, and share objects and errors among all ranks."""

import contextlib
import functools
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_mpo.compat.platform import Platform
from megatron_mpo.console import Console
from megatron_mpo.errors import RankError, UserError, between_steps
from megatron_mpo.files import locked
from megatron_mpo.parallel import rendezvous
from megatron_mpo.parallel.signals import Interrupted, Signals
from megatron_mpo.parallel.watchdog import Watchdog

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """All the ranks of the job. Its collectives use gloo, so they never wait for a GPU."""

    group: dist.ProcessGroup
    device: torch.device
    watchdog: Watchdog
    timeout: timedelta  # how long the ranks wait for each other
    signals: Signals = field(default_factory=Signals)

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @functools.cached_property
    def console(self) -> Console:
        """Only the first rank's shows anything."""
        return Console(shown=self.is_main)

    def all_gather(self, value: T) -> list[T]:
        """All-gather a picklable value, in rank order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        self.watchdog.note()
        return values

    def broadcast(self, value: T) -> T:
        """Give every rank the first rank's picklable value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
            self.watchdog.note()
        return values[0]

    def exchange(self, outgoing: Sequence[T]) -> list[T]:
        """Send each rank its own picklable value, and return those that were sent to this one, in rank order.

        An object that goes to several ranks is pickled once.
        """
        others = [rank for rank in range(self.size) if rank != self.rank]
        if not others:
            return list(outgoing)
        distinct = {id(outgoing[rank]): outgoing[rank] for rank in others}
        pickled = {key: torch.frombuffer(bytearray(pickle.dumps(x)), dtype=torch.uint8) for key, x in distinct.items()}
        sizes = torch.tensor([len(pickled.get(id(each), ())) for each in outgoing])
        dist.all_to_all_single(arriving := torch.empty_like(sizes), sizes, group=self.group)
        received = {rank: torch.empty(int(arriving[rank]), dtype=torch.uint8) for rank in others}
        works = [dist.irecv(received[rank], group=self.group, group_src=rank) for rank in others]
        works += [dist.isend(pickled[id(outgoing[rank])], group=self.group, group_dst=rank) for rank in others]
        for work in filter(None, works):
            work.wait()
        self.watchdog.note()
        return [pickle.loads(received[n].numpy().data) if n in received else x for n, x in enumerate(outgoing)]

    def interleave(self, own: list[T]) -> list[T]:
        """Put together a list of which each rank holds the entries `[rank::size]`."""
        by_rank = self.all_gather(own)
        return [by_rank[number % self.size][number // self.size] for number in range(sum(map(len, by_rank)))]

    def do_all_reach(self, point: str, *, seconds: float) -> bool:
        """Whether every rank makes this call in time. It is no collective, so the other ranks may be inside one."""
        deadline = time.monotonic() + seconds
        try:
            store = self.group.get_group_store()
            count = store.add(point, 1)
            while count < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
                count = store.add(point, 0)
        except dist.DistError:  # the store has gone with its rank
            return False
        return count == self.size

    def for_a_thread(self, timeout: timedelta) -> "World":
        """The same ranks in a group of their own, since two threads' collectives must not mix. All ranks call it."""
        return World(_gloo_group(timeout), self.device, Watchdog(self.rank, timeout), timeout)

    @contextlib.contextmanager
    def sync_errors(self, action: str) -> Iterator[None]:
        """Run a block that may fail on only some ranks, then synchronize. If any fails, all raise the same `UserError`.

        `action` names the work in the message for an `OSError`, as in "Writing X failed".
        """
        failure: Exception | None = None
        message = None
        try:
            yield
        except UserError as error:
            failure, message = error, str(error)
        except OSError as error:
            failure, message = error, f"{action} failed: {error}"
        if first := next(filter(None, self.all_gather(message)), None):
            raise UserError(first) from failure

    def on_main(self, action: str, work: Callable[[], T]) -> T:
        """Run `work` on the first rank, and give every rank its result, or its error as `sync_errors` does."""
        result: Any = None
        with self.sync_errors(action):
            if self.is_main:
                result = work()
        return self.broadcast(result)

    @contextlib.contextmanager
    def interruptible(self, action: str) -> Iterator[None]:
        """Run a block that has no collective and changes no weight, such as sampling or a reward, then synchronize.

        A signal cuts it short, even where it hangs. If it fails in any way on any rank, all raise `StopBetweenSteps`.
        """
        with between_steps(), self.sync_errors(action):
            try:
                with self.signals.interrupting():
                    yield
            except Interrupted:
                raise UserError(f"{action} was cut short by {self.signals.received}.") from None
            except (UserError, OSError):
                raise
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                raise UserError(f"{action} failed on rank {self.rank}: {error!r}") from error

    @contextlib.contextmanager
    def locking(self, folder: str | Path | None, *, in_place: bool = True) -> Iterator[None]:
        """Lock an output folder as `files.locked` does, if the job has one. If it is taken, all ranks raise."""
        with contextlib.ExitStack() as stack:
            with self.sync_errors(f"Writing to {folder}"):
                if folder and self.is_main:
                    stack.enter_context(locked(Path(folder), in_place=in_place))
            yield


@contextlib.contextmanager
def join_world(platform: Platform, timeout: timedelta = timedelta(minutes=30)) -> Iterator[World]:
    """Join torchrun's ranks, or run as a single rank. An existing process group is used, and is not destroyed."""
    backend, device = platform.backend, platform.device
    if platform.is_gpu:
        torch.cuda.set_device(device)
    watchdog = Watchdog(dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0")), timeout)
    with watchdog.watching(), _default_group(backend, timeout):
        group = _gloo_group(timeout)
        yield World(group, device, watchdog, timeout)
        dist.barrier(group)


@contextlib.contextmanager
def _default_group(backend: str, timeout: timedelta) -> Iterator[None]:
    should_destroy = not dist.is_initialized()
    if should_destroy and "RANK" in os.environ:
        rendezvous.init_process_group(backend, timeout)
    elif should_destroy:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        yield
    except BaseException:
        should_destroy = should_destroy and can_shut_down_alone()
        raise
    finally:
        if should_destroy:
            dist.destroy_process_group()


def can_shut_down_alone() -> bool:
    """Whether a rank that has failed may destroy its process groups.

    Shutting NCCL down waits for the other ranks, which may be waiting for this one in a collective.
    """
    return dist.get_world_size() == 1 or dist.get_backend() == "gloo"


def _gloo_group(timeout: timedelta) -> dist.ProcessGroup:
    try:
        group = dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise RankError(
            f"The ranks cannot connect over gloo, which carries their agreement on each step even on GPUs: {error}. "
            "Set GLOO_SOCKET_IFNAME to a network interface by which all the nodes reach each other."
        ) from error
    assert isinstance(group, dist.ProcessGroup)
    return group
