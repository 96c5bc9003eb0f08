"""The released SmolVLM-256M-Instruct, in fp32, against TRL: one pair whose image is two tiles and a thumbnail."""

import json

import pytest
import torch
from PIL import Image, ImageDraw

from megatron_mpo.checkpoint.locate import open_weights
from tests.support import oracle, rows, runs, trl_runs
from tests.support.ranks import on_ranks

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
LONGEST_EDGE = 1024


def _step_in_trl(model, pair, folder):
    options = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}
    trainer = trl_runs.trainer(model, model, [pair], folder, per_device_train_batch_size=1, **options)
    batch = next(iter(trainer.get_train_dataloader()))
    assert batch["pixel_values"].shape[:2] == (2, 3)
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    gradients = oracle.gradients(trainer.model)
    values = {name: trainer._metrics["train"][name][0] for name in ("logps/chosen", "logps/rejected")}
    norm = torch.nn.utils.get_total_norm(gradients.values())  # what the Trainer clips by and logs
    return values | {"loss": loss.item(), "grad_norm": norm.item()}, gradients


def test_the_log_probs_of_a_text_pair_are_those_of_transformers(tmp_path):
    sides = {"chosen": [rows.assistant("Paris.")], "rejected": [rows.assistant("A fish.")]}
    pair = {"prompt": [rows.user("What is the capital of France?", 0)], **sides, "images": []}
    source = open_weights(SMOLVLM).path
    model, processor = oracle.load_model(source), oracle.load_processor(source)
    with torch.no_grad():
        expected = [float(oracle.token_logprobs(model, processor, pair, side).sum()) for side in sides]
    cfg = runs.gradient_config(SMOLVLM, rows.write_jsonl(tmp_path / "pair.jsonl", [pair]), 1, lora_rank=4)
    ((values, _),) = on_ranks(1, runs.one_step, cfg, None)
    assert [values[f"logps/{side}"] for side in sides] == pytest.approx(expected, rel=1e-4)


@pytest.mark.timeout(1500)
@pytest.mark.slow
def test_the_first_step_equals_trls_on_one_rank_and_under_pp2(tmp_path):
    source, capped = open_weights(SMOLVLM).path, tmp_path / "for-trl"
    capped.mkdir()
    for file in (file for file in source.iterdir() if file.name != "preprocessor_config.json"):
        (capped / file.name).symlink_to(file)
    settings = json.loads((source / "preprocessor_config.json").read_text())
    (capped / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": LONGEST_EDGE}}))
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).circle((200, 150), 100, fill="red")
    image.save(tmp_path / "disc.png")
    sides = {"chosen": [rows.assistant("The circle is red.")], "rejected": [rows.assistant("It is a blue square.")]}
    pair = {"prompt": [rows.user("What colour is the circle?", 1)], **sides, "images": [str(tmp_path / "disc.png")]}
    data = rows.write_jsonl(tmp_path / "pair.jsonl", [pair])
    values, gradients = _step_in_trl(capped, pair, tmp_path)
    assert values["logps/chosen"] > values["logps/rejected"] + 5, "the released weights can see the disc"

    for ranks, layout in ((1, {}), (2, {"pp": 2})):
        cfg = runs.gradient_config(SMOLVLM, data, 1, max_pixels=LONGEST_EDGE**2, bco_shift="none", **layout)
        results = on_ranks(ranks, runs.one_step, cfg, None, timeout=450)
        errors = runs.relative_errors(runs.assemble(results, gradients), gradients)
        print(ranks, {name: (results[0][0][name], values[name]) for name in values}, f"{max(errors.values()):.1e}")
        assert {name: results[0][0][name] for name in values} == pytest.approx(values, rel=1e-4)
        assert {name: error for name, error in errors.items() if not error < 1e-3} == {}
