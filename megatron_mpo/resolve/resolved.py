"""From the user's config to a `ResolvedConfig`. Whatever cannot work is refused here, before any weights load."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.checkpoint import locate
from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, to_yaml
from megatron_mpo.config.section import is_url
from megatron_mpo.errors import ConfigErrors, UserError
from megatron_mpo.models import work
from megatron_mpo.models.architecture import NO_ROLLBACK, NOT_QUANTIZED, Architecture
from megatron_mpo.models.draft.shape import DraftShape, fit_to_target, with_target_defaults
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.opening import native_form
from megatron_mpo.models.spec import ModelSpec, Tuning, split_layers
from megatron_mpo.objectives.choice import choose_objective
from megatron_mpo.objectives.draft import DraftObjective
from megatron_mpo.objectives.objective import Objective, ObjectiveContext
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.records import ExampleKind
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.conflicts import missing_for_training
from megatron_mpo.resolve.lora import resolve_lora
from megatron_mpo.resolve.rules import judge
from megatron_mpo.resolve.sources import config_source, has_native_checkpoint


@dataclass(frozen=True)
class ResolvedConfig:
    """All that follows from the options, the platform and the models' config files. It never changes afterwards."""

    cfg: Config  # frozen, and with no option left to a default that depends on something else
    ignored: frozenset[str]  # the options that this run ignores
    model: ModelFiles  # of --pretrained-checkpoint
    spec: ModelSpec  # how that model is built
    teachers: dict[str, ModelSpec]  # by name, without those that are served
    draft: DraftShape | None
    reward_model: Architecture | None  # of --reward-model, unless it is served
    is_training: bool = True  # false for `eval`

    @property
    def platform(self) -> Platform:
        return self.spec.platform

    @property
    def teacher(self) -> ModelSpec | None:
        """The largest local teacher, which estimates take for every example's."""
        return max(self.teachers.values(), key=lambda each: work.per_token(each.arch), default=None)

    @property
    def yaml(self) -> str:
        """The options, as `--config` takes them."""
        return to_yaml(self.cfg, omit=self.ignored)

    @functools.cached_property
    def objective(self) -> Objective:
        """The objective, for asking what the loss needs. A task makes its own, since training changes its state."""
        return make_objective(self.cfg)

    @property
    def has_live_reference(self) -> bool:
        return self.objective.needs_reference and self.cfg.objective.reference == "model"

    @property
    def scales_images_to(self) -> int | None:
        """The pixel limit, if the model's processor cannot apply it, so that a server's client must."""
        return self.cfg.dataset.max_pixels if self.spec.arch.generic else None

    def trains(self, parameter: str) -> bool:
        """Whether the options leave a parameter unfrozen, by its name in the weight table."""
        model = self.cfg.model
        if parameter == "head.weight" and self.spec.arch.is_reward_model:
            return True
        if model.train_only_attention:
            return ".self_attention." in parameter and ".linear_proj." not in parameter
        if parameter.startswith("vision.projector."):
            return not model.freeze_vision_projection
        if parameter.startswith("vision."):
            return not model.freeze_vision_model
        return not model.freeze_language_model


def make_objective(cfg: Config) -> Objective:
    job = ObjectiveContext(bool(cfg.checkpoint.teacher_checkpoint), cfg.online.on_policy, cfg.generation.max_new_tokens)
    return choose_objective(cfg.objective, job)


def kind_in_files(cfg: Config) -> ExampleKind:
    """Which parts of its examples a run reads."""
    return ExampleKind.PROMPTS if cfg.online.on_policy else make_objective(cfg).example_kind


def reserved_tokens(cfg: Config) -> int:
    """The room to leave in a micro-batch: for an online run's responses, or a reward model's last tokens."""
    objective = make_objective(cfg)
    each = cfg.generation.max_new_tokens if cfg.online.on_policy else int(objective.trains_reward_model)
    return each * objective.example_kind.completions


def resolve(
    cfg: Config,
    platform: Platform,
    *,
    world_size: int,
    find: Callable[[str], Path] = locate.model_files,
    is_training: bool = True,
) -> ResolvedConfig:
    """Resolve a copy of `cfg`. It changes nothing and probes no machine, so it also serves to plan for another.

    `find` gives the folder with a model's config, by the model's name.
    """
    cfg = cfg.editable_copy()
    ConfigErrors(missing_for_training(OptionContext("train", cfg, {"needs_no_data": True}))).raise_if_any()
    objective = make_objective(cfg)
    resolve_lora(cfg.peft)
    model = read_model(find(config_source(cfg.checkpoint, "pretrained_checkpoint")), cfg.model.engine)
    if objective.trains_reward_model:
        if not (is_training or model.arch.is_reward_model or cfg.peft.lora_adapter):
            raise UserError(f"{cfg.checkpoint.pretrained_checkpoint} is no reward model, so it has no scores.")
        model = model.as_reward_model()
    else:
        model.arch.refuse_if_reward_model(cfg.checkpoint.pretrained_checkpoint)
    teachers = {
        name: read_model(find(config_source(cfg.checkpoint, "teacher_checkpoint", location)), model.engine)
        for name, location in cfg.checkpoint.local_teachers.items()
        if "teacher_checkpoint" in objective.uses
    }
    facts = {"world_size": world_size, "has_native_checkpoint": has_native_checkpoint(cfg.checkpoint)}
    job = OptionContext("train" if is_training else "eval", cfg, facts, objective, model, teachers.values(), platform)
    _settle_defaults(job, platform)
    ignored = judge(job)
    if model.arch.generic:
        cfg.dataset.set_default("share_prompt", False)
    if cfg.validation.best_metric and not cfg.validation.metric_for_best_model:
        metric = objective.comparable_metric if cfg.evaluates_loss else "generated/reward"
        cfg.validation.set_default("metric_for_best_model", metric)

    if isinstance(objective, DraftObjective):
        model.arch.refuse_if_generic("A draft")
    if cfg.model.quantize:
        model.arch.refuse_if_recurrent("--quantize", NOT_QUANTIZED)
    ends = cfg.model.num_layers_in_first_pipeline_stage, cfg.model.num_layers_in_last_pipeline_stage
    spec = _model_spec(cfg, model.arch, platform, ParallelDims.of(cfg.model, world_size), *ends)
    draft = _draft_shape(cfg, objective, model, spec) if isinstance(objective, DraftObjective) else None
    if cfg.checkpoint.export_megatron:
        native_form(model, "--export-megatron cannot be used")
    if model.has_tokenizer:
        override(cfg, model.media_processor(cfg.dataset).settings)
    specs = {name: _teacher_spec(cfg, teachers[name].arch, spec) for name in cfg.checkpoint.local_teachers}
    scorer = cfg.generation.reward_model
    reward_model = read_model(find(str(scorer))).arch if scorer and not is_url(scorer) else None
    return ResolvedConfig(cfg.freeze(), ignored, model, spec, specs, draft, reward_model, is_training)


def _settle_defaults(job: OptionContext, platform: Platform) -> None:
    """Give a value to each option whose default depends on the others, on the model or on the platform."""
    cfg, model, optimizer = job.cfg, job.cfg.model, job.cfg.optimizer
    override(cfg, {"precision": model.precision or platform.default_precision})
    # Transformer Engine's GEMMs ask for TF32, and LoRA and --quantize need Megatron's own layers.
    needs_local = model.precision == "fp32" or model.quantize or cfg.peft.lora_rank or job.is_generic
    default = "transformer_engine" if platform.has_transformer_engine and not needs_local else "local"
    override(cfg, {"transformer_impl": model.transformer_impl or default})
    if job.any_experts and model.tensor_model_parallel_size > 1 and not model.given("sequence_parallel"):
        model.set_default("sequence_parallel", True)
    # Overlapping the gather needs the overlapped reduction. A recipe's choice gives way to the user's.
    if not optimizer.given("overlap_grad_reduce"):
        optimizer.set_default("overlap_grad_reduce", optimizer.overlap_grad_reduce or optimizer.overlap_param_gather)
    elif not optimizer.given("overlap_param_gather"):
        optimizer.set_default("overlap_param_gather", optimizer.overlap_param_gather and optimizer.overlap_grad_reduce)
    if job.command == "eval" and not cfg.generation.given("temperature"):
        cfg.generation.set_default("temperature", 0.0)


def _model_spec(
    cfg: Config, arch: Architecture, platform: Platform, layout: ParallelDims, first: int | None, last: int | None
) -> ModelSpec:
    assert cfg.model.precision is not None
    arch.check_divides(layout)
    if cfg.model.precision == "fp8":
        arch.check_suits_fp8(layout)
    speed, encoder_trains = cfg.performance, not (cfg.model.freeze_vision_model or cfg.model.train_only_attention)
    return ModelSpec(
        arch=arch,
        layout=layout,
        stages=split_layers(arch, layout, first=first, last=last, encoder_trains=encoder_trains),
        platform=platform,
        precision=cfg.model.precision,
        transformer_engine=cfg.model.transformer_impl == "transformer_engine",
        recompute=cfg.model.recompute_granularity,
        recompute_num_layers=cfg.model.recompute_num_layers if cfg.model.recompute_method == "block" else None,
        moe_aux_loss_coeff=cfg.model.moe_aux_loss_coeff,
        tuning=Tuning(
            gradient_accumulation_fusion=speed.gradient_accumulation_fusion and not cfg.model.quantize,
            flash_attention=speed.flash_attention_impl or platform.flash_attentions[0],
            overlap_p2p_comm=speed.overlap_p2p_comm,
            moe_router_fusion=speed.moe_router_fusion,
            moe_enable_deepep=speed.moe_enable_deepep,
            tp_comm_overlap_tokens=cfg.dataset.seq_length if speed.tp_comm_overlap else None,
        ),
    )


def _teacher_spec(cfg: Config, teacher: Architecture, student: ModelSpec) -> ModelSpec:
    """The teacher on the student's layout, and with the student's pipeline stages if it is as deep."""
    ends = [len(student.stages[end]) if teacher.layers == student.arch.layers else None for end in (0, -1)]
    try:
        return _model_spec(cfg, teacher, student.platform, student.layout, *ends)
    except UserError as error:
        raise UserError(f"For --teacher-checkpoint: {error}") from None


def _draft_shape(cfg: Config, objective: DraftObjective, target: ModelFiles, spec: ModelSpec) -> DraftShape:
    """Fill in the draft options that depend on the target model, which is built as `spec`."""
    target.arch.refuse_if_recurrent("A draft", NO_ROLLBACK)
    override(cfg, with_target_defaults(cfg.draft, target.arch))
    if target.has_tokenizer:
        cfg.draft.mask_token_id = _mask_token(cfg, target)
    dtype, text = str(spec.dtype).removeprefix("torch."), target.config.get_text_config()
    shape = fit_to_target(cfg.draft, target.arch, text, has_confidence=objective.has_confidence, dtype=dtype)
    shape.arch.check_divides(spec.layout)
    return shape


def _mask_token(cfg: Config, target: ModelFiles) -> int:
    given, unused = (
        cfg.draft.mask_token_id,
        list(target.preprocessor(cfg.dataset).chat.unused_tokens(target.arch.vocab)),
    )
    if not unused:
        raise UserError("A draft needs a mask token that the tokenizer never produces, and this vocabulary has none.")
    if given is not None and given not in unused:
        raise UserError(
            f"--mask-token-id {given} is outside the vocabulary, or a token that examples can hold. "
            f"{unused[0]} is free."
        )
    return unused[0] if given is None else given
