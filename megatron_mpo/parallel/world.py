"""Initialise torch.distributed, and share objects and errors among all ranks."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_mpo.compat.platform import Platform
from megatron_mpo.errors import RankError, UserError
from megatron_mpo.files import locked
from megatron_mpo.parallel import rendezvous
from megatron_mpo.parallel.layout import world_size
from megatron_mpo.parallel.watchdog import Watchdog

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """All the ranks of the job. Its collectives use gloo, so they never wait for a GPU."""

    group: dist.ProcessGroup
    device: torch.device
    watchdog: Watchdog

    @property
    def rank(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return self.group.size()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """All-gather a picklable value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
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

    def interleave(self, own: list[T]) -> list[T]:
        """Put together a list of which each rank holds the entries `[rank::size]`."""
        by_rank = self.all_gather(own)
        return [by_rank[number % self.size][number // self.size] for number in range(sum(map(len, by_rank)))]

    def for_a_thread(self, timeout: timedelta) -> "World":
        """The same ranks in a group of their own, since two threads' collectives must not mix. All ranks call it."""
        return World(_gloo_group(timeout), self.device, Watchdog(self.rank, timeout))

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

    @contextlib.contextmanager
    def locking(self, folder: str | Path | None) -> Iterator[None]:
        """Create and lock a folder that the job fills in place, if it has one. If it is taken, all ranks raise."""
        with contextlib.ExitStack() as stack:
            with self.sync_errors(f"Writing to {folder}"):
                if folder and self.is_main:
                    stack.enter_context(locked(Path(folder), in_place=True))
            yield


@contextlib.contextmanager
def join_world(platform: Platform, timeout: timedelta = timedelta(minutes=30)) -> Iterator[World]:
    """Join torchrun's ranks, or run as a single rank. An existing process group is used, and is not destroyed."""
    backend, device = platform.backend, platform.device
    if platform.is_gpu:
        torch.cuda.set_device(device)
    watchdog = Watchdog(dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0")), timeout)
    with watchdog.watching() if world_size() > 1 else contextlib.nullcontext(), _default_group(backend, timeout):
        group = _gloo_group(timeout)
        yield World(group, device, watchdog)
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
        # Shutting NCCL down waits for the other ranks, which may be waiting for this one in a collective.
        if dist.get_world_size() > 1 and backend != "gloo":
            should_destroy = False
        raise
    finally:
        if should_destroy:
            dist.destroy_process_group()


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
