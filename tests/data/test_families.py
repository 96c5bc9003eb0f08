"""InternVL and Qwen2.5-VL get the tokens, positions and pixels of their own processors."""

import functools
import json
import shutil

import pytest
import torch

from megatron_mpo import UserError
from megatron_mpo.data.cache.files import token_checksum
from megatron_mpo.data.formats.rollouts import prompt_checksum
from tests.data.test_media import as_written, video_example, write_video
from tests.support import oracle, rows
from tests.support.reading import Reading, assert_same

FAMILIES = ["internvl", "qwen2_5_vl-tied-flat"]
SIZES = [[(64, 48)], [(5, 5)], [(57, 57), (72, 72)], [(190, 1)], [(197, 64), (20, 161), (33, 32)], []]
load_processor, load_model = functools.cache(oracle.load_processor), functools.cache(oracle.load_model)


def with_images(folder, sizes):
    images = [str(rows.noise_image(folder / f"{width}x{height}.png", (width, height))) for width, height in sizes]
    prompt = [rows.user("a red"), rows.assistant("square"), rows.user("\nwhat", len(sizes))]
    return {"prompt": prompt, "chosen": [rows.assistant("round")], "rejected": [rows.assistant("")], "images": images}


def expected_of(folder, example, **options):
    """Any video must come after the images."""
    options = example.get("processor_options", {}) | options
    inputs, start = oracle.encode(load_processor(folder), example | {"processor_options": options}, "chosen")
    ids, pixels = inputs["input_ids"][0], [inputs.pop(name) for name in list(inputs) if name.startswith("pixel")]
    positions = torch.arange(len(ids)).expand(3, -1)
    if hasattr(model := load_model(folder).model, "get_rope_index"):
        positions = model.get_rope_index(**inputs)[0][:, 0]
    pixels = torch.cat(pixels) if pixels else torch.zeros(0)
    return {"input_ids": ids, "labels": ids[start:], "positions": positions[:, :-1], "pixels": pixels}


def read(folder, tmp_path, *examples, **options):
    return Reading(folder, rows.write_jsonl(tmp_path / "a.jsonl", examples), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_images_of_odd_sizes_are_the_processors(family, checkpoint, tmp_path):
    examples = [with_images(tmp_path, sizes) for sizes in SIZES]
    found = read(checkpoint(family), tmp_path, *examples).sequences()[::2]
    assert_same(found, [expected_of(checkpoint(family), each) for each in examples])


@pytest.mark.parametrize(
    ("family", "count", "ours", "theirs"),
    [
        (FAMILIES[0], 5, {}, {}),
        (FAMILIES[0], 25, {}, {"do_sample_frames": True, "num_frames": 16}),
        (FAMILIES[0], 25, {"video_fps": 2}, {"do_sample_frames": True, "fps": 2}),
        (FAMILIES[0], 25, {"video_fps": 2, "video_max_frames": 3}, {"do_sample_frames": True, "num_frames": 3}),
        (FAMILIES[1], 25, {}, {"do_sample_frames": True, "fps": 2}),
        (FAMILIES[1], 25, {"video_fps": 5}, {"do_sample_frames": True, "fps": 5}),
        (FAMILIES[1], 25, {"video_max_frames": 4}, {"do_sample_frames": True, "num_frames": 4}),
        (
            FAMILIES[1],
            25,
            {"video_max_pixels": 6 * 2000},
            {"do_sample_frames": True, "fps": 2, "size": {"shortest_edge": 2000, "longest_edge": 2000}},
        ),
    ],
    ids=str,
)
def test_a_video_after_an_image_is_the_processors(family, count, ours, theirs, checkpoint, tmp_path):
    example = video_example(write_video(tmp_path / "v.mp4", count, 7), 7, with_images(tmp_path, [(70, 40)])["images"])
    options = theirs | {"video_metadata": example["processor_options"].pop("video_metadata")}
    found = read(checkpoint(family), tmp_path, as_written(example, video="v.mp4"), **ours).sequences()[0]
    assert_same(found, expected_of(checkpoint(family), example, videos_kwargs=options))


def test_a_videos_time_is_in_its_positions_and_in_its_checksums(checkpoint, tmp_path):
    """Eight frames at 8/3 a second are four steps of 0.75 seconds, and a second is two positions."""
    frames = [str(rows.noise_image(tmp_path / f"{number}.png", (56, 56), number)) for number in range(8)]
    example = {"question": "a", "chosen": "b", "rejected": "c", "video": frames}
    reading = read(checkpoint(FAMILIES[1]), tmp_path, example | {"fps": 8 / 3}, example | {"fps": 2}, video_fps=3)
    found = reading.sequences()[0]
    start = found["input_ids"].tolist().index(reading.preprocessor.media.config.video_token_id)
    time, row, column = (found["positions"][:, start : start + 17] - start).tolist()
    assert time == [*[0] * 4, *[1] * 4, *[3] * 4, *[4] * 4, 5]
    assert (row, column) == ([0, 0, 1, 1] * 4 + [5], [0, 1, 0, 1] * 4 + [5])
    fast, slow = reading.items
    assert fast[0].prompt.tolist() == slow[0].prompt.tolist() and fast[0].grids == slow[0].grids
    assert token_checksum(fast) != token_checksum(slow) and prompt_checksum(fast[0]) != prompt_checksum(slow[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_video_of_one_frame_is_usable(family, checkpoint, tmp_path):
    write_video(tmp_path / "v.mp4", 1, 7)
    reading = read(checkpoint(family), tmp_path, {"question": "a", "chosen": "b", "rejected": "c", "video": "v.mp4"})
    assert reading.items[0][0].grids[0][0] == 1


def write_meta(folder, example, *caps):
    rows.write_jsonl(folder / "a.jsonl", [example])
    meta = {f"set{n}": {"annotation": "a.jsonl", "max_dynamic_patch": cap} for n, cap in enumerate(caps)}
    (folder / "meta.json").write_text(json.dumps(meta))
    return folder / "meta.json"


@pytest.mark.parametrize(("options", "caps"), [({}, (1, 6, 12, 12)), ({"max_pixels": 5 * 32**2 - 1}, (1, 4, 4, 4))])
def test_each_source_has_its_own_max_dynamic_patch_under_the_runs_cap(options, caps, checkpoint, tmp_path):
    folder, example = checkpoint("internvl"), with_images(tmp_path, [(128, 96)])
    found = Reading(folder, write_meta(tmp_path, example, 1, 6, None, 24), **options).sequences()[::2]
    assert_same(found, [expected_of(folder, example, max_patches=cap) for cap in caps])
    assert len({len(each["pixels"]) for each in found}) == len(set(caps))


def test_max_dynamic_patch_leaves_other_families_alone_and_must_be_a_count(checkpoint, tmp_path):
    example = with_images(tmp_path, [(128, 96)])
    capped, _, free, _ = Reading(checkpoint("smolvlm"), write_meta(tmp_path, example, 1, None)).sequences()
    assert_same(capped, free)
    with pytest.raises(UserError, match="the max_dynamic_patch of set0 must be a whole number above 0, not 0"):
        Reading(checkpoint("internvl"), write_meta(tmp_path, example, 0))


def test_an_images_own_limit_below_one_tile_is_a_bad_example(checkpoint, tmp_path):
    reading = read(checkpoint("internvl"), tmp_path, with_images(tmp_path, [(64, 48)]) | {"max_pixels": 1000})
    assert "no max_pixels below one tile's 1024" in reading.problems[0]


def test_the_released_tiles_give_the_published_counts(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("internvl"), tmp_path / "model")
    config, pixels = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "preprocessor_config"))
    config["vision_config"] |= {"image_size": 448, "patch_size": 14}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="the image processor's size must be the vision encoder's image_size, 448"):
        read(folder, tmp_path)
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | {"size": {"height": 448, "width": 448}}))
    example = with_images(tmp_path, [(640, 480), (40, 30), (800, 800), (1000, 1000)])
    reading = read(folder, tmp_path, example, seq_length=16_384)
    tokens = map(reading.preprocessor.media.feature_tokens, reading.items[0][0].grids)
    assert list(tokens) == [256 * tiles for tiles in (13, 13, 5, 10)]
