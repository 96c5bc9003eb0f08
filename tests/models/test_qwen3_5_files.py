"""Qwen3.5 without training: its tokens, its sampling, its released sizes, its costs, and what is refused."""

import json

import pytest
import torch

from megatron_mpo import UserError
from megatron_mpo.compat import CPU
from megatron_mpo.compat.huggingface import auto_class, read_config
from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.jobs.eval_draft import open_draft
from megatron_mpo.jobs.plan.estimate import Estimate
from megatron_mpo.jobs.plan.parameters import count_parameters
from megatron_mpo.jobs.plan.search import configs_by_name
from megatron_mpo.jobs.plan.workload import assumed_workload
from megatron_mpo.jobs.to_mla import Sizes
from megatron_mpo.models import work
from megatron_mpo.models.families import read_model
from megatron_mpo.resolve.resolved import resolve
from megatron_mpo.rollout.hf_model import response_logits
from megatron_mpo.rollout.local import TransformersGenerator
from megatron_mpo.rollout.sampler import Request, Sampling
from tests.data.test_media import as_written, video_example, write_video
from tests.support import oracle, qwen3_5, rows, runs
from tests.support.reading import Reading, assert_same


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return qwen3_5.save(tmp_path_factory.mktemp("dense"), "dense")


def resolved(name, ranks=1, **options):
    with configs_by_name() as files:
        return resolve(runs.config(name, "pairs.jsonl", **options), CPU, world_size=ranks, find=files)


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_8"])
def test_tokens_positions_and_pixels_are_those_of_the_processor(template, tmp_path):
    folder = qwen3_5.save(tmp_path / "model", "dense", template=template)
    processor, model = oracle.load_processor(folder), oracle.load_model(folder).model
    examples = [*rows.pairs(tmp_path, (1, 3, 0)), video_example(write_video(tmp_path / "v.mp4", 25, 7), 7)]
    if template != "qwen3_5_nothink":  # the prompt opens a block of reasoning
        for turn in (example[side][0] for example in examples for side in ("chosen", "rejected")):
            turn["reasoning_content"] = "the left is round"
    written = [*examples[:-1], as_written(examples[-1], video="v.mp4")]
    found = Reading(folder, rows.write_jsonl(tmp_path / "r.jsonl", written)).sequences()[::2]

    for actual, example in zip(found, examples, strict=True):
        inputs, start = oracle.encode(processor, example, "chosen")
        pixels = inputs.pop("pixel_values_videos", inputs.pop("pixel_values", torch.zeros(0)))
        ids, positions = inputs["input_ids"][0], model.get_rope_index(**inputs)[0][:, 0, :-1]
        assert_same(actual, {"input_ids": ids, "labels": ids[start:], "positions": positions, "pixels": pixels})


def test_sampled_responses_have_the_log_probs_of_a_whole_forward_pass(dense, tmp_path):
    """Prompts of three lengths share a batch. A fifth of the vocabulary stops a response, so they leave one by one."""
    reading = Reading(dense, rows.write_jsonl(tmp_path / "r.jsonl", rows.pairs(tmp_path, (1, 0, 2))))
    model, samples = oracle.load_model(dense), [sample for (sample,) in reading.items]
    model.generation_config.eos_token_id = list(range(66))
    generator = TransformersGenerator(model, reading.preprocessor, Sampling(12, 1.0, 1.0), batch_size=15)
    groups = generator.generate([Request(None, sample, count=5, seed=seed) for seed, sample in enumerate(samples)])

    (alone,) = generator.generate([Request(None, samples[1], count=5, seed=1)])
    assert [each.token_ids.tolist() for each in alone] == [each.token_ids.tolist() for each in groups[1]]
    assert len({len(each.token_ids) for each in alone}) > 2
    for sample, response in ((sample, each) for sample, group in zip(samples, groups, strict=True) for each in group):
        tokens = torch.tensor(response.token_ids).long()
        logprobs = response_logits(model, sample, reading.preprocessor, tokens.numpy()).log_softmax(1)
        assert response.sampler_logprobs.tolist() == pytest.approx(
            logprobs[range(len(tokens)), tokens].tolist(), abs=1e-4
        )


@pytest.mark.parametrize("size", ["0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B"])
def test_a_released_size_has_the_parameters_of_transformers(size):
    with configs_by_name() as files, torch.device("meta"):
        config = read_config(files(f"Qwen/Qwen3.5-{size}"))
        theirs = auto_class(config).from_config(config).num_parameters()
    assert count_parameters(resolved(f"Qwen/Qwen3.5-{size}"), 0)[0].total == theirs
    assert theirs / 1e9 == pytest.approx(float(size.partition("B")[0]), rel=0.15)


def test_only_the_attention_layers_cost_more_with_a_longer_context():
    config = resolved("Qwen/Qwen3.5-9B")
    delta_net = 3 * 32 * 128 * 128 + 4 * (16 + 16 + 32) * 128
    load = BatchStats(tokens=10, attended=55, labels=0, examples=1, grids={})
    assert work.in_mixers(config.spec.arch, load) == 24 * 10 * delta_net + 8 * 55 * 2 * 16 * 256
    recomputed = resolved("Qwen/Qwen3.5-9B", recompute="selective")
    kept, less = (Estimate(each, assumed_workload(each, 2048)).ranks[0].activations for each in (config, recomputed))
    assert less < kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "dspark"}, "A draft cannot be used with qwen3_5, which has recurrent layers"),
        ({"quantize": "fp8"}, "--quantize cannot be used with qwen3_5"),
        ({"export_megatron": "native"}, "Megatron's keys for the delta nets of qwen3_5"),
        ({"ranks": 3, "cp": 3}, "--context-parallel-size 3 does not divide the model's 16 key heads in a delta net"),
    ],
    ids=str,
)
def test_a_run_that_the_delta_net_rules_out_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        resolved("Qwen/Qwen3.5-27B", **options)


def test_to_mla_eval_draft_and_qwen4_are_refused_by_name(dense, tmp_path):
    with pytest.raises(UserError, match="to-mla does not support qwen3_5"):
        Sizes.of(read_model(dense), pairs=None, rank=None, balance=None)
    with pytest.raises(UserError, match="A draft cannot be used with qwen3_5"):
        open_draft(str(tmp_path), read_model(dense).arch, threshold=0)
    for name in ("qwen4", "qwen4_moe", "qwen4_exp"):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": name}))
        with pytest.raises(UserError, match=f"{name} is not supported"):
            read_model(tmp_path, "megatron")
