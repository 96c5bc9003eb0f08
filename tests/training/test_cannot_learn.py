"""An online run that cannot learn says why and stops. One that learns, however rarely, goes on."""

import random
import types
import zlib

import pytest

from megatron_mpo import UserError, recipes, train
from megatron_mpo.config.overrides import override
from megatron_mpo.records import Trajectory
from megatron_mpo.resolve.resolved import make_objective
from megatron_mpo.rollout.group_sampler import Finished
from megatron_mpo.rollout.groups import TrajectoryGroup
from megatron_mpo.rollout.rounds import GroupsForLoss, RolloutBatch
from megatron_mpo.rollout.source import RolloutWork
from megatron_mpo.training.learning import LearningWatch, WeightWatch
from megatron_mpo.training.state import RunState
from tests.support import online, rows, runs
from tests.support.ranks import on_ranks, outcomes


def constant(text, row):
    return 1.0


def offset(text, row):
    return row["offset"] + zlib.crc32(text.encode()) % 8 / 8


@pytest.fixture
def config(checkpoint, tmp_path):
    def make(recipe="grpo_online", *, prompts=4, offset=0, **options):
        data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "offset": offset}] * prompts)
        fixed = {"rewards": [f"{__name__}:constant"], "num_generations": 2, "max_new_tokens": 1, "tensorboard": False}
        fixed |= {"global_batch_size": prompts, "save": tmp_path / "run", "export_hf": tmp_path / "export"}
        return runs.config(checkpoint("qwen3"), data, recipe, **fixed | options)

    return make


def _errors(*configs):
    def error(cfg):
        with pytest.raises(UserError) as caught:
            train(cfg)
        return str(caught.value)

    return [error(cfg) for cfg in configs]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow_after(1)
def test_a_run_without_pairs_warns_at_its_third_step_and_stops_saved_at_its_tenth(ranks, config, tmp_path):
    results = outcomes(ranks, train, config("mpo_online", prompts=26, train_iters=99))
    for result in results:
        assert "The run cannot learn" in result.error and "cut off at --max-new-tokens 1" in result.error
    assert "Warning: the last 3 steps, of 78 prompts, have taught nothing" in results[0].output
    assert [path.name for path in tmp_path.glob("run/iter_*")] == ["iter_0000010"]
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "equal rewards"),
        ({"dynamic_sample": True}, "equal rewards"),
        ({"rewards": [f"{__name__}:offset"], "mask_truncated": True}, "--mask-truncated leaves those out"),
        ({"rewards": [f"{__name__}:offset"], "lr": 0.0}, "the learning rate is 0"),
        ({"rewards": [f"{__name__}:offset"], "lr": 1e-45}, "the updates are too small"),
    ],
    ids=["equal", "dynamic", "masked", "no rate", "too small"],
)
@pytest.mark.slow_after(1)
def test_a_short_run_that_learns_nothing_fails_without_an_export_also_when_run_again(options, cause, config, tmp_path):
    cfg = config(train_iters=2, load=tmp_path / "run", **options)
    ((first, again),) = on_ranks(1, _errors, cfg, cfg)
    assert first == again and "learned nothing" in first and cause in first
    assert (tmp_path / "run/iter_0000002").is_dir() and not (tmp_path / "export").exists()


def test_a_large_offset_of_the_rewards_changes_no_gradient(config):
    """GRPO's advantages are differences from the group's mean."""
    options = online.SAMPLING | {"rewards": [f"{__name__}:offset"], "train_iters": 1}
    plain, shifted = (on_ranks(1, runs.one_step, config(offset=each, **options), None)[0][0] for each in (0, 1e8))
    assert shifted["grad_norm"] == pytest.approx(plain["grad_norm"], rel=1e-5) and plain["grad_norm"] > 0


def simulate(reward, *, batch, steps, cut_off=0.0, grad_norm=1.0, resume_at=None, seed=0, parts=None, **options):
    """What a run says, and the step and error that stop it. `reward` takes the step and a random number."""
    cfg, rng, said = recipes.grpo_online_config(), random.Random(seed), []
    override(cfg, options)
    state, for_loss = RunState(0, steps), GroupsForLoss(make_objective(cfg).example_kind, max_pairs=15)
    world, console = types.SimpleNamespace(all_gather=lambda each: [each]), types.SimpleNamespace(say=said.append)
    weights = WeightWatch(cfg, lambda: [state.step], world)

    def trajectory():
        is_cut_off = rng.random() < cut_off
        return Trajectory(reward(state.step, rng.random()), is_cut_off, sampler_logprobs=[0], rewards=parts)

    watch = LearningWatch(state, cfg, weights, console)
    try:
        while state.step < steps:
            if state.step == resume_at:
                checkpoint = types.SimpleNamespace(manifest=watch.state_dict())
                (watch := LearningWatch(state, cfg, weights, console)).restore(checkpoint)
            watch.before_step()
            state.step += 1
            groups = (TrajectoryGroup(None, [trajectory() for _ in range(8)], 0) for _ in range(batch))
            finished = [Finished(0, None, 0, for_loss.summarize(group), None) for group in groups]
            rollouts = RolloutBatch(state.step, [finished], {})
            work = RolloutWork(state.step, None, [], batch, rollouts=rollouts, position={})
            for hook in (weights, watch):
                hook.after_step(work, {"lr": 1e-6, "grad_norm": grad_norm})
        watch.check_result()
    except UserError as error:
        return said, state.step, str(error)
    return said, None, None


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("accuracy", [0.005, 0.995])
def test_a_run_on_hard_or_nearly_solved_prompts_is_not_stopped(accuracy, batch):
    for seed in range(3):
        _, *stop = simulate(lambda _, draw: float(draw < accuracy), batch=batch, steps=3000 // batch, seed=seed)
        assert stop == [None, None]


def test_a_run_that_has_solved_its_prompts_is_told_so_once_and_goes_on_also_after_a_resume():
    said, *stop = simulate(lambda step, draw: float(draw < step / 5), batch=64, steps=40, resume_at=39)
    assert stop == [None, None] and len(said) == 1 and "Their mean is 1," in said[0] and "will stop" not in said[0]


@pytest.mark.parametrize("name", ["answer", "iou"])
def test_a_run_that_has_learned_only_the_format_has_not_solved_its_prompts(name):
    def format_reward(step, draw):
        return 0.2 * (draw < step / 5)

    _, step, error = simulate(format_reward, batch=64, steps=40, parts={name: 0.0})
    assert step == 14 and f"The {name} reward is 0 for all" in error
    assert simulate(format_reward, batch=64, steps=40, parts={name: 1.0, "mine:penalty": 0.0})[1:] == (None, None)


def test_a_prompt_without_a_usable_truth_is_skipped_if_bad_examples_are(config, tmp_path):
    options = {"rewards": ["answer", f"{__name__}:offset"], "train_iters": 1, "on_bad_row": "skip", "export_hf": None}
    cfg = config(prompts=3, **online.SAMPLING | options)
    truths = "1", "<answer>1", "2"
    rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what", "offset": 0, "answer": each} for each in truths])
    (result,) = outcomes(1, train, cfg)
    assert not result.error and "1 of 3 prompts are bad" in result.output
    assert [each["line"] for each in rows.read_jsonl(tmp_path / "run/skipped_rows.jsonl")] == [2]


@pytest.mark.parametrize(
    ("reward", "options", "step", "cause"),
    [
        (lambda *_: 0.0, {"batch": 64}, 10, "equal rewards. Their mean is 0,"),
        (lambda *_: 1.0, {"batch": 2}, 128, "equal rewards. Their mean is 1,"),
        (lambda *_: None, {"batch": 64}, 10, "every reward is None"),
        (lambda *_: 0.0, {"batch": 64, "cut_off": 1}, 10, "5,120 of 5,120 responses are cut off"),
        (lambda _, draw: draw, {"batch": 64, "grad_norm": 0.0}, 10, "the gradient is 0"),
        (lambda step, draw: draw * (step <= 20), {"batch": 64, "resume_at": 20}, 30, "equal rewards"),
    ],
    ids=["all wrong", "all right", "no reward", "cut off", "no gradient", "a reward that breaks"],
)
def test_a_run_that_cannot_learn_gives_the_cause_and_stops(reward, options, step, cause):
    (warning,), stopped_at, error = simulate(reward, steps=200, **options)
    assert stopped_at == step and cause in error
    assert warning.startswith("Warning: the last 3 steps") and "The run will stop if" in warning


def test_a_trial_of_two_steps_without_an_export_only_warns():
    (warning,), *stop = simulate(lambda *_: 1.0, batch=2, steps=2)
    assert "has learned nothing" in warning and stop == [None, None]
    assert "has learned nothing" in simulate(lambda *_: 1.0, batch=2, steps=3)[2]


def test_a_run_that_masks_nearly_every_response_is_warned_once():
    said, *stop = simulate(lambda _, draw: draw, batch=64, steps=12, cut_off=0.99, mask_truncated=True)
    assert stop == [None, None] and len(said) == 1 and "--mask-truncated leaves those out" in said[0]
