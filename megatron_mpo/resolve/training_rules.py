"""When a job ignores the options of the media, the optimizer, the layout, the loss and saving."""

from megatron_mpo.config.schema import (
    LAYOUT_OPTIONS,
    MEDIA_OPTIONS,
    VIDEO_OPTIONS,
    DraftConfig,
    ObjectiveConfig,
    PeftConfig,
    ValidationConfig,
)
from megatron_mpo.config.user_code import users_functions
from megatron_mpo.resolve.option_rule import OptionRule, has_served_teacher, needs

FREEZE_VISION = ("freeze_vision_model", "freeze_vision_projection")
_FREEZE = (*FREEZE_VISION, "freeze_language_model")
PART_RATES = ("vision_lr", "projector_lr")
_MOMENT_TYPES = ("exp_avg_dtype", "exp_avg_sq_dtype")


def _unless_the_loss_uses(name: str, because: str) -> OptionRule:
    return OptionRule([name], lambda job: name not in job.loss_uses, because)


def _unless_the_processor_reads(name: str, because: str) -> OptionRule:
    return OptionRule([name], lambda job: job.media_options and name not in job.media_options, because)


MEDIA = (
    OptionRule(
        [*FREEZE_VISION, "media_root", "allow_remote_media", "literal_media_tags", *MEDIA_OPTIONS],
        lambda job: not job.media_options,
        "{model} reads text only",
    ),
    _unless_the_processor_reads("min_pixels", "{model} has its own way to size an image"),
    OptionRule(
        VIDEO_OPTIONS,
        lambda job: job.media_options and not set(VIDEO_OPTIONS).intersection(job.media_options),
        "video is not supported for {model}",
    ),
    _unless_the_processor_reads("video_max_pixels", "{model} scales every frame to one tile"),
)
HF_MODEL = OptionRule(
    ["hf_model"], lambda job: not job["has_native_checkpoint"], "no checkpoint is a native Megatron one"
)
VALID_SHARES = OptionRule(
    ["valid_shares"],
    lambda job: not job.cfg.has_held_out,
    "there is no --valid-data-path or --valid-fraction",
    default_passes=True,
)
TRAINING_BY_OPTIONS = (  # these need no model, loss or platform, and so no torch
    VALID_SHARES,
    OptionRule(
        ["greater_is_better"], lambda job: not job.cfg.validation.best_metric, "there is no --metric-for-best-model"
    ),
    needs(["early_stopping_threshold"], "early_stopping_patience", default_passes=True),
    needs(["early_stopping_patience"], "eval_interval"),
    needs(["load_best_model_at_end"], "save"),
    needs(["metric_for_best_model"], "save", "early_stopping_patience"),
    OptionRule(
        ValidationConfig.model_fields,
        lambda job: not job.cfg.has_held_out,
        "there is no --valid-data-path or --valid-fraction",
    ),
    needs(["eval_prompts_path"], "rewards", "environment"),
    OptionRule(
        ["eval_prompts_path"], lambda job: job["on_policy"], "an online run reads prompts from --valid-data-path"
    ),
    OptionRule(
        ["min_lr"],
        lambda job: job["lr_decay_style"] == "constant" and job["min_lr"] != job["lr"],
        "--lr-decay-style is constant",
    ),
    OptionRule(
        ["lr_decay_iters"],
        lambda job: job["lr_decay_style"] == "constant" and not job["lr_warmup_fraction"],
        "--lr-decay-style is constant",
    ),
    OptionRule(
        ["lr_wsd_decay_iters", "lr_wsd_decay_style"],
        lambda job: job["lr_decay_style"] != "WSD",
        "--lr-decay-style is not WSD",
        default_passes=True,
    ),
    needs(["optimizer_offload_fraction"], "optimizer_cpu_offload", default_passes=True),
    needs(_MOMENT_TYPES, "use_precision_aware_optimizer", default_passes=True),
    OptionRule(
        _MOMENT_TYPES, lambda job: job["optimizer_cpu_offload"], "an offloaded optimizer is fp32", default_passes=True
    ),
    OptionRule(
        ["use_precision_aware_optimizer"],
        lambda job: all(job[name] == "fp32" for name in _MOMENT_TYPES),
        "both moments are fp32",
        harmless=True,
    ),
    OptionRule(
        ["pairs_per_prompt"],
        lambda job: not job["shuffle"],
        "--no-shuffle takes the examples in file order",
        default_passes=True,
    ),
    OptionRule(
        ["export_shard_gb"],
        lambda job: not (job["export_hf"] or job["export_megatron"] or job["save_safetensors"] or job["server"]),
        "there is no --export-hf, --export-megatron or --save-safetensors",
        default_passes=True,
    ),
    OptionRule(
        ["max_lost_fraction"],
        lambda job: job["on_bad_row"] == "error",
        "any bad example stops the run without --on-bad-row skip",
        default_passes=True,
    ),
    OptionRule(
        ["save_interval_in_mins", "accept_code"],
        lambda job: not any(job[name] for name in ("save", "load", "export_hf", "export_adapter", "export_megatron")),
        "there is no --save or export",
    ),
    OptionRule(
        ["accept_code"],
        lambda job: (
            not (
                users_functions(job.cfg)
                or job["judge_server"]
                or job["reward_model"]
                or job["teacher_column"]
                or has_served_teacher(job)
                or "bradley_terry" in job["loss_types"]
            )
        ),
        "the run has no reward, loss, tool or environment of your own",
    ),
    needs(["save_optim", "save_safetensors"], "save", default_passes=True),
    needs(["profile_step_start", "profile_step_end", "profile_ranks"], "profile"),
    OptionRule(
        ["data_path", "data_weights", "media_root", "allow_remote_media", "rename_columns", "min_reward", "preprocess"],
        lambda job: job["mock_data"],
        "--mock-data makes its own examples",
        default_passes=True,
    ),
    needs(["wandb_exp_name"], "wandb_project"),
    needs(["hub_private_repo"], "push_to_hub"),
    OptionRule(
        ["push_to_hub"],
        lambda job: not (job["export_hf"] or job["export_adapter"]),
        "there is no --export-hf or --export-adapter to upload",
    ),
    needs(
        ["tensorboard", "save_interval", "most_recent_k", "async_save", "exit_interval", "exit_duration_in_mins"],
        "save",
    ),
)
TRAINING = (
    *TRAINING_BY_OPTIONS,
    HF_MODEL,
    # The layout
    OptionRule(
        ["sequence_parallel"],
        lambda job: job["tensor_model_parallel_size"] == 1,
        "--tensor-model-parallel-size is 1",
        harmless=True,
    ),
    OptionRule(
        [
            "num_layers_in_first_pipeline_stage",
            "num_layers_in_last_pipeline_stage",
            "virtual_pipeline_model_parallel_size",
        ],
        lambda job: job["pipeline_model_parallel_size"] == 1,
        "--pipeline-model-parallel-size is 1",
    ),
    OptionRule(
        ["expert_model_parallel_size", "expert_tensor_parallel_size"],
        lambda job: not job.any_experts,
        "{model} has no experts",
    ),
    OptionRule(
        ["optimizer_cpu_offload", "optimizer_offload_fraction"],
        lambda job: not job.on_gpu,
        "the run is on the CPU already",
        default_passes=True,
    ),
    OptionRule(
        ["recompute_method", "recompute_num_layers"],
        lambda job: job["recompute_granularity"] != "full",
        "--recompute-granularity is not full",
        default_passes=True,
    ),
    # Performance
    OptionRule(["flash_attention_impl"], lambda job: not job.on_gpu, "flash attention runs only on a GPU"),
    OptionRule(["flash_attention_impl"], lambda job: job["precision"] == "fp32", "flash attention has no fp32"),
    OptionRule(
        ["gradient_accumulation_fusion"],
        lambda job: job["quantize"],
        "--quantize takes each weight's gradient through its fake quantization",
    ),
    OptionRule(
        ["overlap_p2p_comm"],
        lambda job: job["pipeline_model_parallel_size"] == 1 or (job["virtual_pipeline_model_parallel_size"] or 1) == 1,
        "there are no virtual pipeline stages",
    ),
    OptionRule(["moe_router_fusion", "moe_enable_deepep"], lambda job: not job.has_experts, "{model} has no experts"),
    # What trains
    OptionRule(
        [*_FREEZE, *PART_RATES, "moe_aux_loss_coeff"],
        lambda job: job["train_only_attention"],
        "--train-only-attention decides what trains",
    ),
    OptionRule(["vision_lr"], lambda job: job["freeze_vision_model"], "the vision encoder is frozen"),
    OptionRule(["projector_lr"], lambda job: job["freeze_vision_projection"], "the projector is frozen"),
    OptionRule(PART_RATES, lambda job: not job.media_options, "{model} reads text only"),
    OptionRule(["moe_aux_loss_coeff"], lambda job: job["freeze_language_model"], "the routers are frozen"),
    OptionRule(["moe_aux_loss_coeff"], lambda job: job["lora_rank"], "LoRA leaves the routers frozen", harmless=True),
    OptionRule(["moe_aux_loss_coeff"], lambda job: not job.has_experts, "{model} has no experts"),
    needs(
        ["lora_alpha", "lora_targets", "lora_dropout", "modules_to_save", "export_adapter", "merge_in_fp32"],
        "lora_rank",
    ),
    OptionRule(
        ["merge_in_fp32"], lambda job: not (job["export_hf"] or job["export_megatron"]), "there is no --export-hf"
    ),
    OptionRule(
        ["lora_targets", "modules_to_save", *_FREEZE, "train_only_attention"],
        lambda job: job["lora_adapter"],
        "--lora-adapter decides which layers train",
    ),
    # The loss
    *(
        _unless_the_loss_uses(name, "the loss ({loss}) does not use it")
        for name in ObjectiveConfig.model_fields
        if name not in ("loss_types", "loss_weights")
    ),
    _unless_the_loss_uses("truncate_responses", "the loss ({loss}) takes responses whole, as they were sampled"),
    OptionRule(
        ["calculate_per_token_loss"],
        lambda job: {"grpo", "dapo", "gkd"}.intersection(job["loss_types"]),
        "the loss ({loss}) is a mean over tokens already",
        harmless=True,
    ),
    OptionRule(
        ["train_empty_think"],
        lambda job: job["loss_scale"] == "ignore_empty_think",
        "--loss-scale ignore_empty_think leaves the empty reasoning out of the loss",
    ),
    OptionRule(
        ["min_reward"],
        lambda job: job.reads_rollouts or job.takes_pairs,
        "it selects the rollouts that sft or a draft trains on",
    ),
    OptionRule(["loss_scale"], lambda job: job.reads_rollouts, "a rollout is trained as sampled", default_passes=True),
    OptionRule(["loss_turns"], lambda job: job.reads_rollouts, "a rollout is trained as sampled", default_passes=True),
    _unless_the_loss_uses("teacher_checkpoint", "the loss ({loss}) has no teacher"),
    OptionRule(["teacher_column"], lambda job: not any(job.cfg.checkpoint.teachers), "no teacher has a name"),
    OptionRule(["teacher_top_k"], lambda job: not has_served_teacher(job), "no teacher is served"),
    OptionRule(
        ["reference_checkpoint"],
        lambda job: "reference" not in job.loss_uses and not (job.command == "eval" and job.cfg.has_rewards),
        "the loss ({loss}) has no reference",
    ),
    OptionRule(["quantize"], lambda job: "bradley_terry" in job["loss_types"], "a reward model has no quantized form"),
    # Drafts
    OptionRule(
        ["markov_head_type", "confidence_head_with_markov"], lambda job: not job["markov_rank"], "--markov-rank is 0"
    ),
    _unless_the_loss_uses("confidence_head_with_markov", "the loss has no draft_confidence"),
    OptionRule(DraftConfig.model_fields, lambda job: not job.trains_draft, "the loss ({loss}) trains no draft"),
    OptionRule(
        [*_FREEZE, *PART_RATES, "train_only_attention", "moe_aux_loss_coeff", *PeftConfig.model_fields, "quantize"],
        lambda job: job.trains_draft,
        "a draft's target model is wholly frozen",
    ),
)
ON_TRANSFORMERS = (
    OptionRule(
        [
            *(name for name in LAYOUT_OPTIONS if name not in ("micro_batch_size", "prefetch_gb", "transformer_impl")),
            *("share_prompt", "gradient_accumulation_fusion", "recompute_method", "recompute_num_layers", "quantize"),
            *("overlap_grad_reduce", "overlap_param_gather", "optimizer_cpu_offload", "optimizer_offload_fraction"),
            *("use_precision_aware_optimizer", *_MOMENT_TYPES, "train_only_attention", "moe_aux_loss_coeff"),
            *("router_replay", "min_pixels", *VIDEO_OPTIONS),
        ],
        lambda job: job.is_generic,
        "{model} runs on --engine transformers, which does not have it",
    ),
)
