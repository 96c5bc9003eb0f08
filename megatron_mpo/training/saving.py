"""Write a run's checkpoints, at once or in the background, and prune the old ones."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import SAFETENSORS
from megatron_mpo.errors import UserError
from megatron_mpo.training import checkpointing, exporting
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
        self._latest, self._may_prune = trainer.step, True
        self._background = self._world.for_a_thread(context.timeout) if self._options.async_save else None
        self._pool = ThreadPoolExecutor(1, "save")
        self._pending: Future[Path] | None = None
        self._buffers: list[Tensor] = []  # kept between saves, since new memory is slow to touch
        self._finite_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:  # the ranks may be out of step
            self._on_saved = lambda *_: None
        try:
            self.wait()
        except (UserError, RuntimeError) as error:
            if kind is None:
                raise
            self._console.say(f"The save that was under way has failed too: {error}")
        finally:
            self._pool.shutdown()

    def save(self) -> None:
        """Save the current step, unless that is done or there is no --save."""
        if not self._options.save or self._latest == self._trainer.step:
            return
        self._world.watchdog.note(f"the save of step {self._trainer.step}")
        self.wait()
        self._prune_if_safe()
        snapshot = checkpointing.snapshot(self._trainer)
        self._latest, self._may_prune = self._trainer.step, True
        if is_begun := self._options.save_safetensors:
            self._begin_with_safetensors(locate.checkpoint_path(snapshot.run, self._trainer.step).resolve())
        if self._background:
            self._pending = self._pool.submit(self._on_host(snapshot).write, self._background, is_begun=is_begun)
        else:
            self._report(snapshot.write(self._world, is_begun=is_begun))

    def _report(self, checkpoint: Path) -> None:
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

    def prune(self) -> None:
        """Keep --most-recent-k checkpoints, and the best. No save may be under way."""
        self._may_prune = False
        with self._world.sync_errors(f"Removing old checkpoints from {self._options.save}"):
            if self._world.is_main and self._options.most_recent_k:
                locate.prune(Path(str(self._options.save)), keep=self._options.most_recent_k)

    def _prune_if_safe(self) -> None:
        if self._options.most_recent_k and self._may_prune and not self._pending and self._finite_step > self._latest:
            self.prune()

    def _on_host(self, snapshot: Snapshot) -> Snapshot:
        """A copy that later steps leave alone."""
        self._buffers = self._buffers or [torch.empty(c.data.shape, dtype=c.data.dtype) for c in snapshot.chunks]
        pairs = zip(snapshot.chunks, self._buffers, strict=True)
        chunks = [dataclasses.replace(chunk, data=buffer.copy_(chunk.data)) for chunk, buffer in pairs]
        return dataclasses.replace(snapshot, chunks=chunks)
