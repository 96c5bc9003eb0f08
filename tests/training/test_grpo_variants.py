"""Each variant of GRPO has the loss and the gradient of TRL's, in a step that comes after the policy has moved."""

import datasets
import pytest
import torch
import trl
from trl.rewards import get_soft_overlong_punishment

from megatron_mpo.rollout.local import TransformersGenerator
from tests.support import online, oracle, runs
from tests.support.ranks import on_ranks

GROUP, CLIP_MAX = online.SAMPLING["num_generations"], 1.2
TRL_LOSSES = {"grpo": "dapo", "dapo": "dapo", "grpo_per_sequence": "grpo", "dr_grpo": "dr_grpo"}
TRL_LOSSES |= {"cispo": "cispo", "sapo": "sapo"}
MODE, OUT_OF_BOUNDS = "vllm_importance_sampling_mode", "sampling/importance_sampling_ratio/out_of_bounds"


def sometimes(text, row):
    return len(text) if len(text) % 3 else None


def second_step(cfg, policy):
    """The first step leaves the weights alone, and `policy` then replaces them. The sampler's log-probs are off."""
    exact = TransformersGenerator._trajectory
    TransformersGenerator._trajectory = lambda self, tokens, logprobs: exact(
        self, tokens, [value - 0.15 * (token % 5 - 2) for token, value in zip(tokens, logprobs, strict=True)]
    )
    return runs.one_step(cfg, policy, steps_before=1)


def trl_step(start, policy, records, folder, **options):
    rollouts = [each for record in records for each in record["rollouts"]]
    examples = [{"prompt": [oracle.as_text(turn) for turn in record["prompt"]]} for record in records]

    def replay(prompts, trainer):
        encode = trainer.processing_class.apply_chat_template
        return {
            "prompt_ids": [encode(each, add_generation_prompt=True, return_dict=False) for each in prompts],
            "completion_ids": [each["token_ids"] for each in rollouts],
            "logprobs": [each["logprobs"] for each in rollouts],
        }

    arguments = trl.GRPOConfig(
        output_dir=str(folder), use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], beta=0.04,
        per_device_train_batch_size=len(rollouts), num_generations=GROUP, num_iterations=2, max_completion_length=5,
        vllm_importance_sampling_clip_max=CLIP_MAX, **{MODE: "token_truncate"} | options,
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        str(start),
        [lambda name=name, **_: [each["rewards"][name] for each in rollouts] for name in rollouts[0]["rewards"]],
        args=arguments,
        train_dataset=datasets.Dataset.from_list(examples),
        rollout_func=replay,
    )
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([each for each in examples for _ in range(GROUP)])
    trainer.model.load_state_dict(oracle.load_model(policy).state_dict())
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1  # so that it corrects for the sampler
    (loss := trainer._compute_loss(trainer.model, inputs)).backward()
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return metrics | {"loss": loss.item()}, oracle.gradients(trainer.model)


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(
    ("loss", "ranks", "shared", "own"),
    [
        ("grpo", 1, {"vllm_importance_sampling_correction": False, "temperature": 0.8}, {}),
        ("dapo", 2, {"scale_rewards": "batch", "use_bias_correction_kl": True}, {"clip_high": 0.28}),
        ("dr_grpo", 2, {"scale_rewards": "none"}, {"pp": 2, "micro_batch_size": 1}),
        ("grpo_per_sequence", 1, {"importance_sampling_level": "sequence"}, {"clip_low": 0.03, "clip_high": 0.04}),
        ("grpo_per_sequence", 1, {}, {"num_iterations": 1, "steps_per_generation": 2, "global_batch_size": 2}),
        ("cispo", 2, {MODE: "token_mask", "vllm_importance_sampling_clip_min": 0.8}, {"clip_high": 1.05}),
        ("sapo", 1, {MODE: "sequence_mask", "sapo_temperature_neg": 2.0}, {}),
        ("dapo", 1, {MODE: "sequence_truncate", "vllm_importance_sampling_clip_min": 0.9, "delta": 1.25}, {}),
        ("dapo", 1, {"off_policy_mask_threshold": 0.05, "vllm_importance_sampling_clip_min": 0.9}, {}),
        (
            "dapo",
            2,
            {"multi_objective_aggregation": "normalize_then_sum"},
            {"rewards": [f"{__name__}:sometimes=0.5", "soft_overlong=2"], "soft_punish_cache": 3},
        ),
    ],
    ids=["grpo", "dapo", "dr_grpo", "gspo", "a round's second batch", "cispo", "sapo", "delta", "off-policy", "gdpo"],
)
def test_a_variant_has_trls_loss_and_gradient(loss, ranks, shared, own, checkpoint, tmp_path):
    start, policy = online.terse(checkpoint("qwen3"), tmp_path / "model"), checkpoint("qwen3", drift=0.1)
    options = {"recipe": "grpo_online", "loss_types": [loss], "num_iterations": 2, "train_iters": 2, "lr": 0.0}
    options |= {"save": tmp_path / "run", "log_prompts": 4, "max_logprob_gap": 1}
    if shared.get("vllm_importance_sampling_correction", True):
        options["vllm_importance_sampling_clip_max"] = CLIP_MAX
    cfg = runs.gradient_config(start, online.prompts(tmp_path, [0] * 4), 4, **online.SAMPLING | options | shared | own)
    results = on_ranks(ranks, second_step, cfg, policy)

    records = online.samples(tmp_path / "run")[-cfg.train.global_batch_size :]
    theirs = {"loss_type": TRL_LOSSES[loss], "use_bias_correction_kl": False} | shared
    theirs |= {"epsilon": cfg.objective.clip_low, "epsilon_high": cfg.objective.clip_high}
    if "soft_punish_cache" in own:
        theirs["reward_weights"], rollouts = [0.5, 2], [each for record in records for each in record["rollouts"]]
        penalties = get_soft_overlong_punishment(5, 3)(completion_ids=[each["token_ids"] for each in rollouts])
        assert [each["rewards"]["soft_overlong"] for each in rollouts] == penalties and len(set(penalties)) > 2
    expected, gradients = trl_step(start, policy, records, tmp_path, **theirs)
    values = results[0][0]
    assert loss == "sapo" or values["clip_ratio"] > 0
    assert 0 < values.get(OUT_OF_BOUNDS, 0.5) < 1 and 0 < values.get("off_policy_masked_ratio", 0.5) < 1
    assert (values["loss"], values["kl"]) == pytest.approx((expected["loss"], expected["kl"]), rel=1e-4, abs=1e-6)
    worst = max(runs.relative_errors(runs.assemble(results, gradients), gradients).values())
    print(f"GAP {worst:.1e}")
    assert worst < 1e-4
    assert min(map(torch.norm, gradients.values())) > 0
