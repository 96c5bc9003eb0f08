"""Convert between Hugging Face folders and Megatron checkpoints, one tensor or shard at a time."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.distributed import DistributedStore, write_checkpoint
from megatron_mpo.checkpoint.export import Export, write_note
from megatron_mpo.checkpoint.huggingface import SHARD_BYTES, has_weights, write_safetensors
from megatron_mpo.checkpoint.locate import BASE_FINGERPRINT, open_weights, recorded_base
from megatron_mpo.checkpoint.model_files import ADAPTER_CONFIG, known_files, left_out, read_json, read_note, write_json
from megatron_mpo.checkpoint.native import NativeStore
from megatron_mpo.checkpoint.peft import export_for_peft
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, Shape, TensorInfo
from megatron_mpo.compat import CPU
from megatron_mpo.config.overrides import override, read_yaml
from megatron_mpo.config.schema import Config, DatasetConfig
from megatron_mpo.data.chat.template import read_template
from megatron_mpo.errors import UserError
from megatron_mpo.models.draft.shape import ARCHITECTURE, MARKOV_MATRICES, DraftShape, is_draft
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.lora.adapter import BASE_NAME, CLASSIFIES, Adapter, check_base
from megatron_mpo.models.lora.applying import ADAPTER_FOLDER, AdapterMerger, describe_rounding
from megatron_mpo.models.lora.targets import WholeWeights, all_sites
from megatron_mpo.models.opening import native_form, open_model, under_native_keys
from megatron_mpo.models.weights import VllmForm
from megatron_mpo.parallel.layout import world_size
from megatron_mpo.parallel.world import World, join_world
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge
from megatron_mpo.rollout.hf_model import open_huggingface
from megatron_mpo.training.exporting import limits_in_files
from megatron_mpo.training.log import CONFIG
from megatron_mpo.training.run_record import with_metrics


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """The arguments of `convert-checkpoint`, from the command line or from Python. Making one checks them."""

    action: str
    hf_path: str
    megatron_path: Path
    hf_model: str | None = None
    keys: str | None = None
    max_shard_gb: float | None = None
    merge_into: str | None = None
    merge_in_fp32: bool | None = None

    def __post_init__(self) -> None:
        if world_size() > 1:
            raise UserError("A conversion runs in one process, and not among the ranks of a job.")
        if self.keys not in (None, "hf", "megatron"):
            raise UserError(f"keys cannot be {self.keys!r}. Give hf or megatron.")
        if self.max_shard_gb is not None and not 0 < self.max_shard_gb < math.inf:
            raise UserError(f"max_shard_gb cannot be {self.max_shard_gb}. Give a number above 0.")
        if self.merge_in_fp32 and not (self.merge_into or self.action == "merge"):
            raise UserError("--merge-in-fp32 is for a merge. Give the adapter's base model as --merge-into.")
        cfg = Config()
        override(cfg, {"hf_model": self.hf_model} if self.hf_model else {})
        sources = (self.megatron_path, self.merge_into) if self.hf_model else ()
        is_native = any(locate.native_checkpoint(str(each)) for each in sources if each)
        judge(OptionContext("convert-checkpoint", cfg, vars(self) | {"has_native_checkpoint": is_native}))

    def run(self) -> str:
        """Import, export or merge, and return a line to print."""
        if self.action == "merge":
            return dataclasses.replace(
                self, action="export", merge_into=self.merge_into or _named_base(self.megatron_path)
            ).run()
        if self.action == "export":
            return export_model(
                self.megatron_path,
                Path(self.hf_path),
                shard_gb=self.max_shard_gb,
                base=self.merge_into,
                hf_model=self.hf_model,
                in_fp32=bool(self.merge_in_fp32),
            )
        if self.keys == "megatron":
            return import_native(self.hf_path, self.megatron_path, shard_gb=self.max_shard_gb)
        return import_model(self.hf_path, self.megatron_path)


def _named_base(adapter: Path) -> str:
    if not (adapter.is_dir() and (path := locate.model_files(str(adapter)) / ADAPTER_CONFIG).is_file()):
        raise UserError(f"--lora-adapter {adapter} holds no adapter.")
    base = read_json(path).get(BASE_NAME)
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        raise UserError(
            f"The base model that {adapter} names ({base}) is not on this machine. Give it as --merge-into."
        )
    return base


def import_model(name: str, target: Path) -> str:
    """Write a Hugging Face model as a checkpoint of this package, and return a line to print."""
    folders.check_vacant(target, "--megatron-path")
    source = open_huggingface(name).store
    _check_model_files(source.model_files)
    tensors, metadata = source.tensors, {"note": note} if (note := _note(source)) else {}
    shapes = [chunk for key, info in tensors.items() for chunk in _chunks(key, info.shape)]
    with join_world(CPU) as world:
        write_checkpoint(
            target, shapes, world, tensors=tensors, source=source, metadata=metadata, extra_files={}, fetch=source.fill
        )
    return "\n".join([*left_out(source.model_files), f"Wrote {len(tensors)} tensors to {target}"])


def import_native(name: str, target: Path, *, shard_gb: float | None = None) -> str:
    """Write a Hugging Face model, or a run's checkpoint, as a native Megatron checkpoint. Returns a line to print."""
    folders.check_vacant(target, "--megatron-path")
    model = read_model(locate.model_files(name))
    native_form(model, "--keys megatron cannot be used")  # before any weights are downloaded
    weights = open_model(name, model=model)
    with join_world(CPU) as world:
        weights.store.verify(world)
    source = weights.store
    export = under_native_keys(_whole_export(source, weights.table.tensors, shard_gb), model, weights.table)
    export.write(target, source.read)
    tensors = export.tensors
    remarks = [*source.remarks, *left_out(source.model_files)]
    if unused := sorted(source.tensors.keys() - tensors.keys()):
        remarks.append(f"Left out {len(unused)} tensors that are no part of the model, such as {unused[0]}.")
    return "\n".join([*remarks, f"Wrote {len(tensors)} tensors under Megatron's keys to {target}"])


def _whole_export(source: WeightStore, tensors: Mapping[str, TensorInfo], shard_gb: float | None) -> Export:
    note = _note(source)
    if not is_draft(read_json(source.model_files / "config.json")):
        model = _check_model_files(source.model_files)
        if isinstance(source, DistributedStore) and note:  # earlier releases have the pixel limits in the note alone
            source.edited_files = limits_in_files(model, note)
    elif isinstance(source, DistributedStore) and note:
        note = note | {BASE_FINGERPRINT: recorded_base(source)}
    return Export(source=source, tensors=tensors, note=note, shard_bytes=_bytes(shard_gb))


def _check_model_files(folder: Path) -> ModelFiles:
    """Refuse a model whose tokenizer or processor is missing or cut off, since a conversion only copies them."""
    advice = "Copy or download the model's files again."
    for path in known_files(folder):
        if path.suffix == ".json":
            read_json(path)
        elif path.suffix == ".jinja":
            try:
                read_template(str(path))
            except UserError:
                raise UserError(f"{path} is cut off, or is no chat template. {advice}") from None
    model = read_model(folder)
    media = model.media_processor(DatasetConfig())
    _ = media.tokenizer, media.settings  # which loads them
    needed = ["tokenizer_config.json"]
    if not (folder / "tokenizer.json").is_file() and (folder / "vocab.json").is_file():
        needed.append("merges.txt")
    if missing := [name for name in needed if not (folder / name).is_file()]:  # transformers would guess their content
        raise UserError(f"{folder} has no {missing[0]}. {advice}")
    return model


def _note(source: WeightStore) -> dict[str, Any] | None:
    """How the weights were trained, if this package trained them."""
    if isinstance(source, DistributedStore):
        return (note := source.manifest.get("note")) and with_metrics(note, source.path.parent)
    return read_note(source.path.parent if isinstance(source, NativeStore) else source.path)


def _bytes(shard_gb: float | None) -> int:
    return int(shard_gb * 1e9) if shard_gb else SHARD_BYTES


def _chunks(name: str, shape: Shape) -> list[Chunk]:
    """The chunks to store a tensor in: one for each expert of a stacked tensor, and otherwise just one.

    A stored chunk is always read whole, however little of it a rank needs.
    """
    if len(shape) != 3 or ".experts." not in name:
        return [Chunk(name, (0,) * len(shape), torch.empty(shape, device="meta"))]
    return [Chunk(name, (expert, 0, 0), torch.empty(1, *shape[1:], device="meta")) for expert in range(shape[0])]


def export_model(
    path: Path,
    target: Path,
    *,
    shard_gb: float | None = None,
    base: str | None = None,
    hf_model: str | None = None,
    in_fp32: bool = False,
) -> str:
    """Write a run's checkpoint or a native one as a Hugging Face folder, and return a line to print.

    A LoRA adapter is merged into `base`, or without one written in PEFT's format. With `base`, `path` may be a PEFT
    folder too. `hf_model` has the config of `path` or `base`, if that is a native checkpoint.
    """
    folders.check_vacant(target, "--hf-path")
    if base and (path / ADAPTER_CONFIG).is_file():
        return _merge(path, base, hf_model, target, shard_bytes=_bytes(shard_gb), in_fp32=in_fp32)
    with join_world(CPU) as world:
        source = open_checkpoint(path, world, hf_model)
    remarks = list(source.remarks)
    if not isinstance(source, DistributedStore) or (source.model_files / "config.json").exists():
        if base:
            raise UserError(f"--merge-into is for a run with LoRA, and {source.path} holds a whole model.")
        _whole_export(source, source.tensors, shard_gb).write(target, source.read)
        remarks += left_out(source.model_files)
    elif base:
        in_fp32 = in_fp32 or read_yaml(source.path / CONFIG)["precision"] == "fp32"
        return _merge(source.path, base, hf_model, target, shard_bytes=_bytes(shard_gb), in_fp32=in_fp32)
    else:
        _write_adapter(source, target, _edited_files(source))
    return "\n".join([*remarks, f"Wrote {len(source.tensors)} tensors from {source.path} to {target}"])


def _edited_files(adapter: WeightStore) -> dict[str, Any]:
    """The base model's files as the adapter's training changed them, by name."""
    if isinstance(adapter, DistributedStore):
        return adapter.manifest.get("edited_files", {})
    readers = {".json": read_json, ".jinja": lambda path: path.read_text(encoding="utf-8")}
    paths = (path for path in known_files(adapter.path) if path.parent == adapter.path and path.suffix in readers)
    return {path.name: readers[path.suffix](path) for path in paths if path.name not in (ADAPTER_CONFIG, "config.json")}


def _write_adapter(source: WeightStore, target: Path, edited_files: Mapping[str, Any]) -> None:
    config, note = read_json(source.model_files / ADAPTER_CONFIG), _note(source)
    if isinstance(source, DistributedStore):
        if BASE_NAME not in config:  # format version 1 has it only among the run's options
            config[BASE_NAME] = locate.lasting_name(read_yaml(source.path / CONFIG)["pretrained_checkpoint"])
        note = {**(note or {}), BASE_FINGERPRINT: recorded_base(source)}
    export_for_peft(target, config, {name: source.read(name) for name in source.tensors}, note, edited_files)


def _merge(path: Path, name: str, hf_model: str | None, target: Path, *, shard_bytes: int, in_fp32: bool) -> str:
    """Write the adapter in a checkpoint or a PEFT folder, merged into the model `name`. Returns the lines to print."""
    model = read_model(locate.model_files(locate.config_source(name, hf_model)))
    if read_json(locate.model_files(str(path)) / ADAPTER_CONFIG).get("task_type") == CLASSIFIES:
        model = model.as_reward_model()
    base = open_model(name, hf_model, model=model)
    rules = base.table.rules
    adapter = Adapter.open(str(path), all_sites(model.arch, rules), WholeWeights.of(model.arch, rules))
    source = adapter.initial_weights
    assert source
    with join_world(CPU) as world:
        base.store.verify(world)
        check_base(source, base.store, world)
    _check_model_files(model.folder)
    note = _note(source)
    base.store.edited_files = limits_in_files(model, note or {}) | _edited_files(source)
    merger = AdapterMerger(adapter, base, torch.float32 if in_fp32 else torch.bfloat16)
    tensors = {each: source.read(each) for each in source.tensors}
    Export(
        source=base.store,
        tensors=merger.tensors,
        note=note,
        shard_bytes=shard_bytes,
        write_beside=lambda folder: _write_adapter(source, folder / ADAPTER_FOLDER, base.store.edited_files),
    ).write(target, lambda each: merger.merged(each, tensors))
    rounding = describe_rounding([merger.squares], target, base=name, hf_model=hf_model)
    wrote = f"Wrote {len(merger.tensors)} tensors from {path} to {target}"
    return "\n".join([*base.store.remarks, *left_out(model.folder), rounding, wrote])


def open_checkpoint(path: Path, world: World, hf_model: str | None) -> WeightStore:
    if locate.native_checkpoint(str(path)):
        store = open_model(str(path), hf_model).store
    elif found := locate.own_checkpoint(path):
        store = DistributedStore(found)
    else:
        because = ": it is a Hugging Face folder already" if has_weights(path) else ""
        if (path / ADAPTER_CONFIG).is_file():
            because = ", but an adapter. To merge that, use `convert-checkpoint merge --lora-adapter`"
        raise UserError(f"--megatron-path {path} holds no checkpoint{because}.")
    store.verify(world)
    return store


EMPTY_MARKOV_RANK = 8


def copy_for_vllm(name: str, target: Path) -> str:
    """Copy a model or a draft into the form that vLLM loads, which computes the same. Returns the lines to print."""
    folders.check_vacant(target, "--output")
    store = open_weights(name)
    stored = config = read_json(store.model_files / "config.json")
    form = VllmForm(frozenset(), {})
    added: dict[str, Tensor] = {}
    if stored.get("architectures") == [ARCHITECTURE]:
        shape = DraftShape.read(stored)
        if shape.markov_type not in (None, "vanilla"):
            raise UserError(f"vLLM has no {shape.markov_type} Markov head. Train with --markov-head-type vanilla.")
        if not shape.markov_rank:  # vLLM always builds the head. One of zeros adds nothing to the logits.
            dtype = store.tensors["lm_head.weight"].dtype
            added = {each: torch.zeros(shape.arch.vocab, EMPTY_MARKOV_RANK, dtype=dtype) for each in MARKOV_MATRICES}
            config = stored | {"markov_rank": EMPTY_MARKOV_RANK, "markov_head_type": "vanilla"}
    else:
        form = VllmForm.of(read_model(store.model_files).arch, open_huggingface(name).table)
        config = form.config(stored)
    if config == stored and not form.transposed:
        return f"vLLM needs no other form of {name}, so nothing was written."
    with folders.staged(target) as staging:
        store.copy_model_files(staging)
        write_json(staging / "config.json", config)
        write_note(staging, read_note(store.path))
        write_safetensors(staging, store, added, form.tensor)
    return "\n".join([*left_out(store.model_files), f"Wrote {len(store.tensors | added)} tensors to {target}"])
