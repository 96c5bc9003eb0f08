"""The policy's weights as checkpoints, exports and samplers take them: under the source's names, and unrounded.

A bf16 run's parameters may hold a tensor only rounded. A frozen one is then read from its source again, and a float32
one that trains comes from the optimizer's master copy.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint.distributed import STATE, DistributedStore
from megatron_mpo.checkpoint.export import Export, Fetch, Gatherer, export_on_ranks
from megatron_mpo.checkpoint.peft import export_for_peft
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, Shard, TensorInfo
from megatron_mpo.engine.optimizer import MOMENTS, Optimizer
from megatron_mpo.engine.streaming import WeightStream, merging
from megatron_mpo.models.lora.applying import AdapterMerger
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.models.weights import VllmForm, WeightTable
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights


class EngineWeights:
    """Every method is a collective."""

    def __init__(
        self, config: ResolvedConfig, stored: RunWeights, policy: ShardedModel, optimizer: Optimizer, world: World
    ) -> None:
        self.stored, self._config, self._policy, self._optimizer, self._world = stored, config, policy, optimizer, world
        self._table, dtype = stored.initial.table, config.spec.dtype
        self._copied, self._rounded_to = self._copied_from_source(), dtype if policy.holds_master_weights else None
        self._tensors = self._table.trained_in(dtype, copied=self._copied)
        rounded = set(self._table.rounded_in(dtype)) - set(self._copied)
        self._in_float32 = {name for name in rounded if self._table.tensors[name].dtype == torch.float32}

    def checksums(self) -> list[int]:
        """A sum of the bits of each of this rank's trained parameters, to tell whether they change."""
        self._optimizer.gather_weights()
        kind = torch.int32 if self._policy.spec.dtype == torch.float32 else torch.int16
        trained = (shard.parameter for shard in self._policy.shards.values() if shard.parameter.requires_grad)
        return [int(parameter.detach().view(kind).sum(dtype=kind)) for parameter in trained]

    def for_checkpoint(self, *, with_optimizer: bool) -> tuple[list[Chunk], dict[str, TensorInfo]]:
        """This rank's chunks, which are the live tensors, and the shapes and types of the whole tensors."""
        tensors, chunks = dict(self._tensors), list(self._chunks())
        for name, info in self._table.tensors.items():
            tensors |= {f"{STATE}{kind}/{name}": TensorInfo(info.shape, torch.float32) for kind in (*MOMENTS, "master")}
        random = [Chunk(name, (0,), state) for name, state in self._random_state().items()]
        tensors |= {chunk.name: TensorInfo(tuple(chunk.data.shape), torch.uint8) for chunk in random}
        if with_optimizer:
            chunks += [*self.optimizer_chunks(copies=False), *random]
        return chunks, tensors

    def restore_state(self, checkpoint: DistributedStore) -> None:
        """Restore the optimizer's tensors and the random number generators, on any layout."""
        checkpoint.fill(self.optimizer_chunks(copies=True))
        if checkpoint.manifest["ranks"] != self._world.size:
            return  # the RNGs stay as seeded. No result depends on them: the data and dropout have their own
        for name, state in self._random_state().items():
            if checkpoint.tensor_info(name) == TensorInfo(tuple(state.shape), state.dtype):
                checkpoint.fill([Chunk(name, (0,), state)])
                (torch.cuda if name.endswith("cuda") else torch).set_rng_state(state)

    def rewind(self, checkpoint: DistributedStore) -> None:
        """Put the weights of one of the run's checkpoints back, to export them. The run cannot train on from there."""
        self._world.watchdog.note(f"the loading of {checkpoint.path}")
        checkpoint.verify(self._world)
        self._optimizer.gather_weights()  # or a gather that is under way would write over them
        with self._world.sync_errors(f"Reading {checkpoint.path}"):
            self._policy.load(checkpoint)
            self.load_master_copy(checkpoint)

    def load_master_copy(self, store: WeightStore) -> None:
        """Give the optimizer the float32 values of `store`, which the policy has loaded rounded."""
        store.fill(self._master_chunks(copies=True))

    def optimizer_chunks(self, *, copies: bool) -> Iterator[Chunk]:
        """This rank's optimizer state. `copies` includes the parameters that copy another rank's, as tied ones do."""
        shards = {shard.parameter: shard for shard in self._policy.shards.values()}
        for parameter, start, tensors in self._optimizer.state():
            if copies or not getattr(parameter, "shared", False):
                for kind, flat in tensors.items():
                    for chunk in shards[parameter].flat_chunks(flat, start):
                        yield chunk.renamed(f"{STATE}{kind}/{chunk.name}")

    def adapter_values(self, *, receivers: Collection[int]) -> dict[str, Tensor]:
        """The adapter's tensors as they are now. The ranks that are not among `receivers` get none."""
        names = list(self._table.tensors)
        return self._gatherer()([names if rank in receivers else [] for rank in range(self._world.size)])

    def on_every_rank(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The whole model's tensors and those of any adapter, on each rank's device, as the policy has them."""
        self._optimizer.gather_weights()
        return self._model_stream.to_all(), self._trained_stream.to_all() if self.stored.adapter else {}

    def buckets_for_vllm(self, most_bytes: int | None) -> Iterator[dict[str, Tensor]]:
        """Yield the whole model on rank 0's device, with any adapter merged. A bucket is valid until the next."""
        self._optimizer.gather_weights()
        adapter, form = self.stored.adapter, VllmForm.of(self._config.spec.arch, self.stored.pretrained.table)
        values = merging(adapter, _chunks_of(self._policy.shards)) if adapter else lambda chunk: chunk.data
        return self._model_stream.to_first(form, most_bytes, values)

    @functools.cached_property
    def _trained_stream(self) -> WeightStream:
        return WeightStream(lambda: _chunks_of(self._policy.shards), self._table, self._world, self._rounded_to)

    @functools.cached_property
    def _model_stream(self) -> WeightStream:
        if not self.stored.adapter:
            return self._trained_stream
        return WeightStream(
            lambda: _chunks_of(self._policy.base_shards), self.stored.pretrained.table, self._world, self._rounded_to
        )

    def write(self, target: Path, *, note: Mapping[str, Any] | None = None, for_vllm: bool = False) -> None:
        """Write what trains, in Hugging Face's format or PEFT's. `for_vllm` merges any adapter, in vLLM's form."""
        if self.stored.adapter and not for_vllm:
            values = self.adapter_values(receivers=[0])
            self._world.on_main(f"Writing {target}", lambda: self.write_adapter(target, values, note))
            return
        model = self.whole_model(note=note, for_vllm=for_vllm)
        export_on_ranks(
            model.export, target, self._world, fetch=model.fetch, only_compares=False, advance=lambda _: None
        )

    def write_adapter(self, target: Path, values: Mapping[str, Tensor], note: Mapping[str, Any] | None) -> None:
        """Write `adapter_values` in PEFT's format. Unlike the other methods, it is for one rank."""
        assert self.stored.adapter
        export_for_peft(target, self.stored.adapter.config, values, note, self.stored.pretrained.store.edited_files)

    def whole_model(
        self, *, note: Mapping[str, Any] | None = None, for_vllm: bool = False, in_fp32: bool = False
    ) -> "WholeModel":
        """The model that trains or, with LoRA, its base. Each rank merges the adapter into what it fetches."""
        adapter, spec, gather = self.stored.adapter, self._config.spec, self._gatherer()
        weights = self.stored.pretrained if adapter else self.stored.initial
        merger = AdapterMerger(adapter, weights, torch.float32 if in_fp32 else spec.dtype) if adapter else None
        form = VllmForm.of(spec.arch, weights.table) if for_vllm else VllmForm(frozenset(), {})

        def fetch(wanted: Sequence[Sequence[str]]) -> Callable[[str], Tensor]:
            values = gather([merger.needs(names) for names in wanted] if merger else wanted)
            return lambda name: form.tensor(name, merger.merged(name, values) if merger else values[name])

        tensors = merger.tensors if merger else self._tensors
        shard_bytes = int(self._config.cfg.checkpoint.export_shard_gb * 1e9)
        export = Export(source=weights.store, tensors=tensors, note=note, shard_bytes=shard_bytes)
        return WholeModel(export, fetch, weights.table, merger)

    def _gatherer(self) -> Gatherer:
        return Gatherer(self._chunks(), self._tensors, self._world)

    def _chunks(self) -> Iterator[Chunk]:
        """This rank's share of the weights that the run saves."""
        self._optimizer.gather_weights()
        skipped = set(self._copied)
        for shard in self._policy.shards.values():
            for chunk in self._table.with_tied(shard.chunks()):
                if chunk.name not in skipped and not (chunk.name in self._in_float32 and shard.parameter.requires_grad):
                    yield chunk
        yield from self._table.with_tied(self._master_chunks(copies=False))
        for name in self._copied[self._world.rank :: self._world.size]:
            yield Chunk(name, (0,) * len(self._table.tensors[name].shape), self.stored.initial.store.read(name))

    def _master_chunks(self, *, copies: bool) -> Iterator[Chunk]:
        names = {f"{STATE}master/{name}": name for name in self._in_float32}
        for chunk in self.optimizer_chunks(copies=copies) if names else ():
            if chunk.name in names:
                yield chunk.renamed(names[chunk.name])

    def _copied_from_source(self) -> list[str]:
        """The tensors that are no part of the model, and the frozen ones that it rounds."""
        config, table = self._config, self._table
        if config.draft or self.stored.adapter:
            return []
        frozen = {each.name for name, rule in table.rules.items() if not config.trains(name) for each in rule.sources}
        frozen |= {copy for name, copy in table.tied_weights.items() if name in frozen} | table.buffers
        return [*table.carried, *(name for name in table.rounded_in(config.spec.dtype) if name in frozen)]

    def _random_state(self) -> dict[str, Tensor]:
        states = {"cpu": torch.get_rng_state()}
        if self._world.device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state()
        return {f"{STATE}random/{self._world.rank}/{device}": state for device, state in states.items()}


def _chunks_of(shards: Mapping[str, Shard]) -> Iterator[Chunk]:
    return (chunk for shard in shards.values() for chunk in shard.chunks())


@dataclass(frozen=True)
class WholeModel:
    """An export of the policy as it is now, and the collective that fetches its tensors."""

    export: Export
    fetch: Fetch
    table: WeightTable
    merger: AdapterMerger | None
