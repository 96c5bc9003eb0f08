"""Write a run's checkpoints, at once or in the background, and prune those that later ones replace."""

import copy
import dataclasses
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import SAFETENSORS, DistributedStore, write_checkpoint
from megatron_mpo.checkpoint.stateful import Stateful
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.data.batch_source import BatchSource, OnSkip, Work
from megatron_mpo.engine import Engine
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.training import resume
from megatron_mpo.training.guards import describe_non_finite
from megatron_mpo.training.run_folder import TIMED, remove_replaced, replaced_checkpoints
from megatron_mpo.training.run_record import Note
from megatron_mpo.training.state import Hook, RunState


@dataclass(frozen=True)
class Snapshot:
    """All that a checkpoint holds. Its chunks are the live tensors, unless they have been copied."""

    run: Path
    chunks: list[Chunk]
    tensors: dict[str, TensorInfo]
    source: WeightStore
    metadata: dict[str, Any]
    files: dict[str, bytes]

    def write(self, world: World, *, is_begun: bool = False) -> Path:
        """Returns the checkpoint's path. Every rank must call it. `is_begun` is as for `write_checkpoint`."""
        target = locate.checkpoint_path(self.run, self.metadata["step"])
        write_checkpoint(
            target,
            self.chunks,
            world,
            tensors=self.tensors,
            source=self.source,
            metadata=self.metadata,
            extra_files=self.files,
            is_begun=is_begun,
        )
        step = self.metadata["step"]
        world.on_main(
            f"Recording the latest checkpoint in {self.run}", lambda: locate.record_checkpoint(self.run, step)
        )
        return target


class Saver(Hook):
    """Saves at --save-interval, on the timer and on stopping. Leaving its `with` block waits for a save under way."""

    def __init__(
        self,
        state: RunState,
        options: CheckpointConfig,
        engine: Engine,
        note: Note,
        world: World,
        *,
        is_temporary: bool = False,
    ) -> None:
        """A folder that `is_temporary` is kept only until the exports are whole."""
        self._state, self._options, self._engine, self._note, self._world = state, options, engine, note, world
        self._is_temporary, self._say = is_temporary, world.console.say
        self.parts: Sequence[Stateful] = [engine]  # whose state a checkpoint holds
        self.on_saved: list[Callable[[int, Path], None]] = []  # each gets a complete checkpoint, before any is pruned
        self.checkpoint: Path | None = None  # the latest
        self._latest = self._pending_step = state.step  # of the latest complete checkpoint; of one under way
        self._may_prune, self._saved_at = True, time.monotonic()
        self._background = world.for_a_thread(world.timeout) if options.async_save else None
        self._pool = ThreadPoolExecutor(1, "save")
        self._pending: Future[Path] | None = None
        self._buffers: list[Tensor] = []  # kept between saves, since new memory is slow to touch
        self._finite_step = self._given_up = 0
        self._seconds = 0.0  # that the latest checkpoint took to write
        # torchrun kills its workers this long after it has passed a signal on.
        is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        self._grace = float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")) if is_torchrun else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if kind:  # the ranks may be out of step
            self.on_saved = []
        if kind and self._pending and not self._pending.done():
            print(f"Rank {self._world.rank} finishes a save, and then stops for {error!r}", file=sys.stderr, flush=True)
        try:
            self.wait()
        except (UserError, RuntimeError) as failure:
            if kind is None:
                raise
            self._say(f"The save that was under way has failed too: {failure}")
        finally:
            self._pool.shutdown()

    def restore(self, checkpoint: DistributedStore) -> None:
        self.checkpoint = checkpoint.path

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        """Report a background save that has ended, prune after a finite loss, and save if that is due."""
        if "grad_norm" in metrics:
            self._finite_step = work.step
        if self._pending and any(self._world.all_gather(self._pending.done())):
            self.wait()
        self._prune_if_safe()
        if self._state.is_ending:
            return
        if self._state.is_due(self._options.save_interval):
            self.save()
        is_late = time.monotonic() - self._saved_at >= 60 * self._options.save_interval_in_mins
        if self._is_unsaved() and not self._pending and self._world.broadcast(is_late):
            self.save(is_timed=True)
        self._warn_if_slow_to_stop(metrics["step_seconds"])

    def save_on_stop(self) -> None:
        """Save the last finished step, and wait for it. After an error it prunes nothing, as it may be the cause."""
        stop, step = self._state.stop, self._state.step
        if not (stop and stop.error):
            self.save()
            self.wait()
        elif stop.saves:
            if self._pending or self._is_unsaved():
                self._say(f"The run saves step {step}, and then stops for this: {stop.reason}")
            try:
                self.wait()
                if self._is_unsaved():
                    self._write(after_failure=True)
                self.wait()
            except (UserError, RuntimeError) as failure:
                self._say(f"Step {step} could not be saved: {failure}")
                self._state.stop = dataclasses.replace(stop, saves=False)

    def save(self, *, is_timed: bool = False) -> None:
        """Save the current step, unless that is done or the run has no folder."""
        step = self._state.step
        if not self._is_unsaved() or step == self._given_up:
            return
        self.wait()
        self._prune_if_safe()
        try:
            self._write(is_timed=is_timed)
        except UserError as error:
            if not self._is_temporary:
                raise
            # The user asked only for an export, and a disk may have room for that alone.
            self._given_up, self._saved_at = step, time.monotonic()
            self._say(f"Warning: step {step} is not saved, so no run can resume from it. {error}")

    def wait(self) -> None:
        if pending := self._pending:
            self._pending = None
            self._report(pending.result())

    def may_prune(self) -> bool:
        """Whether the latest checkpoint may replace any other."""
        run, keep = self._options.save, self._options.most_recent_k
        return bool(
            run and (keep or self._world.on_main(f"Reading {run}", lambda: replaced_checkpoints(Path(run), keep=keep)))
        )

    def prune(self) -> None:
        """Remove the checkpoints that later ones replace. No save may be under way."""
        self._may_prune, run, keep = False, Path(str(self._options.save)), self._options.most_recent_k
        self._world.on_main(f"Removing old checkpoints from {run}", lambda: remove_replaced(run, keep=keep))

    def _prune_if_safe(self) -> None:
        if self._options.save and self._may_prune and not self._pending and self._finite_step > self._latest:
            self.prune()

    def _is_unsaved(self) -> bool:
        saved = self._pending_step if self._pending else self._latest
        return bool(self._options.save) and self._state.step != saved

    def _write(self, *, is_timed: bool = False, after_failure: bool = False) -> None:
        self._pending_step, began = self._state.step, time.monotonic()
        self._world.watchdog.note(f"the save of step {self._state.step}")
        snapshot = self._snapshot({TIMED: is_timed, "after_failure": after_failure})
        if is_begun := self._options.save_safetensors:
            self._begin_with_safetensors(locate.checkpoint_path(snapshot.run, self._state.step).resolve())

        def write(snapshot: Snapshot, world: World) -> Path:
            checkpoint = snapshot.write(world, is_begun=is_begun)
            self._saved_at = time.monotonic()
            self._seconds = self._saved_at - began
            return checkpoint

        if self._background:
            self._pending = self._pool.submit(write, self._on_host(snapshot), self._background)
        else:
            self._report(write(snapshot, self._world))

    def _snapshot(self, metadata: dict[str, Any]) -> Snapshot:
        state, weights, files = self._state, self._engine.weights, dict[str, bytes]()
        # With the data's fingerprint and the config, the step fixes the schedule and the next batch.
        metadata |= {"step": state.step, "steps": state.steps, "note": self._note(state.step)}
        metadata[resume.HAS_OPTIMIZER] = self._options.save_optim
        for part in self.parts:
            own = copy.deepcopy(part.state_dict())
            assert own.keys().isdisjoint(metadata), f"{type(part).__name__} saves under a key that another part has"
            metadata |= own
            files |= part.rank_files() | (part.files() if self._world.is_main else {})
        chunks, tensors = weights.for_checkpoint(with_optimizer=self._options.save_optim)
        return Snapshot(Path(str(self._options.save)), chunks, tensors, weights.stored.initial.store, metadata, files)

    def _report(self, checkpoint: Path) -> None:
        self.checkpoint, self._latest, self._may_prune = checkpoint, self._pending_step, True
        self._say(f"Saved {checkpoint}")
        for listener in self.on_saved:
            listener(self._latest, checkpoint)

    def _begin_with_safetensors(self, checkpoint: Path) -> None:
        """Export into the checkpoint's staging folder, so that the two appear together or not at all."""
        self._world.on_main(f"Writing {checkpoint}", lambda: folders.begin(checkpoint))
        try:
            self._engine.weights.write(
                folders.staging_path(checkpoint) / SAFETENSORS, note=self._note(self._state.step)
            )
        except UserError:
            if self._world.is_main:
                folders.abandon(checkpoint)
            raise

    def _on_host(self, snapshot: Snapshot) -> Snapshot:
        """A copy that later steps leave alone."""
        self._buffers = self._buffers or [torch.empty(c.data.shape, dtype=c.data.dtype) for c in snapshot.chunks]
        pairs = zip(snapshot.chunks, self._buffers, strict=True)
        chunks = [dataclasses.replace(chunk, data=buffer.copy_(chunk.data)) for chunk, buffer in pairs]
        return dataclasses.replace(snapshot, chunks=chunks)

    def _warn_if_slow_to_stop(self, step_seconds: float) -> None:
        if self._grace and self._seconds and (seconds := step_seconds + self._seconds) > self._grace:
            self._say(
                f"Warning: a step and a save take {seconds:.0f} seconds, and torchrun may kill its workers "
                f"{self._grace:g} seconds after a signal. The run would then resume from the checkpoint before. "
                "Raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or stop in time with --exit-duration-in-mins."
            )
            self._grace = None


@dataclass(frozen=True)
class LastPrune(Hook):
    """Prunes after the last step. No later step will show that its checkpoint is sound, so a forward pass does."""

    state: RunState
    saver: Saver
    engine: Engine
    source: BatchSource
    on_skip: OnSkip

    def after_steps(self, last: Work | None) -> None:
        self.saver.wait()
        if self.state.is_urgent or not (last or self.state.step == self.state.steps) or not self.saver.may_prune():
            return
        # With no step to take, an earlier attempt may have failed this check.
        (batch,) = (
            [last.batch] if last else self.engine.load([self.source.examples_of_last(self.state.step)], self.on_skip)
        )
        losses = [each.sums["loss"] for each in self.engine.forward(batch)]
        if faulty := [
            each.origin for each, loss in zip(batch.examples, losses, strict=True) if not math.isfinite(loss)
        ]:
            fault = describe_non_finite(sum(losses), faulty)
            raise UserError(f"After step {self.state.step} {fault}. No older checkpoint has been removed. Lower --lr.")
        if losses:
            self.saver.prune()
