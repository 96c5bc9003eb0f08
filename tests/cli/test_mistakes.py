"""A mistake in the flags is reported before torch loads, and another trainer's flag gets no guess at its spelling."""

import dataclasses
import subprocess
import sys

import pytest
import trl

from megatron_mpo.cli.command import TRAINING_OPTIONS
from megatron_mpo.cli.runs import Train
from megatron_mpo.config.losses import NAMES
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.choice import KIND_OF

SCRIPT = "import sys\nfrom megatron_mpo.cli import main\ntry: main()\nfinally: print('torch' in sys.modules)"


@pytest.mark.parametrize(
    "words",
    [
        "train --lerning-rate 1",
        "train --use_dora true --multi_turn_scheduler x",
        "train --lr fast",
        "train --loss-types sigmod",
        "train --eval-interval 5 --save-interval 5",
        "train --per_device_train_batch_size 2 --gradient_accumulation_steps 2 --deepspeed zero3",
        "eval --output o --temprature 1",
    ],
)
def test_a_mistake_is_reported_without_torch(words, checkpoint, tmp_path):
    (data := tmp_path / "a.jsonl").touch()
    command = [
        sys.executable,
        "-c",
        SCRIPT,
        *words.split(),
        "--pretrained-checkpoint",
        checkpoint(),
        "--data-path",
        data,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr[:6]) == ("False\n", "error:")


def guess_for(flag):
    try:
        Train.parse([flag, "1"])
    except UserError as error:
        return str(error).partition("Did you mean ")[2]
    return ""


def test_no_flag_of_trl_or_ms_swift_is_taken_for_a_slip():
    kinds = trl.DPOConfig, trl.GRPOConfig, trl.SFTConfig, trl.ModelConfig
    names = {each.name for kind in kinds for each in dataclasses.fields(kind)} - TRAINING_OPTIONS
    names |= {"multi_turn_scheduler", "reward_model_plugin", "external_plugins", "sequence_parallel_size"}
    assert {name: guess for name in names if (guess := guess_for(f"--{name}"))} == {}
    assert guess_for("--global-bach-size") == "--global-batch-size?"
    with pytest.raises(UserError, match=r"no option --multi_turn_scheduler\. It is not supported"):
        Train.parse(["--multi_turn_scheduler", "x"])


def test_the_names_that_are_known_without_torch_are_those_of_the_losses():
    assert list(NAMES) == list(KIND_OF)
