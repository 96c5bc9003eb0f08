"""Speculative decoding says what the target would have said."""

import collections
import contextlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from megatron_mpo import UserError, train
from megatron_mpo.checkpoint.locate import open_weights
from megatron_mpo.cli import main
from megatron_mpo.jobs import convert
from megatron_mpo.jobs.eval_draft import check_target
from megatron_mpo.kernels.block_attention import BlockAttention
from megatron_mpo.models.families import read_model
from megatron_mpo.models.opening import open_model
from megatron_mpo.records import ExampleKind
from tests.support import drafts, models, oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading

TOKENS = 24


@pytest.fixture(scope="module")
def made(checkpoint, tmp_path_factory):
    """Prompts with no image, one and two, and a random draft with a recurrent head."""
    folder = tmp_path_factory.mktemp("decoding")
    data = rows.write_jsonl(folder / "pairs.jsonl", pairs := rows.pairs(folder, (1, 0, 2)))
    options = {
        "draft_num_layers": 2,
        "block_size": 3,
        "markov_rank": 6,
        "markov_head_type": "rnn",
        "target_layer_ids": [1, 4],
        "save": folder / "run",
    }
    on_ranks(
        1, train, runs.gradient_config(checkpoint(), data, 3, recipe="dspark", **options, export_hf=folder / "fresh")
    )
    return checkpoint(), drafts.randomise(folder / "fresh", folder / "draft"), data, pairs


@contextlib.contextmanager
def opened(made, threshold=0.0):
    """On a rank: the target, the draft, and each prompt's inputs."""
    from megatron_mpo.compat import Platform
    from megatron_mpo.jobs.eval_draft import loaded_drafter, open_draft
    from megatron_mpo.rollout.hf_model import load_model, model_inputs

    target, draft, data, _ = made
    reading, model = (
        Reading(target, data, example_kind=ExampleKind.PROMPTS),
        load_model(target, Platform.detect(), "fp32"),
    )
    shape, weights = open_draft(str(draft), read_model(target).arch, threshold=threshold)
    with torch.no_grad(), loaded_drafter(shape, weights, model, threshold=threshold) as drafter:
        yield model, drafter, [model_inputs(sample, reading.preprocessor) for (sample,) in reading.items]


def generated(target, row):
    whole, start = oracle.encode(oracle.load_processor(target), row, "chosen")
    inputs = {name: each[:, :start] if each.shape == whole["input_ids"].shape else each for name, each in whole.items()}
    out = oracle.load_model(target).generate(
        **inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=[], pad_token_id=0
    )
    return inputs, out[0, start:].tolist()


def _greedy(made, answers):
    """The draft is told the right guesses, and spoils none, or the one at a slot that moves from round to round."""
    from megatron_mpo.rollout.speculation import Decoding, Drafter, speculate

    class Told(Drafter):
        def propose(self, context, anchor, decoding):
            guesses, q = super().propose(context, anchor, decoding)
            log.append((context[0].shape[1], anchor, guesses.tolist()))
            done = context[0].shape[1] - inputs["input_ids"].shape[1] + 1
            told = torch.tensor([*answer, 0, 0, 0][done : done + 3]) + (torch.arange(3) == len(log) % 4)
            return told % 331, F.one_hot(told % 331, q.shape[1]).float()

    results = []
    with opened(made) as (model, drafter, prompts):
        for inputs, answer in zip(prompts, answers, strict=True):  # noqa: B007
            log = []
            decoding = Decoding(TOKENS, frozenset(), torch.Generator(), temperature=0)
            results.append((*speculate(model, Told(**vars(drafter)), inputs, decoding), log))
        stopped = Decoding(TOKENS, frozenset([answer[4]]), torch.Generator(), temperature=0)
        log = [None, None]
        tokens, rounds = speculate(model, Told(**vars(drafter)), inputs, stopped)
    return (
        [(t, [each.accepted for each in r], guessed) for t, r, guessed in results],
        tokens,
        sum(each.generated for each in rounds),
    )


def test_greedy_output_is_the_targets_and_each_guess_is_the_papers(made):
    target, draft, _, pairs = made
    prompts, answers = zip(*(generated(target, row) for row in pairs), strict=True)
    results, stopped, count = on_ranks(1, _greedy, made, answers)[0]

    assert stopped == answers[-1][: answers[-1].index(answers[-1][4]) + 1] and count == len(stopped) - 1
    paper, model = drafts.PaperDraft(draft), oracle.load_model(target)
    for inputs, answer, (tokens, accepted, guessed) in zip(prompts, answers, results, strict=True):
        assert tokens == answer
        assert set(accepted) == {0, 1, 2, 3}
        whole = {
            name: F.pad(each, (0, TOKENS)) if name == "mm_token_type_ids" else each for name, each in inputs.items()
        }
        whole |= {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([answer])], 1), "attention_mask": None}
        taps, _ = drafts.features(model, whole, [1, 4])
        for length, anchor, guesses in guessed:
            assert anchor == whole["input_ids"][0, length]
            assert paper.block(taps[:length], [anchor, *guesses[:-1]])[0].argmax(1).tolist() == guesses


def _sampled(made, threshold, count):
    """Both models are held to three tokens, so that every pair of them is seen often."""
    from megatron_mpo.rollout.speculation import Decoding, speculate

    class Narrow(Decoding):
        def distribution(self, logits):
            return super().distribution(logits.masked_fill(torch.arange(331) > 2, -torch.inf))

    with opened(made, threshold) as (model, drafter, prompts):
        decoding = Narrow(3, frozenset(), torch.Generator().manual_seed(0))
        found = [speculate(model, drafter, prompts[1], decoding) for _ in range(count)]
    return [tuple(tokens) for tokens, _ in found], {each.submitted for _, rounds in found for each in rounds}


@pytest.mark.parametrize("threshold", [0.0, 0.5])
@pytest.mark.slow_after(1)
def test_sampled_tokens_have_the_targets_frequencies(made, threshold, count=500):
    answers, submitted = on_ranks(1, _sampled, made, threshold, count)[0]
    every = torch.cartesian_prod(*[torch.arange(3)] * 3)
    prompt = generated(made[0], made[3][1])[0]["input_ids"].expand(27, -1)
    with torch.no_grad():
        logits = oracle.load_model(made[0])(input_ids=torch.cat([prompt, every], 1)).logits[:, -4:-1, :3]
    example_kind = count * logits.softmax(2).gather(2, every[..., None]).prod(1)[:, 0]
    seen = torch.tensor([collections.Counter(answers)[tuple(each)] for each in every.tolist()])
    assert (
        (seen - example_kind).square() / example_kind
    ).sum() < 54  # chi-squared with 26 degrees passes this once in 1,000
    assert submitted == {3} if not threshold else len(submitted) > 1


def test_the_command_reports_on_a_draft(made, tmp_path):
    target, draft, data, _ = made
    line = f"eval-draft --pretrained-checkpoint {target} --draft {draft} --data-path {data} --temperature 0"
    on_ranks(1, main, [*line.split(), "--max-new-tokens", "5", "--output", str(tmp_path / "a.json")])
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["equal_answers"] == report["prompts"] == 3
    assert report["accepted_length"] == (report["speculative"]["tokens"] - 3) / report["rounds"]
    with pytest.raises(SystemExit, match="not a Qwen3DSparkModel"):
        main([*line.split(), "--draft", str(target)])


def test_another_target_is_refused(made, checkpoint, tmp_path):
    target, unrecorded, _, _ = made
    tuned = shutil.copytree(target, tmp_path / "tuned")
    tensors = {name: each.clone() for name, each in models.read_tensors(target).items()}
    tensors["model.language_model.layers.2.mlp.up_proj.weight"][-1] += 1
    models.write_tensors(tuned, tensors)
    export, run = (unrecorded.with_name(name) for name in ("fresh", "run"))
    convert.export_model(run, tmp_path / "converted")
    for draft, other, fault in (
        (export, tuned, "other weights"),
        (run, tuned, "other weights"),
        (tmp_path / "converted", tuned, "other weights"),
        (unrecorded, checkpoint(drift=0.1), "another embedding or output layer"),
    ):
        check_target(open_weights(str(draft)), open_model(str(target)))
        with pytest.raises(UserError, match=f"was not trained for {other}, which has {fault}"):
            check_target(open_weights(str(draft)), open_model(str(other)))
    line = f"eval-draft --pretrained-checkpoint {tuned} --draft {export} --data-path {made[2]}"
    with pytest.raises(SystemExit, match="was not trained for"):
        main(line.split())


@pytest.mark.anywhere
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("flex", [False, True], ids=["masks", "FlexAttention"])
def test_a_block_sees_its_samples_context_before_its_anchor_and_itself(flex, device):
    """With equal scores and a one-hot value for each key, the output shows which keys are seen."""
    anchors = torch.tensor([*range(1, 30), *range(33, 40)])
    starts, keys = 30 * (anchors >= 30), 40 + 2 * len(anchors)
    attend = BlockAttention(starts, anchors, slots=2, context=40, device=torch.device(device), flex=flex)
    zeros = torch.zeros(keys, 2, 128, device=device)
    seen = attend(zeros[40:], zeros[:, :1], torch.eye(keys, 128, device=device)[:, None])[:, 1] > 0
    for query, row in enumerate(seen):
        block = query // 2
        assert row.nonzero()[:, 0].tolist() == [*range(starts[block], anchors[block]), 40 + 2 * block, 41 + 2 * block]
