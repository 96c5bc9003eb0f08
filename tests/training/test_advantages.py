"""A teacher's term in the advantages, and a user's own advantage function and policy loss, against their formulas."""

import statistics

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.cli import main
from megatron_mpo.compat import CPU
from megatron_mpo.resolve.resolved import resolve
from tests.support import online, oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.training.test_rollouts import REWARDS, SPLITS_GROUPS, assert_same_step, distributions, sampled


def logprobs(model, processor, row, rollout, **options):
    tokens = rollout["token_ids"]
    return distributions(model, processor, row, tokens, **options)[range(len(tokens)), tokens]


@pytest.mark.parametrize(
    ("ranks", "has_own_prompt", "options"),
    [
        (1, False, {"temperature": 0.7, "beta": 0.3}),
        (2, True, {"cp": 2, "rewards": []}),
        (2, False, {"pp": 2, "micro_batch_size": 3}),
        (2, True, {"tp": 2, "sp": True}),
        (2, True, {"micro_batch_size": 3}),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_a_teacher_and_rewards_train_together(ranks, has_own_prompt, options, checkpoint, tmp_path):
    folders = checkpoint(drift=0.1), checkpoint("qwen3_vl-tied"), checkpoint()
    theirs = [[rows.user("the shape is red " * 3, images)] for images in (1, 0, 2, 1)]
    data = online.prompts(tmp_path, **({"teacher_prompt": theirs} if has_own_prompt else {}))
    options = online.SAMPLING | {"beta": 0.0, "temperature": 1.0, "save": tmp_path / "run", "log_prompts": 4} | options
    taught = {"teacher_checkpoint": folders[1], "teacher_advantage": 0.4, "vllm_importance_sampling_correction": False}
    cfg = runs.gradient_config(checkpoint(), data, 4, recipe="grpo_online", **options | taught)
    results = on_ranks(ranks, runs.one_step, cfg, folders[0])

    policy, teacher, reference = map(oracle.load_model, folders)
    processor, losses, gaps, heat = oracle.load_processor(checkpoint()), [], [], {"temperature": options["temperature"]}
    for row in online.samples(tmp_path / "run"):
        row["images"] = [str(tmp_path / each) for each in row["images"]]
        rewards = [each.get("reward", 0) for each in row["rollouts"]]
        for rollout, reward in zip(row["rollouts"], rewards, strict=True):
            now, prompt = logprobs(policy, processor, row, rollout, **heat), "teacher_" * has_own_prompt + "prompt"
            with torch.no_grad():
                gaps.append(now - logprobs(teacher, processor, row, rollout, prompt=prompt, **heat))
                frozen = logprobs(reference, processor, row, rollout, **heat)
            advantages = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4) - 0.4 * gaps[-1]
            kl = (frozen - now).expm1() - (frozen - now)
            losses.append(-(now - now.detach()).exp() * advantages + options["beta"] * kl)
    (loss := torch.cat(losses).mean()).backward()
    assert_same_step(results, policy, {"loss": loss.item(), "teacher_kl": torch.cat(gaps).mean().item()})


def by_place_and_length(group):
    """Rollouts with equal rewards get different advantages."""
    return group.rewards - group.rewards.max() + torch.arange(len(group.rewards)) / group.lengths


def cispo(tokens):
    """As in arXiv:2506.13585."""
    return -tokens.ratio.detach().clamp(max=1 + tokens.options.clip_high) * tokens.advantages * tokens.logprobs


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, {"seq_length": SPLITS_GROUPS}), (4, {"pp": 2, "micro_batch_size": 1})]
)
@pytest.mark.slow_after(1)
def test_a_users_advantages_and_policy_loss_have_their_formulas_gradient(ranks, options, checkpoint, tmp_path):
    policy, processor = oracle.load_model(checkpoint(drift=0.1)), oracle.load_processor(checkpoint())
    some, losses = sampled(tmp_path), []
    some[0]["rollouts"].insert(1, {"text": "", "token_ids": [5, 6], "rewards": {"judge": None, "format": 1}})
    for row, rewards in zip(some, REWARDS, strict=True):
        places = iter(range(len(rewards)))
        for rollout in row["rollouts"]:
            now = logprobs(policy, processor, row, rollout)
            rollout["logprobs"] = (old := now.detach() + 0.4 * torch.arange(len(now)).cos()).tolist()
            advantage = rollout["reward"] - max(rewards) + next(places) / len(now) if "reward" in rollout else 0
            losses.append(-(now - old).detach().exp().clamp(max=1.2) * advantage * now)
    (loss := torch.cat(losses).mean()).backward()

    own = {"advantage_function": f"{__name__}:by_place_and_length", "policy_loss": f"{__name__}:cispo", "beta": 0}
    data = rows.write_jsonl(tmp_path / "a.jsonl", some)
    cfg = runs.gradient_config(checkpoint(), data, 4, recipe="grpo", **own | options)
    assert_same_step(on_ranks(ranks, runs.one_step, cfg, checkpoint(drift=0.1)), policy, {"loss": loss.item()})


def z_scores(group):
    return (group.rewards - group.rewards.mean()) / group.rewards.std()


def one_number(tokens):
    return cispo(tokens).mean()


def detached(tokens):
    return cispo(tokens).detach()


@pytest.mark.parametrize(
    ("option", "name", "message"),
    [
        ("advantage_function", "z_scores", "returned a value that is not finite"),
        ("policy_loss", "one_number", r"returned a tensor of shape \[\]. Return .* for each token"),
        ("policy_loss", "detached", "returned values with no gradient"),
    ],
)
def test_a_function_that_would_train_wrongly_is_named(option, name, message, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", sampled(tmp_path))
    cfg = runs.config(checkpoint(), data, "grpo", global_batch_size=4, **{option: f"{__name__}:{name}"})
    with pytest.raises(UserError, match=f"{name} {message}"):
        on_ranks(1, train, cfg)


def test_eval_imports_no_function_that_only_a_model_names(checkpoint, tmp_path):
    (file := tmp_path / "own.py").write_text("def plain(tokens):\n    return -tokens.ratio * tokens.advantages\n")
    data, export = rows.write_jsonl(tmp_path / "a.jsonl", sampled(tmp_path)), tmp_path / "export"
    options = {"policy_loss": f"{file}:plain", "train_iters": 1, "lr_warmup_iters": 0, "export_hf": export}
    on_ranks(1, train, runs.config(checkpoint(), data, "grpo", global_batch_size=4, **options))
    assert not any(str(tmp_path) in each.read_text() for each in export.glob("*.json"))
    with pytest.raises(SystemExit, match=r"Give --policy-loss own\.py:plain"):
        main(f"eval --pretrained-checkpoint {export} --valid-data-path {data} --output {tmp_path / 'eval'}".split())


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("grpo_online", {"teacher_advantage": 1}, "needs --recipe grpo_online, and a --teacher-checkpoint"),
        ("grpo", {"advantage_function": f"{__name__}:z_scores", "scale_rewards": "none"}, "--scale-rewards would have"),
        ("dpo", {"policy_loss": f"{__name__}:cispo"}, "--policy-loss would have no effect"),
    ],
)
def test_what_cannot_work_is_refused(recipe, options, message, checkpoint):
    with pytest.raises(UserError, match=message):
        resolve(runs.config(checkpoint(), "prompts.jsonl", recipe, **options), CPU, world_size=1)
