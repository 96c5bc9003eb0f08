"""The checks in `rules.RULES` for options that are missing, or that cannot work together. Each yields its messages."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator

from megatron_mpo.config import Config
from megatron_mpo.config.section import flag, is_url
from megatron_mpo.config.user_code import JUDGE, MODEL
from megatron_mpo.errors import did_you_mean
from megatron_mpo.resolve import OptionContext

Check = Callable[[OptionContext], Iterable[str]]
MAX_BF16_BETA = 0.99  # bf16 rounds away a change of less than 0.2% to 0.4%


def missing_for_training(job: OptionContext) -> Iterator[str]:
    if not job["pretrained_checkpoint"]:
        yield "Give the starting weights with --pretrained-checkpoint."
    elif not (job["data_path"] or job["mock_data"] or job["needs_no_data"]):
        yield "Give the training examples with --data-path."
    if job["train_iters"] is None and job["epochs"] is None:
        yield "Give the length of the run with --train-iters or --epochs."


def generating_in_eval(job: OptionContext) -> Iterator[str]:
    if job["num_generations"] > 1 and not job["temperature"]:
        yield "--num-generations would give one response several times. Give a --temperature above 0."
    if job["server"] and job["lora_adapter"] and not job["served_model_name"]:
        yield "--server would answer as the base model. Give the adapter's name on it as --served-model-name."


def missing_for_eval(job: OptionContext) -> Iterator[str]:
    if not job["pretrained_checkpoint"]:
        yield "Give the model to evaluate, or the base of --lora-adapter, with --pretrained-checkpoint."
    elif not job["data_path" if job["valid_fraction"] else "valid_data_path"]:
        yield (
            "Give the examples with --valid-data-path. For those that a run held out with --valid-fraction, give "
            "its --data-path."
        )
    if job["on_policy"] and not job.cfg.has_rewards:
        yield "With --on-policy, eval only generates and rewards responses. Give --rewards."


def _contradictions(job: OptionContext) -> Iterator[str]:
    cfg = job.cfg
    if (weights := job["data_weights"]) and (paths := len(job["data_path"])) not in (0, len(weights)):
        yield f"--data-weights has {len(weights)} values, but --data-path has {paths}."
    for one, other in (("train_iters", "epochs"), ("lr_warmup_iters", "lr_warmup_fraction")):
        if cfg.section_of(one).given(one) and cfg.section_of(other).given(other):
            yield f"Give {cfg.flag_of(one)} or {cfg.flag_of(other)}, not both."
    if (
        job["overlap_param_gather"]
        and cfg.optimizer.given("overlap_param_gather")
        and _is_off(cfg, "overlap_grad_reduce")
    ):
        yield "--overlap-param-gather needs --overlap-grad-reduce, which was turned off."
    for dtype, name in (("exp_avg_dtype", "adam_beta1"), ("exp_avg_sq_dtype", "adam_beta2")):
        if job["use_precision_aware_optimizer"] and job[dtype] == "bf16" and job[name] > MAX_BF16_BETA:
            yield (
                f"{flag(dtype)} bf16 is too coarse for {flag(name)} {job[name]:g}: rounding would undo the decay. "
                f"Pass {flag(name)} {MAX_BF16_BETA:g}, or {flag(dtype)} fp32."
            )


def _is_off(cfg: Config, name: str) -> bool:
    """Whether the user has turned a switch off."""
    return cfg.section_of(name).given(name) and not cfg.value_of(name)


def schedule(job: OptionContext) -> Iterator[str]:
    options = job.cfg.scheduler
    if job["min_lr"] > job["lr"]:
        yield f"--min-lr {job['min_lr']:g} is above --lr {job['lr']:g}."
    if options.lr_decay_style == "WSD" and not options.lr_wsd_decay_iters:
        yield "--lr-decay-style WSD needs the length of its decay. Add --lr-wsd-decay-iters."
    if not (length := options.lr_decay_iters or job["steps"] or job["train_iters"]):
        return
    whole = f"--lr-decay-iters {length}" if options.lr_decay_iters else f"the run's {length} steps"
    if (warmup := options.lr_warmup_iters or 0) >= length:
        yield f"--lr-warmup-iters {warmup} is not below {whole}."
    if options.lr_decay_style == "WSD" and (decay := options.lr_wsd_decay_iters or 0) > length:
        yield f"--lr-wsd-decay-iters {decay} is more than {whole}."


def _kto(job: OptionContext) -> Iterator[str]:
    if "kto" in job["loss_types"] and job["global_batch_size"] < 2:
        yield (
            "kto estimates its KL term from the other responses of a step, so --global-batch-size must be at least "
            "2. --loss-types apo_zero_unpaired has no such term."
        )
    if "kto" in job["loss_types"] and job["pairs_per_prompt"] > 1:
        yield (
            "kto estimates its KL term by giving each prompt the response of the example before it, which "
            f"--pairs-per-prompt {job['pairs_per_prompt']} makes a response to the same prompt. Remove that "
            "option, or use --loss-types apo_zero_unpaired, which has no such term."
        )


def _profiling(job: OptionContext) -> Iterator[str]:
    if not job["profile"]:
        return
    if not job["save"]:
        yield "--profile writes its traces under --save. Name that folder."
    if job["profile_step_end"] <= job["profile_step_start"]:
        yield f"--profile-step-end must be above --profile-step-start, which is {job['profile_step_start']}."
    if (rank := max(job["profile_ranks"])) >= job["world_size"]:
        yield f"--profile-ranks has {rank}, but the job's ranks are 0 to {job['world_size'] - 1}."


def _precision(job: OptionContext) -> Iterator[str]:
    assert job.platform
    is_fp8, has_engine_layers = job["precision"] == "fp8", job["transformer_impl"] == "transformer_engine"
    if job["quantize"] and job["lora_rank"]:
        yield "--quantize cannot train with LoRA: a server quantizes the merged weights, which the run never has."
    elif (job["quantize"] or job["lora_rank"]) and (has_engine_layers or is_fp8):
        # Transformer Engine fuses each norm into the next linear layer, so that layer's input is never seen.
        yield (
            f"{'--quantize' if job['quantize'] else 'LoRA'} needs Megatron's own layers, and so neither "
            "Transformer Engine nor --precision fp8."
        )
    elif has_engine_layers and not job.platform.has_transformer_engine:
        yield "--transformer-impl transformer_engine needs a GPU, and the package's te extra."
    elif is_fp8 and not has_engine_layers:
        yield "--precision fp8 needs a GPU and Transformer Engine's layers, from the package's te extra."
    elif is_fp8 and job.platform.capability < (8, 9):
        yield f"--precision fp8 needs a GPU of compute capability 8.9 or more, and {_this_gpu(job)}. Use bf16."
    if is_fp8 and job["reference"] == "cache":
        yield (
            "--reference cache cannot be used with --precision fp8, where an example's log-probs depend on the rest "
            "of its micro-batch. Use --reference model."
        )


def _this_gpu(job: OptionContext) -> str:
    assert job.platform
    return "this one has {}.{}".format(*job.platform.capability)


def _model(job: OptionContext) -> Iterator[str]:
    assert job.model
    arch = job.model.arch
    if job.any_experts and job["tensor_model_parallel_size"] > 1 and _is_off(job.cfg, "sequence_parallel"):
        yield "Tensor parallelism in a model with experts needs --sequence-parallel, which was turned off."
    if arch.experts and job["quantize"] not in (None, "fp8"):
        yield f"--quantize {job['quantize']} has no export for a model with experts. Use fp8."
    if arch.max_positions and job["seq_length"] > arch.max_positions:
        yield (
            f"--seq-length {job['seq_length']} is above the model's {arch.max_positions} positions, beyond which "
            "its dynamic RoPE depends on a sequence's length. Lower it."
        )
    if job.is_generic:
        merges = job["lora_rank"] and job["weight_sync_mode"] == "nccl"
        lacking = {"--weight-sync-mode nccl with LoRA": merges} | {
            f"{flag(name)} {value}": job[name] == value
            for name, value in (
                ("precision", "fp8"),
                ("recompute_granularity", "selective"),
                ("transformer_impl", "transformer_engine"),
            )
        }
        yield from (f"--engine transformers has no {what}." for what, is_asked in lacking.items() if is_asked)
    vision_trains = job.media_options and not (job["freeze_vision_model"] and job["freeze_vision_projection"])
    if job["freeze_language_model"] and not vision_trains:
        yield "Every part of the model is frozen, so nothing would train. Remove a --freeze option."


def _recomputation(job: OptionContext) -> Iterator[str]:
    method, layers = job["recompute_method"], job["recompute_num_layers"]
    if method == "block" and layers is None:
        yield "--recompute-method block needs --recompute-num-layers."
    if method == "uniform" and layers not in (None, 1):
        yield (
            f"--recompute-method uniform recomputes each layer on its own, and not {layers} together. Pass "
            f"--recompute-num-layers 1, or --recompute-method block to recompute only {layers} in each pipeline stage."
        )


def _kernels(job: OptionContext) -> Iterator[str]:
    """The libraries would find these only after the data is checked, or after the weights have loaded."""
    assert job.model and job.platform
    for name in ("tp_comm_overlap", "moe_router_fusion", "moe_enable_deepep"):
        if job[name] and job["transformer_impl"] != "transformer_engine":
            yield f"{flag(name)} needs Transformer Engine's layers, and this run has Megatron's own."
            return
    for arch in (each.arch for each in (job.model, *job.teachers) if each):
        if job["moe_router_fusion"] and arch.experts and arch.experts.sigmoid:
            yield f"--moe-router-fusion would choose other experts than {arch.name} does. Remove it."
    if job["moe_enable_deepep"] and job["expert_model_parallel_size"] == 1:
        yield "--moe-enable-deepep needs an --expert-model-parallel-size above 1."
    if job["moe_enable_deepep"] and job.platform.deep_ep_fault:
        yield f"--moe-enable-deepep cannot use DeepEP: {job.platform.deep_ep_fault}."
    if not job["tp_comm_overlap"]:
        return
    if not job["sequence_parallel"]:
        yield "--tp-comm-overlap needs --sequence-parallel, and a --tensor-model-parallel-size above 1."
    if job["teacher_checkpoint"]:
        yield "--tp-comm-overlap has buffers for one model's shape, and cannot serve a teacher. Remove it."
    if job["seq_length"] % (multiple := 16 * job["tensor_model_parallel_size"] * job["context_parallel_size"]):
        yield f"--tp-comm-overlap pads micro-batches to --seq-length, which must be a multiple of {multiple}."
    if job.platform.capability < (9, 0) and os.environ.get("UB_SKIPMC") != "1":
        yield (
            f"--tp-comm-overlap uses CUDA multicast, which needs a GPU of compute capability 9.0, and "
            f"{_this_gpu(job)}. Remove it, or set UB_SKIPMC=1 for Transformer Engine's slower way."
        )


def _draft(job: OptionContext) -> Iterator[str]:
    if not (job.trains_draft and job.model):
        return
    if job.command == "eval":
        yield f"eval cannot score a draft's loss ({job.objective}). `megatron-mpo eval-draft` measures a draft."
    instead, heads = "Shard the target with tensor or expert parallelism.", job.model.arch.kv_heads
    if job["pipeline_model_parallel_size"] > 1:
        yield (
            "A draft cannot train with --pipeline-model-parallel-size: it reads layers from the whole depth of its "
            f"target, its embedding and its head, and a pipeline keeps those on different ranks. {instead}"
        )
    if job["context_parallel_size"] > 1:
        yield (
            f"A draft cannot train with --context-parallel-size: each block reads its sample's whole context. {instead}"
        )
    if heads % (size := job["tensor_model_parallel_size"]):
        yield f"--tensor-model-parallel-size {size} does not divide the draft's {heads} key/value heads."
    if job["precision"] == "fp8":
        yield "A draft trains in bf16 or fp32. --precision fp8 would apply only to its frozen target."
    if job["export_megatron"]:
        yield "--export-megatron cannot be used: Megatron has no model for a draft. Use --export-hf."


def _reward_timeout(job: OptionContext) -> Iterator[str]:
    """A reward must be interrupted while the other ranks still wait for it, or the run could not save."""
    if job["world_size"] > 1 and (seconds := job["reward_timeout"] or 0) > 30 * job["distributed_timeout_minutes"]:
        yield (
            f"--reward-timeout {seconds:g} is over half of the time that ranks wait for each other. Lower it, or pass "
            f"--distributed-timeout-minutes {seconds / 30:g} or more."
        )


def _generating(job: OptionContext) -> Iterator[str]:
    cfg, sync = job.cfg, job.cfg.weight_sync
    if not cfg.generates:
        return
    if job.trains_draft:
        yield "A draft does not generate by itself, so it has no --rewards. `megatron-mpo eval-draft` measures it."
    if job.objective and job.objective.trains_reward_model:
        yield "A reward model does not generate, so it trains on stored pairs, and has no --rewards."
    if cfg.model.quantize:
        yield "--quantize cannot be used in a run that generates, because the sampler's weights would not be quantized."
    if cfg.dataset.mock_data:
        yield "--mock-data has no prompts to generate from. Time the layout with the recipe grpo, mpo or distill."
    if cfg.generation.server_api != "vllm":
        yield "A training run's --server must be vLLM, which takes new weights. Remove --server-api."
    if cfg.generation.server and sync.weight_sync_mode != "nccl" and not (sync.weight_sync_dir or cfg.checkpoint.save):
        yield "The weights reach --server through a folder. Give --save, or --weight-sync-dir."
    if len(set(map(_address, cfg.generation.server))) < len(cfg.generation.server):
        yield "--server lists a replica twice. List each once."
    if sync.server_sleep and sync.weight_sync_mode == "nccl":
        yield "NCCL cannot join two processes on one GPU. With --server-sleep, remove --weight-sync-mode nccl."
    if sync.server_sleep and cfg.online.max_staleness:
        yield "A server that sleeps cannot sample while the run trains. Remove --server-sleep or --max-staleness."
    if 0 < (job["groups_in_flight"] or 0) < (size := job["global_batch_size"] * job["steps_per_generation"]):
        yield f"--groups-in-flight must be at least the {size} groups of a round."


def _router_replay(job: OptionContext) -> Iterator[str]:
    if not (job["on_policy"] and job.has_experts) or job["router_replay"] == "off":
        return
    if job["moe_router_fusion"]:
        yield "--moe-router-fusion cannot replay experts. Remove it, or pass --router-replay off."
    if job["router_replay"] == "trainer" and not (job.reads_rollouts and job.cfg.online.round_steps > 1):
        yield (
            "--router-replay trainer replays the pass for the old log-probs, which only GRPO takes, in a round of "
            "several steps. Use --router-replay sampler."
        )


def rewards(job: OptionContext) -> Iterator[str]:
    if MODEL in job.reward_names and not job["reward_model"]:
        yield "--rewards model needs --reward-model."
    if JUDGE not in job.reward_names:
        return
    if not job["judge_server"]:
        yield "--rewards judge needs --judge-server."
    if job["judge_after_answer"] and "answer" not in job.reward_names:
        yield "--judge-after-answer needs answer among --rewards."
    if job["judge_values"] and not (job["judge_pattern"] and job["judge_prompt"]):
        yield "--judge-values needs a --judge-prompt that asks for those words, and a --judge-pattern that finds them."
    if (ends := job["judge_range"]) and ends[0] >= ends[1]:
        yield "--judge-range takes the lowest verdict, and then a higher one."


def _address(url: str) -> str:
    return url.lower().rstrip("/").removesuffix("/v1").replace("//localhost", "//127.0.0.1")


def _judge_is_not_the_policy(job: OptionContext) -> Iterator[str]:
    """Under any other name for the same server, the judge finds that out from the label of its weights."""

    if job["judge_server"] and _address(job["judge_server"]) in map(_address, job["server"]):
        yield "--judge-server cannot be --server, whose weights are the policy's. Give the judge its own server."


def one_local_teacher(job: OptionContext) -> Iterator[str]:
    if (options := job.cfg.checkpoint).teachers and list(options.local_teachers) != [""]:
        yield "sample-rollouts takes one --teacher-checkpoint, and no URL. Training takes several, and served ones."


def episodes_need_tokens(job: OptionContext) -> Iterator[str]:
    if job.cfg.episodes.is_on and job["server"] and job["server_api"] != "vllm":
        yield "An episode goes on from the sampled tokens, so --server must be vLLM. Remove --server-api."


def _online(job: OptionContext) -> Iterator[str]:
    cfg, options, objective = job.cfg, job.cfg.generation, job.objective
    if job["teacher_advantage"] and not (cfg.online.on_policy and job["teacher_checkpoint"]):
        yield "--teacher-advantage needs --recipe grpo_online, and a --teacher-checkpoint."
    if job["teacher_advantage"] and job["importance_sampling_level"] == "sequence":
        yield "--importance-sampling-level sequence would average away what --teacher-advantage says of each token."
    if not (objective and cfg.online.on_policy):
        return
    distills = "teacher_checkpoint" in objective.uses
    if "gkd" in objective.weights and not job["teacher_checkpoint"]:
        yield "Online distillation needs a --teacher-checkpoint."
    elif not (job.takes_pairs or job.reads_rollouts or distills):
        yield f"The loss ({objective}) cannot train online. That takes GRPO, a loss on pairs, or gkd."
    if (job.takes_pairs or job.reads_rollouts) and not (distills or cfg.has_rewards):
        yield f"The loss ({objective}) compares responses by their rewards. Give --rewards."
    elif not cfg.has_rewards and cfg.has_held_out:
        yield "An online run evaluates by rewarding its responses to the held-out prompts. Give --rewards."
    is_relative = objective.compares_rewards or (job["teacher_advantage"] and cfg.has_rewards)
    if is_relative and options.num_generations < 2:
        yield f"The loss ({objective}) compares the responses to a prompt, so --num-generations must be at least 2."
    served = list(filter(is_url, cfg.checkpoint.teachers.values()))
    if served and job["teacher_advantage"] and options.temperature != 1:
        yield "A served teacher's log-probs are at temperature 1, so --teacher-advantage needs --temperature 1."
    if set(map(_address, options.server)).intersection(map(_address, served)):
        yield "A teacher cannot be on --server, whose weights are the policy's. Give the teacher its own server."
    if not options.temperature:
        yield "An online run must sample, so --temperature must be above 0."
    if cfg.objective.reference == "cache":
        yield "--reference cache scores the examples in advance, and an online run has yet to sample them. Remove it."
    if cfg.peft.lora_dropout:
        yield "--lora-dropout would make the policy that trains differ from the one that sampled. Remove it."


def best_metric(job: OptionContext) -> Iterator[str]:
    """Until the data's `sources` are known, any name passes for one."""
    if not (metric := job.cfg.validation.best_metric):
        return
    names, sources, key = evaluation_keys(job), job["sources"], re.sub(r"(?<=accept_rate/)\d+$", "N", metric)
    if names and not job["metric_for_best_model"]:  # the default, which resolving chooses among them
        return
    if sources is None:
        key = re.sub(r"^sources/[^/]+/", "", key)
    if key not in {*names, *(f"sources/{source}/{name}" for source in sources or () for name in names)}:
        yield no_such_metric(metric, [*names, *(f"sources/{source}/KEY" for source in sources or ())])


def evaluation_keys(job: OptionContext) -> list[str]:
    keys = job.objective.metric_names if job.objective and job.cfg.evaluates_loss else []
    if job.cfg.has_rewards:
        rewards = job.reward_names
        generated = ["reward", *(f"rewards/{name}/mean" for name in rewards), "mean_length", "clipped_ratio"]
        generated += ["judge/failure_frequency"] if JUDGE in rewards else []
        keys += [f"generated/{name}" for name in (["accuracy", *generated] if "answer" in rewards else generated)]
    return keys


def no_such_metric(metric: str, names: Collection[str]) -> str:
    hint = did_you_mean(metric, names)
    if not names:
        return "An online run ranks its checkpoints by the rewards of held-out prompts. Give --rewards."
    if "generated/" in metric and not any("generated/" in name for name in names):
        hint = " An evaluation generates only with --rewards."
    elif metric.startswith("sources/"):
        hint = " A source has metrics of its own only where several are evaluated."
    return f"This run's evaluations have no {metric}.{hint} Give --metric-for-best-model one of: {', '.join(names)}."


OF_OPTIONS_ALONE: tuple[Check, ...] = (_contradictions, schedule)
OF_EVAL: tuple[Check, ...] = (_precision, _model, _kernels, _draft, _reward_timeout, rewards, _judge_is_not_the_policy)
OF_TRAINING = (
    *OF_OPTIONS_ALONE,
    *OF_EVAL,
    _recomputation,
    _kto,
    _profiling,
    _generating,
    _online,
    _router_replay,
    best_metric,
)
