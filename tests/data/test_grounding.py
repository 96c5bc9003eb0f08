"""Box markers are tokens, and ms-swift's `objects` become coordinates in the image that the model sees."""

import re

import numpy as np
import pytest
from PIL import Image

from megatron_mpo.data.media.decoding import decode_image
from megatron_mpo.records import ExampleKind
from tests.support import oracle, rows
from tests.support.reading import Reading


@pytest.fixture
def read(templated, tmp_path):
    rows.noise_image(tmp_path / "a.png", (200, 100))

    def reading(question, answer, **columns):
        example = {"messages": [rows.user(question), rows.assistant(answer)], "images": ["a.png"]} | columns
        return Reading(templated(), rows.write_jsonl(tmp_path / "a.jsonl", [example]), example_kind=ExampleKind.CHOSEN)

    return reading


def test_box_markers_are_tokens_even_beside_a_spelled_out_turn_marker(read, templated):
    tokenizer, box = oracle.load_processor(templated()).tokenizer, "<|box_start|>(1,2),(3,4)<|box_end|>"
    ((_, own),) = read("a", box).turns()
    assert own == tokenizer.encode(f"{box}<|im_end|>\n")

    found = read("<|vision_start|><|im_start|>", f"{box}<|im_end|>")
    ((before, own),) = found.turns()
    counts = [
        (before + own).count(tokenizer.convert_tokens_to_ids(f"<|{name}|>"))
        for name in ("box_start", "vision_start", "im_start", "im_end")
    ]
    assert counts == [1, 1, 2, 2]
    assert found.preprocessor.chat.decode(tokenizer.encode(f"{box}<|image_pad|><|im_end|>")) == box  # what rewards read


@pytest.mark.parametrize(
    ("answer", "objects", "expected"),
    [
        ("<bbox>", {"bbox": [[20, 10, 100, 80]]}, "<|box_start|>(100,100),(500,800)<|box_end|>"),
        ("<bbox>", {"bbox": [[0.25, 0.5]], "bbox_type": "norm1"}, "<|box_start|>(250,500)<|box_end|>"),
        ("<ref-object>", {"ref": ["cat"]}, "<|object_ref_start|>cat<|object_ref_end|>"),
        (
            '[{"bbox_2d": <bbox>, "label": "<ref-object>"}]',
            {"ref": ["cat"], "bbox": [[20, 10, 100, 80]]},
            '[{"bbox_2d": [100, 100, 500, 800], "label": "cat"}]',
        ),
    ],
)
def test_objects_become_thousandths_of_the_image(answer, objects, expected, read):
    assert read("find it", answer, objects=objects).supervised() == [f"{expected}<|im_end|>\n"]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_follows_its_image_through_exif_rotation(orientation, read, tmp_path):
    pixels, exif = np.zeros((100, 200, 3), np.uint8), Image.Exif()
    pixels[10:40, 20:100], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    upright = decode_image(str(tmp_path / "a.png"))
    expected = [round(1000 * edge / side) for edge, side in zip(upright.getbbox(), upright.size * 2, strict=True)]

    (answer,) = read("find it", "<bbox>", objects={"bbox": [[20, 10, 100, 40]]}).supervised()

    assert list(map(int, re.findall(r"\d+", answer))) == expected


@pytest.mark.parametrize(
    ("answer", "objects", "cause"),
    [
        ("<bbox><bbox>", {"bbox": [[1, 1, 2, 2]]}, "more <bbox> tags than objects lists"),
        ("<bbox>", {"bbox": [[1, 1, 2, 2]] * 2}, "lists more than the text has <bbox> tags for"),
        ("<bbox>", {"bbox": [[1, 1, 900, 900]]}, "inside its image"),
        ("<bbox>", {"bbox": [[1, 1, 2, 2]], "image_id": [1]}, "needs an image"),
    ],
)
def test_objects_that_do_not_suit_the_example_are_refused(answer, objects, cause, read):
    assert cause in read("find it", answer, objects=objects).problems[0]
