"""Find a transformers model's parts, and which slice of which parameter each of its stored tensors is."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import accelerate
import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, Shape, WeightMappings, whole
from megatron_mpo.compat.huggingface import auto_class, loaded_on_meta, without_copies
from megatron_mpo.errors import UserError


@dataclass(frozen=True)
class View:
    """A stored tensor as a strided view of a parameter or a buffer."""

    stored: str
    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def of(cls, stored: str, tensor: Tensor) -> "View":
        return cls(stored, tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()))

    def chunks(self, rows: Tensor, first_row: int) -> Iterator[Chunk]:
        """Its part of some consecutive rows of the parameter."""
        row, axis = math.prod(rows.shape[1:]), self._axis(rows)
        start, count = self.offset // row, 1 if axis is None else self.shape[axis]
        low, high = max(start, first_row), min(start + count, first_row + (len(rows) if rows.ndim else 1))
        if low < high:
            shape = [high - low if number == axis else size for number, size in enumerate(self.shape)]
            offsets = tuple((low - start) * (number == axis) for number in range(len(shape)))
            begin = int(rows.storage_offset()) + (low - first_row) * row + self.offset % row
            yield Chunk(self.stored, offsets, rows.as_strided(shape, self.strides, begin))

    def keeps_rows_apart(self, of: Tensor) -> bool:
        spans = (
            stride * (size - 1)
            for n, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True))
            if n != self._axis(of)
        )
        return self.offset % math.prod(of.shape[1:]) + sum(spans) < math.prod(of.shape[1:])

    def _axis(self, of: Tensor) -> int | None:
        """The axis along which the parameter's rows follow each other, unless it lies within one."""
        row = math.prod(of.shape[1:])
        return next((n for n, size in enumerate(self.shape) if size > 1 and self.strides[n] == row), None)


class Structure:
    """A model's *tensors* are its parameters and its persistent buffers, by their names in memory."""

    def __init__(self, config: Any) -> None:
        self.config, self.names_in_memory = config, dict[str, str]()  # the latter by those that `views` has met
        self.in_float32 = set[str]()  # the parameters that transformers keeps so in a bf16 model. `views` finds them

    def build(self, dtype: torch.dtype) -> Any:
        """The model, with its parameters on the meta device and its buffers computed."""
        with accelerate.init_empty_weights(include_buffers=False):
            model = auto_class(self.config).from_config(self.config, dtype=dtype)
        model.tie_weights()
        return model.eval()

    @functools.cached_property
    def _model(self) -> Any:
        return self.build(torch.float32)

    @functools.cached_property
    def roles(self) -> dict[str, str]:
        """Each tensor's name in the weight table, which says what part of the model it is in."""
        model, decoder = self._model, self._model.get_decoder()
        encoder = model.get_encoder(modality="image") if hasattr(self.config, "vision_config") else nn.Module()
        parts = {"vision.backbone.": encoder, "layers.": decoder if hasattr(self.config, "vision_config") else model}
        prefixes = {id(each): prefix for prefix, part in parts.items() for each in tensors_of(part).values()}
        prefixes |= {id(each): "layers." for each in model.get_output_embeddings().parameters()}
        own = {id(model.get_output_embeddings().weight): "head.weight"}
        own[id(model.get_input_embeddings().weight)] = "embedding.weight"
        return {
            name: own.get(id(each)) or prefixes.get(id(each), "vision.projector.") + name
            for name, each in tensors_of(model).items()
        }

    @functools.cached_property
    def linear_weights(self) -> frozenset[str]:
        """The roles of the weights that LoRA may adapt."""
        names = (f"{name}.weight" for name, module in self._model.named_modules() if type(module) is nn.Linear)
        return frozenset(self.roles.get(name, "head.weight") for name in names) - {"head.weight", "embedding.weight"}

    @property
    def buffers(self) -> list[str]:
        """The tensors that are no parameters, and so never train."""
        return [name for name, _ in self._model.named_buffers() if name in self.roles]

    def stored_names(self, tensors: Iterable[str], rules: WeightMappings) -> frozenset[str]:
        roles = {self.roles[name] for name in tensors}
        return frozenset(x.name for role, rule in rules.items() if role.split()[0] in roles for x in rule.sources)

    @property
    def is_tied(self) -> bool:
        return "head.weight" not in self.roles.values()

    def views(self, store: WeightStore) -> dict[str, list[View]]:
        """For each tensor of the model, the stored ones. transformers says how it would save them back."""
        empty = {name: torch.empty(info.shape, device="meta") for name, info in store.tensors.items()}
        model = loaded_on_meta(self.config, empty, what=store.path)
        self.in_float32 = {name for name, each in model.named_parameters() if each.dtype == torch.float32}
        tensors = {name: torch.empty(each.shape, device="meta") for name, each in tensors_of(self._model).items()}
        owners = {each.untyped_storage()._cdata: name for name, each in tensors.items()}
        found: dict[str, list[View]] = {}
        with without_copies():
            reverted = revert_weight_conversion(model, dict(tensors))
        for stored, tensor in reverted.items():
            if stored not in store.tensors:  # as in a file of the base model alone
                stored = stored.removeprefix(f"{model.base_model_prefix}.")
            owner, view = owners.get(tensor.untyped_storage()._cdata), View.of(stored, tensor)
            if not (
                owner
                and stored in empty
                and empty[stored].shape == tensor.shape
                and view.keeps_rows_apart(tensors[owner])
            ):
                raise UserError(
                    f"{store.path}: transformers rearranges {stored} as it loads it. Load the model, and save a copy "
                    "with save_pretrained(folder, save_original_format=False)."
                )
            found.setdefault(owner, []).append(view)
        self.names_in_memory |= {own[0].stored: name for name, own in found.items() if len(own) == 1}
        return found

    def rules(self, store: WeightStore) -> WeightMappings:
        """Each stored tensor is a rule of its own, and every rank's part of it follows from its `View`."""
        return {
            self.roles[name] + (f" {view.stored}" if len(views) > 1 else ""): whole(view.stored, *view.shape)
            for name, views in self.views(store).items()
            for view in views
        }


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and persistent buffers. A tied one comes once."""
    first = {id(each): (name, each) for name, each in reversed(module.state_dict(keep_vars=True).items())}
    return dict(reversed(first.values()))


def decoder_layers(model: Any) -> nn.ModuleList:
    """The list with the most parameters, however deep in the decoder it lies."""
    lists = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    if not lists:
        raise UserError(f"{model.config.model_type} has no list of decoder layers, so FSDP2 cannot shard it.")
    return max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()))
