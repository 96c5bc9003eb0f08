"""Schedules, the rates of the model's parts and the optimizer's state, against stock Megatron and torch's AdamW."""

import types

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.engine import optimizer
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge
from tests.support import models, oracle, rows, runs
from tests.support.offload import train_anywhere
from tests.support.ranks import on_ranks

BATCH = 3
WSD = {"lr_decay_style": "WSD", "lr_wsd_decay_iters": 7}
SCHEDULES = [
    *({**WSD, "lr_wsd_decay_style": style} for style in ("exponential", "linear", "cosine", "minus_sqrt")),
    {**WSD, "lr_decay_iters": 15, "lr_warmup_iters": 3},
    *(
        {"lr_decay_style": style, "lr_decay_iters": length, "lr_warmup_fraction": 0.13}
        for style in ("constant", "linear", "cosine", "inverse-square-root")
        for length in (12, 50)
    ),
]
BF16_MOMENTS = {"use_precision_aware_optimizer": True, "exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}


def _megatrons_rates(cfg):
    """The rate of each step, from a scheduler that is built and stepped as in Megatron-LM: by samples."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    options, steps, group = cfg.scheduler, cfg.train.train_iters, {}
    length = (options.lr_decay_iters or steps) * BATCH
    warmup = options.lr_warmup_fraction * length if options.lr_warmup_fraction else options.lr_warmup_iters * BATCH
    schedule = OptimizerParamScheduler(
        types.SimpleNamespace(param_groups=[group]),
        *(0.0, cfg.optimizer.lr, cfg.optimizer.min_lr, warmup, length, options.lr_decay_style),
        *(0.0, 0.0, steps * BATCH, "constant"),
        wsd_decay_steps=(options.lr_wsd_decay_iters or 0) * BATCH,
        lr_wsd_decay_style=options.lr_wsd_decay_style,
    )
    rates = []
    for _ in range(steps):
        rates.append(group["lr"])
        schedule.step(BATCH)
    return rates


def _both_rates(configs):
    from megatron_mpo.engine.optimizer import learning_rate

    return [
        ([learning_rate(cfg.optimizer, cfg.scheduler, steps=20, step=n) for n in range(1, 21)], _megatrons_rates(cfg))
        for cfg in configs
    ]


def test_every_schedule_is_megatrons_step_for_step():
    configs = [runs.config("model", "data", lr=1e-3, min_lr=1e-4, train_iters=20, **each) for each in SCHEDULES]
    (found,) = on_ranks(1, _both_rates, configs)
    for ours, megatrons in found:
        assert ours == pytest.approx(megatrons, rel=1e-12)
    linear = found[1][0]  # one step of warm-up, the peak until 13 steps are done, and then 7 equal decrements
    assert linear == pytest.approx([0, *[1e-3] * 13, *(1e-3 - n * 9e-4 / 7 for n in range(1, 7))])


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    return (pairs := rows.pairs(folder, (1, 0, 2))), rows.write_jsonl(folder / "pairs.jsonl", pairs)


@pytest.fixture
def job(checkpoint, examples, tmp_path):
    def make(name="run", **options):
        fixed = {"global_batch_size": BATCH, "train_iters": 4, "lr": 1e-3, "adam_eps": 1e-4, "lr_warmup_iters": 0}
        fixed |= {"tensorboard": False, "save": tmp_path / name, "load": tmp_path / name}
        return runs.config(checkpoint(), examples[1], "sft", **fixed | options)

    return make


def part_of(name):
    return "projector" if "merger" in name else "vision" if "visual" in name else "decoder"


def test_each_part_follows_its_own_schedule_through_a_resume_on_another_layout(job, checkpoint, examples, tmp_path):
    peaks = {"decoder": 1e-3, "vision": 2e-4, "projector": 3e-3}
    options = {"vision_lr": peaks["vision"], "projector_lr": peaks["projector"], "min_lr": 1e-4, "train_iters": 7}
    options |= {"lr_decay_style": "WSD", "lr_decay_iters": 5, "lr_wsd_decay_iters": 3, "lr_warmup_iters": 1}
    on_ranks(2, train, job(**options, tp=2, exit_interval=3))
    on_ranks(4, train, job(**options, pp=2, export_hf=tmp_path / "hf"))

    (rates,) = on_ranks(1, _megatrons_rates, job(**options))
    model, processor = oracle.load_model(checkpoint()), oracle.load_processor(checkpoint())
    groups = [
        {"params": [each], "peak": peaks[part_of(name)], "weight_decay": 0.05 * (each.ndim > 1)}
        for name, each in model.named_parameters()
    ]
    adam = torch.optim.AdamW(groups, eps=1e-4)
    for rate, line in zip(rates, runs.steps_of(tmp_path / "run"), strict=True):
        assert [line["lr"], line["lr/vision"], line["lr/projector"]] == pytest.approx([rate, rate / 5, rate * 3])
        for group in adam.param_groups:
            group["lr"] = rate * group["peak"] / peaks["decoder"]
        adam.zero_grad()
        loss = -sum(oracle.token_logprobs(model, processor, row, "chosen").mean() for row in examples[0]) / BATCH
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)

    start, ours = (models.read_tensors(each) for each in (checkpoint(), tmp_path / "hf"))
    expected = {name: each.detach() - start[name] for name, each in model.named_parameters()}
    errors = runs.relative_errors({name: ours[name] - start[name] for name in expected}, expected)
    print(f"largest relative error of a tensor's change {max(errors.values()):.1e}")
    assert max(errors.values()) < 5e-4


def test_a_rate_of_0_holds_its_part_still_despite_weight_decay(job, checkpoint, tmp_path):
    on_ranks(1, train, job(vision_lr=0, min_lr=1e-4, train_iters=2, export_hf=tmp_path / "hf"))
    start, end = (models.read_tensors(each) for each in (checkpoint(), tmp_path / "hf"))
    moved = {part_of(name) for name in start if not torch.equal(start[name], end[name])}
    assert moved == {"projector", "decoder"}


def test_an_adapters_parts_move_at_their_own_rates(job, tmp_path):
    """B starts at 0, and Adam's first step moves each value by the rate."""
    options = {"lora_rank": 2, "vision_lr": 1e-4, "projector_lr": 0, "adam_eps": 1e-12, "train_iters": 1}
    on_ranks(2, train, job(**options, lora_targets=["all-linear"], tp=2, export_adapter=tmp_path / "peft"))
    for name, tensor in models.read_tensors(tmp_path / "peft").items():
        if "lora_B" in name:
            rate = {"decoder": 1e-3, "vision": 1e-4, "projector": 0}[part_of(name)]
            assert tensor.abs().max().item() == pytest.approx(rate, rel=1e-3), name


def test_a_rate_for_a_part_without_an_adapter_is_refused(job):
    with pytest.raises(UserError, match="--vision-lr would have no effect, because the adapter has no layer"):
        runs.open_and_close(job(lora_rank=2, lora_targets=["q_proj"], vision_lr=1e-4))


def test_narrow_moments_are_torchs_rounded_after_each_step(monkeypatch):
    monkeypatch.setattr(optimizer, "_PIECE", 64)
    ours = torch.randn(200, generator=(random := torch.Generator().manual_seed(0)))
    theirs, settings = ours.clone(), {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    dtypes = {"exp_avg": torch.bfloat16, "exp_avg_sq": torch.float32}
    compact = optimizer.CompactAdamW([{"params": [ours], **settings}], dtypes)
    plain = torch.optim.AdamW([theirs], **settings, fused=True)
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(200, generator=random)
        compact.step()
        plain.step()
        plain.state[theirs]["exp_avg"].copy_(plain.state[theirs]["exp_avg"].bfloat16())
    torch.testing.assert_close(ours, theirs)
    assert {name: compact.state[ours][name].dtype for name in dtypes} == dtypes


def losses(run):
    return [line["loss"] for line in runs.steps_of(run)]


@pytest.mark.parametrize(("name", "dtype"), [("adam_beta1", "exp-avg-dtype"), ("adam_beta2", "exp-avg-sq-dtype")])
def test_a_decay_that_bf16_would_round_away_is_refused(name, dtype):
    values = torch.arange(128, 256).bfloat16()  # every mantissa
    assert ((0.999 * values.float()).bfloat16() == values).all() and ((0.99 * values.float()).bfloat16() < values).all()
    accepted = BF16_MOMENTS | {"adam_beta1": 0.99, "adam_beta2": 0.99}
    judge(OptionContext("train at once", runs.config("model", "data", **accepted)))
    with pytest.raises(UserError, match=f"--{dtype} bf16 is too coarse .* 0.99, or --{dtype} fp32"):
        judge(OptionContext("train at once", runs.config("model", "data", **accepted | {name: 0.999})))


def test_a_run_with_narrow_moments_resumes_exactly_and_follows_the_plain_one(job, tmp_path):
    common = {"precision": "bf16", "adam_beta2": 0.95, "vision_lr": 1e-4}
    on_ranks(2, train, job("plain", **common))
    on_ranks(2, train, job("whole", **common, **BF16_MOMENTS))
    for _ in range(2):
        on_ranks(2, train, job("resumed", **common, **BF16_MOMENTS, exit_interval=2))
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole") != losses(tmp_path / "plain")
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "plain"), rel=2e-3)


@pytest.mark.anywhere
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-3)])
def test_a_partly_offloaded_run_resumes_and_follows_the_plain_one(precision, tolerance, job, tmp_path):
    common = {"precision": precision, "vision_lr": 1e-4}
    on_ranks(1, train, job("plain", **common))
    for fraction in (0.3, 0.7):
        offload = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": fraction}
        on_ranks(1, train_anywhere, job("offloaded", **common, **offload, exit_interval=2))
    assert losses(tmp_path / "offloaded") == pytest.approx(losses(tmp_path / "plain"), rel=tolerance)
