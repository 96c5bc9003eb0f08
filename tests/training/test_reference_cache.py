"""Cached reference scores give the live reference's run, and are never stale."""

import json
import re
import shutil

import pytest
import torch

from megatron_mpo import UserError, train
from tests.support import models, rows, runs
from tests.support.ranks import on_ranks, outcomes


@pytest.fixture
def job(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "model")
    pairs = rows.pairs(tmp_path, (1, 0, 2, 1, 0, 1))
    frames = [str(rows.noise_image(tmp_path / f"frame{n}.png", (64, 64), n)) for n in range(4)]
    pairs[4] |= {"videos": [frames]}
    data = rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    common = {
        "global_batch_size": 4,
        "lr": 1e-3,
        "lr_warmup_iters": 0,
        "adam_eps": 1e-4,
        "ld_alpha": 0.5,
        "data_cache_path": tmp_path / "cache",
    }
    return lambda **options: runs.config(source, data, **common | {"reference": "cache"} | options)


def scored(cfg, ranks=1, function=train):
    """How many rows the run had to score."""
    results = outcomes(ranks, function, cfg)
    assert [(each.crash, each.error) for each in results] == [(None, None)] * ranks
    return int(re.search(r"and (\d+) to score", results[0].output)[1])


def _with_one_model(cfg):
    from megatron_mpo.models.model import Model

    build, built = Model.__init__, []
    Model.__init__ = lambda self, *arguments, **options: built.append(1) or build(self, *arguments, **options)
    train(cfg)
    assert len(built) == 1


def test_the_curve_is_the_live_references_and_any_layout_reuses_the_scores(job, tmp_path):
    def curve(name):
        lines = rows.read_jsonl(tmp_path / name / "metrics.jsonl")
        return [line[key] for line in lines for key in line if key.endswith(("loss", "chosen", "rejected", "norm"))]

    longer = {"epochs": 2, "valid_fraction": 0.2}
    on_ranks(1, train, job(**longer, reference="model", save=tmp_path / "live"))
    assert scored(job(**longer, save=tmp_path / "cold", pp=2, cp=2), 4) == 6
    assert scored(job(**longer, save=tmp_path / "warm", tp=2, share_prompt=False), 4, _with_one_model) == 0
    for name in ("cold", "warm"):
        assert curve(name) == pytest.approx(curve("live"), rel=1e-4, abs=3e-6)


def test_changing_any_input_is_a_miss(job, tmp_path):
    def quick(**options):
        return scored(job(global_batch_size=6, **options))

    assert [quick(), quick(seed=5, beta=0.3, lora_rank=2)] == [6, 0]
    for options in (
        {"max_pixels": 2048},
        {"video_fps": 1},
        {"seq_length": 999},
        {"truncate_responses": True},
        {"precision": "bf16"},
    ):
        assert quick(**options) == 6, options

    pairs = rows.read_jsonl(tmp_path / "pairs.jsonl")
    pairs[1]["rejected"] = [rows.assistant("round")]
    rows.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    with rows.Image.open(pairs[0]["images"][0]) as image:
        rows.noise_image(pairs[0]["images"][0], image.size, seed=12345)
    assert quick() == 2

    model = tmp_path / "model"
    tensors = {name: tensor.clone() for name, tensor in models.read_tensors(model).items()}
    tensors["lm_head.weight"][-1, -1] += 1
    models.write_tensors(model, tensors)
    assert quick() == 6
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 1e-3
    (model / "config.json").write_text(json.dumps(config))
    assert quick() == 6
    (model / "chat_template.jinja").write_text(
        (model / "chat_template.jinja").read_text().replace("'\\n' }}", "'\\n' }}{# #}")
    )
    assert quick() == 6


def test_a_partial_cache_is_finished_and_a_damaged_one_is_never_used(job, tmp_path):
    assert [scored(job(train_iters=1)), scored(job())] == [4, 2]
    small, large = sorted(tmp_path.glob("cache/scores-v1/*/*"), key=lambda path: len(load_identities(path)))
    small.write_bytes(small.read_bytes()[:-9])
    assert scored(job()) == 2

    content = bytearray(large.read_bytes())
    content[-60] ^= 1  # in the log-probs, which the identities follow
    large.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        on_ranks(1, train, job())


def load_identities(path):
    return models.load_file(path)["identities"]


def test_a_starting_adapter_is_part_of_the_cached_reference(job, tmp_path):
    assert scored(job(lora_rank=2, export_adapter=tmp_path / "adapter")) == 6
    assert scored(job(lora_adapter=tmp_path / "adapter", save=tmp_path / "run")) == 6
    assert (
        torch.tensor([runs.steps_of(tmp_path / "run")[0][f"rewards/{side}"] for side in ("chosen", "rejected")])
        .abs()
        .max()
        < 2e-6
    )
