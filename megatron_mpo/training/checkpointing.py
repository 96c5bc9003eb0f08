"""Save a trainer's state, and restore it on any layout."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.distributed import STATE, DistributedStore, write_checkpoint
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.config import Config
from megatron_mpo.config.option_groups import MEDIA_OPTIONS
from megatron_mpo.config.overrides import override
from megatron_mpo.config.schema import SchedulerConfig
from megatron_mpo.parallel.world import World
from megatron_mpo.training import pruning, resume, run_record, selection, serving, unrounded
from megatron_mpo.training.context import run_length
from megatron_mpo.training.logging.metrics import CONFIG
from megatron_mpo.training.optimizer import MOMENTS, learning_rate
from megatron_mpo.training.trainer import Trainer

_SCHEDULE = {"lr", "min_lr", "train_iters", "epochs", "num_iterations", *SchedulerConfig.model_fields}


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
        with world.sync_errors(f"Recording the latest checkpoint in {self.run}"):
            if world.is_main:
                locate.record_checkpoint(self.run, self.metadata["step"])
        return target


def snapshot(trainer: Trainer, *, is_timed: bool, after_failure: bool) -> Snapshot:
    config, weights, world = trainer.context.config, trainer.context.weights, trainer.context.world
    assert config.cfg.checkpoint.save is not None
    tensors = unrounded.saved_tensors(trainer.context)
    for name, info in weights.initial.table.tensors.items():
        tensors |= {f"{STATE}{kind}/{name}": TensorInfo(info.shape, torch.float32) for kind in (*MOMENTS, "master")}
    random = [Chunk(name, (0,), state) for name, state in _random_state(world).items()]
    tensors |= {chunk.name: TensorInfo(tuple(chunk.data.shape), torch.uint8) for chunk in random}
    metadata = {
        "step": trainer.step,  # with the data's fingerprint and the config, it fixes the schedule and the next batch
        "steps": trainer.context.steps,
        "after_failure": after_failure,
        "updates": trainer.optimizer.updates,
        "guard": trainer.guard.state_dict(),
        "diagnostics": trainer.diagnostics.state_dict(),
        resume.HELD_OUT: trainer.context.data.valid.fingerprint,
        "objective": trainer.objective.state_dict(),
        **trainer.source.state_dict(),
        resume.WHOLE_GROUPS: resume.keeps_groups_whole(weights.resume_from),
        resume.HAS_OPTIMIZER: config.cfg.checkpoint.save_optim,
        "frozen": {name: store.fingerprint for name, store in weights.read_only.items()},
        resume.USER_CODE: trainer.context.user_code,
        pruning.TIMED: is_timed,
        "ranks": world.size,
        "note": note(trainer),
        **({"edited_files": dict(weights.pretrained.store.edited_files)} if weights.adapter else {}),
    }
    chunks = list(unrounded.weight_chunks(trainer))
    if config.cfg.checkpoint.save_optim:
        chunks += [*optimizer_chunks(trainer, copies=False), *random]
    files = {}
    if world.is_main:
        files = {CONFIG: config.yaml.encode(), selection.FILE: trainer.context.start.content} | trainer.source.files()
    run = Path(config.cfg.checkpoint.save)
    return Snapshot(run, chunks, tensors, weights.initial.store, copy.deepcopy(metadata), files)


def restore(trainer: Trainer, checkpoint: DistributedStore) -> None:
    """Restore all of the trainer's state but the weights, which were loaded when it was built."""
    manifest, world = checkpoint.manifest, trainer.context.world
    checkpoint.fill(optimizer_chunks(trainer, copies=True))
    trainer.optimizer.set_updates(manifest["updates"])
    trainer.objective.load_state_dict(manifest["objective"])
    trainer.guard.load_state_dict(manifest.get("guard", {}))
    trainer.diagnostics.load_state_dict(manifest.get("diagnostics", {}))
    trainer.step = manifest["step"]
    if manifest["ranks"] != world.size:
        return  # the RNGs stay as seeded. No result depends on them: the data and dropout have their own
    for name, state in _random_state(world).items():
        if checkpoint.tensor_info(name) == TensorInfo(tuple(state.shape), state.dtype):
            checkpoint.fill([Chunk(name, (0,), state)])
            (torch.cuda if name.endswith("cuda") else torch).set_rng_state(state)


def rewind_weights(trainer: Trainer, path: Path) -> None:
    """Put the weights of one of the run's checkpoints back, to export them. The trainer cannot train on from there."""
    checkpoint, world = DistributedStore(path), trainer.context.world
    world.watchdog.note(f"the loading of {path}")
    checkpoint.verify(world)
    trainer.optimizer.gather_weights()  # or a gather that is under way would write over them
    with world.sync_errors(f"Reading {path}"):
        trainer.policy.load(checkpoint)
        unrounded.load_master_weights(trainer, checkpoint)
    trainer.objective.load_state_dict(checkpoint.manifest["objective"])
    trainer.step = checkpoint.manifest["step"]


def change_of_rate(trainer: Trainer, checkpoint: DistributedStore) -> str | None:
    """Describe what new options do to the learning rate, if they change that of the next step."""
    context, saved, step = trainer.context, Config(), trainer.step
    override(saved, {name: value for name, value in resume.saved_options(checkpoint).items() if name in _SCHEDULE})
    steps = run_length(saved, context.batch_source)
    before, planned = (learning_rate(saved, steps=steps, step=each) for each in (step, step + 1))
    now = learning_rate(context.config.cfg, steps=context.steps, step=step + 1)
    if step >= context.steps or (step < steps and math.isclose(now, planned)):
        return None
    return f"the schedule has changed. The learning rate was {before:.3g} at step {step}, and is {now:.3g} at the next"


def optimizer_chunks(trainer: Trainer, *, copies: bool) -> Iterator[Chunk]:
    """This rank's optimizer state, as checkpoint chunks.

    `copies` says whether to include the parameters that are marked as a copy of another rank's, as tied weights are.
    """
    shards = {shard.parameter: shard for shard in trainer.policy.shards.values()}
    for parameter, start, tensors in trainer.optimizer.state():
        if copies or not getattr(parameter, "shared", False):
            for kind, flat in tensors.items():
                for chunk in shards[parameter].flat_chunks(flat, start):
                    yield chunk.renamed(f"{STATE}{kind}/{chunk.name}")


def _random_state(world: World) -> dict[str, torch.Tensor]:
    states = {"cpu": torch.get_rng_state()} | (
        {"cuda": torch.cuda.get_rng_state()} if world.device.type == "cuda" else {}
    )
    return {f"{STATE}random/{world.rank}/{device}": state for device, state in states.items()}


def note(trainer: Trainer) -> dict[str, Any]:
    """The training details that someone who serves the model should know. They include no paths."""
    note = {"trained_with": "megatron_mpo", "steps": trainer.step, "loss": str(trainer.objective)}
    if (weights := trainer.context.weights).adapter or trainer.context.config.draft:
        note[locate.BASE_FINGERPRINT] = weights.pretrained.store.fingerprint
    if weights.pretrained.table.carried and not trainer.context.config.draft:
        note["untrained_tensors"] = [f"{prefix}*" for prefix in trainer.context.config.spec.arch.unused_prefixes]
    note |= run_record.for_evaluation(trainer.context, trainer.objective)
    options = {*MEDIA_OPTIONS, *serving.REQUEST_OPTIONS}
    return note | trainer.context.config.cfg.dataset.model_dump(include=options, exclude_none=True)
