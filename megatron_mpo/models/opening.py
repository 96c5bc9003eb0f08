"""Open a model's weights in any format, and give a native Megatron checkpoint the keys of its family."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch

from megatron_mpo.checkpoint import huggingface, locate
from megatron_mpo.checkpoint.export import Export, NativeExport, recorded_shapes
from megatron_mpo.checkpoint.native import NativeStore
from megatron_mpo.checkpoint.rules import Shape, TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.native_keys import NativeForm, native_places
from megatron_mpo.models.native_records import check_records
from megatron_mpo.models.weights import HEAD, Weights, WeightTable, stacked_experts, weight_rules


def open_model(name: str, hf_model: str | None = None, *, model: ModelFiles | None = None) -> Weights:
    """Open the weights of a folder or Hub name, and check them against its config.

    `hf_model` has the config of a native checkpoint. `model` saves reading the config again.
    """
    source = locate.config_source(name, hf_model)
    model = model or read_model(locate.model_files(source))
    if not (iteration := locate.native_checkpoint(name)):
        return Weights.of(model.arch, locate.open_weights(name))
    form = native_form(model, f"{name} cannot be read")
    shapes = _hugging_face_shapes(model, form, source, iteration)
    rules = weight_rules(model.arch, {key: TensorInfo(shape, torch.float32) for key, shape in shapes.items()})
    embedding = rules["embedding.weight"].sources[0].name
    store = NativeStore(
        iteration,
        native_places(model.arch, form, rules),
        model_files=model.folder,
        copies={HEAD: embedding} if model.arch.tied and HEAD in shapes and embedding != HEAD else {},
        skips_prediction_layers=bool(model.arch.unused_prefixes),
    )
    check_records(store, model)
    return Weights.of(model.arch, store)


def native_form(model: ModelFiles, refusal: str) -> NativeForm:
    """The model's native form. If it has none, the error begins with `refusal`."""
    try:
        return model.family.native(model.arch)
    except UserError as error:
        raise UserError(f"{refusal}: {error}") from None


def under_native_keys(export: Export, model: ModelFiles, table: WeightTable) -> NativeExport:
    """The same export as a native checkpoint, without the carried tensors, which have no keys there."""
    tensors = {name: info for name, info in export.tensors.items() if name not in table.carried}
    export = dataclasses.replace(export, tensors=tensors)
    return NativeExport(
        **{each.name: getattr(export, each.name) for each in dataclasses.fields(export)},
        places=native_places(model.arch, model.family.native(model.arch), table.rules),
        copies={copy: name for name, copy in table.tied_weights.items()},
    )


def _hugging_face_shapes(model: ModelFiles, form: NativeForm, source: str, iteration: Path) -> Mapping[str, Shape]:
    """The tensors that decide between the forms which a config leaves open.

    Weights in the Hub's cache are not consulted: a run would change form when they came or went.
    """
    if Path(source).expanduser().is_dir() and huggingface.has_weights(model.folder):
        return {name: info.shape for name, info in huggingface.HuggingFaceStore(model.folder).tensors.items()}
    return recorded_shapes(iteration) or (stacked_experts(model.arch) if form.stacks_experts else {})
