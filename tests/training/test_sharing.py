"""Sharing prompts and responses between examples changes no gradient and no metric, only the tokens computed."""

import functools
import os
import shutil

import pytest

from benchmarks.stepping import open_stepper
from megatron_mpo import UserError, train
from megatron_mpo.training.summary import config_summary
from tests.support import models, oracle, rows, runs
from tests.support.ranks import on_ranks

MOE = "qwen3_vl_moe-released"
TOKEN_LEVEL = {"ld_alpha": 0.3, "use_weighting": True}
ANSWERS = {"a": "the shape is red", "b": "blue", "c": "a small round green shape in the left", "d": "large and square"}


def pair(question, image, chosen, rejected, **others):
    sides = {"chosen": [rows.assistant(ANSWERS[chosen])], "rejected": [rows.assistant(ANSWERS[rejected])]}
    return {"prompt": [rows.user(question, bool(image))], "images": [image] if image else [], **sides, **others}


def tangled_pairs(folder):
    one, other, third = (str(rows.noise_image(folder / f"{seed}.png", (96, 64), seed)) for seed in range(3))
    copy, question = str(shutil.copy(one, folder / "copy.png")), "what colour is the large shape in the left"
    return [
        pair(question, one, "a", "b"),
        pair(question, other, "a", "b"),  # the same text with another image
        pair(question, one, "b", "c"),  # chosen here, and rejected above
        pair("which shape", None, "a", "d"),
        pair(question, one, "a", "b"),  # a duplicate
        pair(question, one, "c", "c"),  # identical sides
        pair(question, copy, "d", "a"),  # the same image in another file
        pair(question, one, "a", "a", rejected_images=[other]),  # both sides are in other pairs' trees
        pair("which shape", None, "d", "c"),
        pair(question, other, "b", "d", rejected_images=[third]),
    ]


def distinct_tokens(processor, pairs):
    """Counted on the processor's own tokens and pixels."""
    prompts, responses = set(), set()
    for inputs, start in (oracle.encode(processor, row, side) for row in pairs for side in ("chosen", "rejected")):
        ids = inputs["input_ids"][0].tolist()
        prompt = tuple(ids[: start - 1]), inputs["pixel_values"].numpy().tobytes() if "pixel_values" in inputs else b""
        prompts.add(prompt)
        responses.add((prompt, tuple(ids[start:])))
    return sum(len(ids) for ids, _ in prompts) + sum(len(ids) for _, ids in responses)


@pytest.fixture(scope="module")
def expected(checkpoint, tmp_path_factory):
    @functools.cache
    def compute(model, **options):
        folder = tmp_path_factory.mktemp("pairs")
        pairs, processor = tangled_pairs(folder), oracle.load_processor(checkpoint(model))
        policy, reference = oracle.load_model(checkpoint(model, drift=0.1)), oracle.load_model(checkpoint(model))
        values = oracle.mpo(policy, reference, processor, pairs, **options)
        bad = pairs[0] | {"rejected": None}
        data = rows.write_jsonl(folder / "pairs.jsonl", [*pairs[:2], bad, *pairs[2:]])
        return data, values, models.stored_form(model, oracle.gradients(policy)), distinct_tokens(processor, pairs)

    return compute


def with_and_without_sharing(cfg, policy):
    """On a rank."""
    results = [runs.one_step(cfg, policy)]
    cfg.dataset.share_prompt, cfg.dataset.seq_length = False, 1000
    return [*results, runs.one_step(cfg, policy)]


@pytest.mark.parametrize(
    ("model", "ranks", "loss", "options", "is_split"),
    [
        pytest.param("qwen3_vl", 1, {}, {}, False, marks=[pytest.mark.anywhere, pytest.mark.quick]),
        ("qwen3_vl", 1, {"ld_alpha": 0.3}, {"seq_length": 90, "reference": "cache"}, True),
        ("qwen3_vl", 1, {"use_weighting": True}, {"micro_batch_size": 3, "recompute": "selective"}, True),
        pytest.param("qwen3_vl", 2, TOKEN_LEVEL, {"tp": 2, "sp": True}, False, marks=pytest.mark.anywhere),
        ("qwen3_vl", 2, TOKEN_LEVEL, {"cp": 2, "reference": "cache"}, False),
        ("qwen3_vl", 2, TOKEN_LEVEL, {"pp": 2, "seq_length": 90}, True),
        ("qwen3_vl", 3, TOKEN_LEVEL, {"reference": "cache"}, True),  # split to level the ranks
        (MOE, 2, TOKEN_LEVEL, {"ep": 2}, True),
        (MOE, 8, TOKEN_LEVEL, {"tp": 2, "sp": True, "pp": 2, "cp": 2, "ep": 2, "seq_length": 90}, True),
        ("qwen3_vl-mla", 1, TOKEN_LEVEL, {"recompute": "full"}, False),
        ("smolvlm", 2, TOKEN_LEVEL, {"cp": 2}, False),
    ],
    ids=str,
)
@pytest.mark.slow_after(4)
def test_sharing_changes_no_gradient_or_metric(model, ranks, loss, options, is_split, checkpoint, expected):
    data, values, gradients, fewest = expected(model, **loss)
    cfg = runs.gradient_config(checkpoint(model), data, 10, on_bad_row="skip", **loss, **options)

    shared, unshared = zip(*on_ranks(ranks, with_and_without_sharing, cfg, checkpoint(model, drift=0.1)), strict=True)

    metrics = [dict(results[0][0]) for results in (shared, unshared)]
    tokens, unshared_tokens = (each.pop("tokens") for each in metrics)
    assert (fewest < tokens < unshared_tokens) if is_split else (tokens == fewest)
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-4, abs=1e-6)
    for results, actual in zip((shared, unshared), metrics, strict=True):
        assert {name: actual[name] for name in values} == pytest.approx(values, rel=1e-4, abs=1e-6)
        assert actual["loss"] == pytest.approx(values["loss"], rel=1e-4)  # WPO's weights can make it tiny
        errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
        print(f"largest relative error {max(errors.values()):.1e}")
        assert {name: error for name, error in errors.items() if not error < 1e-4} == {}


def test_sft_shares_a_chosen_response_between_its_pairs(checkpoint, tmp_path):
    pairs, model = tangled_pairs(tmp_path), oracle.load_model(checkpoint())
    processor = oracle.load_processor(checkpoint())
    loss = -sum(oracle.token_logprobs(model, processor, row, "chosen").mean() for row in pairs) / len(pairs)
    loss.backward()
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", pairs), 10, recipe="sft")

    shared, unshared = zip(*on_ranks(1, with_and_without_sharing, cfg, None), strict=True)

    assert shared[0][0]["tokens"] < unshared[0][0]["tokens"] / 2
    for results in (shared, unshared):
        assert results[0][0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        gradients = oracle.gradients(model)
        assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def step_after_damaging(cfg, image):
    """On a rank: the first step's metrics, and the lines that it skips."""

    with open_stepper(cfg) as trainer:
        trainer.context.world.all_gather(image.write_bytes(b"no longer an image"))
        skipped = []
        (batch,) = trainer.engine.load([trainer.context.order.examples(1)], skipped.append)
        return trainer.train_step(batch), sorted(problem.line for problem in skipped)


@pytest.mark.parametrize(("image", "lines"), [("0.png", [1, 3, 5, 6, 8]), ("copy.png", [7]), ("2.png", [10])])
@pytest.mark.slow_after(1)
def test_an_image_that_goes_bad_takes_its_own_examples_out_of_a_tree_and_no_others(image, lines, checkpoint, tmp_path):
    pairs, model = tangled_pairs(tmp_path), oracle.load_model(checkpoint())
    others = [row for line, row in enumerate(pairs, start=1) if line not in lines]
    values = oracle.mpo(model, model, oracle.load_processor(checkpoint()), others)
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", pairs), 10, on_bad_row="skip")

    for actual, skipped in on_ranks(2, step_after_damaging, cfg, tmp_path / image):
        assert skipped == lines
        assert {name: actual[name] for name in values} == pytest.approx(values, rel=1e-4, abs=1e-6)


def step_with_a_read_error_on_one_rank(cfg):
    """On a rank."""
    from megatron_mpo.data.batching import prefix_tree

    if os.environ["RANK"] == "1":
        prefix_tree._digest = lambda file: file  # what it returns for a file that cannot be read
    with pytest.warns(UserWarning, match="disagree on which media files are copies"):
        return runs.one_step(cfg, None)[0]


def test_ranks_that_disagree_on_copies_of_an_image_go_on_without_sharing_them(checkpoint, tmp_path):
    pairs, model = tangled_pairs(tmp_path), oracle.load_model(checkpoint())
    values = oracle.mpo(model, model, oracle.load_processor(checkpoint()), pairs)
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", pairs), 10)
    for actual in on_ranks(2, step_with_a_read_error_on_one_rank, cfg):
        assert {name: actual[name] for name in values} == pytest.approx(values, rel=1e-4, abs=1e-6)


def test_pairs_per_prompt_brings_scattered_pairs_together_and_resumes_exactly(checkpoint, tmp_path):
    pairs = [pair(f"what is the {word}", None, *sides) for sides in ("ab", "ac", "db", "dc") for word in rows.WORDS[:3]]
    data = rows.write_jsonl(tmp_path / "a.jsonl", pairs)

    def run(name, **options):
        options = {"global_batch_size": 4, "epochs": 2, "pairs_per_prompt": 4, "save": tmp_path / name} | options
        return runs.config(checkpoint(), data, **options)

    def train_all(*configs):
        for cfg in configs:
            on_ranks(1, train, cfg)

    train_all(run("whole"), run("cut", exit_interval=4), run("cut", load=tmp_path / "cut"))
    whole, cut = (runs.steps_of(tmp_path / name) for name in ("whole", "cut"))
    assert [step["loss"] for step in cut] == [step["loss"] for step in whole]
    trees = sorted(distinct_tokens(oracle.load_processor(checkpoint()), pairs[first::3]) for first in range(3))
    assert [sorted(step["tokens"] for step in epoch) for epoch in (whole[:3], whole[3:])] == [trees] * 2
    with pytest.raises(UserError, match="--pairs-per-prompt 4, and cannot resume with 1"):
        runs.open_and_close(run("cut", load=tmp_path / "cut", pairs_per_prompt=1))
    with pytest.raises(UserError, match="--pairs-per-prompt would have no effect, because --no-shuffle"):
        runs.open_and_close(run("new", shuffle=False))


@pytest.mark.parametrize(("share", "counted"), [(True, "once in a micro-batch"), (False, "a prompt for each response")])
def test_the_summary_says_what_sharing_does_to_the_balance_loss(share, counted, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", tangled_pairs(tmp_path))
    context = runs.open_and_close(runs.config(checkpoint(MOE), data, moe_aux_loss_coeff=0.01, share_prompt=share))
    assert config_summary(context.config)["Loss"].endswith(counted)
