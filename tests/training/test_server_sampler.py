"""Online runs on a stand-in for vLLM. The stand-in's log-probs equal the trainer's only if it has the right weights."""

import itertools
import math
import os
import re
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from megatron_mpo import UserError, train
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE
from megatron_mpo.rollout.client import Server
from megatron_mpo.rollout.timeline import ACTIVITIES
from megatron_mpo.rollout.vllm import Vllm, start_request
from tests.support import models, online, rows, runs, vllm_double
from tests.support.faults import exit_status
from tests.support.ranks import on_ranks, outcomes
from tests.support.vllm_double import Double, refuse

CHAT, PAUSE, RESUME = "v1/chat/completions", "pause?mode=wait", "resume"
PER_STEP = 4  # requests


def checksum(text, row):
    return sum(text.encode()) % 17


def slow_checksum(text, row):
    time.sleep(0.2)
    return checksum(text, row)


@pytest.fixture
def config(tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"prompt": [rows.user(word)]} for word in rows.WORDS[:6]])

    def make(double, **options):
        fixed = {"server": double.url, "save": tmp_path / "run", "tensorboard": False, "retries": 0}
        fixed |= {"rewards": [f"{__name__}:checksum"], "num_generations": 2, "max_new_tokens": 2}
        fixed |= {"global_batch_size": 2, "train_iters": 3, "lr": 1e-2, "lr_warmup_iters": 0}
        return runs.config(double.folder, data, "grpo_online", **fixed | options)

    return make


def _train(cfg):
    from megatron_mpo.rollout import vllm

    vllm.POLL_SECONDS = 0.05
    vllm_double.install_transport()
    train(cfg)


def assert_followed(run, steps=3):
    lines = runs.steps_of(run)
    assert len(lines) == steps and all(line[LOGPROB_DIFFERENCE] < 1e-4 and line["grad_norm"] > 0 for line in lines)
    assert not list(run.glob("server-weights*"))


@pytest.mark.parametrize(
    ("model", "ranks", "options", "update"),
    [
        ("qwen3_vl_moe", 2, {"ep": 2, "export_shard_gb": 3e-4}, "collective_rpc"),
        ("qwen3", 1, {"lora_rank": 2, "temperature": 0.7}, "v1/load_lora_adapter"),
        ("qwen3_vl_moe", 2, {"pp": 2, "weight_sync_mode": "nccl"}, "finish_weight_update"),
    ],
    ids=["disk", "adapter", "nccl"],
)
@pytest.mark.slow_after(1)
def test_the_server_follows_the_policy_through_a_death_and_an_unseen_restart(
    model, ranks, options, update, config, checkpoint, tmp_path, capsys
):
    with Double(checkpoint(model)) as double:
        double.config["model_config"]["logprobs_mode"] = "processed_logprobs"
        # It dies in step 2, and in step 3 it restarts between two requests. Each of those steps is sampled twice.
        double.before[CHAT] = [None] * PER_STEP + [_die_for_three_requests]
        double.before[RESUME] = [None] * 3 + [lambda it: it.before.update({CHAT: [None, Double.restart]})]
        on_ranks(ranks, _train, config(double, concurrency=1, **options))
    assert_followed(tmp_path / "run")
    control = [route for route in double.log if route in (PAUSE, update, RESUME)]
    assert control == [PAUSE, update, RESUME] * 5 and not double.adapters
    said = capsys.readouterr().out
    assert "Waiting up to 10 minutes" in said and "it has restarted" in said
    assert ("keeps the weights of step 2" in said) == ("lora_rank" not in options)


def _die_for_three_requests(double):
    double.restart(seconds=float("inf"))
    double.before["weight_info"] = [None] * 3 + [lambda it: setattr(it, "down_until", 0)]


def test_a_wait_longer_than_the_ranks_time_out_is_no_hang(config, checkpoint):
    with Double(checkpoint("qwen3")) as double:
        double.down_until = float("inf")
        results = outcomes(2, _wait_briefly, config(double))
    assert {each.error for each in results} == {results[0].error} and "--server-wait-minutes" in results[0].error
    assert not any("no progress" in each.output for each in results)


def _wait_briefly(cfg):
    """The ranks' time-out is short only during the wait, since a busy machine would exceed it elsewhere."""
    from datetime import timedelta

    from megatron_mpo.compat import CPU
    from megatron_mpo.parallel.world import join_world

    with join_world(CPU) as world:
        vllm, timeout = Vllm(*Server.replicas(cfg.generation, None)), timedelta(seconds=4)
        world.all_gather(None)
        hasty = world.for_a_thread(timeout)
        with hasty.watchdog.watching():
            start_request(hasty, lambda: vllm.wait_until_up(5 / 60, print))()


def _errors(configs):
    def error(cfg):
        with pytest.raises(UserError) as caught:
            _train(cfg)
        return str(caught.value)

    return [error(cfg) for cfg in configs]


def test_everything_that_the_server_lacks_is_named_at_the_start(config, checkpoint):
    with Double(checkpoint("qwen3_vl-tied")) as double:
        double.before["weight_info"] = [refuse(404)]
        double.label, double.variables, double.card["max_model_len"] = "megatron_mpo weights 9", {}, 16
        double.config["weight_transfer_config"] = None
        double.config["parallel_config"]["worker_cls"] = "vllm.v1.worker.cpu_worker.CPUWorker"
        double.config["lora_config"]["enable_tower_connector_lora"] = False
        lora = {"lora_rank": 2, "lora_targets": ["all-linear"], "temperature": 0.5}
        options = {}, {"served_model_name": "other"}, lora, {"weight_sync_mode": "nccl"}
        ((no_routes, name, adapter, nccl),) = on_ranks(1, _errors, [config(double, **each) for each in options])
        turns = [rows.user(word) for word in rows.WORDS[:6]]
        longest = max(len(double.on_v1_chat_completions(**_greedy(double, turn))["prompt_token_ids"]) for turn in turns)
    assert "VLLM_SERVER_DEV_MODE=1" in no_routes and f"but {double.folder}" in name
    for flag in ("processed_logprobs", "LORA_UPDATING=1", "--enable-tower-connector-lora", "An earlier run"):
        assert flag in adapter
    assert "--weight-transfer-config" in nccl and "tied output layer" in nccl and "--logprobs-mode" not in nccl
    assert f"--max-model-len {longest + 2} " in nccl and PAUSE not in double.log


def _greedy(double, turn):
    return dict(model=double.card["id"], messages=[turn], max_tokens=1, temperature=0, seed=0, stop_token_ids=[])  # noqa: C408


def test_top_p_with_a_temperature_is_normalised_over_the_servers_nuclei(config, checkpoint, tmp_path):
    options = {"temperature": 0.7, "top_p": 0.6, "valid_fraction": 0.2, "tp": 2}
    with Double(checkpoint("qwen3")) as double:
        with pytest.raises(UserError, match="--return-sampling-mask --logprobs-mode processed_logprobs"):
            on_ranks(2, _train, config(double, **options))
        double.config["model_config"] = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
        on_ranks(2, _train, config(double, **options))
    assert_followed(tmp_path / "run")
    assert runs.steps_of(tmp_path / "run")[0]["kl"] == pytest.approx(0, abs=1e-9), "the reference has the same nuclei"
    assert len(runs.evaluations_of(tmp_path / "run")) == 1, "such a server refuses a temperature of 0"
    assert "logprobs" not in online.samples(tmp_path / "run")[0]["rollouts"][0]


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        ("qwen3_vl_moe", 2, {"ep": 2}),
        ("qwen3_vl_moe", 2, {"tp": 2, "sp": True, "lora_rank": 2, "lora_targets": ["all-linear"]}),
        ("qwen3_vl_moe-released", 2, {"ep": 2, "lora_rank": 2}),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_two_replicas_get_the_weights_in_bounded_buckets_and_share_the_groups(
    model, ranks, options, config, checkpoint, tmp_path
):
    with mock.patch.dict(models.MOE, moe_intermediate_size=192):
        folder = models.save(tmp_path / "model", model)
    sizes = {name: each.nbytes for name, each in models.read_tensors(folder).items()}
    bucket = max(size for name, size in sizes.items() if ".experts." not in name)
    assert max(sizes.values()) > bucket, "a stack of experts must be divided"
    with Double(folder) as one, Double(folder) as other:
        options = options | {"server": [one.url, other.url], "weight_sync_mode": "nccl", "global_batch_size": 6}
        on_ranks(ranks, _train, config(one, weight_bucket_gb=bucket / 1e9, **options))
        with pytest.raises(UserError, match=r"only whole, and it has .* Raise --weight-bucket-gb"):
            on_ranks(ranks, _train, config(one, weight_bucket_gb=bucket / 2e9, save=tmp_path / "small", **options))
    assert_followed(tmp_path / "run")
    assert [(each.rank, each.world_size) for each in (one, other)] == [(1, 3), (2, 3)]
    for double in (one, other):
        assert max(double.buckets) <= bucket and sum(double.buckets) == 3 * sum(sizes.values())
        assert double.log.count(CHAT) >= 6 and double.log.count(CHAT) % 2 == 0
    assert one.log.count(CHAT) + other.log.count(CHAT) == 3 * 12


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["disk", "adapter"])
def test_a_server_that_shares_the_gpus_is_awake_only_while_it_samples(options, config, checkpoint, tmp_path):
    options = options | {"valid_fraction": 0.2, "eval_interval": 2}
    with Double(checkpoint("qwen3")) as double:
        on_ranks(1, _train, config(double, save=tmp_path / "awake", **options))
        double.restart()
        with pytest.raises(UserError, match="to be started with --enable-sleep-mode"):
            on_ranks(1, _train, config(double, server_sleep=True, **options))
        double.config["model_config"]["enable_sleep_mode"], double.log = True, []
        on_ranks(1, _train_beside, config(double, server_sleep=True, **options))
        assert double.asleep
    assert runs.repeatable_metrics(tmp_path / "run") == runs.repeatable_metrics(tmp_path / "awake")
    load, sleep = "v1/load_lora_adapter" if "lora_rank" in options else "collective_rpc", "sleep?level=1"
    updated, woken = ["wake_up?tags=weights", load, "wake_up", CHAT, sleep], ["wake_up", CHAT, sleep]
    phases = [route for route, _ in itertools.groupby(each for each in double.log if each in updated)]
    assert phases == [sleep, *updated * 3, *woken, *updated]


def _train_beside(cfg):
    """The server must be asleep whenever the trainer builds its models or computes."""
    from megatron_mpo.compat import CPU, prepare_megatron

    prepare_megatron(CPU)
    from megatron_mpo.engine.megatron import MegatronEngine

    def checked(method):
        def call(*arguments, **keywords):
            vllm.find_whether_asleep()
            assert vllm.is_asleep
            return method(*arguments, **keywords)

        return call

    vllm = Vllm(*Server.replicas(cfg.generation, None))
    for name in ("__init__", "forward_backward"):
        setattr(MegatronEngine, name, checked(getattr(MegatronEngine, name)))
    _train(cfg)


def test_a_step_says_where_its_time_went(config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        double.before |= {"collective_rpc": [lambda _: time.sleep(1)], CHAT: [lambda _: time.sleep(2)]}
        on_ranks(1, _train, config(double, train_iters=1, rewards=[f"{__name__}:slow_checksum"]))
    (step,) = runs.steps_of(tmp_path / "run")
    seconds = {name: step[f"seconds/{name}"] for name in (*ACTIVITIES, "idle")}
    assert sum(seconds.values()) == pytest.approx(step["step_seconds"], abs=0.1)
    assert seconds["transfer"] > 1 and seconds["sampling"] > 2 and seconds["rewards"] > 0.4
    assert seconds["tools"] == 0 < seconds["training"]


@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        ({"collective_rpc": [refuse(500)]}, "could not load .*--weight-sync-dir", "a mixture of weights"),
        ({RESUME: [refuse(500)] * 2}, "resume answered 500", "may still be paused. POST"),
        ({CHAT: [Double.restart] * 12}, "lost 3 times", "its requests are repeated"),
        ({"prompt_token_ids": None}, "does not give the prompt's token ids. A training run", "keeps the weights"),
    ],
    ids=["load", "resume", "restarts", "ids"],
)
def test_a_failure_says_in_what_state_it_leaves_the_server(fault, error, said, config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        double.before, double.edit = fault, lambda reply: reply | {name: None for name in reply if name in fault}
        (result,) = outcomes(1, _train, config(double))
    assert re.search(error, result.error or result.crash) and said in result.output
    assert double.is_paused == (RESUME in fault) and not list(tmp_path.glob("run/server-weights*"))


def _train_hastily(cfg):
    from megatron_mpo.rollout import vllm

    vllm.REPORT_SECONDS = 0.2
    Path(cfg.checkpoint.save).with_name("pid").write_text(str(os.getpid()))
    return exit_status(train, cfg)


@pytest.mark.parametrize("route", ["weight_info", CHAT, "collective_rpc"])
@pytest.mark.slow_after(1)
def test_a_signal_ends_any_wait_for_the_server_with_a_save(route, config, checkpoint, tmp_path):
    def signal_and_stall(double):
        if not ((tmp_path / "run/metrics.jsonl").exists() and runs.steps_of(tmp_path / "run")):
            double.before[route].append(signal_and_stall)
            return
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
        while not list(tmp_path.glob("run/iter_*")) and time.monotonic() < deadline:
            time.sleep(0.05)

    with Double(checkpoint("qwen3")) as double:
        double.before[RESUME] = [lambda it: it.before.update({route: [signal_and_stall]})]
        deadline = time.monotonic() + 100
        assert on_ranks(1, _train_hastily, config(double, concurrency=1)) == [128 + signal.SIGTERM]
    assert time.monotonic() < deadline
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000001"]


def test_a_garbage_reply_stops_the_run_and_loses_no_step(config, checkpoint, tmp_path):
    def not_a_number(reply):
        reply["choices"][0]["logprobs"]["content"][0]["logprob"] = math.nan
        return reply

    with Double(checkpoint("qwen3")) as double:
        double.before[CHAT] = [None] * 2 * PER_STEP + [lambda it: setattr(it, "edit", not_a_number)]
        with pytest.raises(UserError, match=r"logprobs\.content\.0\.logprob is nan"):
            on_ranks(1, _train, config(double))
    assert [path.name for path in (tmp_path / "run").glob("iter_*")] == ["iter_0000002"]


def test_a_reload_may_outlast_the_time_out_of_requests_and_is_no_wait_for_data(config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        double.before["collective_rpc"] = [lambda _: time.sleep(4)]
        on_ranks(1, _train, config(double, timeout=3, retries=3, train_iters=1, concurrency=1))
    (step,) = runs.steps_of(tmp_path / "run")
    assert double.log.count("collective_rpc") == 1 and step["sampling_seconds"] > 4
    assert 0 <= step["data_wait_seconds"] < step["step_seconds"] - 4


@pytest.mark.slow
def test_a_reload_that_outlasts_its_own_limit_is_not_repeated(config, checkpoint):
    with Double(checkpoint("qwen3")) as double:
        double.before["collective_rpc"] = [lambda _: time.sleep(2)]
        with pytest.raises(UserError, match=r"has not loaded .* raise --server-wait-minutes"):
            on_ranks(1, _train, config(double, server_wait_minutes=0.01))
    assert double.log.count(PAUSE) == 1


def test_an_nccl_update_that_was_cut_off_does_not_spoil_the_server_for_the_next_run(config, checkpoint, tmp_path):
    with Double(checkpoint("qwen3")) as double:
        double.before["finish_weight_update"] = [refuse(503)]
        with pytest.raises(UserError, match="finish_weight_update answered 503"):
            on_ranks(1, _train, config(double, weight_sync_mode="nccl", save=tmp_path / "first"))
        assert double.is_updating
        on_ranks(1, _train, config(double, weight_sync_mode="nccl"))
    assert_followed(tmp_path / "run")


def _sync_modes(configs):
    from megatron_mpo.rollout.weight_senders import sync_mode

    def mode_of(context):
        return sync_mode(context.config.cfg.weight_sync.weight_sync_mode, context.weights.adapter, is_online=True)

    default, everywhere, forced = map(runs.open_and_close, configs)
    with pytest.raises(UserError, match="adapter cannot be used, because vLLM cannot apply"):
        mode_of(forced)
    return mode_of(default), mode_of(everywhere)


@pytest.mark.parametrize("model", ["qwen3_moe", "internvl"])
def test_an_adapter_that_vllm_cannot_apply_is_sent_merged(model, config, checkpoint):
    """vLLM 0.32 refuses stacked experts for Qwen3-MoE, and has no LoRA on InternVL's vision encoder."""
    everywhere = {"lora_targets": ["all-linear"]}
    with Double(checkpoint(model)) as double:
        options = {}, everywhere, everywhere | {"weight_sync_mode": "adapter"}
        configs = [config(double, lora_rank=2, **each) for each in options]
    assert on_ranks(1, _sync_modes, configs) == [("adapter", "disk")]
