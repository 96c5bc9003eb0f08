"""Media that vanish or change under a run, and faults of the machine that must not be taken for faults of the data."""

import errno
import importlib.util
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import torch

from megatron_mpo import UserError, train
from megatron_mpo.data.media import decoding as images
from tests.support import models, rows, runs
from tests.support.faults import train_with
from tests.support.ranks import ROOT, on_ranks
from tests.support.reading import Reading


def assert_same_weights(*folders):
    torch.testing.assert_close(*map(models.read_tensors, folders), rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["skip", "error"])
@pytest.mark.slow_after(1)
def test_a_run_that_loses_its_media_saves_and_stops_and_later_ends_as_the_unbroken_one(
    policy, job, media, saved_steps, tmp_path
):
    options = {"on_bad_row": policy, "train_iters": 12, "save_interval": 2, "most_recent_k": 2}
    cfg, away = job(export_hf=tmp_path / "out", **options), tmp_path / "away"
    message = "over --max-lost-fraction 0.1" if policy == "skip" else "does not exist"
    with pytest.raises(UserError, match=message):
        on_ranks(2, partial(train_with, after_step=2), cfg, media.rename, away)
    steps = runs.steps_of(tmp_path / "run")
    assert all("loss" in each for each in steps) and saved_steps()[-1] == len(steps) <= 3
    with pytest.raises(UserError, match=message):
        on_ranks(2, train, cfg)
    assert not (tmp_path / "out").exists()

    away.rename(media)
    on_ranks(2, train, cfg)
    if not (tmp_path / "run/skipped_rows.jsonl").exists():  # or else the step that was being decoded lost one or two
        on_ranks(2, train, job("whole", export_hf=tmp_path / "whole-out", **options))
        assert_same_weights(tmp_path / "out", tmp_path / "whole-out")
    assert len(runs.steps_of(tmp_path / "run")) == 12


def test_a_resumed_run_has_the_same_limit_on_recent_examples(job, media, saved_steps):
    cfg = job(on_bad_row="skip", shuffle=False, max_lost_fraction=0.3, exit_interval=1)
    on_ranks(1, train, cfg)
    for number in (4, 5, 6):  # a quarter of the data, and most of the second step
        (media / f"0-{number}-0.png").unlink()
    with pytest.raises(UserError, match="3 of the latest 4 examples have gone bad"):
        on_ranks(1, train, cfg)
    assert saved_steps() == [1]


def test_a_run_may_be_allowed_to_lose_more_and_counts_what_it_lost(job, media, tmp_path, capsys):
    cfg = job(on_bad_row="skip", max_lost_fraction=1)
    on_ranks(1, partial(train_with, after_step=2), cfg, media.rename, tmp_path / "away")
    count = int(capsys.readouterr().out.partition("The run skipped ")[2].partition(" example")[0])
    assert 12 <= count <= 16  # all of the last three steps, and any of the one that was being decoded


@pytest.mark.parametrize("options", [{}, {"pairs_per_prompt": 2, "valid_fraction": 0.2}], ids=["plain", "grouped"])
@pytest.mark.slow_after(1)
def test_a_run_resumes_on_its_starting_selection_when_an_image_goes_and_comes_back(
    options, job, media, tmp_path, capsys
):
    options = {"on_bad_row": "skip", "global_batch_size": 1, "train_iters": 30, "lr": 1e-9, **options}
    on_ranks(1, train, job("whole", **options))
    cfg = job(exit_interval=12, **options)
    image = media / f"0-{runs.open_and_close(cfg).data.train.indices[3]}-0.png"
    on_ranks(1, train, cfg)
    image.rename(tmp_path / "away")
    on_ranks(1, train, cfg)
    assert "gone bad since the run began: 1" in capsys.readouterr().out
    (tmp_path / "away").rename(image)
    on_ranks(1, train, cfg)

    # The weights all but stand still, so a step's log-probs tell which example it took.
    steps = list(zip(runs.steps_of(tmp_path / "run"), runs.steps_of(tmp_path / "whole"), strict=True))
    assert {ours["step"] in range(13, 25) for ours, _ in steps if "loss" not in ours} == {True}
    assert all(a["logps/chosen"] == pytest.approx(b["logps/chosen"], abs=1e-3) for a, b in steps if "loss" in a)


def test_an_image_that_was_missing_at_the_start_stays_out_when_it_comes_back(job, media, tmp_path, capsys):
    cfg, image = job(on_bad_row="skip", exit_interval=3, export_hf=tmp_path / "out"), media / "0-3-0.png"
    image.rename(tmp_path / "away")
    on_ranks(1, train, job("whole", on_bad_row="skip", export_hf=tmp_path / "whole-out"))
    on_ranks(1, train, cfg)
    (tmp_path / "away").rename(image)
    on_ranks(1, train, cfg)
    assert "were bad when it began, and stay out: 1" in capsys.readouterr().out
    assert_same_weights(tmp_path / "out", tmp_path / "whole-out")


def test_a_real_difference_names_the_example_or_the_option(job, media, tmp_path):
    on_ranks(1, train, job(exit_interval=1))
    with pytest.raises(UserError, match=r"other examples: --valid-fraction was .* and is 0\.2"):
        on_ranks(1, train, job(valid_fraction=0.2))
    rows.noise_image(media / "0-3-0.png", (64, 64))
    with pytest.raises(UserError, match=r"media of 1 have changed, first at .*pairs\.jsonl:4"):
        on_ranks(1, train, job())
    rows.write_jsonl(tmp_path / "pairs.jsonl", rows.read_jsonl(tmp_path / "pairs.jsonl")[1:])
    with pytest.raises(UserError, match="held 12 examples, and now hold 11"):
        on_ranks(1, train, job())


def repaint(path):
    rows.noise_image(path, images.decode_image(str(path)).size, seed=12345)


def test_an_image_that_is_replaced_by_one_of_its_size_has_gone_bad(job, media):
    with pytest.raises(UserError, match=r"0-3-0\.png has changed since it was checked"):
        on_ranks(1, partial(train_with, after_step=1), job(reference="cache"), repaint, media / "0-3-0.png")


def write_video(path, size, seconds, fps=2):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=fps)
        stream.width, stream.height = size
        for number in range(seconds * fps):
            frame = av.VideoFrame.from_ndarray(np.full((size[1] * 3 // 2, size[0]), number % 200, np.uint8), "yuv420p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    pair = {"video": path.name, "question": "<video>what", "chosen": "red", "rejected": "blue"}
    return rows.write_jsonl(path.with_suffix(".jsonl"), [pair])


def decode_a_frame_and_train(cfg, video):
    with av.open(str(video)) as container:
        next(container.decode(video=0)).to_ndarray(format="rgb24", threads=2)
    train(cfg)


def test_video_trains_in_a_process_that_has_used_pyav(checkpoint, tmp_path):
    data = write_video(tmp_path / "a.mp4", (640, 480), 2)
    cfg = runs.config(checkpoint(), data, train_iters=1, num_workers=2, video_max_pixels=2**14, save=tmp_path / "run")
    on_ranks(1, decode_a_frame_and_train, cfg, tmp_path / "a.mp4", timeout=60)
    assert "loss" in runs.steps_of(tmp_path / "run")[0]


def extra_megabytes(cfg):
    def read(name):
        return int(Path("/proc/self/status").read_text().partition(name)[2].split()[0]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS:")
    train(cfg)
    return read("VmHWM:") - before


@pytest.mark.slow
def test_five_minutes_of_1080p_video_train_in_under_a_gigabyte_of_memory(checkpoint, tmp_path):
    data = write_video(tmp_path / "a.mp4", (1920, 1080), 300)
    cfg = runs.config(checkpoint(), data, train_iters=1, seq_length=2**14, video_max_pixels=4096 * 2 * 32 * 32)
    (extra,) = on_ranks(1, extra_megabytes, cfg, timeout=400)
    print(f"{extra:.0f} MB")
    assert extra < 1000


@pytest.mark.parametrize(
    "fault",
    [RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError(), OSError(errno.ENOMEM, "no memory")],
    ids=["torch", "Python", "the system"],
)
def test_running_out_of_memory_is_no_verdict_on_a_video(fault, checkpoint, tmp_path):
    data = write_video(tmp_path / "a.mp4", (64, 64), 2)
    with mock.patch("av.open", side_effect=fault), pytest.raises(UserError, match=r"a\.mp4 ran out of memory"):
        Reading(checkpoint(), data)
    assert len(Reading(checkpoint(), data).items) == 1


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO, errno.ENOENT])
def test_an_image_that_the_storage_failed_to_deliver_is_read_again(number, checkpoint, media, tmp_path):
    data, read = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(media, [1])), Path.read_bytes

    def failing(path):
        if path.suffix == ".png":
            raise OSError(number, "a fault")
        return read(path)

    with mock.patch.object(Path, "read_bytes", failing):
        assert len(Reading(checkpoint(), data).problems) == 1
    assert len(Reading(checkpoint(), data).items) == 1


@pytest.mark.parametrize("model", ["qwen3_vl", "smolvlm", "idefics3"])
@pytest.mark.slow_after(1)
def test_images_train_without_torchvision(model, job, tmp_path):
    """transformers 5.17, which `make test-oldest` installs, hides its Auto class for image processors then."""
    assert importlib.util.find_spec("torchvision")
    cfg = job(model=model, train_iters=1)
    script = (
        "import pickle, sys; sys.modules['torchvision'] = None; import megatron_mpo; "
        "megatron_mpo.train(pickle.load(sys.stdin.buffer))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(cfg), cwd=ROOT, timeout=200)
    assert done.returncode == 0 and "loss" in runs.steps_of(tmp_path / "run")[0]


def test_a_tsv_cell_may_begin_with_a_quotation_mark(checkpoint, tmp_path):
    examples = [('"Hi," she said', "b", "c"), ('"5 inches', "b", "c"), ("a", "b", 'the "c"'), ("a\nb", "b", "c")]
    lines = ["prompt\tchosen\trejected", *map("\t".join, examples[:3]), '"a\nb"\tb\tc']
    (tmp_path / "a.tsv").write_text("\n".join(lines) + "\n")
    clean = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in examples]
    found = Reading(checkpoint(), tmp_path / "a.tsv")
    assert found.texts() == Reading(checkpoint(), rows.write_jsonl(tmp_path / "a.jsonl", clean)).texts()
    assert found.lines() == [2, 3, 4, 5]


def test_a_mistyped_path_is_refused_before_torch_is_imported_and_cannot_steer_the_terminal():
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    script += "from megatron_mpo.cli import main; main()"
    for command in ("train", "check-data"):
        line = [sys.executable, "-c", script, command, "--pretrained-checkpoint=m", "--data-path=\x1b[2Ja.jsonl"]
        done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=100)
        assert done.stdout == "False\n" and done.stderr.startswith("error: The data \\x1b[2Ja.jsonl does not exist")
