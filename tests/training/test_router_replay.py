"""Router replay, against transformers with its top-k forced."""

import base64
import dataclasses
import io
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.data.media.processor import expand_prompt
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE
from megatron_mpo.rollout.local import ModelCopy, TransformersGenerator
from tests.support import episodes, models, online, oracle, routing, rows, runs
from tests.support.ranks import on_ranks
from tests.support.vllm_double import Double

LIVE, SHARED = "router_replay/live_differs", "router_replay/shared_differs"
OPTIONS = online.SAMPLING | {"recipe": "grpo_online", "max_logprob_gap": 99}


def random_experts(tokens, layers, top_k, count):
    """Each token's follow from the tokens up to it, as a real router's do."""
    generators = (np.random.default_rng(list(tokens[: place + 1])) for place in range(len(tokens)))
    return np.array([[rng.permutation(count)[:top_k] for _ in range(layers)] for rng in generators], np.uint8)


def with_random_experts(count, function, *arguments):
    decode = TransformersGenerator._decode

    def changed(self, requests, *others):
        def one(request, each):
            tokens = [*expand_prompt(request.encoded, self.preprocessor.media).tokens, *each.token_ids[:-1]]
            (own,) = each.routed_experts
            assert len(own) == len(tokens)
            return dataclasses.replace(each, routed_experts=(random_experts(tokens, *own.shape[1:], count),))

        groups = zip(requests, decode(self, requests, *others), strict=True)
        return [[one(request, each) for each in group] for request, group in groups]

    TransformersGenerator._decode = changed
    return function(*arguments)


def expected_gradients(policy_folder, reference_folder, records, beta):
    """GRPO's first step. Only the policy is forced."""
    policy, reference = oracle.load_model(policy_folder), oracle.load_model(reference_folder)
    processor, router = oracle.load_processor(reference_folder), next(iter(routing.routers(policy).values()))
    shape = len(routing.routers(policy)), router.top_k, len(router.weight)
    total = sum(len(each["token_ids"]) for record in records for each in record["rollouts"])
    for record in records:
        rewards = torch.tensor([each["reward"] for each in record["rollouts"]])
        for rollout, advantage in zip(
            record["rollouts"], (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
        ):
            (inputs, start), ids = (
                oracle.encode(processor, record | {"x": [rows.assistant("x")]}, "x"),
                rollout["token_ids"],
            )
            inputs["input_ids"] = torch.tensor([inputs["input_ids"][0, :start].tolist() + ids[:-1]])
            del inputs["attention_mask"]
            if "mm_token_type_ids" in inputs:
                inputs["mm_token_type_ids"] = (inputs["input_ids"] == processor.image_token_id).long()
            with routing.forced(policy, random_experts(inputs["input_ids"][0].tolist(), *shape)):
                ours, theirs = (
                    x(**inputs).logits[0, start - 1 :].log_softmax(1)[range(len(ids)), ids] for x in (policy, reference)
                )
            kl = (theirs.detach() - ours).exp() - (theirs.detach() - ours) - 1
            ((beta * kl - advantage * ours).sum() / total).backward()
    return oracle.gradients(policy)


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ("qwen3_vl_moe", 4, {"tp": 2, "sp": True, "cp": 2, "ep": 2, "recompute": "full"}),
        ("deepseek_v3", 2, {"pp": 2, "recompute": "full", "micro_batch_size": 1}),
        ("qwen3_moe", 2, {"ep": 2, "seq_length": 40}),
        ("qwen3_vl_moe", 1, {"share_prompt": False}),
        ("qwen3_moe", 2, {"pp": 2, "vpp": 2, "recompute": "full"}),
        ("qwen3_vl_moe", 2, {"tp": 2, "sp": True, "etp": 2, "recompute": "selective"}),
    ],
    ids=str,
)
@pytest.mark.slow_after(3)
def test_with_random_choices_the_gradients_are_those_of_transformers_forced(model, ranks, layout, checkpoint, tmp_path):
    start, policy = online.terse(checkpoint(model), tmp_path / "model"), checkpoint(model, drift=0.1)
    data = online.prompts(tmp_path, (1, 0, 2) if models.sees_images(model) else (0, 0, 0))
    options = OPTIONS | {
        "save": tmp_path / "run",
        "log_prompts": 3,
        "beta": 0.5,
        "vllm_importance_sampling_correction": False,
    }
    cfg, count = runs.gradient_config(start, data, 3, **options | layout), 8 if model == "deepseek_v3" else 4
    results = on_ranks(ranks, with_random_experts, count, runs.one_step, cfg, policy)
    expected = expected_gradients(policy, start, online.samples(tmp_path / "run"), beta=0.5)
    errors = runs.relative_errors(runs.assemble(results, expected), expected)
    print(f"GAP {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-4
    assert all(each.norm() > 0 for name, each in expected.items() if name.endswith("mlp.gate.weight"))
    assert results[0][0][LIVE] > 0.7 and results[0][0][SHARED] == 0


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [("qwen3_vl_moe", 4, {"tp": 2, "sp": True, "pp": 2}), ("deepseek_v3", 2, {"ep": 2}), ("qwen3_moe", 2, {"cp": 2})],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_replaying_the_trainers_own_choices_changes_no_bit(model, ranks, layout, checkpoint, tmp_path):
    data = online.prompts(tmp_path, (1, 0, 2) if models.sees_images(model) else (0, 0, 0))
    options = OPTIONS | layout | {"num_iterations": 2}
    configs = (runs.gradient_config(checkpoint(model), data, 3, router_replay=x, **options) for x in ("trainer", "off"))
    replayed, free = (on_ranks(ranks, runs.one_step, cfg, None) for cfg in configs)
    assert replayed[0][0][LIVE] == 0 and LIVE not in free[0][0]
    for (_, ours), (_, theirs) in zip(replayed, free, strict=True):
        assert all(torch.equal(one[2], other[2]) for one, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize(("template", "options"), [("qwen3_vl", {"lora_rank": 2}), ("qwen3", {})])
def test_the_built_in_samplers_experts_line_up_with_every_turn(template, options, checkpoint, tmp_path):
    """In float32 both choose alike. Qwen3's template drops reasoning, so that an episode is several sequences."""
    model = "qwen3_vl_moe" if template == "qwen3_vl" else "qwen3_moe"
    start = models.with_template(checkpoint(model), tmp_path / "model", template)
    options = OPTIONS | options | {"rewards": [f"{episodes.HERE}:checksum"], "max_new_tokens": 500}
    tool, script = ("look", episodes.looks_around) if template == "qwen3_vl" else ("say", thinks_and_calls)
    data = online.prompts(tmp_path, (1, 0) if template == "qwen3_vl" else (0, 0))
    cfg = runs.gradient_config(start, data, 2, tools=[f"{episodes.HERE}:{tool}"], **options)
    ((values, _),) = on_ranks(1, episodes.with_script, script, runs.one_step, cfg, None)
    assert values["tools/call_frequency"] > 0.5 and values[LOGPROB_DIFFERENCE] < 1e-5
    assert values[LIVE] == values[SHARED] == 0


def with_a_bf16_sampler(cfg):
    build = ModelCopy.build
    ModelCopy.build = lambda self, *parts: build(dataclasses.replace(self, dtype=torch.bfloat16), *parts)
    return runs.one_step(cfg, None)[0]


def test_replay_narrows_the_difference_from_a_bf16_sampler(tmp_path):
    with mock.patch.dict(models.MOE, num_experts=32, num_experts_per_tok=4):
        model, data = models.save(tmp_path / "model", "qwen3_vl_moe"), online.prompts(tmp_path)
    options = OPTIONS | {"max_new_tokens": 32, "beta": 0}
    configs = (runs.gradient_config(model, data, 4, router_replay=mode, **options) for mode in ("auto", "off"))
    replayed, free = (on_ranks(1, with_a_bf16_sampler, cfg)[0] for cfg in configs)
    print(f"GAP {replayed[LOGPROB_DIFFERENCE]:.4f}, {free[LOGPROB_DIFFERENCE]:.4f} free; {replayed[LIVE]:.1%} differ")
    assert replayed["entropy"] == free["entropy"], "the samples are the same"
    assert replayed[LIVE] > 0 and replayed[LOGPROB_DIFFERENCE] < free[LOGPROB_DIFFERENCE]


def thinks_and_calls(request):
    if episodes.turns_so_far(request) == 2:
        return f"it is {request.seed % 3}"
    return f"<think>\nred {request.seed % 2}\n</think>\n\n{episodes.call('say', words=2)}"


@pytest.mark.parametrize("mode", ["sampler", "trainer"])
def test_a_checkpoint_in_the_middle_of_a_round_keeps_the_experts(mode, checkpoint, tmp_path):
    data, options = online.prompts(tmp_path, (1, 0, 2, 0)), OPTIONS | {"router_replay": mode, "lr_warmup_iters": 0}
    options |= {"num_iterations": 2, "train_iters": 2, "global_batch_size": 4, "lr": 3e-2}

    def run(ranks, name, **more):
        cfg = runs.config(checkpoint("qwen3_vl_moe"), data, save=tmp_path / name, **options | more)
        on_ranks(ranks, *((with_random_experts, 4) if mode == "sampler" else ()), train, cfg)
        return runs.steps_of(tmp_path / name)[-1]

    whole, _, resumed = run(2, "whole"), run(2, "broken", exit_interval=1), run(1, "broken")
    assert whole[LIVE] > 0.05
    for name in (LIVE, "loss", "grad_norm"):
        assert resumed[name] == pytest.approx(whole[name], rel=1e-4)


@pytest.fixture
def served(checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"prompt": [rows.user(word)]} for word in rows.WORDS[:2]])
    with Double(checkpoint("qwen3_moe")) as double:
        options = OPTIONS | {"server": double.url, "save": tmp_path / "run", "num_generations": 2, "lora_rank": 2}
        yield double, lambda **more: runs.gradient_config(double.folder, data, 2, concurrency=1, **options | more)


def editing_experts(change):
    def edit(reply):
        (choice,) = reply["choices"]
        np.save(file := io.BytesIO(), change(np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))))
        choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return reply

    return edit


def test_a_servers_experts_are_replayed_and_its_disagreements_counted(served, capsys):
    (double, config), calls = served, []

    def second_of_each_group(experts):
        calls.append(len(experts))
        experts[0] = (experts[0] + (len(calls) + 1) % 2) % 4
        return experts

    assert LIVE not in on_ranks(1, runs.one_step, config(), None)[0][0]
    assert "--enable-return-routed-experts" in capsys.readouterr().out
    with pytest.raises(UserError, match="needs the server's --enable-return-routed-experts"):
        on_ranks(1, runs.one_step, config(router_replay="sampler"), None)
    double.config["aux_output_config"] = {"enable_return_routed_experts": True}
    double.edit = editing_experts(second_of_each_group)
    ((values, _),) = on_ranks(1, runs.one_step, config(), None)
    prompt_inputs = sum(calls[::2]) - 2 * OPTIONS["max_new_tokens"]
    assert values[LIVE] == 0 and values[SHARED] == pytest.approx(2 / prompt_inputs)


@pytest.mark.parametrize(
    ("change", "error"), [(lambda x: x[1:], "and its tokens call for"), (np.zeros_like, "are not 2 of the 4")]
)
def test_experts_that_do_not_fit_the_tokens_are_an_error(change, error, served):
    double, config = served
    double.config["aux_output_config"], double.edit = {"enable_return_routed_experts": True}, editing_experts(change)
    with pytest.raises(UserError, match=error):
        on_ranks(1, runs.one_step, config(), None)


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        ("qwen3_moe", {"router_replay": "trainer"}, "in a round of several steps"),
        ("qwen3_moe", {"moe_router_fusion": True}, "cannot replay experts"),
        ("qwen3", {"router_replay": "sampler"}, "has no experts"),
    ],
)
def test_a_replay_that_could_not_happen_is_refused(model, options, error, checkpoint, tmp_path):
    cfg = runs.config(checkpoint(model), online.prompts(tmp_path, (0,)), "grpo_online", **online.SAMPLING | options)
    with pytest.raises(UserError, match=error):
        runs.open_and_close(cfg)
