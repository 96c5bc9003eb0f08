"""Write a run's exports after its last step, or check those that an earlier attempt finished."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron_mpo.checkpoint.export import Export, Gatherer, export_on_ranks, is_export, other_weights
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, read_json
from megatron_mpo.checkpoint.peft import export_for_peft, holds_adapter
from megatron_mpo.models.lora.applying import ADAPTER_FOLDER, AdapterMerger, describe_rounding
from megatron_mpo.models.opening import under_native_keys
from megatron_mpo.models.weights import VllmForm
from megatron_mpo.training import checkpointing, serving, unrounded
from megatron_mpo.training.preflight import EXPORTS
from megatron_mpo.training.trainer import Trainer


def export_results(trainer: Trainer) -> Iterator[str]:
    """Write each export that is asked for, and yield the lines to print for it."""
    context, world = trainer.context, trainer.context.world
    for name in EXPORTS:
        if not (given := getattr(context.config.cfg.checkpoint, name)):
            continue
        path = Path(given)
        world.watchdog.note(f"the export to {path}")
        exists = world.broadcast(is_export(path))
        if name == "export_adapter" and context.weights.adapter:
            _export_adapter(trainer, path, exists=exists)
            remarks = [serving.adapter_advice(context.weights.adapter)]
        else:
            remarks = _export_model(trainer, path, native=name == "export_megatron", exists=exists)
        yield f"{path} already holds this run's export" if exists else f"Exported {path}"
        yield from remarks


def export_safetensors(trainer: Trainer, target: Path) -> None:
    """Write what trains as it is now, in Hugging Face's format or PEFT's."""
    if trainer.context.weights.adapter:
        _export_adapter(trainer, target, exists=False)
    else:
        _WholeModel(trainer).write(target)


def export_for_vllm(trainer: Trainer, target: Path) -> None:
    """Write the whole model's tensors as they are now, with any adapter merged, for a running vLLM to load."""
    _WholeModel(trainer, for_vllm=True).write(target)


def stream_weights(
    trainer: Trainer, *, receivers: Collection[int], for_vllm: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Yield the whole model as it is now, shard by shard, under its checkpoint's names and with any adapter merged.

    It is a collective. The ranks that are not among `receivers` get empty shards.
    """
    model, world = _WholeModel(trainer, for_vllm=for_vllm), trainer.context.world
    for names in model.export.shards.values():
        read = model.fetch([names if rank in receivers else [] for rank in range(world.size)])
        yield {name: read(name) for name in names if world.rank in receivers}


def adapter_values(trainer: Trainer, *, receivers: Collection[int]) -> dict[str, Tensor]:
    """The adapter's tensors as they are now. It is a collective, and ranks that are not among `receivers` get none."""
    names = list(trainer.context.weights.initial.table.tensors)
    return _gatherer(trainer)([names if rank in receivers else [] for rank in range(trainer.context.world.size)])


class _WholeModel:
    """The model that trains or, with LoRA, its base. Each rank merges the adapter into the tensors that it fetches."""

    def __init__(self, trainer: Trainer, *, for_vllm: bool = False, in_fp32: bool = False) -> None:
        self._world, config, weights = trainer.context.world, trainer.context.config, trainer.context.weights
        self.weights = weights.pretrained if weights.adapter else weights.initial
        dtype = torch.float32 if in_fp32 else config.spec.dtype
        self.merger = AdapterMerger(weights.adapter, self.weights, dtype) if weights.adapter else None
        self.export = Export(
            source=self.weights.store,
            tensors=self.merger.tensors if self.merger else unrounded.saved_tensors(trainer.context),
            note=checkpointing.note(trainer),
            shard_bytes=int(config.cfg.checkpoint.export_shard_gb * 1e9),
        )
        self._gather = _gatherer(trainer)
        self._form = VllmForm.of(config.spec.arch, self.weights.table) if for_vllm else VllmForm(frozenset(), {})

    def fetch(self, wanted: Sequence[Sequence[str]]) -> Callable[[str], Tensor]:
        """A collective, as `export_on_ranks` takes it."""
        merger = self.merger
        values = self._gather([merger.needs(names) for names in wanted] if merger else wanted)
        return lambda name: self._form.tensor(name, merger.merged(name, values) if merger else values[name])

    def write(self, target: Path) -> None:
        export_on_ranks(self.export, target, self._world, fetch=self.fetch, only_compares=False, advance=lambda _: None)


def _export_model(trainer: Trainer, target: Path, *, native: bool, exists: bool) -> list[str]:
    """Returns what to tell the user of it."""
    context, world, options = trainer.context, trainer.context.world, trainer.context.config.cfg.checkpoint
    model = _WholeModel(trainer, in_fp32=context.config.cfg.peft.merge_in_fp32)
    export = under_native_keys(model.export, context.config.model, model.weights.table) if native else model.export
    if model.merger:
        values = adapter_values(trainer, receivers=[0])
        export = dataclasses.replace(
            export, write_beside=lambda folder: _write_adapter(trainer, folder / ADAPTER_FOLDER, values)
        )
    with world.sync_errors(f"Reading {target}"):  # releases 835be89 and de7c3b7 recorded no `run`
        is_released = exists and is_export(target) and "run" not in read_json(target / EXPORT_NOTE)
    rounded_to = context.config.spec.dtype if is_released else None
    with context.console.counting("Exporting", total=len(export.tensors), unit="tensors") as advance:
        export_on_ranks(
            export, target, world, fetch=model.fetch, only_compares=exists, advance=advance, rounded_to=rounded_to
        )
    if exists or not model.merger:
        return []
    base, squares = str(options.pretrained_checkpoint), world.all_gather(model.merger.squares)
    return [describe_rounding(squares, target, base=base, hf_model=options.hf_model)]


def _export_adapter(trainer: Trainer, target: Path, *, exists: bool) -> None:
    adapter, world = trainer.context.weights.adapter, trainer.context.world
    assert adapter
    values = adapter_values(trainer, receivers=[0])
    with world.sync_errors(f"Writing {target}"):
        if world.is_main and not exists:
            _write_adapter(trainer, target, values)
        elif world.is_main and not holds_adapter(target, adapter.config, values):
            raise other_weights(target)


def _write_adapter(trainer: Trainer, target: Path, values: dict[str, Tensor]) -> None:
    weights = trainer.context.weights
    assert weights.adapter
    edited = weights.pretrained.store.edited_files
    export_for_peft(target, weights.adapter.config, values, checkpointing.note(trainer), edited)


def _gatherer(trainer: Trainer) -> Gatherer:
    return Gatherer(unrounded.weight_chunks(trainer), unrounded.saved_tensors(trainer.context), trainer.context.world)
