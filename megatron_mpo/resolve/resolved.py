"""From the user's config to a `ResolvedConfig`. Whatever cannot work is refused here, before any weights load."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.checkpoint import locate
from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.checks import check_config, turn_on
from megatron_mpo.config.ignored import OptionContext, reject_or_reset_ignored
from megatron_mpo.config.overrides import override, to_yaml
from megatron_mpo.config.tuned import for_job
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import NOT_QUANTIZED, Architecture
from megatron_mpo.models.draft.shape import DraftShape
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.opening import native_form
from megatron_mpo.models.spec import ModelSpec, split_layers
from megatron_mpo.objectives.choice import choose_objective
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.parallel.layout import ParallelDims
from megatron_mpo.records import ExampleKind
from megatron_mpo.resolve.draft import resolve_draft
from megatron_mpo.resolve.generation import resolve_generation
from megatron_mpo.resolve.lora import resolve_lora
from megatron_mpo.resolve.sources import config_source, has_native_checkpoint
from megatron_mpo.resolve.tuning import check_profiling, resolve_tuning, settle_overlap


@dataclass(frozen=True)
class ResolvedConfig:
    """All that follows from the options, the platform and the models' config files. It never changes afterwards."""

    cfg: Config  # frozen, and with no option left to a default that depends on something else
    ignored: frozenset[str]  # the options that this run ignores
    model: ModelFiles  # of --pretrained-checkpoint
    spec: ModelSpec  # how that model is built
    teacher: ModelSpec | None
    draft: DraftShape | None
    is_training: bool = True  # false for `eval`

    @property
    def platform(self) -> Platform:
        return self.spec.platform

    @property
    def yaml(self) -> str:
        """The options, as `--config` takes them."""
        return to_yaml(self.cfg, omit=self.ignored)

    @functools.cached_property
    def objective(self) -> Objective:
        """The objective, for asking what the loss needs. A task makes its own, since training changes its state."""
        return make_objective(self.cfg)

    @property
    def shares_prompts(self) -> bool:
        return self.cfg.dataset.share_prompt and "share_prompt" in self.objective.uses

    @property
    def generates(self) -> bool:
        """Whether the run generates responses: to train on, or to evaluate."""
        return self.cfg.online.on_policy or bool(self.cfg.generation.rewards)

    def trains(self, parameter: str) -> bool:
        """Whether the options leave a parameter unfrozen, by its name in the weight table."""
        model = self.cfg.model
        if model.train_only_attention:
            return ".self_attention." in parameter and ".linear_proj." not in parameter
        if parameter.startswith("vision.projector."):
            return not model.freeze_vision_projection
        if parameter.startswith("vision."):
            return not model.freeze_vision_model
        return not model.freeze_language_model


def make_objective(cfg: Config) -> Objective:
    return choose_objective(cfg.objective, has_teacher=bool(cfg.checkpoint.teacher_checkpoint))


def kind_in_files(cfg: Config) -> ExampleKind:
    """Which parts of its examples a run reads."""
    return ExampleKind.PROMPTS if cfg.online.on_policy else make_objective(cfg).example_kind


def reserved_tokens(cfg: Config) -> int:
    """The room that a prompt must leave in a micro-batch, for the responses that an online run samples."""
    return cfg.generation.max_new_tokens * make_objective(cfg).example_kind.completions if cfg.online.on_policy else 0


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
    cfg = for_job(cfg, gpus=world_size, gpu_gib=platform.gpu_gib)
    check_config(cfg, needs_data=False)
    objective = make_objective(cfg)
    resolve_lora(cfg.peft)
    if is_training:
        check_profiling(cfg, world_size)
        if "kto" in objective.weights and cfg.train.global_batch_size < 2:
            raise UserError(
                "kto estimates its KL term from the other responses of a step, so --global-batch-size must be at least "
                "2. --loss-types apo_zero_unpaired has no such term."
            )
        if "kto" in objective.weights and cfg.dataset.pairs_per_prompt > 1:
            raise UserError(
                "kto estimates its KL term by giving each prompt the response of the example before it, which "
                f"--pairs-per-prompt {cfg.dataset.pairs_per_prompt} makes a response to the same prompt. Remove that "
                "option, or use --loss-types apo_zero_unpaired, which has no such term."
            )
    else:
        _resolve_for_evaluation(cfg, objective)
    _resolve_for_platform(cfg, platform)

    model, teacher = read_model(find(config_source(cfg.checkpoint, "pretrained_checkpoint"))), None
    if cfg.checkpoint.teacher_checkpoint and "teacher_checkpoint" in objective.uses:
        teacher = read_model(find(config_source(cfg.checkpoint, "teacher_checkpoint")))
    job = OptionContext(
        "train" if is_training else "eval",
        cfg,
        model=model.arch.name,
        media_options=model.family.media_processor.options,
        has_experts=bool(model.arch.experts),
        teacher_has_experts=bool(teacher and teacher.arch.experts),
        loss=str(objective),
        loss_uses=objective.uses,
        reads_rollouts=objective.example_kind.is_rollouts,
        on_gpu=platform.is_gpu,
        has_native_checkpoint=has_native_checkpoint(cfg.checkpoint),
    )
    ignored = reject_or_reset_ignored(job)
    if is_training:
        resolve_generation(cfg, objective)
        if cfg.validation.best_metric and not cfg.validation.metric_for_best_model:
            metric = "generated/reward" if cfg.online.on_policy else objective.comparable_metric
            cfg.validation.set_default("metric_for_best_model", metric)
    _resolve_for_model(cfg, model.arch, any_experts=job.has_experts or job.teacher_has_experts)

    ends = cfg.model.num_layers_in_first_pipeline_stage, cfg.model.num_layers_in_last_pipeline_stage
    spec = _model_spec(cfg, model.arch, platform, ParallelDims.of(cfg.model, world_size), *ends)
    draft = resolve_draft(cfg, objective, model, spec)
    if cfg.checkpoint.export_megatron and draft:
        raise UserError("--export-megatron cannot be used: Megatron has no model for a draft. Use --export-hf.")
    if cfg.checkpoint.export_megatron:
        native_form(model, "--export-megatron cannot be used")
    if model.has_tokenizer:
        override(cfg, model.media_processor(cfg.dataset).settings)
    teacher_spec = _teacher_spec(cfg, teacher.arch, spec) if teacher and cfg.checkpoint.teacher_checkpoint else None
    return ResolvedConfig(cfg.freeze(), ignored, model, spec, teacher_spec, draft, is_training)


def _resolve_for_evaluation(cfg: Config, objective: Objective) -> None:
    if "draft" in objective.uses:
        raise UserError(f"eval cannot score a draft's loss ({objective}). `megatron-mpo eval-draft` measures a draft.")
    if not cfg.generation.given("temperature"):
        cfg.generation.set_default("temperature", 0.0)


def _model_spec(
    cfg: Config, arch: Architecture, platform: Platform, layout: ParallelDims, first: int | None, last: int | None
) -> ModelSpec:
    assert cfg.model.precision is not None
    arch.check_divides(layout)
    if cfg.model.precision == "fp8":
        arch.check_suits_fp8(layout)
    encoder_trains = not (cfg.model.freeze_vision_model or cfg.model.train_only_attention)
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
        tuning=resolve_tuning(cfg, arch, layout, platform),
    )


def _teacher_spec(cfg: Config, teacher: Architecture, student: ModelSpec) -> ModelSpec:
    """The teacher on the student's layout, and with the student's pipeline stages if it is as deep."""
    ends = [len(student.stages[end]) if teacher.layers == student.arch.layers else None for end in (0, -1)]
    try:
        return _model_spec(cfg, teacher, student.platform, student.layout, *ends)
    except UserError as error:
        raise UserError(f"For --teacher-checkpoint: {error}") from None


def _resolve_for_platform(cfg: Config, platform: Platform) -> None:
    """Choose the precision and the layer implementation."""
    model = cfg.model
    override(cfg, {"precision": model.precision or platform.default_precision})
    if model.quantize and cfg.peft.lora_rank:
        raise UserError(
            "--quantize cannot train with LoRA: a server quantizes the merged weights, which the run never has."
        )
    if model.quantize or cfg.peft.lora_rank:
        # Transformer Engine fuses each norm into the next linear layer, so that layer's input is never seen.
        if model.transformer_impl == "transformer_engine" or model.precision == "fp8":
            raise UserError(
                f"{'--quantize' if model.quantize else 'LoRA'} needs Megatron's own layers, and so neither "
                "Transformer Engine nor --precision fp8."
            )
        model.transformer_impl = "local"
    prefers_engine = platform.has_transformer_engine and model.precision != "fp32"  # its GEMMs ask for TF32
    model.transformer_impl = model.transformer_impl or ("transformer_engine" if prefers_engine else "local")
    if model.transformer_impl == "transformer_engine" and not platform.has_transformer_engine:
        raise UserError("--transformer-impl transformer_engine needs a GPU, and the package's te extra.")
    if model.precision == "fp8" and model.transformer_impl == "local":
        raise UserError("--precision fp8 needs a GPU and Transformer Engine's layers, from the package's te extra.")
    if model.precision == "fp8" and cfg.objective.reference == "cache":
        raise UserError(
            "--reference cache cannot be used with --precision fp8, where an example's log-probs depend on the rest "
            "of its micro-batch. Use --reference model."
        )
    settle_overlap(cfg)


def _resolve_for_model(cfg: Config, arch: Architecture, *, any_experts: bool) -> None:
    model = cfg.model
    if any_experts and model.tensor_model_parallel_size > 1:
        turn_on(cfg, "sequence_parallel", needed_by="Tensor parallelism in a model with experts")
    if model.quantize:
        arch.refuse_if_recurrent("--quantize", NOT_QUANTIZED)
    if arch.experts and model.quantize not in (None, "fp8"):
        raise UserError(f"--quantize {model.quantize} has no export for a model with experts. Use fp8.")
    if arch.max_positions and cfg.dataset.seq_length > arch.max_positions:
        raise UserError(
            f"--seq-length {cfg.dataset.seq_length} is above the model's {arch.max_positions} positions, beyond which "
            "its dynamic RoPE depends on a sequence's length. Lower it."
        )
    vision_trains = arch.vision and not (model.freeze_vision_model and model.freeze_vision_projection)
    if model.freeze_language_model and not vision_trains:
        raise UserError("Every part of the model is frozen, so nothing would train. Remove a --freeze option.")
