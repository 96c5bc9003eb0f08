"""The stored weights that a job reads. Opening them reads only their headers."""

import dataclasses
import functools
from dataclasses import dataclass

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.checkpoint.model_files import left_out
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.models.draft.shape import fresh_draft
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.opening import open_model
from megatron_mpo.models.weights import Weights
from megatron_mpo.resolve.lora import check_part_rates, choose_adapter
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.sources import config_source


@dataclass(frozen=True)
class RunWeights:
    pretrained: Weights
    initial: Weights  # of what is trained and saved: `pretrained`, a new draft model, or a LoRA adapter
    adapter: Adapter | None
    teachers: dict[str, Weights]  # by name, without those that are served
    reference: Weights | None  # if it is not `pretrained`
    resume_from: DistributedStore | None
    scored_adapter: WeightStore | None = None  # in `eval`, the values of --lora-adapter, which no reference has

    @property
    def read_only(self) -> dict[str, WeightStore]:
        """The weights that the run reads and never saves, by the option that names them."""
        named = {
            "pretrained_checkpoint": self.pretrained.store,
            **{f"teacher_checkpoint {name}".strip(): each.store for name, each in self.teachers.items()},
            "reference_checkpoint": self.reference and self.reference.store,
            "lora_adapter": self.scored_adapter or (self.adapter and self.adapter.initial_weights),
        }
        return {name: store for name, store in named.items() if isinstance(store, WeightStore)}

    @property
    def steps_done(self) -> int:
        return self.resume_from.manifest["step"] if self.resume_from else 0


def open_run_weights(config: ResolvedConfig, resume_from: DistributedStore | None) -> RunWeights:
    cfg, arch, dtype = config.cfg, config.spec.arch, config.spec.dtype
    initial = pretrained = _open(config, "pretrained_checkpoint", config.model)
    pretrained.store.edited_files = config.model.media_processor(cfg.dataset).edited_files
    if config.draft:
        initial = fresh_draft(config.draft, pretrained, dtype=dtype, seed=cfg.train.seed)
    elif config.is_training:
        pretrained.store.remarks += left_out(pretrained.store.model_files)
    scored_adapter = None
    resumed = resume_from.tensors if resume_from else ()
    if adapter := choose_adapter(cfg.peft, arch, pretrained.table.rules, config.trains, resumed=resumed):
        adapter = dataclasses.replace(adapter, base_name=locate.lasting_name(str(cfg.checkpoint.pretrained_checkpoint)))
        check_part_rates(cfg.optimizer, adapter)
        if not config.is_training:  # as if a run had begun with a new adapter, and trained it to these values
            scored_adapter, adapter = adapter.initial_weights, dataclasses.replace(adapter, initial_weights=None)
        initial = adapter.start(pretrained.store, dtype, seed=cfg.train.seed)
    frozen = functools.partial(_open, config)
    teachers = {name: frozen("teacher_checkpoint", name=own) for name, own in cfg.checkpoint.local_teachers.items()}
    reference = frozen("reference_checkpoint") if cfg.checkpoint.reference_checkpoint else None
    return RunWeights(pretrained, initial, adapter, teachers, reference, resume_from, scored_adapter)


def _open(config: ResolvedConfig, option: str, model: ModelFiles | None = None, *, name: str | None = None) -> Weights:
    cfg = config.cfg
    name, source = name or getattr(cfg.checkpoint, option), config_source(cfg.checkpoint, option, name)
    if config.spec.arch.generic:
        model = model or read_model(model_files(source), config.model.engine)
    return open_model(name, source, model=model, seed=cfg.train.seed, cache=cfg.dataset.data_cache_path)
