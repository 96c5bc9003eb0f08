"""Write a run's exports after its last step, or check those that an earlier attempt finished."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from megatron_mpo.checkpoint.export import Export, Fetch, export_on_ranks, is_export, other_weights
from megatron_mpo.checkpoint.gathering import Gatherer
from megatron_mpo.checkpoint.peft import export_for_peft, holds_adapter
from megatron_mpo.models.lora.merging import AdapterMerger
from megatron_mpo.models.opening import under_native_keys
from megatron_mpo.models.vllm_form import VllmForm
from megatron_mpo.training import checkpointing, serving
from megatron_mpo.training.preflight import EXPORTS
from megatron_mpo.training.trainer import Trainer


def export_results(trainer: Trainer) -> Iterator[str]:
    """Write each export that is asked for, and yield a line to print for it."""
    options, world = trainer.context.config.cfg.checkpoint, trainer.context.world
    if not (paths := {name: Path(path) for name in EXPORTS if (path := getattr(options, name))}):
        return
    gather = _gatherer(trainer)
    for name, path in paths.items():
        world.watchdog.note(f"the export to {path}")
        exists = world.broadcast(is_export(path))
        if name == "export_adapter":
            _export_adapter(trainer, gather, path, exists=exists)
        else:
            export = _plan(trainer, native=name == "export_megatron")
            with trainer.context.console.counting("Exporting", total=len(export.tensors), unit="tensors") as advance:
                fetch = _fetch(trainer, gather, export)
                export_on_ranks(export, path, world, fetch=fetch, only_compares=exists, advance=advance)
        yield f"{path} already holds this run's export" if exists else f"Exported {path}"
        if name == "export_adapter" and (adapter := trainer.context.weights.adapter):
            yield serving.adapter_advice(adapter)


def export_safetensors(trainer: Trainer, target: Path) -> None:
    """Write what trains as it is now, in Hugging Face's format or PEFT's."""
    gather, world = _gatherer(trainer), trainer.context.world
    if trainer.context.weights.adapter:
        _export_adapter(trainer, gather, target, exists=False)
    else:
        export = _plan(trainer, native=False)
        fetch = _fetch(trainer, gather, export)
        export_on_ranks(export, target, world, fetch=fetch, only_compares=False, advance=lambda _: None)


def export_for_vllm(trainer: Trainer, target: Path) -> None:
    """Write the whole model's tensors as they are now, with any adapter merged, for a running vLLM to load."""
    export = _plan(trainer, native=False)
    fetch = _for_vllm(trainer, _fetch(trainer, _gatherer(trainer), export))
    export_on_ranks(export, target, trainer.context.world, fetch=fetch, only_compares=False, advance=lambda _: None)


def stream_weights(
    trainer: Trainer, *, receivers: Collection[int], for_vllm: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Yield the whole model as it is now, shard by shard, under its checkpoint's names and with any adapter merged.

    It is a collective. The ranks that are not among `receivers` get empty shards.
    """
    export, world = _plan(trainer, native=False), trainer.context.world
    fetch = _fetch(trainer, _gatherer(trainer), export)
    fetch = _for_vllm(trainer, fetch) if for_vllm else fetch
    for names in export.shards.values():
        read = fetch([names if rank in receivers else [] for rank in range(world.size)])
        yield {name: read(name) for name in names if world.rank in receivers}


def _for_vllm(trainer: Trainer, fetch: Fetch) -> Fetch:
    form = VllmForm.of(trainer.context.config.spec.arch, trainer.context.weights.pretrained.table)

    def in_form(wanted: Sequence[Sequence[str]]) -> Callable[[str], Tensor]:
        read = fetch(wanted)
        return lambda name: form.tensor(name, read(name))

    return in_form


def _gatherer(trainer: Trainer) -> Gatherer:
    context = trainer.context
    tensors = context.weights.initial.table.trained_in(context.config.spec.dtype)
    return Gatherer(checkpointing.weight_chunks(trainer), tensors, context.world)


def _export_adapter(trainer: Trainer, gather: Gatherer, target: Path, *, exists: bool) -> None:
    weights, world = trainer.context.weights, trainer.context.world
    assert weights.adapter
    values = gather([list(weights.initial.table.tensors), *[[]] * (world.size - 1)])
    with world.sync_errors(f"Writing {target}"):
        if world.is_main and not exists:
            edited = weights.pretrained.store.edited_files
            export_for_peft(target, weights.adapter.config, values, checkpointing.note(trainer), edited)
        elif world.is_main and not holds_adapter(target, weights.adapter.config, values):
            raise other_weights(target)


def _plan(trainer: Trainer, *, native: bool) -> Export:
    """The export of the whole model: the one that trains, or the base of a LoRA adapter."""
    config, all_weights = trainer.context.config, trainer.context.weights
    weights = all_weights.pretrained if all_weights.adapter else all_weights.initial
    export = Export(
        source=weights.store,
        tensors=weights.table.trained_in(config.spec.dtype),
        note=checkpointing.note(trainer),
        shard_bytes=int(config.cfg.checkpoint.export_shard_gb * 1e9),
    )
    return under_native_keys(export, config.model, weights.table) if native else export


def _fetch(trainer: Trainer, gather: Gatherer, export: Export) -> Fetch:
    """The function that gathers tensors of `export`. With LoRA, each rank merges the adapter into those it gets."""
    weights = trainer.context.weights
    if not weights.adapter:
        return lambda wanted: gather(wanted).__getitem__
    merger = AdapterMerger(weights.adapter, weights.pretrained)

    def fetch(wanted: Sequence[Sequence[str]]) -> Callable[[str], Tensor]:
        values = gather([merger.needs(names) for names in wanted])
        return lambda name: merger.merged(name, values, export.tensors[name].dtype)

    return fetch
