"""On deep prefix trees, every gradient is that of transformers' model run on each turn's own context."""

import functools
import json
import random
import statistics
from unittest import mock

import pytest
import torch

from megatron_mpo.data.batching.packing import collate
from megatron_mpo.data.batching.prefix_tree import items_of, tokens_of
from megatron_mpo.objectives.objective import StepTotals
from megatron_mpo.records import ExampleKind
from tests.support import episodes, models, oracle, qwen3_5, rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading

TOLERANCE = 1e-4
EPISODES = 7


def random_episode(rng, *, thinks, sees):
    """Each step has two forms, so that episodes branch at every depth. Qwen3.5 drops its reasoning at a question."""
    messages = []
    for depth in range(rng.choice([0, 1, 3, 3, 3])):
        choice = rng.randrange(2)
        function = {"name": "f", "arguments": {"at": choice}}
        result = [{"type": "text", "text": f"the {rows.WORDS[depth]}"}]
        if sees:
            result.append(
                {"type": "image", "image": episodes.as_uri(episodes.picture(depth + choice, (32 + 32 * choice, 64)))}
            )
        if thinks and depth == 1 and choice:
            messages += [{"role": "assistant", "content": "which"}, {"role": "user", "content": result}]
        else:
            called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
            messages += [called, {"role": "tool", "content": result}]
    messages.append({"role": "assistant", "content": rows.sentence(rng, 1, 3)})
    thought = {"reasoning_content": "a red shape"} if thinks else {}
    return [each | thought if each["role"] == "assistant" else each for each in messages]


@pytest.fixture(scope="module")
def tiny(checkpoint, tmp_path_factory):
    @functools.cache
    def make(name, **options):
        family, _, kind = name.partition(":")
        if family == "qwen3_5":
            return qwen3_5.save(tmp_path_factory.mktemp("qwen3_5"), kind, template="qwen3_5_think", **options)
        if family in ("smolvlm", "qwen2_5_vl"):  # their own templates drop a call
            folder = tmp_path_factory.mktemp(family) / "model"
            return episodes.with_template_for_calls(checkpoint(name, **options), folder)
        return checkpoint(name, **options)

    return make


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    """A file of episodes that the policy could have sampled, and the gradient of GRPO's mean over their tokens."""

    @functools.cache
    def compute(name):
        folder, rng = tmp_path_factory.mktemp("episodes"), random.Random(1)
        policy, processor = oracle.load_model(tiny(name, drift=0.1)), oracle.load_processor(tiny(name))
        tokenizer, sees = getattr(processor, "tokenizer", processor), hasattr(processor, "tokenizer")
        lines = [{"prompt": each["prompt"], "images": each["images"]} for each in rows.pairs(folder, (int(sees), 0))]
        loss, tokens = 0.0, 0
        for line in lines:
            rewards = torch.tensor([rng.random() for _ in range(EPISODES)], dtype=torch.float64)
            line["rollouts"] = []
            for reward in rewards:
                messages, sampled = random_episode(rng, thinks="qwen3_5" in name, sees=sees), []
                for number, message in enumerate(messages):
                    if message["role"] == "assistant":
                        text, images = episodes.served_context(processor, line, messages[:number])
                        with_turn, _ = episodes.served_context(processor, line, messages[: number + 1])
                        turn = with_turn[len(text) :].partition(tokenizer.eos_token)[0] + tokenizer.eos_token
                        logprobs = episodes.turn_logprobs(
                            policy, processor, text, images, ids := tokenizer.encode(turn)
                        )
                        advantage = (reward - rewards.mean()) / (rewards.std() + 1e-4)
                        (-advantage * logprobs.sum()).backward()
                        loss, tokens = loss - advantage.item() * len(ids), tokens + len(ids)
                        message = message | {"token_ids": ids, "logprobs": logprobs.tolist()}
                    sampled.append(message)
                line["rollouts"].append({"messages": sampled, "reward": reward.item()})
        gradients = {key: each / tokens for key, each in oracle.gradients(policy).items()}
        stored = models.stored_form(name.rpartition(":")[2], gradients)
        return rows.write_jsonl(folder / "episodes.jsonl", lines), loss / tokens, stored

    return compute


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("qwen3_vl", 2, {"cp": 2}),
        ("qwen3_5:dense-tied", 2, {"tp": 2, "sp": True, "recompute": "selective"}),
        ("qwen3_vl", 1, {}),
        ("qwen3_vl", 1, {"share_prompt": False}),
        ("qwen3_vl", 2, {"tp": 2, "sp": True}),
        ("qwen3_vl", 2, {"pp": 2, "seq_length": 400}),
        ("qwen3_vl", 2, {}),
        ("qwen3_vl_moe-released", 2, {"ep": 2}),
        ("qwen3_vl_moe-released", 8, {"tp": 2, "pp": 2, "cp": 2, "ep": 2, "recompute": "full", "seq_length": 400}),
        ("qwen3_vl-mla", 2, {"tp": 2}),
        ("qwen3_5:dense-tied", 1, {}),
        ("qwen3_5:dense-tied", 2, {"share_prompt": False, "cp": 2}),
        ("qwen3_5:dense-tied", 2, {"cp": 2}),
        ("qwen3_5:dense-tied", 2, {"pp": 2, "seq_length": 700}),
        ("qwen3_5:moe", 2, {"ep": 2}),
        ("qwen2_5_vl", 1, {}),
        ("smolvlm", 2, {"tp": 2}),
        ("qwen3", 1, {}),
    ],
    ids=str,
)
@pytest.mark.slow_after(2)
def test_every_gradient_matches_transformers_on_each_turns_own_context(name, ranks, options, tiny, expected):
    data, loss, gradients = expected(name)
    cfg = runs.gradient_config(tiny(name), data, 2, recipe="grpo", beta=0.0, **options)
    results = on_ranks(ranks, runs.one_step, cfg, tiny(name, drift=0.1))

    assert results[0][0]["loss"] == pytest.approx(loss, abs=1e-5)  # so every ratio is 1
    errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
    print(f"largest relative error {max(errors.values()):.1e}")
    assert {key: error for key, error in errors.items() if not error < TOLERANCE} == {}


def _spread(cfg):
    with mock.patch("megatron_mpo.engine.scoring.StepTotals", wraps=StepTotals) as totals:
        runs.one_step(cfg, None)
    return totals.call_args.args[-1]


def test_the_spread_of_a_steps_rewards_counts_each_episode_once(tiny, expected):
    """Under this template some episodes are several sequences."""
    name = "qwen3_5:dense-tied"
    data, *_ = expected(name)
    (spread,) = on_ranks(1, _spread, runs.gradient_config(tiny(name), data, 2, recipe="grpo", scale_rewards="batch"))
    rewards = [each["reward"] for line in data.read_text().splitlines() for each in json.loads(line)["rollouts"]]
    assert spread == pytest.approx(statistics.stdev(rewards))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5:dense-tied"])
def test_those_trees_are_deep_and_share_images_below_their_roots(name, tiny, expected):
    reading = Reading(tiny(name), expected(name)[0], example_kind=ExampleKind.REWARDED)
    media, example = reading.preprocessor.media, reading.items[0]
    shared, plain = (items_of([example], media, completions=1, share=share) for share in (True, False))
    assert len(collate(shared, media, completions=1).segments.levels) >= 3  # forks, so the nodes are four deep
    assert tokens_of(shared) < 0.8 * tokens_of(plain)
    assert any(
        node.parent and node.grids for node in set(shared[0].nodes) & {x for each in shared[1:] for x in each.nodes}
    )
    assert any(len(item.branches) > 1 for item in shared) == ("qwen3_5" in name)
