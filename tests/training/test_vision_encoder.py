"""What is frozen in the vision encoder is held once and run once, for the policy and its reference together."""

import collections
import gc

import pytest
import torch

from benchmarks.stepping import open_stepper
from tests.support import rows, runs
from tests.support.ranks import on_ranks


def _copies_and_calls(cfg):
    """For the backbone and for the projector: how many copies exist, and how often they run in a step."""
    from megatron_mpo.models.vision.encoder import PARTS, VisionEncoder

    with open_stepper(cfg) as trainer:
        built = [
            each for each in gc.get_objects() if issubclass(type(each), VisionEncoder) and each.device.type != "meta"
        ]
        copies, calls = [{getattr(encoder, part) for encoder in built} for part in PARTS], collections.Counter()
        for part, modules in zip(PARTS, copies, strict=True):
            for module in modules:
                module.register_forward_hook(lambda *_, part=part: calls.update([part]))
        trainer.train_step(next(trainer.batches()))
        assert not any(encoder._frozen_outputs for encoder in built), "nothing is kept past the step"
        return [len(each) for each in copies], [calls[part] for part in PARTS]


@pytest.mark.parametrize("model", ["qwen3_vl", "smolvlm"])
@pytest.mark.parametrize(
    ("options", "copies", "calls"),
    [
        ({}, [2, 2], [2, 2]),
        ({"freeze_vision_model": True}, [1, 2], [1, 2]),
        ({"freeze_vision_model": True, "freeze_vision_projection": True}, [1, 1], [1, 1]),
        ({"freeze_vision_projection": True}, [2, 1], [2, 2]),
        ({"lora_rank": 2, "lora_targets": ["decoder"]}, [1, 1], [1, 1]),
        ({"lora_rank": 2, "lora_targets": ["tower"]}, [1, 1], [2, 2]),
    ],
    ids=str,
)
def test_frozen_parts_are_held_once_and_run_once(model, options, copies, calls, checkpoint, tmp_path):
    data = rows.write_jsonl(tmp_path / "a.jsonl", rows.pairs(tmp_path, (1, 2)))
    assert on_ranks(1, _copies_and_calls, runs.config(checkpoint(model), data, **options)) == [(copies, calls)]


def _encoded_frames(cfg):

    with open_stepper(cfg) as trainer:
        ((micro_batch,),) = (batch.micro_batches for batch in trainer.batches())
        return torch.cat(micro_batch.media.pixels)


def test_a_lone_video_is_encoded_half_by_each_tensor_rank(checkpoint, tmp_path):
    frames = [str(rows.noise_image(tmp_path / f"{number}.png", (64, 64), number)) for number in range(8)]
    data = rows.write_jsonl(tmp_path / "a.jsonl", [{"video": frames, "question": "a", "chosen": "b", "rejected": "c"}])
    (whole,) = on_ranks(1, _encoded_frames, runs.config(checkpoint(), data))
    torch.testing.assert_close(
        on_ranks(2, _encoded_frames, runs.config(checkpoint(), data, tp=2)), list(whole.chunk(2))
    )
