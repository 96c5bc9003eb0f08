"""The commands whose results are pinned in `v1/`. The release ran them to write it, and the tests run them again.

Every path is relative to a copy of that folder.
"""

import contextlib
import io
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest

from megatron_mpo.cli import main
from tests.support import rows

V1 = Path(__file__).parent / "v1"
MODEL = "--pretrained-checkpoint model --num-workers 1"
SHORT = "--global-batch-size 3 --train-iters 4 --lr 2e-3 --lr-warmup-iters 0 --adam-eps 1e-4 --no-tensorboard"
PAIRS = f"{MODEL} {SHORT} --data-path pairs.jsonl"

RUNS = {
    "full": f"{PAIRS} --valid-fraction 0.2",
    "lora": f"{PAIRS} --recipe dpo --lora-rank 2 --lora-targets tower q_proj down_proj",
    "draft": f"{PAIRS} --recipe dspark --draft-num-layers 1 --block-size 3 --markov-rank 4",
    "frozen": f"{PAIRS} --freeze-vision-model --loss-types sigmoid ipo --ld-alpha 0.5",
    "cached": f"{PAIRS} --reference cache",
    "sft": f"{MODEL} {SHORT} --data-path chats.jsonl --recipe sft",
    "grpo": f"{MODEL} {SHORT} --data-path rollouts.jsonl --recipe grpo",
    # The stored teacher is `model`. With that as the student too, the curve would be nothing but rounding errors.
    "distill": f"--pretrained-checkpoint full --num-workers 1 {SHORT} --data-path rollouts.jsonl --recipe distill "
    "--gkd-lambda 0.5",
}
STOPPED = ("full", "lora", "draft")
"""These were also stopped after step 2 on two tensor-parallel ranks, which cut the vision encoder in that release."""
LONG_GROUP = f"train {RUNS['grpo']} --lora-rank 1 --lora-targets q_proj --seq-length 58"
"""The release left out one group as too long, though each of its rollouts fits. It was stopped after step 1."""
REREAD = (
    f"train {MODEL} --data-path reread.jsonl --on-bad-row skip --global-batch-size 1 --train-iters 10 --lr 1e-9 "
    "--lora-rank 1 --lora-targets q_proj --no-tensorboard"
)
"""The release skipped line 6, scored line 4's tool result, and dropped line 5's reasoning. It stopped after step 1.

The weights all but stand still, so a step's log-probs tell which example it took.
"""

SAMPLE = (
    f"sample-rollouts {MODEL} --data-path pairs.jsonl --output rollouts.jsonl -n 4 --max-new-tokens 6 "
    "--seed 3 --temperature 0.8 --rewards format --format-pattern (?s).*[a-m].* "
    "--teacher-checkpoint model --top-logprobs 3"
)
BUILD_PAIRS = f"build-pairs {MODEL} --data-path rollouts.jsonl --output built.jsonl --method reward --max-pairs 2"
EVAL_DRAFT = f"eval-draft {MODEL} --data-path pairs.jsonl --draft draft --temperature 0 --max-new-tokens 6"
TIMINGS = ("step_seconds", "tokens_per_second", "data_wait_seconds", "tflops", "peak_memory_gb")


def assert_same_curve(metrics, curve):
    """Every released key is there, with its value unless it is a timing."""
    for ours, released in zip(rows.read_jsonl(metrics), curve, strict=True):
        assert released.keys() <= ours.keys()
        compared = {key: value for key, value in released.items() if value is not None}
        if released.get("step") == 1:  # the margins are still rounding errors, whose sign depends on the processor
            for by_sign in ("rewards/accuracies", "lengths/longer_preferred"):
                compared.pop(by_sign, None)
        assert {key: ours[key] for key in compared} == pytest.approx(compared, rel=1e-4, abs=1e-5)


def run_in(folder, line):
    """On a rank: a command, with `folder` as the working directory."""
    os.chdir(folder)
    main(line.split())


def run_with_fixed_keys(folder, line, versions):
    """`run_in`, with what the cache's keys take from the machine held still: paths, file times and versions."""
    real_stat = os.stat

    def stat(path, **options):
        found = real_stat(path, **options)
        if not re.fullmatch(r"[\w/-]+\.(jsonl|png)", str(path)):
            return found
        fields = {name: getattr(found, name) for name in dir(found) if name.startswith("st_")}
        return types.SimpleNamespace(**fields | {"st_mtime_ns": 1, "st_ctime_ns": 2})

    modules = [each for name, module in list(sys.modules.items()) if name.startswith("megatron_mpo")
               for each in vars(module).values() if isinstance(each, types.ModuleType)]  # fmt: skip
    for module in (each for each in modules if each.__name__ in versions):
        module.__version__ = versions[module.__name__]
    with mock.patch("os.stat", stat), mock.patch.object(Path, "absolute", lambda path: path):
        run_in(folder, line)


def output_of(folder, line, versions):
    """`run_with_fixed_keys`, and what it prints."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        run_with_fixed_keys(folder, line, versions)
    return text.getvalue()


def flags_of(command):
    """Each flag in a command's --help, with the choices that it lists."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    flags = {}
    for invocation in re.findall(r"^  (-\S.*?)(?:  |$)", text.getvalue(), re.MULTILINE):
        choices = re.search(r"[\w-]+(?:[|,][\w-]+)+", invocation)
        for flag in re.findall(r"(?:^|, )(--?[\w-]+)(?= |,|$)", invocation):
            flags[flag] = re.split("[|,]", choices[0]) if choices else []
    return flags
