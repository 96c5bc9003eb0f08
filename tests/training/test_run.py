"""A whole run: what it logs, how it evaluates, and how it ends when something goes wrong."""

import math
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError, train
from tests.support import models, oracle, rows, runs
from tests.support.faults import around_each_step
from tests.support.ranks import ROOT, free_port, on_ranks, outcomes, torchrun_command

QUICK = {"lr": 1e-3, "lr_warmup_iters": 0, "shuffle": False}


@pytest.fixture
def pairs(tmp_path):
    return rows.pairs(tmp_path, (1, 0, 2, 1) * 3)


@pytest.fixture
def job(checkpoint, pairs, tmp_path):
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    return lambda **options: runs.config(
        checkpoint(), data, **{"global_batch_size": 4, "save": tmp_path / "run"} | QUICK | options
    )


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, {}), (3, {"overlap_param_gather": True, "micro_batch_size": 1}), (4, {"pp": 2, "vpp": 2})],
    ids=["one rank", "dp3", "dp2 pp2 vpp2"],
)
@pytest.mark.slow_after(1)
def test_held_out_rows_that_do_not_divide_score_as_the_export_does_in_transformers(
    ranks, options, job, checkpoint, tmp_path
):
    held_out = rows.pairs(tmp_path, (1, 0, 0, 2, 0), seed=1)
    valid = rows.write_jsonl(tmp_path / "valid.jsonl", held_out)
    on_ranks(
        ranks,
        train,
        job(valid_data_path=valid, eval_interval=2, eval_at_start=True, export_hf=tmp_path / "hf", **options),
    )

    steps, evaluations = runs.steps_of(tmp_path / "run"), runs.evaluations_of(tmp_path / "run")
    assert [line["eval/step"] for line in evaluations] == [0, 2, 3]
    assert all(name.startswith("eval/") for line in evaluations for name in line)
    assert evaluations[0]["eval/loss/sigmoid"] == pytest.approx(math.log(2))
    # The BCO shift is the mean reward of the training steps, which evaluation must not have moved.
    shift = sum(line["rewards/chosen"] + line["rewards/rejected"] for line in steps) / 6
    assert abs(shift) > 0.001
    trained, reference = oracle.load_model(tmp_path / "hf"), oracle.load_model(checkpoint())
    expected = oracle.mpo(trained, reference, oracle.load_processor(tmp_path / "hf"), held_out, shift=shift)
    assert {name: evaluations[-1][f"eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-6, abs=2e-6)


def test_each_step_is_logged_and_shown(job, tmp_path, capsys):
    cfg = job(epochs=1.5, lr_decay_style="linear", min_lr=5e-4)
    on_ranks(1, train, cfg)
    steps = runs.steps_of(tmp_path / "run")
    assert [line["lr"] for line in steps] == pytest.approx([1e-3, 9e-4, 8e-4, 7e-4, 6e-4])
    for line in steps:
        assert line["loss"] == pytest.approx(
            0.8 * line["loss/sigmoid"] + 0.2 * line["loss/bco_pair"] + line["loss/sft"]
        )
        assert line["step_seconds"] > 0
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (line["step"], pytest.approx(line["loss"])) for line in steps
    ]
    last = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("step 5/5"))
    assert all(word in last for word in ("bco_pair", "reward accuracy", "tokens/s", "left"))


def _train_twice(cfg):
    before = cfg.model_dump()
    train(cfg)
    train(cfg)
    return cfg.model_dump() == before, torch.distributed.is_initialized()


def _without_torchrun(function, *arguments):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    return function(*arguments)


@pytest.mark.anywhere
def test_train_runs_without_torchrun_again_and_again_and_leaves_nothing_behind(job):
    assert on_ranks(1, _without_torchrun, _train_twice, job(save=None, train_iters=1)) == [(True, False)]


def test_sft_on_chat_rows_has_the_gradient_of_every_answer(checkpoint, pairs, tmp_path):
    chats = [
        {"messages": row["prompt"] + row["chosen"] + [rows.user("and")] + row["rejected"], "images": row["images"]}
        for row in pairs[:4]
    ]
    model, processor, expected = oracle.load_model(checkpoint()), oracle.load_processor(checkpoint()), 0.0
    for chat in chats:
        turns = chat["messages"]
        answers = [{"prompt": turns[:n], "chosen": turns[n : n + 1], "images": chat["images"]} for n in (1, 3)]
        loss = -torch.cat([oracle.token_logprobs(model, processor, answer, "chosen") for answer in answers]).mean() / 4
        loss.backward()
        expected += loss.item()
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "chats.jsonl", chats), 4, recipe="sft", cp=2)

    results = on_ranks(2, runs.one_step, cfg, checkpoint())

    assert results[0][0]["loss"] == pytest.approx(expected, rel=1e-5)
    gradients = oracle.gradients(model)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def _poisoned_step(cfg, where):
    """The last rank alone meets a NaN. Returns the error, and whether every weight and moment is as it was."""

    with open_stepper(cfg) as trainer:
        batches = trainer.batches()
        trainer.train_step(next(batches))
        norm = trainer.policy.stages[0].final_layernorm
        if trainer.context.world.rank == 1 and where == "loss":
            norm.register_forward_hook(lambda _, __, out: (out[0], out[1] * torch.nan))
        elif trainer.context.world.rank == 1:
            norm.weight.register_hook(lambda grad: grad * torch.inf)

        def everything():
            moments = [tensor for *_, tensors in trainer.engine.optimizer.state() for tensor in tensors.values()]
            return torch.cat(
                [tensor.detach().flatten() for tensor in (*trainer.policy.stages[0].parameters(), *moments)]
            )

        before = everything()
        with pytest.raises(UserError) as caught:
            trainer.train_step(next(batches))
        return str(caught.value), torch.equal(everything(), before)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("where", "message"), [("loss", "the loss is nan, in 2 examples such as"), ("gradient", "gradient is not finite")]
)
def test_a_non_finite_value_on_one_rank_stops_all_and_reaches_no_weight(where, message, job):
    for error, untouched in on_ranks(2, _poisoned_step, job(), where):
        assert error.startswith("At step 2") and message in error and untouched


def _train_while_an_image_goes(cfg, image):
    from megatron_mpo.jobs import train as job

    build = job.build_source

    def late(context, *arguments):
        context.world.all_gather(context.world.is_main and shutil.copyfile(__file__, image))
        return build(context, *arguments)

    job.build_source = late
    train(cfg)


@pytest.mark.parametrize("when", ["before the run", "during the run"])
def test_a_bad_row_on_one_rank_stops_all_or_is_skipped_by_all(when, job, pairs, checkpoint, tmp_path):
    image = pairs[11]["images"][0]
    good = shutil.copyfile(image, tmp_path / "good.png")

    def attempt(**options):
        shutil.copyfile(good if when == "during the run" else __file__, image)
        on_ranks(4, _train_while_an_image_goes, job(pp=2, **options), image)

    with pytest.raises(UserError, match=r"pairs.jsonl:12: .* is not an image"):
        attempt(save=None)
    attempt(on_bad_row="skip")

    assert [(each["line"], each["cause"]) for each in rows.read_jsonl(tmp_path / "run/skipped_rows.jsonl")] == [
        (12, "unreadable media")
    ]
    on_ranks(1, train, job(data_path=rows.write_jsonl(tmp_path / "clean.jsonl", pairs[:11]), save=tmp_path / "clean"))
    for skipped, clean in zip(runs.steps_of(tmp_path / "run"), runs.steps_of(tmp_path / "clean"), strict=True):
        assert [skipped[name] for name in ("loss", "grad_norm", "tokens")] == pytest.approx(
            [clean[name] for name in ("loss", "grad_norm", "tokens")], rel=1e-4
        )


def _decoded_media(cfg):
    from megatron_mpo.data.media.grids import GridProcessor

    decode, files = GridProcessor.pixels, []
    GridProcessor.pixels = lambda self, media, grid: files.extend(media.files) or decode(self, media, grid)
    train(cfg)
    return files


@pytest.mark.parametrize("layout", [{"cp": 2}, {"tp": 2}, {"tp": 2, "cp": 2}], ids=str)
@pytest.mark.slow_after(1)
def test_each_image_is_decoded_by_one_rank_of_the_first_stage(layout, job, pairs):
    decoded = on_ranks(8, _decoded_media, job(pp=2, save=None, **layout))
    assert all(decoded[:4]) and not any(decoded[4:])
    assert sorted(file for files in decoded for file in files) == sorted(
        image for row in pairs for image in row["images"]
    )


def _die_at_step_two(cfg):

    if os.environ["RANK"] == "2":
        around_each_step(before=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGKILL))
    train(cfg)


def test_a_dead_rank_ends_every_other_with_a_lost_connection_after_the_steps_it_took(job, tmp_path):
    results = outcomes(4, _die_at_step_two, job(tp=2))
    assert results.pop(2).crash == f"exit {-signal.SIGKILL}"
    for result in results:
        assert re.search(r"lost the other ranks, in step 2.*(Connection|Broken pipe)", result.error), result.crash
    assert [line["step"] for line in runs.steps_of(tmp_path / "run")] == [1]


@pytest.mark.slow
def test_two_launchers_train_one_job_with_a_cache_each(job, checkpoint, tmp_path):
    on_ranks(1, train, job(save=tmp_path / "alone", export_hf=tmp_path / "alone-hf", adam_eps=1e-4))
    arguments = [
        "--config",
        tmp_path / "alone/run_config.yaml",
        "--save",
        tmp_path / "run",
        "--export-hf",
        tmp_path / "hf",
    ]
    launcher = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--node-rank"]
    commands = [
        torchrun_command(
            "tools/pretrain_mpo.py",
            *arguments,
            "--tensor-model-parallel-size",
            2,
            "--data-cache-path",
            tmp_path / f"cache{node}",
            launcher=[*launcher, node],
        )
        for node in range(2)
    ]
    nodes = [subprocess.Popen(command, cwd=ROOT) for command in commands]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    for ours, alone in zip(runs.steps_of(tmp_path / "run"), runs.steps_of(tmp_path / "alone"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((alone["loss"], alone["grad_norm"]), rel=1e-4)
    torch.testing.assert_close(models.read_tensors(tmp_path / "hf"), models.read_tensors(tmp_path / "alone-hf"))
