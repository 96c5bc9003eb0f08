"""Tiled images give the tokens and pixels of the family's own processor, and media are divided fairly among ranks."""

import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_mpo import UserError
from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.data.batching.balancing import assign_media
from megatron_mpo.records import Media
from tests.support import oracle, rows
from tests.support.reading import Reading, assert_same

SIZES = [[(64, 48)], [(5, 5)], [(33, 100)], [(96, 33)], [(190, 1)], [(97, 64), (20, 61)], []]


def check_against_the_processor(folder, processor, sizes, tmp_path, **options):
    images = [str(rows.noise_image(tmp_path / f"{number}.png", size, number)) for number, size in enumerate(sizes)]
    earlier = [rows.user("a red"), rows.assistant("square")]
    sides = {"chosen": [rows.assistant("round")], "rejected": [rows.assistant("")]}
    example = {"prompt": [*earlier, rows.user("\nwhat", len(sizes))], **sides, "images": images}
    found = Reading(folder, rows.write_jsonl(tmp_path / "a.jsonl", [example]), **options).sequences()
    for ours, side in zip(found, sides, strict=True):
        inputs, start = oracle.encode(processor, example, side)
        ids, pixels = inputs["input_ids"][0], inputs["pixel_values"][0] if sizes else torch.zeros(0)
        positions = torch.arange(len(ids) - 1).expand(3, -1)
        assert_same(ours, {"input_ids": ids, "labels": ids[start:], "positions": positions, "pixels": pixels})
    return found[0]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_tokens_positions_and_pixels_are_the_processors(family, sizes, checkpoint, tmp_path):
    check_against_the_processor(checkpoint(family), oracle.load_processor(checkpoint(family)), sizes, tmp_path)


@pytest.mark.parametrize(("size", "tiles"), [((640, 480), 13), ((32, 32), 17), ((300, 1200), 5)])
def test_the_released_smolvlm_gets_its_processors_tokens(size, tiles, tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name)
    assert len(check_against_the_processor(model_files(name), processor, [size], tmp_path)["pixels"]) == tiles


@pytest.mark.parametrize(("max_pixels", "longest_edge"), [(1024, 32), (4095, 32), (4096, 64), (10**6, 96)])
def test_max_pixels_caps_the_tiles_and_never_adds_any(max_pixels, longest_edge, checkpoint, tmp_path):
    processor = oracle.load_processor(checkpoint("smolvlm"))
    processor.image_processor.size = {"longest_edge": longest_edge}
    check_against_the_processor(checkpoint("smolvlm"), processor, [(70, 60)], tmp_path, max_pixels=max_pixels)


def test_a_video_is_refused_by_the_familys_name(checkpoint, tmp_path):
    frames = [str(rows.noise_image(tmp_path / f"{number}.png", (32, 32))) for number in range(2)]
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"video": frames, "question": "a", "chosen": "b", "rejected": "c"}])
    reading = Reading(checkpoint("smolvlm"), data)
    with pytest.raises(UserError, match=r"a\.jsonl:1: the example has a video, and video is not supported for smolvlm"):
        reading.selection.check(reading.options)


MEDIA = st.tuples(st.sampled_from([Media("image", ()), Media("video", ())]), st.tuples(*[st.integers(1, 9)] * 3))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(MEDIA, min_size=1, max_size=8), st.integers(1, 6))
def test_a_deal_puts_every_feature_back_in_place_and_is_level_to_within_one_piece(media, ranks):
    assignment = assign_media(media, ranks=ranks, cost=math.prod, tokens=math.prod)

    def features(medium, first_frame, grid):
        return [(medium, first_frame + frame, *place) for frame, *place in np.ndindex(grid)]

    by_rank = [[each for piece in own for each in features(*vars(piece).values())] for own in assignment.pieces]
    gathered = [each for own in by_rank for each in own + [None] * (assignment.padded_tokens - len(own))]
    in_order = [each for number, (_, grid) in enumerate(media) for each in features(number, 0, grid)]
    assert [gathered[index] for index in assignment.feature_indices] == in_order
    pieces = [piece for own in assignment.pieces for piece in own]
    assert all(
        piece.grid == media[piece.media_index][1] for piece in pieces if media[piece.media_index][0].kind == "image"
    )
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= max(math.prod(piece.grid) for piece in pieces)


def test_images_are_dealt_by_cost_and_not_by_count_and_a_long_video_is_cut():
    def sizes(kind, grids):
        assignment = assign_media(
            [(Media(kind, ()), grid) for grid in grids], ranks=2, cost=math.prod, tokens=math.prod
        )
        return [[piece.grid for piece in own] for own in assignment.pieces]

    assert sizes("image", [(1, 2, 2)] * 3 + [(1, 4, 4)]) == [[(1, 4, 4)], [(1, 2, 2)] * 3]
    assert sizes("video", [(8, 2, 2)]) == [[(4, 2, 2)]] * 2
