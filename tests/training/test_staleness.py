"""Under --max-staleness, groups stay in flight across updates, and a round takes the first to finish."""

import re
import threading

import pytest
import torch

from megatron_mpo import train
from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE
from tests.support import online, oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.support.vllm_double import Double, refuse

TOKENS, KEEP = "inference/v1/generate", "pause?mode=keep"


def checksum(text, row):
    return sum(text.encode()) % 17


@pytest.fixture
def config(tmp_path):
    prompts = [{"prompt": [rows.user(f"{word} {number}")], "id": number} for number, word in enumerate(rows.WORDS * 2)]
    data = rows.write_jsonl(tmp_path / "a.jsonl", prompts)

    def make(double, **options):
        fixed = {"server": double.url, "save": tmp_path / "run", "tensorboard": False, "retries": 0, "shuffle": False}
        fixed |= {"rewards": [f"{__name__}:checksum"], "num_generations": 2, "max_new_tokens": 4, "log_prompts": 99}
        fixed |= {"global_batch_size": 2, "lr": 1e-2, "lr_warmup_iters": 0, "max_logprob_gap": 100}
        return runs.config(double.folder, data, "grpo_online", **fixed | options)

    return make


def version_of(double):
    return int(double.label.split()[2])


def hold_first_response(double, *, until):
    """It stops after two tokens, until the server has the weights of that step."""
    held = []

    def between_tokens(tokens):
        if len(tokens) == 2 and not held:
            held.append(threading.current_thread())
            assert double.lock.wait_for(lambda: version_of(double) >= until and not double.is_paused, 60)
        elif held and held[0] is not threading.current_thread() and version_of(double) >= until:
            double.lock.wait_for(lambda: not held[0].is_alive(), 0.1)
            double.lock.wait(0.1)  # so that its group does not lose the race for this round

    double.between_tokens = between_tokens


def groups_of(run, steps):
    return [online.samples(run, step) for step in range(1, steps + 1)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_slow_response_holds_up_no_step_and_records_the_weights_of_each_token(ranks, config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        hold_first_response(double, until=2)
        on_ranks(ranks, train, config(double, max_staleness=4, train_iters=5, save_interval=2, save_safetensors=True))
    run = tmp_path / "run"
    by_step, lines = groups_of(run, 5), runs.steps_of(run)
    assert sorted(group["id"] for groups in by_step for group in groups) == list(range(10)), "each prompt once"
    assert KEEP in double.log and lines[0][LOGPROB_DIFFERENCE] < 1e-4
    assert all(x["sampling/stale/dropped_ratio"] == 0 == x["sampling/stale/length_bias"] for x in lines)

    mixed = [(x, each) for groups in by_step[2:] for x in groups for each in x["rollouts"] if "weight_versions" in each]
    ((group, slow),) = [pair for pair in mixed if pair[1]["weight_versions"][:3] == [0, 0, 2]]
    tokenizer = oracle.load_processor(double.folder)
    prompt = tokenizer.apply_chat_template(
        list(map(oracle.as_text, group["prompt"])), add_generation_prompt=True, return_dict=False
    )
    weights = {0: double.folder, 2: next(run.glob("iter_0000002/*/*.safetensors")).parent}
    for place, version in enumerate([0, 0, 2]):
        logits = oracle.load_model(weights[version])(torch.tensor([prompt + slow["token_ids"][:place]])).logits[0, -1]
        assert logits.log_softmax(0)[slow["token_ids"][place]].item() == pytest.approx(
            slow["logprobs"][place], abs=1e-4
        )


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["disk", "adapter"])
def test_a_group_that_is_too_old_is_dropped_and_logged(options, config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        hold_first_response(double, until=2)
        on_ranks(1, train, config(double, max_staleness=1, groups_in_flight=3, train_iters=5, **options))
    lines, by_step = runs.steps_of(tmp_path / "run"), groups_of(tmp_path / "run", 5)
    assert max(line["sampling/staleness"] for line in lines) <= 1 and not double.adapters
    dropped = 0
    for step, (line, groups) in enumerate(zip(lines, by_step, strict=True)):
        stale = [x for x in groups if min(each["weight_version"] for each in x["rollouts"]) < step - 1]
        assert len(groups) - len(stale) == 2 and line["sampling/stale/dropped_ratio"] == len(stale) / len(groups)
        dropped += len(stale)
    assert dropped >= 1


def test_the_length_bias_is_that_of_the_groups_which_are_kept(config, checkpoint, tmp_path):
    def shorten(reply):
        """All but the first response."""
        (choice,) = reply["choices"]
        if len(choice["weight_versions"]) == 1 or choice["weight_versions"][0]["version"].split()[2] != "0":
            choice["token_ids"], choice["logprobs"]["content"] = (
                choice["token_ids"][:1],
                choice["logprobs"]["content"][:1],
            )
            choice["weight_versions"] = [choice["weight_versions"][0] | {"end": 1}]
        return reply

    with Double(checkpoint("qwen3")) as double:
        hold_first_response(double, until=2)
        double.edit = shorten
        on_ranks(1, train, config(double, max_staleness=1, groups_in_flight=3, train_iters=5))
    lines, by_step = runs.steps_of(tmp_path / "run"), groups_of(tmp_path / "run", 5)
    for step, (line, groups) in enumerate(zip(lines, by_step, strict=True)):
        kept = [x for x in groups if min(each["weight_version"] for each in x["rollouts"]) >= step - 1]
        ours, whole = (
            sum(len(y["token_ids"]) for x in part for y in x["rollouts"]) / len(part) for part in (kept, groups)
        )
        assert line["sampling/stale/length_bias"] == pytest.approx(ours / whole - 1)
    assert min(line["sampling/stale/length_bias"] for line in lines) < 0


def test_a_resume_samples_again_what_was_in_flight_and_loses_no_prompt(config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        options = {"max_staleness": 9, "groups_in_flight": 5, "train_iters": 5}
        on_ranks(1, train, config(double, exit_interval=2, **options))
        assert len(read_json(tmp_path / "run/iter_0000002/manifest.json")["prompts_pending"]) == 6
        double.restart()
        on_ranks(2, train, config(double, **options))
    assert sorted(group["id"] for groups in groups_of(tmp_path / "run", 5) for group in groups) == list(range(10))


def test_groups_in_flight_survive_a_restart_and_need_no_token_route(config, checkpoint, tmp_path, capsys):
    with Double(checkpoint("qwen3")) as double:
        double.before[TOKENS] = [refuse(403)] * 2
        double.before["v1/chat/completions"] = [None] * 9 + [lambda it: it.restart(seconds=0.3)]
        on_ranks(1, train, config(double, max_staleness=9, groups_in_flight=4, train_iters=4, concurrency=2))
    said = capsys.readouterr().out
    assert "no --enable-scale-out" in said and "its requests are repeated" in said
    assert sorted(group["id"] for groups in groups_of(tmp_path / "run", 4) for group in groups) == list(range(8))


def test_an_epoch_with_a_short_last_batch_takes_each_prompt_once(config, checkpoint, tmp_path):
    count = 2 * len(rows.WORDS)
    with Double(checkpoint("qwen3")) as double:
        on_ranks(1, train, config(double, max_staleness=4, global_batch_size=count - 3, epochs=1, max_new_tokens=1))
    assert sorted(group["id"] for groups in groups_of(tmp_path / "run", 2) for group in groups) == list(range(count))


def test_the_last_step_of_several_epochs_is_no_shorter_than_an_epochs_last(config, checkpoint, tmp_path):
    count = 2 * len(rows.WORDS)
    size = count * 3 // 4
    with Double(checkpoint("qwen3")) as double:
        on_ranks(1, train, config(double, max_staleness=9, global_batch_size=size, epochs=2, max_new_tokens=1))
    assert list(map(len, groups_of(tmp_path / "run", 4))) == [size, size, size, count - size]


def test_a_run_that_stops_aborts_its_requests_before_it_removes_their_adapters(config, checkpoint):
    with Double(checkpoint("qwen3")) as double:
        on_ranks(1, train, config(double, max_staleness=2, lora_rank=2, train_iters=9, exit_interval=1))
    control = [route for route in double.log if re.match("pause|resume|v1/unload", route)]
    assert control[-3:] == ["pause?mode=abort", "resume", "v1/unload_lora_adapter"] and not double.adapters


def test_a_replica_that_was_paused_when_another_died_stays_paused_for_its_update(config, checkpoint, tmp_path):
    """The stand-in refuses weights unless it is paused."""
    with Double(checkpoint("qwen3")) as one, Double(checkpoint("qwen3")) as other:
        other.before[KEEP] = [lambda it: it.restart(seconds=0.3)]
        one.before["resume"] = [lambda it: hold_first_response(it, until=1)]
        on_ranks(1, train, config(one, server=[one.url, other.url], max_staleness=9, groups_in_flight=4, train_iters=3))
    assert "wake_up?tags=weights" in one.log and "pause?mode=abort" in other.log
    assert sorted(group["id"] for groups in groups_of(tmp_path / "run", 3) for group in groups) == list(range(6))
