"""transformers' own model, sharded by FSDP2, behind the interface of a Megatron one.

Its sequences run as a padded batch. The fused head is its output layer, once a check has shown that to be right.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from PIL import Image
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk
from megatron_mpo.data.media.generic import PROBE, OwnProcessor
from megatron_mpo.data.media.processor import MediaProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.models.generic.structure import Structure, View, decoder_layers, tensors_of
from megatron_mpo.models.head import LastHiddenStates, LMHead
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.records import PackedBatch

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}  # of a log-prob, in the start-up check
_SMALL, _LARGE = 2.0**-6, 2.0**14  # logits at which a soft cap has no effect, and has its whole


@dataclass(frozen=True)
class Rows:
    """This rank's rows of a tensor of the model. It stands in for a `Shard`."""

    whole: Tensor
    parameter: Tensor  # the rows
    first_row: int
    views: Sequence[View]
    is_padded = False

    @classmethod
    def of(cls, whole: Tensor, views: Sequence[View]) -> "Rows":
        rows, first = whole, 0
        if isinstance(whole, DTensor):
            rows, first = whole.to_local(), dist.get_rank() * math.ceil(len(whole) / dist.get_world_size())
        return cls(whole, rows.detach().requires_grad_(whole.requires_grad), first, views)

    def chunks(self, data: Tensor | None = None) -> Iterator[Chunk]:
        rows = self.parameter.data if data is None else data
        return itertools.chain(*(view.chunks(rows, self.first_row) for view in self.views))

    def flat_chunks(self, state: Tensor, start: int) -> Iterator[Chunk]:
        return self.chunks(state)


class LowRank(nn.Module):
    def __init__(self, linear: nn.Linear, adapter: Adapter) -> None:
        super().__init__()
        self.settings, self.is_on, rank = adapter.settings, True, adapter.settings.rank
        self.A = nn.Parameter(linear.weight.new_empty(rank, linear.in_features))
        self.B = nn.Parameter(linear.weight.new_empty(linear.out_features, rank))
        linear.register_forward_hook(lambda _, inputs, output: self(inputs[0], output))

    def forward(self, inputs: Tensor, output: Tensor) -> Tensor:
        if not self.is_on:
            return output
        inputs = F.dropout(inputs.to(self.A.dtype), self.settings.dropout, self.training)
        return output.add(F.linear(F.linear(inputs, self.A), self.B), alpha=self.settings.scale)


class _Root(nn.Module):
    """FSDP's outermost unit. It holds all but the decoder's layers: a rank without images must gather them too."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.maybe_unused = model, list[tuple[nn.Module, str]]()

    def forward(self, inputs: dict[str, Tensor], logits: Callable[[Tensor], Tensor] | None) -> tuple[Tensor, ...]:
        """The output layer's input and weight, and the model's logits if that layer gives `logits` of its input."""
        head, seen = self.model.get_output_embeddings(), list[Tensor]()
        own = logits or head.forward

        def recording(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return own(hidden)

        with mock.patch.object(head, "forward", recording):
            output = self.model(**inputs, use_cache=False).logits
        hidden, weight = seen[-1], head.weight.view_as(head.weight)
        if torch.is_grad_enabled() and self.maybe_unused:  # every rank must have a gradient to reduce
            hidden = hidden + 0 * sum(getattr(*each).flatten()[0] for each in self.maybe_unused).to(hidden)  # type: ignore[union-attr]
        if head.bias is not None:
            hidden, weight = F.pad(hidden, (0, 1), value=1.0), torch.cat([weight, head.bias[:, None]], dim=1)
        return hidden, weight, output.detach()


class Stage(nn.Module):
    """The attributes that it does not use itself are read by Megatron's schedule."""

    model_type, pre_process, post_process = ModelType.encoder_or_decoder, True, True
    config = TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1)

    def __init__(self, model: Any, spec: ModelSpec, media: MediaProcessor) -> None:
        super().__init__()
        self.root, self._spec, self._media = _Root(model), spec, media
        self._scale, self._cap = 1.0, None

    def set_input_tensor(self, _: object) -> None:
        pass

    def train(self, mode: bool = True) -> "Stage":
        """The model's own dropout stays off, as in TRL. Its layers are recomputed only in training mode."""
        for module in self.modules():
            module.training = mode and isinstance(module, GradientCheckpointingLayer | LowRank)
        return self

    def forward(self, micro_batch: PackedBatch) -> LastHiddenStates:
        lengths, pixels = (
            micro_batch.segments.query_lengths,
            iter(micro_batch.media.pixels if micro_batch.media else ()),
        )
        sequences = (
            micro_batch.tokens.split(lengths)
            if micro_batch.used_tokens
            else [micro_batch.tokens[:1] * 0 + self._filler]
        )
        tokens = nn.utils.rnn.pad_sequence(list(sequences), batch_first=True, padding_value=self._filler)
        rows = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        places = torch.cat([row * tokens.shape[1] + torch.arange(length) for row, length in enumerate(lengths)])
        images, first = [list[Image.Image]() for _ in lengths], 0
        for grid in micro_batch.media.grids if micro_batch.media else ():
            images[rows[micro_batch.image_indices[first]]].append(Image.fromarray(next(pixels).numpy()))
            first += math.prod(grid)
        hidden, head = self._run(tokens, images)
        hidden = hidden.flatten(0, 1).index_select(0, places[micro_batch.label_indices].to(hidden.device))
        return LastHiddenStates(micro_batch, slice(0, len(hidden)), hidden, head, [])

    @property
    def head(self) -> LMHead:
        """Of a frozen model. It is a collective."""
        _, head = self._run(torch.full((1, 1), self._filler, device=self._spec.platform.device), [])
        return LMHead(head.weight.detach().clone(), head.vocab_size, head.cap)

    @torch.no_grad()
    def check(self) -> None:
        """Find what the model does to its logits, and hold our inputs and the fused head to its own."""
        media, text, name = self._media, " One two three four five six", self._spec.arch.name
        if isinstance(media, OwnProcessor):
            own = media.processor(text=[media.placeholder + text], images=[[PROBE]], return_tensors="pt")
        else:
            own = media.tokenizer([text], return_tensors="pt", return_token_type_ids=False)
        own = self._on_device({key: each for key, each in own.items() if key != "labels"})
        given = torch.tensor([_SMALL, _LARGE], device=own["input_ids"].device)
        small, large = self.root(own, lambda hidden: given.expand(*hidden.shape[:2], 2).clone())[2][0, -1].tolist()
        self._scale, self._cap = small / _SMALL, large if large < 0.99 * _LARGE * small / _SMALL else None
        if math.isclose(self._scale, 1, rel_tol=1e-4):
            self._scale = 1.0
        tokens = own["input_ids"]
        logits = self.root(own, None)[2][0, -5:-2].float()
        values, labels = logits.log_softmax(1).topk(8)
        rounding = torch.finfo(self._spec.dtype).eps * float(logits.amax(1).abs().max())  # of the model's own logits
        # The last token differs, which the positions before it must not see.
        hidden, head = self._run(
            torch.cat([tokens[:, :-1], tokens[:, -3:-2]], dim=1), [[PROBE] * bool(media.feature_ids)]
        )
        difference = float((head.score(hidden[0, -5:-2], labels)[0] - values).abs().max())
        if not difference <= TOLERANCE[self._spec.dtype] + rounding:
            raise UserError(
                f"{name} cannot be trained: on a padded batch its output layer's log-probs are {difference:.2g} from "
                "its own. It needs other inputs, is not causal, or does more to its logits than scale and cap them."
            )

    @property
    def _filler(self) -> int:
        return self._media.tokenizer.eos_token_id or 0

    def _run(self, tokens: Tensor, images: Sequence[Sequence[Image.Image]]) -> tuple[Tensor, LMHead]:
        """Padding is on the right, where no earlier token sees it, so there is no mask."""
        inputs = {"input_ids": tokens, **self._media.token_inputs(tokens), **self._media.image_inputs(images)}
        for module in (self.root.model, self.root.model.base_model):
            if getattr(module, "rope_deltas", None) is not None:  # left by the last batch, for generating
                module.rope_deltas = None
        hidden, weight, _ = self.root(self._on_device(inputs), lambda states: states[..., :1].clone())
        return hidden if self._scale == 1 else hidden * self._scale, LMHead(weight, len(weight), self._cap)

    def _on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        device, dtype = self._spec.platform.device, self._spec.dtype
        return {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items()}


class TransformersModel(ShardedModel):
    """What trains is held in float32. `trains` takes a tensor's role, and under LoRA only the `adapter` trains."""

    stages: list[Stage]
    holds_master_weights = True

    def __init__(
        self,
        spec: ModelSpec,
        store: WeightStore,
        media: MediaProcessor,
        *,
        trains: Callable[[str], bool],
        adapter: Adapter | None = None,
    ) -> None:
        structure = cast(Structure, spec.arch.generic)
        views, model = structure.views(store), structure.build(spec.dtype)
        self.spec, self.stages, self._adapter = spec, [stage := Stage(model, spec, media)], adapter
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in adapter.whole.tensors if adapter else trains(structure.roles[name]))
        for site in adapter.sites if adapter else ():
            linear = model.get_submodule(site.name)
            linear.lora = LowRank(linear, cast(Adapter, adapter))
        for layer in (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)):
            layer.forward = mock.patch.object(layer, "training", False)(layer.forward)  # some apply dropout themselves
        if spec.recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()  # which would give a frozen vision encoder a backward pass
        if spec.layout.world > 1 and any(each.requires_grad for each in model.parameters()):
            # So that a rank without images has the others' backward pass.
            model.get_input_embeddings().register_forward_hook(lambda _, __, output: output.requires_grad_())
        self._place(stage.root, structure.in_float32 if spec.dtype != torch.float32 else set())
        tensors = tensors_of(model)
        self.shards = self.base_shards = {structure.roles[x]: Rows.of(tensors[x], own) for x, own in views.items()}  # type: ignore[misc]
        self.load(store)
        if adapter:
            names = {f"{x.name}.lora_{m}.weight": f"{x.name}.lora.{m}" for x in adapter.sites for m in "AB"}
            names |= {name: name for name in adapter.whole.tensors if name in tensors}
            as_views = {
                name: [View.of(name, torch.empty(tensors[x].shape, device="meta"))] for name, x in names.items()
            }
            self.shards = {name: Rows.of(tensors[x], as_views[name]) for name, x in names.items()}  # type: ignore[misc]
        with self.as_reference():
            stage.train(False).check()
        self.reshard()

    @property
    def is_own_reference(self) -> bool:
        return bool(self._adapter and not (self._adapter.initial_weights or self._adapter.whole.rules))

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for layer in (each for each in self.modules() if isinstance(each, LowRank)):
                patches.enter_context(mock.patch.object(layer, "is_on", False))
            yield

    def trained(self) -> Iterator[tuple[str, Rows]]:
        """Each tensor that trains, with its role or, for LoRA's matrices, that of their layer's weight."""
        structure = cast(Structure, self.spec.arch.generic)
        for name, shard in self.shards.items():
            if shard.parameter.requires_grad:
                yield structure.roles.get(re.sub(r"lora_[AB]\.", "", name), name), cast(Rows, shard)

    def reshard(self) -> None:
        """A pass without a backward one leaves the root's weights gathered, where no change would reach them."""
        if isinstance(root := self.stages[0].root, FSDPModule):
            root.reshard()

    def _place(self, root: _Root, in_float32: set[str]) -> None:
        """Give the parameters their types and their memory. One rank that trains nothing in bf16 needs no FSDP.

        FSDP would round the parameters `in_float32`, such as a router's, so it leaves those whole on every rank.
        """
        wide = set(map(root.model.get_parameter, in_float32))
        spec, trained = self.spec, [each for each in root.parameters() if each.requires_grad]
        uses_fsdp = spec.layout.world > 1 or (bool(trained) and spec.dtype != torch.float32)

        @functools.cache
        def typed(old: nn.Parameter) -> nn.Parameter:
            narrow = spec.dtype if old.is_floating_point() else old.dtype
            dtype = torch.float32 if old.requires_grad or old in wide else narrow
            device = "meta" if uses_fsdp else spec.platform.device
            return nn.Parameter(torch.empty(old.shape, dtype=dtype, device=device), old.requires_grad)

        for module in root.modules():
            module._parameters.update({name: typed(x) for name, x in module._parameters.items() if x is not None})
        if uses_fsdp:
            units = [*decoder_layers(root.model), root]
            mesh = init_device_mesh(spec.platform.device.type, (spec.layout.world,))
            always_used = root.model.get_input_embeddings(), root.model.get_output_embeddings()
            inner = {id(module) for unit in units[:-1] for module in unit.modules()}
            outer = (x for x in root.modules() if id(x) not in inner and x not in always_used)
            root.maybe_unused = [
                (x, name) for x in outer for name, p in x.named_parameters(recurse=False) if p.requires_grad
            ]
            for unit in units:
                fully_shard(
                    unit,
                    mesh=mesh,
                    ignored_params=set(map(typed, wide)),
                    mp_policy=MixedPrecisionPolicy(spec.dtype, torch.float32, cast_forward_inputs=False),
                )
        root._apply(
            lambda x: torch.empty_like(x, device=spec.platform.device) if x.is_meta else x.to(spec.platform.device)
        )
        for unit in (each for each in root.modules() if isinstance(each, FSDPModule)):
            unit.unshard()  # FSDP settles where its shards lie
            unit.reshard()
