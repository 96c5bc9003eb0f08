"""When a job ignores the options of sampling, rewards and servers, and what `eval` ignores."""

from megatron_mpo.config.schema import (
    CORRECTION_OPTIONS,
    EVAL_OPTIONS,
    LAYOUT_OPTIONS,
    SECTION_OF,
    EpisodeConfig,
    GenerationConfig,
    JudgeConfig,
    ObjectiveConfig,
    OnlineConfig,
    WeightSyncConfig,
)
from megatron_mpo.config.user_code import JUDGE, MODEL, users_functions
from megatron_mpo.resolve import OptionContext, conflicts
from megatron_mpo.resolve.option_rule import OptionRule, has_served_teacher, has_server, needs

_OF_AN_ADAPTER = ("lora_rank", "lora_alpha")


def _judge_reads_truth(job: OptionContext) -> bool:
    return JUDGE in job.reward_names and not job["judge_prompt"]


REWARDS = (
    needs(EpisodeConfig.model_fields.keys() - {"tools", "environment"}, "tools", "environment"),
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
REQUESTS = ("timeout", "retries")
NO_SERVER = OptionRule(
    REQUESTS, lambda job: not has_server(job), "there is no --server, or other server", default_passes=True
)
_SAMPLING = ("num_generations", "temperature", "top_p")
ONLY_PROMPTS = OptionRule(
    ["sampling_temperature", "truncate_responses", "loss_scale", "loss_turns", "pairs_per_prompt", "min_reward"],
    lambda job: job["on_policy"],
    "an online run reads only prompts, and trains on responses as it samples them",
    default_passes=True,
)
GENERATING_IN_TRAINING = (
    *REWARDS,
    OptionRule(["top_logprobs"], lambda job: True, "it is for sample-rollouts"),
    OptionRule(["method", "kept_fraction"], lambda job: True, "it is for build-pairs"),
    OptionRule(["max_pairs"], lambda job: not job.takes_pairs, "the loss ({loss}) takes no pairs"),
    needs(["max_resample_times"], "dynamic_sample"),
    OptionRule(
        ["dynamic_sample", "max_resample_times"], lambda job: "gkd" in job["loss_types"], "gkd reads no rewards"
    ),
    OptionRule(
        ["dynamic_sample", "max_resample_times", "advantage_function", "scale_rewards", "multi_objective_aggregation"],
        lambda job: job["teacher_advantage"] and not job.cfg.has_rewards,
        "there are no --rewards",
    ),
    needs(["log_prompts"], "save"),
    needs(["groups_in_flight"], "max_staleness"),
    OptionRule(["router_replay"], lambda job: not job.has_experts, "{model} has no experts", default_passes=True),
    OptionRule(["weight_bucket_gb"], lambda job: job["weight_sync_mode"] != "nccl", "--weight-sync-mode is not nccl"),
    OptionRule(CORRECTION_OPTIONS[1:], lambda job: not job[CORRECTION_OPTIONS[0]], "the correction is turned off"),
    OptionRule(
        ["weight_sync_dir"], lambda job: job["weight_sync_mode"] == "nccl", "--weight-sync-mode nccl writes no files"
    ),
    needs(
        ["server_api", "served_model_name", "max_staleness", *WeightSyncConfig.model_fields],
        "server",
        default_passes=True,
    ),
    NO_SERVER,
    ONLY_PROMPTS,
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
            *GenerationConfig.model_fields.keys() - {"max_new_tokens", "concurrency", *REQUESTS},
            *WeightSyncConfig.model_fields,
            *EpisodeConfig.model_fields,
            *JudgeConfig.model_fields,
        ],
        lambda job: not job.cfg.generates,
        "the run generates nothing: that takes an online recipe, or --rewards with held-out examples",
    ),
    OptionRule(
        ["concurrency", *REQUESTS],
        lambda job: not (job.cfg.generates or has_served_teacher(job)),
        "the run generates nothing: that takes an online recipe, or --rewards with held-out examples",
    ),
    OptionRule(
        ["max_new_tokens"],
        lambda job: not (job.cfg.generates or "max_new_tokens" in job.loss_uses),
        "the run generates nothing: that takes an online recipe, or --rewards with held-out examples",
    ),
)
EVALUATING = (
    *REWARDS,
    OptionRule(["top_p"], lambda job: not job["temperature"], "--temperature is 0", default_passes=True),
    OptionRule(
        ["temperature", "top_p", "num_generations", "server", *EpisodeConfig.model_fields],
        lambda job: not job.cfg.has_rewards,
        "eval generates only with --rewards",
    ),
    OptionRule(
        ["concurrency"],
        lambda job: not (job.cfg.has_rewards or has_served_teacher(job)),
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
    needs(_OF_AN_ADAPTER, "lora_adapter"),
    NO_SERVER,
    needs(["server_api", "served_model_name"], "server"),
    conflicts.generating_in_eval,
)
SERVER = (
    needs(["server_api", "served_model_name"], "server"),
    OptionRule(["precision"], lambda job: job["server"] and not job["teacher_checkpoint"], "the model is the server's"),
)
