"""Write a run's checkpoints, at once or in the background, and prune those that later ones replace."""

import dataclasses
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import SAFETENSORS
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.training import checkpointing, exporting, pruning
from megatron_mpo.training.checkpointing import Snapshot
from megatron_mpo.training.trainer import Trainer


class Saver:
    """Writes and prunes a run's checkpoints.

    Every rank must make the same calls. Leaving its `with` block waits for a save that is under way.

    `on_saved` gets the step and the path of each checkpoint that is complete, before any other is pruned for it.
    """

    def __init__(self, trainer: Trainer, on_saved: Callable[[int, Path], None] = lambda *_: None) -> None:
        self._trainer, self._on_saved, context = trainer, on_saved, trainer.context
        self._options, self._world, self._console = context.config.cfg.checkpoint, context.world, context.console
        self._latest = self._pending_step = trainer.step  # of the latest complete checkpoint; of one under way
        self._may_prune, self._saved_at = True, time.monotonic()
        self._background = self._world.for_a_thread(context.timeout) if self._options.async_save else None
        self._pool = ThreadPoolExecutor(1, "save")
        self._pending: Future[Path] | None = None
        self._buffers: list[Tensor] = []  # kept between saves, since new memory is slow to touch
        self._finite_step = self._given_up = 0
        self.seconds = 0.0  # that the latest checkpoint took to write

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if kind:  # the ranks may be out of step
            self._on_saved = lambda *_: None
        if kind and self._pending and not self._pending.done():
            print(f"Rank {self._world.rank} finishes a save, and then stops for {error!r}", file=sys.stderr, flush=True)
        try:
            self.wait()
        except (UserError, RuntimeError) as failure:
            if kind is None:
                raise
            self._console.say(f"The save that was under way has failed too: {failure}")
        finally:
            self._pool.shutdown()

    def save(self, *, is_timed: bool = False) -> None:
        """Save the current step, unless that is done or the run has no folder."""
        if not self._is_unsaved() or self._trainer.step == self._given_up:
            return
        self.wait()
        self._prune_if_safe()
        try:
            self._write(is_timed=is_timed)
        except UserError as error:
            if not self._trainer.context.is_save_temporary:
                raise
            # The user asked only for an export, and a disk may have room for that alone.
            self._given_up, self._saved_at = self._trainer.step, time.monotonic()
            self._console.say(f"Warning: step {self._trainer.step} is not saved, so no run can resume from it. {error}")

    def save_on_timer(self) -> None:
        """Save if --save-interval-in-mins have passed on the first rank's clock."""
        is_due = time.monotonic() - self._saved_at >= 60 * self._options.save_interval_in_mins
        if self._is_unsaved() and not self._pending and self._world.broadcast(is_due):
            self.save(is_timed=True)

    def save_after_failure(self, cause: str) -> None:
        """Save the current step, and wait for it. Its weights may be the cause, so nothing is pruned."""
        if self._pending or self._is_unsaved():
            self._console.say(f"The run saves step {self._trainer.step}, and then stops for this: {cause}")
        self.wait()
        if self._is_unsaved():
            self._write(after_failure=True)
        self.wait()

    def _is_unsaved(self) -> bool:
        return bool(self._options.save) and self._trainer.step != (
            self._pending_step if self._pending else self._latest
        )

    def _write(self, *, is_timed: bool = False, after_failure: bool = False) -> None:
        self._pending_step, began = self._trainer.step, time.monotonic()
        self._world.watchdog.note(f"the save of step {self._trainer.step}")
        snapshot = checkpointing.snapshot(self._trainer, is_timed=is_timed, after_failure=after_failure)
        if is_begun := self._options.save_safetensors:
            self._begin_with_safetensors(locate.checkpoint_path(snapshot.run, self._trainer.step).resolve())

        def write(snapshot: Snapshot, world: World) -> Path:
            checkpoint = snapshot.write(world, is_begun=is_begun)
            self._saved_at = time.monotonic()
            self.seconds = self._saved_at - began
            return checkpoint

        if self._background:
            self._pending = self._pool.submit(write, self._on_host(snapshot), self._background)
        else:
            self._report(write(snapshot, self._world))

    def _report(self, checkpoint: Path) -> None:
        self._latest, self._may_prune = self._pending_step, True
        self._console.say(f"Saved {checkpoint}")
        self._on_saved(self._latest, checkpoint)

    def _begin_with_safetensors(self, checkpoint: Path) -> None:
        """Export into the checkpoint's staging folder, so that the two appear together or not at all."""
        with self._world.sync_errors(f"Writing {checkpoint}"):
            if self._world.is_main:
                folders.begin(checkpoint)
        try:
            exporting.export_safetensors(self._trainer, folders.staging_path(checkpoint) / SAFETENSORS)
        except UserError:
            if self._world.is_main:
                folders.abandon(checkpoint)
            raise

    def wait(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._report(pending.result())

    def after_step(self, *, is_finite: bool) -> None:
        """Report a background save that has ended, and prune once the latest checkpoint has led to a finite loss."""
        if is_finite:
            self._finite_step = self._trainer.step
        if self._pending and any(self._world.all_gather(self._pending.done())):
            self.wait()
        self._prune_if_safe()

    def has_any_to_prune(self) -> bool:
        run, keep = self._options.save, self._options.most_recent_k
        found = run and self._world.is_main and pruning.replaced_checkpoints(Path(run), keep=keep)
        return self._world.broadcast(bool(found))

    def prune(self) -> None:
        """Remove the checkpoints that later ones replace. No save may be under way."""
        self._may_prune, run = False, self._options.save
        with self._world.sync_errors(f"Removing old checkpoints from {run}"):
            if run and self._world.is_main:
                pruning.prune(Path(run), keep=self._options.most_recent_k)

    def _prune_if_safe(self) -> None:
        if self._options.save and self._may_prune and not self._pending and self._finite_step > self._latest:
            self.prune()

    def _on_host(self, snapshot: Snapshot) -> Snapshot:
        """A copy that later steps leave alone."""
        self._buffers = self._buffers or [torch.empty(c.data.shape, dtype=c.data.dtype) for c in snapshot.chunks]
        pairs = zip(snapshot.chunks, self._buffers, strict=True)
        chunks = [dataclasses.replace(chunk, data=buffer.copy_(chunk.data)) for chunk, buffer in pairs]
        return dataclasses.replace(snapshot, chunks=chunks)
