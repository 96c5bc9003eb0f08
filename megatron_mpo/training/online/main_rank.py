"""Work that rank 0 does in a thread, for as long as it takes, and whose result every rank gets."""

import concurrent.futures
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_mpo.errors import UserError
from megatron_mpo.generation.vllm import ServerLost
from megatron_mpo.parallel.threads import in_thread
from megatron_mpo.training.trainer import Trainer

T = TypeVar("T")
REPORT_SECONDS = 5.0


def start_on_main(trainer: Trainer, work: Callable[[], T]) -> Callable[[], T]:
    """Start `work` on rank 0. The result is a collective, which returns its value or raises its `UserError`.

    Rank 0 reports every few seconds, so that neither the collective nor the watchdog takes a long wait for a hang.
    After a signal it gives the work up, so that the run has time to save.
    """
    world, seconds = trainer.context.world, min(REPORT_SECONDS, trainer.context.timeout.total_seconds() / 10)
    future = in_thread(work, "server") if world.is_main else None

    def result() -> T:
        report: list[Any] = [None]
        while report[0] is None:
            if future and concurrent.futures.wait([future], seconds).done:
                report = [_outcome(future)]
            elif future and world.signals.arrived.is_set():
                report = [(None, UserError("Stopped by a signal, while waiting for the server."))]
            if world.size > 1:
                dist.broadcast_object_list(report, src=0, group=world.group)
            world.watchdog.note()
        value, error = report[0]
        if error:
            raise error
        return value

    return result


def on_main(trainer: Trainer, work: Callable[[], T]) -> T:
    return start_on_main(trainer, work)()


def _outcome(future: "Future[T]") -> tuple[T | None, UserError | None]:
    try:
        return future.result(), None
    except ServerLost as error:
        return None, error
    except (UserError, OSError) as error:
        return None, UserError(str(error))
    except Exception as error:  # the other ranks must hear of it too, or the run could not save
        traceback.print_exc()
        return None, UserError(f"Rank 0's work with the server failed: {error!r}")
