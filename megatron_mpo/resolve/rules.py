"""The one table that judges a job's options: those that it would ignore, and those that cannot work together.

Giving an option that would be ignored is an error, unless it is harmless. Nothing here imports torch.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from megatron_mpo.config.schema import (
    CORRECTION_OPTIONS,
    EVAL_OPTIONS,
    LAYOUT_OPTIONS,
    MEDIA_OPTIONS,
    SECTION_OF,
    VIDEO_OPTIONS,
    DraftConfig,
    EpisodeConfig,
    GenerationConfig,
    JudgeConfig,
    ObjectiveConfig,
    OnlineConfig,
    PeftConfig,
    ValidationConfig,
    WeightSyncConfig,
)
from megatron_mpo.config.section import flag, is_url
from megatron_mpo.config.user_code import JUDGE, MODEL, users_functions
from megatron_mpo.errors import ConfigErrors
from megatron_mpo.resolve import OptionContext, conflicts
from megatron_mpo.resolve.conflicts import Check

_FREEZE_VISION = ("freeze_vision_model", "freeze_vision_projection")
_FREEZE = (*_FREEZE_VISION, "freeze_language_model")
_PART_RATES = ("vision_lr", "projector_lr")
_MOMENT_TYPES = ("exp_avg_dtype", "exp_avg_sq_dtype")
_OFF_AT_ZERO: tuple[str, ...] = (
    "min_lr",
    "label_smoothing",
    "moe_aux_loss_coeff",
    "simpo_gamma",
    "lora_dropout",
    *_PART_RATES,
)
_OFF_AT_ZERO += ("teacher_advantage", "center_rewards_coefficient")
_OFF = (("bco_shift", "none"), ("reference", "model"), ("router_replay", "off"))
_OF_AN_ADAPTER = ("lora_rank", "lora_alpha")


@dataclass(frozen=True)
class OptionRule:
    """When a job ignores some options."""

    options: Collection[str]
    when: Callable[[OptionContext], object]
    because: str  # a format string, with the job's `cfg`, its `loss` and its `model`
    default_passes: bool = False  # whether the user may still give the option its default value
    harmless: bool = False  # whether the run is what the user asked for all the same, so that it only says so


def _needs(options: Collection[str], *any_of: str, default_passes: bool = False) -> OptionRule:
    """The options are ignored unless one of `any_of` is set."""
    listed = " or ".join(filter(None, (", ".join(map(flag, any_of[:-1])), flag(any_of[-1]))))
    return OptionRule(
        options, lambda job: not any(job[name] for name in any_of), f"there is no {listed}", default_passes
    )


def _unless_the_loss_uses(name: str, because: str) -> OptionRule:
    return OptionRule([name], lambda job: name not in job.loss_uses, because)


def _unless_the_processor_reads(name: str, because: str) -> OptionRule:
    return OptionRule([name], lambda job: job.media_options and name not in job.media_options, because)


def _has_served_teacher(job: OptionContext) -> bool:
    return any(map(is_url, job.cfg.checkpoint.teachers.values()))


def _has_server(job: OptionContext) -> bool:
    return bool(job["server"] or job["judge_server"] or is_url(job["reward_model"]) or _has_served_teacher(job))


def _judge_reads_truth(job: OptionContext) -> bool:
    return JUDGE in job.reward_names and not job["judge_prompt"]


_MEDIA = (
    OptionRule(
        [*_FREEZE_VISION, "media_root", "allow_remote_media", "literal_media_tags", *MEDIA_OPTIONS],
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
_HF_MODEL = OptionRule(
    ["hf_model"], lambda job: not job["has_native_checkpoint"], "no checkpoint is a native Megatron one"
)
_VALID_SHARES = OptionRule(
    ["valid_shares"],
    lambda job: not job.cfg.has_held_out,
    "there is no --valid-data-path or --valid-fraction",
    default_passes=True,
)
_TRAINING = (
    _VALID_SHARES,
    OptionRule(
        ["greater_is_better"], lambda job: not job.cfg.validation.best_metric, "there is no --metric-for-best-model"
    ),
    _needs(["early_stopping_threshold"], "early_stopping_patience", default_passes=True),
    _needs(["early_stopping_patience"], "eval_interval"),
    _needs(["load_best_model_at_end"], "save"),
    _needs(["metric_for_best_model"], "save", "early_stopping_patience"),
    OptionRule(
        ValidationConfig.model_fields,
        lambda job: not job.cfg.has_held_out,
        "there is no --valid-data-path or --valid-fraction",
    ),
    _needs(["eval_prompts_path"], "rewards", "environment"),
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
    _needs(["optimizer_offload_fraction"], "optimizer_cpu_offload", default_passes=True),
    _needs(_MOMENT_TYPES, "use_precision_aware_optimizer", default_passes=True),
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
                or _has_served_teacher(job)
                or "bradley_terry" in job["loss_types"]
            )
        ),
        "the run has no reward, loss, tool or environment of your own",
    ),
    _needs(["save_optim", "save_safetensors"], "save", default_passes=True),
    _HF_MODEL,
    _needs(["profile_step_start", "profile_step_end", "profile_ranks"], "profile"),
    OptionRule(
        ["data_path", "data_weights", "media_root", "allow_remote_media", "rename_columns", "min_reward", "preprocess"],
        lambda job: job["mock_data"],
        "--mock-data makes its own examples",
        default_passes=True,
    ),
    _needs(["wandb_exp_name"], "wandb_project"),
    _needs(["hub_private_repo"], "push_to_hub"),
    OptionRule(
        ["push_to_hub"],
        lambda job: not (job["export_hf"] or job["export_adapter"]),
        "there is no --export-hf or --export-adapter to upload",
    ),
    _needs(
        ["tensorboard", "save_interval", "most_recent_k", "async_save", "exit_interval", "exit_duration_in_mins"],
        "save",
    ),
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
        [*_FREEZE, *_PART_RATES, "moe_aux_loss_coeff"],
        lambda job: job["train_only_attention"],
        "--train-only-attention decides what trains",
    ),
    OptionRule(["vision_lr"], lambda job: job["freeze_vision_model"], "the vision encoder is frozen"),
    OptionRule(["projector_lr"], lambda job: job["freeze_vision_projection"], "the projector is frozen"),
    OptionRule(_PART_RATES, lambda job: not job.media_options, "{model} reads text only"),
    OptionRule(["moe_aux_loss_coeff"], lambda job: job["freeze_language_model"], "the routers are frozen"),
    OptionRule(["moe_aux_loss_coeff"], lambda job: job["lora_rank"], "LoRA leaves the routers frozen", harmless=True),
    OptionRule(["moe_aux_loss_coeff"], lambda job: not job.has_experts, "{model} has no experts"),
    _needs(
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
    OptionRule(["teacher_top_k"], lambda job: not _has_served_teacher(job), "no teacher is served"),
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
        [*_FREEZE, *_PART_RATES, "train_only_attention", "moe_aux_loss_coeff", *PeftConfig.model_fields, "quantize"],
        lambda job: job.trains_draft,
        "a draft's target model is wholly frozen",
    ),
)
_REWARDS = (
    _needs(EpisodeConfig.model_fields.keys() - {"tools", "environment"}, "tools", "environment"),
    OptionRule(["reward_timeout"], lambda job: not job["rewards"], "there are no --rewards"),
    OptionRule(["format_pattern"], lambda job: "format" not in job.reward_names, "--rewards does not list format"),
    OptionRule(
        ["answer_column"],
        lambda job: not ({"answer", "iou"}.intersection(job.reward_names) or _judge_reads_truth(job)),
        "--rewards does not list answer or iou, or a judge with the default prompt",
    ),
    OptionRule(
        ["soft_punish_cache"],
        lambda job: "soft_overlong" not in job.reward_names,
        "--rewards does not list soft_overlong",
    ),
    OptionRule(["reward_model"], lambda job: MODEL not in job.reward_names, "--rewards does not list model"),
    OptionRule(JudgeConfig.model_fields, lambda job: JUDGE not in job.reward_names, "--rewards does not list judge"),
    OptionRule(
        ["threaded_rewards"],
        lambda job: not set(job.reward_names).intersection(users_functions(job.cfg)),
        "--rewards lists no function of your own",
    ),
)
_ON_TRANSFORMERS = (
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
_REQUESTS = ("timeout", "retries")
_NO_SERVER = OptionRule(
    _REQUESTS, lambda job: not _has_server(job), "there is no --server, or other server", default_passes=True
)
_SAMPLING = ("num_generations", "temperature", "top_p")
_ONLY_PROMPTS = OptionRule(
    ["sampling_temperature", "truncate_responses", "loss_scale", "loss_turns", "pairs_per_prompt", "min_reward"],
    lambda job: job["on_policy"],
    "an online run reads only prompts, and trains on responses as it samples them",
    default_passes=True,
)
_GENERATING_IN_TRAINING = (
    *_REWARDS,
    OptionRule(["top_logprobs"], lambda job: True, "it is for sample-rollouts"),
    OptionRule(["method", "kept_fraction"], lambda job: True, "it is for build-pairs"),
    OptionRule(["max_pairs"], lambda job: not job.takes_pairs, "the loss ({loss}) takes no pairs"),
    _needs(["max_resample_times"], "dynamic_sample"),
    OptionRule(
        ["dynamic_sample", "max_resample_times"], lambda job: "gkd" in job["loss_types"], "gkd reads no rewards"
    ),
    OptionRule(
        ["dynamic_sample", "max_resample_times", "advantage_function", "scale_rewards", "multi_objective_aggregation"],
        lambda job: job["teacher_advantage"] and not job.cfg.has_rewards,
        "there are no --rewards",
    ),
    _needs(["log_prompts"], "save"),
    _needs(["groups_in_flight"], "max_staleness"),
    OptionRule(["router_replay"], lambda job: not job.has_experts, "{model} has no experts", default_passes=True),
    OptionRule(["weight_bucket_gb"], lambda job: job["weight_sync_mode"] != "nccl", "--weight-sync-mode is not nccl"),
    OptionRule(CORRECTION_OPTIONS[1:], lambda job: not job[CORRECTION_OPTIONS[0]], "the correction is turned off"),
    OptionRule(
        ["weight_sync_dir"], lambda job: job["weight_sync_mode"] == "nccl", "--weight-sync-mode nccl writes no files"
    ),
    _needs(
        ["server_api", "served_model_name", "max_staleness", *WeightSyncConfig.model_fields],
        "server",
        default_passes=True,
    ),
    _NO_SERVER,
    _ONLY_PROMPTS,
    OptionRule(
        [
            *(*_SAMPLING, *CORRECTION_OPTIONS, "max_pairs", "multi_objective_aggregation"),
            *OnlineConfig.model_fields.keys() - {"on_policy"},
        ],
        lambda job: not job["on_policy"],
        "the run trains on stored responses. The recipes grpo_online, mpo_online and distill_online sample their own",
    ),
    OptionRule(
        [
            *GenerationConfig.model_fields.keys() - {"max_new_tokens", "concurrency", *_REQUESTS},
            *WeightSyncConfig.model_fields,
            *EpisodeConfig.model_fields,
            *JudgeConfig.model_fields,
        ],
        lambda job: not job.cfg.generates,
        "the run generates nothing: that takes an online recipe, or --rewards with held-out examples",
    ),
    OptionRule(
        ["concurrency", *_REQUESTS],
        lambda job: not (job.cfg.generates or _has_served_teacher(job)),
        "the run generates nothing: that takes an online recipe, or --rewards with held-out examples",
    ),
    OptionRule(
        ["max_new_tokens"],
        lambda job: not (job.cfg.generates or "max_new_tokens" in job.loss_uses),
        "the run generates nothing: that takes an online recipe, or --rewards with held-out examples",
    ),
)
_EVALUATING = (
    *_REWARDS,
    OptionRule(["top_p"], lambda job: not job["temperature"], "--temperature is 0", default_passes=True),
    OptionRule(
        ["temperature", "top_p", "num_generations", "server", *EpisodeConfig.model_fields],
        lambda job: not job.cfg.has_rewards,
        "eval generates only with --rewards",
    ),
    OptionRule(
        ["concurrency"],
        lambda job: not (job.cfg.has_rewards or _has_served_teacher(job)),
        "eval generates only with --rewards",
    ),
    OptionRule(
        ["max_new_tokens"],
        lambda job: not (job.cfg.has_rewards or "max_new_tokens" in job.loss_uses),
        "eval generates only with --rewards",
    ),
    OptionRule(
        [
            *ObjectiveConfig.model_fields.keys() - {"loss_types", "loss_weights"},
            *("teacher_checkpoint", "truncate_responses", "loss_scale", "loss_turns", "share_prompt", "quantize"),
        ],
        lambda job: job["on_policy"],
        "with --on-policy, eval reads only prompts and computes no loss",
    ),
    OptionRule(
        [name for name in LAYOUT_OPTIONS if name != "transformer_impl"],  # `resolve` has set that one by now
        lambda job: job["on_policy"],
        "each rank generates with a whole model",
        harmless=True,
    ),
    OptionRule(
        sorted(SECTION_OF.keys() - EVAL_OPTIONS - {*_OF_AN_ADAPTER}), lambda job: True, "only training reads it"
    ),
    OptionRule(
        ["load"], lambda job: True, "eval takes a run's checkpoint as --pretrained-checkpoint, or as --lora-adapter"
    ),
    _needs(_OF_AN_ADAPTER, "lora_adapter"),
    _NO_SERVER,
    _needs(["server_api", "served_model_name"], "server"),
    conflicts.generating_in_eval,
)
_SERVER = (
    _needs(["server_api", "served_model_name"], "server"),
    OptionRule(["precision"], lambda job: job["server"] and not job["teacher_checkpoint"], "the model is the server's"),
)

RULES: dict[str, tuple[OptionRule | Check, ...]] = {
    "train at once": (conflicts.missing_for_training, *conflicts.OF_OPTIONS_ALONE),
    "train": (*_TRAINING, *_GENERATING_IN_TRAINING, *_MEDIA, *_ON_TRANSFORMERS, *conflicts.OF_TRAINING),
    "train with data": (conflicts.schedule, conflicts.best_metric),
    "eval at once": (conflicts.missing_for_eval,),
    "eval": (*_TRAINING, *_MEDIA, *_EVALUATING, *_ON_TRANSFORMERS, *conflicts.OF_EVAL),
    "sample-rollouts": (
        *_MEDIA,
        *_SERVER,
        *_REWARDS,
        _NO_SERVER,
        OptionRule(
            ["concurrency"],
            lambda job: not (_has_server(job) or users_functions(job.cfg)),
            "there is no --server, judge or function of your own",
        ),
        _needs(["top_logprobs"], "teacher_checkpoint"),
        conflicts.episodes_need_tokens,
        conflicts.one_local_teacher,
        conflicts.rewards,
    ),
    "score-rollouts": (*_MEDIA, *_REWARDS, _NO_SERVER, conflicts.rewards),
    "build-pairs": (
        *_MEDIA,
        *_SERVER,
        _needs(["concurrency", *_REQUESTS], "server"),
        OptionRule(
            ["answer_column"],
            lambda job: job["method"] in ("dropout", "reward"),
            "--method {cfg.pairs.method} reads no ground truth",
        ),
        OptionRule(
            ["kept_fraction", "server", "max_new_tokens", "temperature", "top_p"],
            lambda job: job["method"] in ("correctness", "reward"),
            "--method {cfg.pairs.method} generates nothing",
            default_passes=True,
        ),
    ),
    "launch": (
        *conflicts.OF_OPTIONS_ALONE,
        OptionRule(
            ["gpus", "gpu_memory_gb", "example_tokens", "response_tokens", "gpu_type"],
            lambda job: not job["dry_run"],
            "it is for --dry-run, and torchrun sets the ranks of a real run",
        ),
    ),
    "cache": (_needs(["older_than_days", "max_gb"], "prune"),),
    "convert-checkpoint": (
        OptionRule(["merge_into"], lambda job: job["action"] not in ("export", "merge"), "it is for export"),
        OptionRule(
            ["max_shard_gb"],
            lambda job: job["action"] not in ("export", "merge") and job["keys"] != "megatron",
            "it is for export, and for import --keys megatron",
        ),
        OptionRule(["keys"], lambda job: job["action"] != "import", "it is for import"),
        _HF_MODEL,
    ),
    "check-data": (
        *_MEDIA,
        *_REWARDS,
        _HF_MODEL,
        _ONLY_PROMPTS,
        _VALID_SHARES,
        # These are harmless, so that the command takes the run_config.yaml of any run.
        OptionRule(["max_new_tokens"], lambda job: not job["on_policy"], "the recipe is not online", harmless=True),
        OptionRule(
            ["rewards", "tools", "environment"],
            lambda job: not job.cfg.generates,
            "the run would generate nothing",
            harmless=True,
        ),
        conflicts.rewards,
    ),
    **dict.fromkeys(("eval-draft", "quantize", "to-mla"), _MEDIA),
}
"""The rules of each command. Those `at once` need only the options, and those `with data` the examples too.

`launch` is the command line of `train`, whose own flags a Python caller does not have.
"""


def judge(job: OptionContext) -> frozenset[str]:
    """Refuse, in one message, all that is wrong with a job's options. Reset in `job.cfg` those that it ignores.

    Returns the names of the ignored options.
    """
    cfg, errors, rules = job.cfg, ConfigErrors(), RULES[job.command]
    ignoring = [rule for rule in rules if isinstance(rule, OptionRule) and rule.when(job)]
    ignored = [(name, rule) for rule in ignoring for name in rule.options]
    # If several rules apply to an option, the later one is the more basic reason.
    for name, rule in {name: rule for name, rule in ignored if _asks_for_something(job, name, rule)}.items():
        because = rule.because.format(cfg=cfg, loss=job.objective, model=job.model and job.model.arch.name)
        if rule.harmless:
            cfg.command_line.harmless.append(f"{flag(name)} ({because})")
        else:
            where = f" ({SECTION_OF[name]}.{name} in a config)" if name in SECTION_OF else ""
            errors.add(f"{cfg.flag_of(name)} would have no effect, because {because}. Remove it{where}.")
    names = frozenset(name for name, _ in ignored)
    for name in names & SECTION_OF.keys():
        cfg.reset(name)
    for check in (rule for rule in rules if not isinstance(rule, OptionRule)):
        with errors.collecting():
            errors.add(*check(job))
    errors.raise_if_any()
    return names


def _asks_for_something(job: OptionContext, name: str, rule: OptionRule) -> bool:
    """Whether the user gave the option a value other than "off". Turning off an ignored option is no error."""
    value = job[name]
    if name not in SECTION_OF:
        return value is not None
    section = job.cfg.section_of(name)
    if not section.given(name) or (rule.default_passes and value == section.default(name)):
        return False
    if name.endswith("_parallel_size"):
        return value != 1
    if name in _OFF_AT_ZERO:
        return value != 0
    return value is not False and value != [] and (name, value) not in _OFF
