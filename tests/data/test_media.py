"""Images as a person sees them, and video as transformers' processor and model do."""

import fractions
import functools
import http.server
import re
import struct
import threading

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import decode_image, decode_video
from megatron_mpo.records import Media
from tests.support import oracle, rows, runs
from tests.support.ranks import on_ranks
from tests.support.reading import Reading, assert_same

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, 2)
GOOD = {"question": "a", "chosen": "b", "rejected": "c"}


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return Image.fromarray(np.rot90(PIXELS)), {"exif": exif}, PIXELS


def transparent():
    alpha = np.where(PIXELS[..., :1] > 128, 255, 0).astype(np.uint8)
    return Image.fromarray(np.concatenate([PIXELS, alpha], 2)), {}, np.where(alpha, PIXELS, 255)


def palette():
    image = Image.fromarray(GREY[..., 0])
    image.putpalette([channel for n in range(256) for channel in (n, 255 - n, 7)])
    colours = np.stack([GREY[..., 0], 255 - GREY[..., 0], np.full((20, 30), 7)], 2)
    return image, {"transparency": int(GREY[0, 0, 0])}, np.where(GREY[0, 0, 0] == GREY, 255, colours)


IMAGES = {
    "rotated.png": rotated,
    "transparent.png": transparent,
    "palette.png": palette,
    "grey.png": lambda: (Image.fromarray(GREY[..., 0]), {}, GREY),
    "16-bit.png": lambda: (Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}, GREY),
    "cmyk.tiff": lambda: (Image.fromarray(PIXELS).convert("CMYK"), {}, PIXELS),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_equals_its_expected_rgb_pixels(name, tmp_path):
    image, options, expected = IMAGES[name]()
    image.save(tmp_path / name, **options)
    assert np.array_equal(np.asarray(decode_image(str(tmp_path / name))), expected)


@pytest.mark.parametrize("size", [(1, 1), (900, 1), (2, 3000), (3, 3), (4, 2)])
def test_tiny_and_thin_images_are_usable(size, checkpoint, tmp_path):
    rows.noise_image(tmp_path / "a.png", size)
    (first, _) = Reading(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", [GOOD | {"image": "a.png"}])).sequences()
    assert (
        len(first["pixels"]) == 4 * (first["input_ids"] == oracle.load_processor(checkpoint()).image_token_id).sum() > 0
    )


def test_an_image_too_thin_to_pad_is_refused_for_its_shape(tmp_path):
    Image.new("L", (3_000_000, 1)).save(tmp_path / "a.png")
    with pytest.raises(BadExample, match="is 3000000 x 1 pixels, too thin"):
        decode_image(str(tmp_path / "a.png"))


def test_a_pixel_cap_gives_what_the_processor_gives_with_it(checkpoint, tmp_path):
    image = rows.noise_image(tmp_path / "a.png", (300, 200))
    path = rows.write_jsonl(tmp_path / "r.jsonl", [GOOD | {"image": "a.png"}])
    size = {"shortest_edge": 1024, "longest_edge": 9000}
    expected = oracle.load_processor(checkpoint()).image_processor(Image.open(image), size=size)["pixel_values"]
    assert_same(Reading(checkpoint(), path, max_pixels=9000).sequences()[0]["pixels"], expected)


def test_remote_media_are_fetched_when_allowed_and_a_failure_is_tried_again(checkpoint, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        path = rows.write_jsonl(tmp_path / "r.jsonl", [GOOD | {"image": f"{url}?key=secret"}])
        (problem,) = Reading(checkpoint(), path, allow_remote_media=True).problems
        rows.noise_image(tmp_path / "a.png", (64, 32))
        remote = Reading(checkpoint(), path, allow_remote_media=True)
        server.shutdown()
    assert "404" in problem and "secret" not in problem
    local = Reading(checkpoint(), rows.write_jsonl(tmp_path / "l.jsonl", [GOOD | {"image": "a.png"}]))
    assert_same(remote.sequences(), local.sequences())


def write_video(path, count, fps):
    """Write random frames losslessly, and return them."""
    frames = np.random.default_rng(count).integers(0, 256, (count, 48, 80, 3), dtype=np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", fps, options={"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = 48, 80, "rgb24"
        for frame in (*(av.VideoFrame.from_ndarray(each, "rgb24") for each in frames), None):
            container.mux(stream.encode(frame))
    return frames


def video_example(frames, fps, images=()):
    """An example as the oracle takes it. The video comes after the text, and any images before."""
    prompt = rows.user("what is in", len(images))
    prompt["content"].append({"type": "video"})
    metadata = transformers.video_utils.VideoMetadata(total_num_frames=len(frames), fps=fps)
    sides = {"chosen": [rows.assistant("a red square")], "rejected": [rows.assistant("blue")]}
    options = {"videos": [frames], "video_metadata": [metadata]}
    return {"prompt": [prompt], **sides, "images": list(map(str, images)), "processor_options": options}


def as_written(example, **video):
    return {key: value for key, value in example.items() if key != "processor_options"} | video


@pytest.mark.parametrize("form", ["mp4", "mkv", "frames", "clip"])
def test_video_gives_the_tokens_times_positions_and_pixels_of_transformers(form, checkpoint, tmp_path):
    frames = write_video(tmp_path / ("v.mkv" if form == "mkv" else "v.mp4"), 25, 7)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{number}.png")
    written = {
        "mp4": {"video": "v.mp4"},
        "mkv": {"videos": ["v.mkv"]},
        "frames": {"videos": [[f"{number}.png" for number in range(25)]], "fps": 7},
        "clip": {"video": "v.mp4", "clip": [1, 3]},
    }[form]
    example = video_example(frames, 7)
    if form == "clip":  # as in qwen-vl-utils, the frames are sampled from the clip and keep their times in the video
        taken = [7, 11, 16, 20]
        metadata = transformers.video_utils.VideoMetadata(total_num_frames=25, fps=7, frames_indices=taken)
        example["processor_options"] = {
            "videos": [frames[taken]],
            "video_metadata": [metadata],
            "do_sample_frames": False,
        }
    inputs, start = oracle.encode(oracle.load_processor(checkpoint()), example, "chosen")
    ids, pixels = inputs["input_ids"][0], inputs.pop("pixel_values_videos")
    positions = oracle.load_model(checkpoint()).model.get_rope_index(**inputs)[0][:, 0, :-1]

    found = Reading(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", [as_written(example, **written)])).sequences()

    assert_same(found[0], {"input_ids": ids, "labels": ids[start:], "positions": positions, "pixels": pixels})


def test_a_lower_sampling_rate_takes_fewer_of_the_listed_frames(checkpoint, tmp_path):
    frames = [str(rows.noise_image(tmp_path / f"{number}.png", (64, 64))) for number in range(16)]
    path = rows.write_jsonl(tmp_path / "r.jsonl", [GOOD | {"video": frames}])
    (whole, _), _ = Reading(checkpoint(), path, video_fps=0.5).texts()
    assert re.findall(r"<([\d.]+) seconds>", whole) == ["1.2", "6.2"]  # frames 0, 5, 10 and 15, at 2 a second


def test_a_video_that_is_cut_short_is_a_bad_example(checkpoint, tmp_path):
    write_video(tmp_path / "v.mp4", 25, 7)
    (tmp_path / "v.mp4").write_bytes((tmp_path / "v.mp4").read_bytes()[:50_000])
    path = rows.write_jsonl(tmp_path / "r.jsonl", [GOOD | {"video": "v.mp4"}])
    assert "v.mp4 cannot be decoded" in Reading(checkpoint(), path).problems[0]


@pytest.mark.parametrize(
    ("ranks", "options"), [(1, {}), (4, {"cp": 2, "overlap_grad_reduce": True})], ids=["one rank", "dp2 cp2"]
)
def test_video_image_and_text_examples_train_together_with_the_gradients_of_transformers(
    ranks, options, checkpoint, tmp_path
):
    pairs, written = rows.pairs(tmp_path, (1, 0)), rows.pairs(tmp_path, (1, 0))
    for name, count, images in (("a.mp4", 12, []), ("b.mp4", 5, pairs[0]["images"])):
        pairs.append(video_example(write_video(tmp_path / name, count, 4), 4, images))
        written.append(as_written(pairs[-1], video=name))
    policy = oracle.load_model(checkpoint(drift=0.1))
    values = oracle.mpo(policy, oracle.load_model(checkpoint()), oracle.load_processor(checkpoint()), pairs)
    cfg = runs.gradient_config(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", written), 4, **options)

    results = on_ranks(ranks, runs.one_step, cfg, checkpoint(drift=0.1))

    assert results[0][0]["loss"] == pytest.approx(values["loss"], rel=1e-5)
    with torch.no_grad():
        gradients = oracle.gradients(policy)
        assert max(runs.relative_errors(runs.assemble(results, gradients), gradients).values()) < 1e-4


def test_a_content_part_may_give_its_own_rate_and_clip(checkpoint, tmp_path):
    frames = [str(rows.noise_image(tmp_path / f"{number}.png", (64, 64), number)) for number in range(16)]
    parts = [{"type": "video", "video": frames, "fps": 0.5, "video_start": 4}, {"type": "text", "text": "a"}]
    some = [GOOD | {"question": "a", "video": frames, "fps": 0.5, "clip": [4, 99]}, GOOD | {"question": parts}]
    found = Reading(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", some)).sequences()
    assert_same(found[2:], found[:2])


def time_stamps(reading):
    return re.findall(r"<([\d.]+) seconds>", reading.texts()[0][0])


@pytest.mark.parametrize("where", ["part", "column"])
def test_sample_fps_is_the_rate_of_a_list_of_frames(where, checkpoint, tmp_path):
    frames = [str(rows.noise_image(tmp_path / f"{number}.png", (64, 64))) for number in range(4)]
    parts = [{"type": "video", "video": frames, "sample_fps": 1}, {"type": "text", "text": "a"}]
    example = GOOD | ({"question": parts} if where == "part" else {"video": frames, "sample_fps": 1})
    assert time_stamps(Reading(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", [example]))) == ["0.5", "2.5"]


def test_a_video_of_uneven_frame_rate_is_cut_and_stamped_by_its_real_times(tmp_path):
    seconds = [*np.arange(60) / 30, *range(2, 12)]
    with av.open(str(tmp_path / "v.mp4"), "w") as container:
        stream = container.add_stream("libx264rgb", 30, options={"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = 32, 32, "rgb24"
        for second in seconds:
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), round(20 * second), np.uint8), "rgb24")
            frame.pts, frame.time_base = round(30 * second), fractions.Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))

    def four(count, fps):
        return np.linspace(0, count - 1, 4).round()

    whole, clip = (
        decode_video(Media("video", (str(tmp_path / "v.mp4"),), clip=each), four, default_fps=2)
        for each in (None, (6, 9))
    )
    assert whole.seconds == pytest.approx([0, 3, 7, 11]) and 6 <= min(clip.seconds) < max(clip.seconds) <= 9
    for frames in (whole, clip):
        assert frames.pixels[:, 0, 0, 0].tolist() == [round(20 * second) for second in frames.seconds]


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, -1, 0), lambda frame: np.rot90(frame, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
    ],
    ids=["mirrored", "upside down", "clockwise", "anticlockwise", "half a turn", "transposed"],
)
def test_a_video_is_turned_and_mirrored_by_its_display_matrix(matrix, shown, tmp_path):
    frames, content = write_video(tmp_path / "v.mp4", 4, 2), bytearray((tmp_path / "v.mp4").read_bytes())
    a, b, c, d = (each << 16 for each in matrix)
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, a, b, 0, c, d)  # ISO 14496-12's track header
    found = decode_video(Media("video", (bytes(content),)), lambda count, fps: [0, 1], default_fps=2)
    assert np.array_equal(found.pixels[0], shown(frames[0]))


@pytest.mark.parametrize("where", ["chat_template_kwargs", "column", "part"])
@pytest.mark.parametrize(
    ("limit", "size"), [({"max_pixels": 4096}, (1024, 4096)), ({"min_pixels": 90_000}, (90_000, 2**24))]
)
def test_an_image_keeps_to_its_own_pixel_limits(where, limit, size, checkpoint, tmp_path):
    image = rows.noise_image(tmp_path / "a.png", (200, 160))
    example = {
        "chat_template_kwargs": {"image": "a.png", "chat_template_kwargs": limit},
        "column": {"image": "a.png", **limit},
        "part": {"question": [{"type": "image", "image": "a.png", **limit}, {"type": "text", "text": "a"}]},
    }[where]
    size = dict(zip(("shortest_edge", "longest_edge"), size, strict=True))
    expected = oracle.load_processor(checkpoint()).image_processor(Image.open(image), size=size)["pixel_values"]
    found = Reading(checkpoint(), rows.write_jsonl(tmp_path / "r.jsonl", [GOOD | example])).sequences()
    assert_same(found[0]["pixels"], expected)
