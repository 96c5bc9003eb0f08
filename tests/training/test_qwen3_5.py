"""Qwen3.5 trains as transformers' model does, one unpacked sequence at a time, in every layout."""

import functools
import json
from unittest import mock

import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.compat import CPU
from megatron_mpo.jobs import convert, verify
from megatron_mpo.kernels import backends, delta_net
from megatron_mpo.kernels.recurrent_layout import RecurrentLayout
from megatron_mpo.models.families import read_model
from megatron_mpo.models.spec import ModelSpec
from tests.jobs import test_planning
from tests.support import models, oracle, qwen3_5, rows, runs, trl_runs
from tests.support.ranks import on_ranks
from tests.training import test_lora, test_rollouts

TOLERANCE = 1e-4
DRIFT = 0.25  # of the policy. It keeps both mean rewards away from 0, where they would be mostly rounding error
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name, **options: qwen3_5.save(tmp_path_factory.mktemp(name), name, **options))


def _pairs(folder, model):
    """The last shares its prompt with the first, which so has four branches."""
    pairs = rows.pairs(folder, (0, 0, 0) if "text" in model else (1, 0, 2))
    sides = {"chosen": [rows.assistant("red is " * 12)], "rejected": [rows.assistant("a")]}
    return [*pairs, pairs[0] | sides]


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    @functools.cache
    def compute(model):
        pairs = _pairs(folder := tmp_path_factory.mktemp("rows"), model)
        policy, reference = oracle.load_model(tiny(model, drift=DRIFT)), oracle.load_model(tiny(model))
        values = oracle.mpo(policy, reference, oracle.load_processor(tiny(model)), pairs)
        gradients = models.stored_form(model, oracle.gradients(policy))
        if "text" in model and "moe" in model:
            gradients = {key.replace("model.", "model.language_model."): each for key, each in gradients.items()}
        return rows.write_jsonl(folder / "pairs.jsonl", pairs), values, gradients

    return compute


@pytest.mark.parametrize(
    ("model", "ranks", "options"),
    [
        pytest.param("dense-tied", 1, {}, marks=pytest.mark.anywhere),
        ("dense-tied", 1, {"share_prompt": False, "recompute": "selective"}),
        pytest.param("dense-tied", 2, {"tp": 2}, marks=pytest.mark.anywhere),
        ("dense-tied", 4, {"tp": 4, "sp": True}),  # more ranks than key/value heads
        ("dense-tied", 2, {"pp": 2, "vpp": 2, "micro_batch_size": 2}),
        pytest.param("dense-tied", 2, {"cp": 2, "recompute": "selective"}, marks=pytest.mark.anywhere),
        pytest.param("moe", 2, {"ep": 2, **OVERLAP}, marks=pytest.mark.anywhere),
        ("moe", 8, {"tp": 2, "pp": 2, "cp": 2, "ep": 2, "recompute": "full", "micro_batch_size": 2, **OVERLAP}),
        ("moe-text-separate", 1, {}),
        ("dense-text", 1, {}),
    ],
    ids=str,
)
@pytest.mark.slow_after(5)
def test_every_gradient_matches_transformers(model, ranks, options, tiny, expected):
    data, values, gradients = expected(model)
    cfg = runs.gradient_config(tiny(model), data, 4, **options)
    results = on_ranks(ranks, runs.one_step, cfg, tiny(model, drift=DRIFT))

    assert min(abs(values["rewards/chosen"]), abs(values["rewards/rejected"])) > 0.01, "the policy must have moved"
    values = values | {"grad_norm": torch.cat([each.flatten() for each in gradients.values()]).double().norm().item()}
    for actual, _ in results:
        assert {name: actual[name] for name in values} == pytest.approx(values, rel=TOLERANCE, abs=1e-6)
    errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
    print(f"largest relative error {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


def _step_with(fault, cfg, policy):
    """On a rank: a step with a planted fault."""
    scan, windows = delta_net.float32_scan, RecurrentLayout.windows

    def leaks(inputs, runs, initial):
        return scan(inputs, runs, scan(inputs, runs, None)[1].roll(1, 0) if initial is None else initial)

    def without_tail(self, width):
        self.parents, parents = [None] * len(self.parents), self.parents
        found, self.parents = windows(self, width), parents
        return found

    if fault == "leak":
        delta_net.float32_scan = leaks
    elif fault == "detached state":
        delta_net.float32_scan = lambda inputs, runs, initial: scan(
            inputs, runs, initial if initial is None else initial.detach()
        )
    else:
        RecurrentLayout.windows = without_tail
    return runs.one_step(cfg, policy)


@pytest.mark.parametrize("fault", ["leak", "missing tail", "detached state"])
def test_a_planted_fault_fails_the_comparison(fault, tiny, expected):
    data, values, gradients = expected("dense-tied")
    cfg = runs.gradient_config(tiny("dense-tied"), data, 4)
    results = on_ranks(1, _step_with, fault, cfg, tiny("dense-tied", drift=DRIFT))

    errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
    print(f"largest relative error {max(errors.values()):.1e}")
    assert max(errors.values()) > 1000 * TOLERANCE
    is_loss_right = results[0][0]["loss"] == pytest.approx(values["loss"], rel=TOLERANCE)
    assert is_loss_right == (fault == "detached state"), "only the gradient shows a detached state"


def _form(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _assert_mtp_is_kept(export, source):
    exported, stored = models.read_tensors(export), models.read_tensors(source)
    mtp = [name for name in stored if name.startswith("mtp.")]
    assert len(mtp) == 3 and exported.keys() == stored.keys()
    torch.testing.assert_close(*({name: each[name] for name in mtp} for each in (exported, stored)), rtol=0, atol=0)
    assert json.loads((export / "megatron_mpo.json").read_text())["untrained_tensors"] == ["mtp.*"]


def test_steps_follow_trl_across_a_change_of_layout(tiny, tmp_path):
    """The reference's scores come from the cache, and the third step resumes on other ranks."""
    source, pairs = tiny("dense-tied"), rows.pairs(tmp_path, (1, 2) * 3)
    trainer = trl_runs.trainer(
        source, source, pairs, tmp_path, per_device_train_batch_size=2, max_steps=3, learning_rate=1e-3,
        lr_scheduler_type="constant", adam_epsilon=1e-6,
    )  # fmt: skip
    trainer.train()
    options = {"recipe": "dpo", "shuffle": False, "global_batch_size": 2, "train_iters": 3, "reference": "cache"}
    options |= {"lr": 1e-3, "lr_decay_style": "constant", "lr_warmup_iters": 0, "adam_eps": 1e-6, "weight_decay": 0.0}
    options |= {"save": tmp_path / "run", "load": tmp_path / "run", "export_hf": tmp_path / "export"}
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    on_ranks(2, train, runs.config(source, data, **options, tp=2, exit_interval=2))
    on_ranks(2, train, runs.config(source, data, **options, pp=2))

    theirs = [line for line in trainer.state.log_history if "loss" in line]
    assert abs(theirs[-1]["rewards/margins"]) > 0.01, "the run must have moved"
    for ours, line in zip(runs.steps_of(tmp_path / "run"), theirs, strict=True):
        wanted = {name: line[name] for name in ("loss", "logps/chosen", "rewards/margins", "grad_norm")}
        assert {name: ours[name] for name in wanted} == pytest.approx(wanted, rel=TOLERANCE, abs=2e-5)
    before, exported = models.read_tensors(source), models.read_tensors(tmp_path / "export")
    trained = {name: parameter.data for name, parameter in trainer.model.named_parameters()}
    moves = ({name: weights[name] - before[name] for name in trained} for weights in (exported, trained))
    assert max(runs.relative_errors(*moves).values()) < 1e-2
    _assert_mtp_is_kept(tmp_path / "export", source)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["full", "merged LoRA"])
def test_exports_have_the_names_shapes_and_types_of_the_source(lora, tiny, expected, tmp_path, capsys):
    source, options = tiny("moe", dtype=torch.bfloat16), {"recipe": "sft", "precision": "bf16", "lr": 1e-2, **lora}
    options |= {"train_iters": 1, "global_batch_size": 4, "lr_warmup_iters": 0, "save": tmp_path / "run"}
    on_ranks(2, train, runs.config(source, expected("moe")[0], **options, ep=2, export_hf=tmp_path / "export"))
    export_again = functools.partial(convert.export_model, base=str(source) if lora else None)
    on_ranks(1, export_again, tmp_path / "run", tmp_path / "converted")

    assert "3 multi-token prediction tensors are not trained" in " ".join(capsys.readouterr().out.split())
    exported, stored = models.read_tensors(tmp_path / "export"), models.read_tensors(source)
    assert _form(exported) == _form(stored) and {each.dtype for each in stored.values()} == {
        torch.bfloat16,
        torch.float32,
    }
    assert not any(torch.equal(exported[name], stored[name]) for name in stored if ".in_proj_" in name)
    _assert_mtp_is_kept(tmp_path / "export", source)
    torch.testing.assert_close(models.read_tensors(tmp_path / "converted"), exported, rtol=0, atol=0)


def _import_and_verify(source, target):
    convert.import_model(str(source), target)
    return verify.verify_model(str(source), target)


def test_an_imported_checkpoint_is_verified_against_transformers(tiny, tmp_path):
    (report,) = on_ranks(1, _import_and_verify, tiny("moe"), tmp_path / "imported")
    assert f"All {len(models.read_tensors(tiny('moe')))} tensors are equal" in report


def test_lora_has_the_gradients_of_peft(tiny, tmp_path):
    source, pairs = tiny("dense-tied"), _pairs(tmp_path, "dense-tied")
    policy = test_lora.pefts_adapter(source, tmp_path / "policy")
    values = oracle.mpo(policy, oracle.load_model(source), oracle.load_processor(source), pairs)
    gradients = {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad
        for name, parameter in policy.named_parameters()
        if parameter.requires_grad
    }
    options = {"lora_rank": 3, "lora_alpha": 5, "lora_targets": ["all-linear"], "tp": 2, "sp": True}
    options |= {"recompute": "selective"}
    cfg = runs.gradient_config(source, rows.write_jsonl(tmp_path / "pairs.jsonl", pairs), 4, **options)
    results = on_ranks(2, test_lora._step_from, cfg, tmp_path / "policy")

    assert {name: results[0][0][name] for name in values} == pytest.approx(values, rel=TOLERANCE, abs=2e-6)
    assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < TOLERANCE


def test_grpo_has_the_formulas_gradient(tiny, tmp_path):
    """On-policy and without a KL term, the gradient is that of the log-probs weighted by their advantages."""
    source, groups = tiny("dense-tied"), test_rollouts.sampled(tmp_path)[:1]
    model, processor, (group,) = oracle.load_model(source), oracle.load_processor(source), groups
    rewards, terms = torch.tensor([rollout["reward"] for rollout in group["rollouts"]]), []
    for rollout, advantage in zip(group["rollouts"], (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
        tokens = rollout["token_ids"]
        terms.append(
            -advantage * test_rollouts.distributions(model, processor, group, tokens)[range(len(tokens)), tokens]
        )
    torch.cat(terms).mean().backward()
    cfg = runs.gradient_config(source, rows.write_jsonl(tmp_path / "a.jsonl", groups), 1, recipe="grpo", beta=0.0)
    test_rollouts.assert_same_step(on_ranks(1, runs.one_step, cfg, None), model, {"reward": rewards.mean().item()})


@pytest.mark.parametrize("options", [{}, {"recompute": "selective"}], ids=str)
def test_the_planners_activations_are_within_a_fifth_of_the_tensors_saved(options, tiny, expected):
    cfg = runs.config(tiny("dense-text"), expected("dense-text")[0], **options)
    ((saved, estimated),) = on_ranks(1, test_planning._saved_and_estimated, cfg)
    print(f"estimate over measured: {estimated / saved:.3f}")
    assert estimated == pytest.approx(saved, rel=0.2)


def _self_test(folder, *, is_faulty):
    """On a rank: the torch scan in bf16 stands for the GPU's kernel, and the C++ one in float32 is its twin."""
    from megatron_mpo.engine import self_tests

    def stand_in(inputs, runs, initial):
        with mock.patch.object(backends, "extension", lambda: None):
            out, final = delta_net.float32_scan(inputs, runs, initial)
        return out, final.detach() if is_faulty else final

    delta_net._fla_scan, delta_net.uses_fla = stand_in, lambda _, dtype: dtype == torch.bfloat16
    self_tests.check_fla = lambda _: None
    self_tests.run_self_tests(ModelSpec.on_one_rank(read_model(folder).arch, CPU, "bf16"))


def test_the_start_up_test_refuses_a_kernel_that_drops_the_gradient_of_its_final_state(tiny):
    on_ranks(1, functools.partial(_self_test, is_faulty=False), tiny("dense-text"))
    with pytest.raises(UserError, match="self-test of the gated delta rule failed"):
        on_ranks(1, functools.partial(_self_test, is_faulty=True), tiny("dense-text"))
