"""What a user's reward is given in each form, and when it runs."""

import asyncio
import threading

import pytest
from PIL import Image

from megatron_mpo import train
from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.local import TransformersGenerator
from tests.support import online, rows, runs
from tests.support.ranks import on_ranks

SEEN, MEETING, FIRST_IS_REWARDED = [], threading.Barrier(4, timeout=20), threading.Event()


def sees_all(text, row, messages, images, finish_reason, source, token_ids=None):
    SEEN.append((messages, images, finish_reason, source, token_ids))
    return 1


def takes_few(completions, finish_reason, worth):
    return [value * (reason == "stop") for value, reason in zip(worth, finish_reason, strict=True)]


def meets(text, row):
    """It returns only once four calls are under way."""
    return MEETING.wait()


async def meets_later(text, row):
    return await asyncio.to_thread(MEETING.wait)


def test_a_reward_gets_what_it_asks_for(command, tmp_path, monkeypatch):
    said = [Trajectory(text="red", truncated=truncated) for truncated in (False, True)]
    monkeypatch.setattr(TransformersGenerator, "attempt", lambda *_: [said])
    path = rows.noise_image(tmp_path / "a.png", (64, 96))
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "<image>what", "image": "a.png", "worth": 3}])
    names = [f"{__name__}:sees_all", f"{__name__}:takes_few"]
    (record,) = rows.read_jsonl(command("sample-rollouts", data, "-n", 2, "--rewards", *names))

    assert [each["reward"] for each in record["rollouts"]] == [4, 1]
    assert [each[2:] for each in SEEN] == [("stop", str(data), None), ("length", str(data), None)]
    messages, (image,), *_ = SEEN[0]
    assert image.tobytes() == Image.open(path).tobytes()
    assert messages[0]["content"][1]["text"] == "what" and messages[1] == {"role": "assistant", "content": "red"}


@pytest.mark.parametrize("options", [[f"{__name__}:meets_later"], [f"{__name__}:meets", "--threaded-rewards"]])
def test_async_and_threaded_rewards_run_at_once(options, command, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"question": "what"}])
    (record,) = rows.read_jsonl(command("sample-rollouts", data, "-n", 4, "--rewards", *options))
    assert sorted(each["reward"] for each in record["rollouts"]) == [0, 1, 2, 3]


async def logs(completions, trainer_state, log_metric, log_extra, **_):
    FIRST_IS_REWARDED.set()
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("length", lengths := [len(each[0]["content"]) for each in completions])
    return lengths


def train_and_hold_back_the_second_group(cfg):
    def attempt(self, requests):
        assert not calls or FIRST_IS_REWARDED.wait(20), "the first group's reward waits for the second group"
        calls.append(requests)
        return sample(self, requests)

    sample, calls = TransformersGenerator.attempt, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersGenerator, "attempt", attempt)
        train(cfg)
    return len(calls)


def test_a_reward_starts_while_later_groups_are_sampled_and_has_trls_state_and_logs(checkpoint, tmp_path):
    options = online.SAMPLING | {"rewards": [f"{__name__}:logs"], "concurrency": 4, "global_batch_size": 2}
    cfg = runs.config(
        checkpoint(), online.prompts(tmp_path), "grpo_online", save=tmp_path / "run", train_iters=2, **options
    )
    assert on_ranks(1, train_and_hold_back_the_second_group, cfg) == [4]
    steps = rows.read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [each["rewards/logged/progress"] for each in steps] == [0, 0.5]
    for each in online.samples(tmp_path / "run")[0]["rollouts"]:
        assert each["extra"] == {"length": len(each["text"])}
