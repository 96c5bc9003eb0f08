"""An export is the model that was trained: its processor, its unrounded tensors, and all of its adapter."""

import functools
import json
import re
import shlex
import shutil

import peft
import pytest
import torch
import transformers

from megatron_mpo import UserError, train
from megatron_mpo.checkpoint.model_files import write_files
from megatron_mpo.cli import main
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.jobs import convert
from megatron_mpo.models.families import read_model
from megatron_mpo.records import Media
from tests.faults.test_data import write_video
from tests.support import models, oracle, qwen3_5, rows, runs
from tests.support.offload import train_anywhere
from tests.support.ranks import on_ranks

ONE_STEP = {"recipe": "sft", "precision": "bf16", "train_iters": 1, "lr_warmup_iters": 0, "lr_decay_style": "constant"}
identical = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def data(tmp_path):
    return rows.write_jsonl(tmp_path / "pairs.jsonl", rows.pairs(tmp_path, [1, 1]))


@pytest.fixture
def text(tmp_path):
    return rows.write_jsonl(tmp_path / "text.jsonl", rows.pairs(tmp_path, [0, 0]))


def test_a_recipes_pixel_limits_reach_the_processor_of_every_export(checkpoint, data, tmp_path):
    on_ranks(1, train, runs.config(checkpoint(), data, save=tmp_path / "run", export_hf=tmp_path / "hf"))
    on_ranks(1, convert.export_model, tmp_path / "run", tmp_path / "later")
    for name in ("hf", "later"):
        processor = oracle.load_processor(tmp_path / name)
        assert processor.image_processor.size["longest_edge"] == 1280 * 32 * 32
        assert processor.video_processor.size["longest_edge"] == 4096 * 32 * 32 * 2


@pytest.mark.parametrize("model", ["qwen3_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("is_nested", [False, True], ids=["as released", "as transformers 5 saves it"])
@pytest.mark.parametrize("video", [{}, {"video_max_pixels": 100_000, "video_fps": 1, "video_max_frames": 6}], ids=str)
def test_transformers_processor_gives_the_trainers_grids(model, is_nested, video, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(model), tmp_path / "model")
    if is_nested:
        oracle.load_processor(folder).save_pretrained(folder)
    write_video(clip := tmp_path / "v.mp4", (320, 240), seconds=12)
    images = [str(rows.noise_image(tmp_path / f"{side}.png", (side, side))) for side in (40, 400)]
    media = read_model(folder).media_processor(DatasetConfig(min_pixels=9000, max_pixels=20_000, **video))
    grids = [media.layout(Media("image", (image,))).grid for image in images]
    grids.append(media.layout(Media("video", (str(clip),))).grid)

    def theirs():
        processor = oracle.load_processor(folder)
        frames, metadata = transformers.video_utils.load_video(str(clip), backend="pyav")
        # Qwen2.5-VL's processor takes a video's frames as they come, unless it is asked to sample.
        sampling = {"do_sample_frames": True, "fps": video.get("video_fps", 2)} if model == "qwen2_5_vl" else {}
        found = processor.video_processor([frames], video_metadata=[metadata], **sampling, return_tensors="pt")
        of_images = processor.image_processor(images, return_tensors="pt")["image_grid_thw"]
        return [tuple(grid) for grid in (*of_images.tolist(), *found["video_grid_thw"].tolist())]

    before = theirs()
    write_files(folder, media.edited_files)
    assert theirs() == grids
    assert [old != new for old, new in zip(before, grids, strict=True)] == [True, True, bool(video)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.slow_after(1)
def test_frozen_tensors_come_out_bit_for_bit(dtype, data, tmp_path):
    source = qwen3_5.save(tmp_path / "source", "dense-tied", dtype=dtype)
    outputs = {"save": tmp_path / "run", "export_hf": tmp_path / "hf"}
    on_ranks(1, train, runs.config(source, data, **ONE_STEP, freeze_language_model=True, **outputs))
    on_ranks(1, convert.export_model, tmp_path / "run", tmp_path / "later")
    stored = {name: tensor for name, tensor in models.read_tensors(source).items() if "visual" not in name}
    assert torch.float32 in {tensor.dtype for tensor in stored.values()}
    for name in ("hf", "later"):
        identical(
            {key: tensor for key, tensor in models.read_tensors(tmp_path / name).items() if key in stored}, stored
        )


@pytest.mark.parametrize(
    ("dtype", "ranks", "options"),
    [
        (torch.bfloat16, 2, {}),
        (torch.float32, 4, {"tp": 2, "pp": 2}),
        (torch.bfloat16, 1, {"optimizer_cpu_offload": True}),
    ],
    ids=str,
)
@pytest.mark.slow_after(1)
def test_float32_tensors_train_unrounded_in_a_bf16_run(dtype, ranks, options, text, tmp_path):
    """Adam's first step moves a weight by the learning rate at most, which is far below bf16's last digit."""
    source, rate = qwen3_5.save(tmp_path / "source", "dense-tied-text", dtype=dtype), 1e-5
    options = options | {"lr": rate, "weight_decay": 0, "save": tmp_path / "run", "export_hf": tmp_path / "hf"}
    on_ranks(ranks, train_anywhere, runs.config(source, text, **ONE_STEP, **options))
    on_ranks(1, convert.export_model, tmp_path / "run", tmp_path / "later")
    stored, exported = models.read_tensors(source), models.read_tensors(tmp_path / "hf")
    identical(models.read_tensors(tmp_path / "later"), exported)
    wide = [name for name in stored if stored[name].dtype == torch.float32 and not name.startswith("mtp.")]
    moves = {name: float((exported[name] - stored[name]).abs().max()) for name in wide}
    assert len(wide) >= 6 and moves == pytest.approx(dict.fromkeys(wide, rate), rel=0.1)


@pytest.mark.slow
def test_the_best_steps_float32_tensors_are_those_that_are_exported(text, tmp_path):
    source = qwen3_5.save(tmp_path / "source", "dense-tied-text", dtype=torch.bfloat16)
    options = ONE_STEP | {"train_iters": 2, "lr": 1e-3, "valid_data_path": text, "eval_interval": 1, "save_interval": 1}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    on_ranks(1, train, runs.config(source, text, **options, save=tmp_path / "run", export_hf=tmp_path / "hf"))
    on_ranks(1, convert.export_model, tmp_path / "run/iter_0000001", tmp_path / "first")
    identical(*(models.read_tensors(tmp_path / name) for name in ("hf", "first")))


@pytest.mark.slow
def test_a_finished_run_knows_the_rounded_export_of_an_earlier_release(text, tmp_path, capsys):
    source, export = qwen3_5.save(tmp_path / "source", "dense-tied-text", dtype=torch.bfloat16), tmp_path / "hf"
    cfg = runs.config(source, text, **ONE_STEP, lr=1e-3, save=tmp_path / "run", export_hf=export)
    on_ranks(1, train, cfg)
    note = json.loads((export / "megatron_mpo.json").read_text())
    del note["run"]
    (export / "megatron_mpo.json").write_text(json.dumps(note))
    rounded = {name: each.bfloat16().to(each.dtype).clone() for name, each in models.read_tensors(export).items()}
    models.write_tensors(export, rounded)
    on_ranks(1, train, cfg)
    assert "already holds this run's export" in capsys.readouterr().out
    models.write_tensors(export, {name: 2 * each for name, each in rounded.items()})
    with pytest.raises(UserError, match="other weights"):
        on_ranks(1, train, cfg)


def test_deepseeks_prediction_layer_is_carried_into_its_export(checkpoint, text, tmp_path):
    source = shutil.copytree(checkpoint("deepseek_v3-plain"), tmp_path / "source")
    tensors, name = (
        {key: each.clone() for key, each in models.read_tensors(source).items()},
        "model.layers.6.enorm.weight",
    )
    models.write_tensors(source, tensors | {name: (values := torch.randn(40))})
    on_ranks(1, train, runs.config(source, text, **ONE_STEP, export_hf=tmp_path / "hf"))
    identical(models.read_tensors(tmp_path / "hf")[name], values)


def test_a_merge_says_what_rounding_lost_and_holds_the_whole_adapter(checkpoint, text, tmp_path, capsys):
    source = checkpoint("qwen3", dtype=torch.bfloat16)
    options = ONE_STEP | {"lora_rank": 2, "lr": 1e-3, "export_shard_gb": 1e-4}
    on_ranks(2, train, runs.config(source, text, **options, export_hf=tmp_path / "hf"))
    said = capsys.readouterr().out
    on_ranks(1, main, shlex.split(re.search(r"megatron-mpo (convert-checkpoint .*)", said)[1]))

    exact = peft.PeftModel.from_pretrained(oracle.load_model(source), tmp_path / "hf/adapter").merge_and_unload()
    base, rounded, wide = (oracle.load_model(each) for each in (source, tmp_path / "hf", tmp_path / "hf-fp32"))
    exact, base, rounded, wide = (
        torch.nn.utils.parameters_to_vector(each.parameters()).detach() for each in (exact, base, rounded, wide)
    )
    lost = float((rounded - exact).norm() / (exact - base).norm())
    assert 0.1 < lost < 0.9 and float(re.search(r"lost\s+([\d.]+)%", said)[1]) == pytest.approx(100 * lost, abs=0.06)
    assert (wide - exact).norm() / (exact - base).norm() < 1e-4
