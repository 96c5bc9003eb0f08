"""The commands that an export prints, run by a real vLLM and lmms-eval. Only `make test-lmms-eval` runs this."""

import os
import shlex
import subprocess
import sys

import pytest

from megatron_mpo.cli import main
from tests.support import rows
from tests.support.ranks import on_ranks
from tests.vllm.on_a_real_vllm import tiny
from tests.vllm.serving import Vllm

TASK = """
task: mine
dataset_path: json
dataset_kwargs: {data_files: {test: %s}}
test_split: test
output_type: generate_until
doc_to_visual: !function own.visual
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 6, temperature: 0, do_sample: false}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
VISUAL = "from PIL import Image\ndef visual(doc):\n    return [Image.open(doc['image']).convert('RGB')]\n"


@pytest.mark.parametrize("flags", [[], ["--system-prompt", "Be brief, and say a colour.", "--max-pixels", "4096"]])
def test_lmms_eval_gives_the_answers_that_eval_gives(flags, tmp_path):
    pairs, export = rows.pairs(tmp_path, [1] * 52), tmp_path / "export"
    asked = [
        {"question": x["prompt"][0]["content"][-1]["text"], "image": x["images"][0], "answer": "red"} for x in pairs
    ]
    data, questions = (
        rows.write_jsonl(tmp_path / "a.jsonl", pairs[:12]),
        rows.write_jsonl(tmp_path / "q.jsonl", asked[12:]),
    )
    training = [
        "--pretrained-checkpoint",
        tiny(tmp_path / "source", "qwen3_vl"),
        "--data-path",
        data,
        "--global-batch-size",
        4,
        *flags,
    ]
    training += ["--recipe", "sft", "--train-iters", 60, "--lr", 3e-3, "--export-hf", export]
    printed = subprocess.run(
        [sys.executable, "-m", "megatron_mpo", "train", *map(str, training)], capture_output=True, text=True, check=True
    )
    serve, command = (
        shlex.split(printed.stdout.partition(f"To {x} it: ")[2].splitlines()[0]) for x in ("serve", "benchmark")
    )
    evaluating = [
        "--pretrained-checkpoint",
        export,
        "--valid-data-path",
        questions,
        "--on-policy",
        "--rewards",
        "answer",
    ]
    evaluating += ["--max-new-tokens", 6, "--output", tmp_path / "eval"]
    on_ranks(1, main, ["eval", *map(str, evaluating)])

    (tmp_path / "mine.yaml").write_text(TASK % questions)
    (tmp_path / "own.py").write_text(VISUAL)
    local = ["--tasks", "mine", "--include_path", tmp_path, "--log_samples", "--output_path", tmp_path / "theirs"]
    with Vllm(serve[2], tmp_path, *serve[3:]) as server:
        command = [each.replace("http://127.0.0.1:8000/v1", server.url) for each in command]
        subprocess.run([os.environ["LMMS_EVAL"], *command[1:], *local], check=True, timeout=300)
    theirs = sorted(rows.read_jsonl(*tmp_path.glob("theirs/*/*samples_mine.jsonl")), key=lambda each: each["doc_id"])
    ours = [each["generated/text"].strip() for each in rows.read_jsonl(tmp_path / "eval/examples.jsonl")]
    assert ["".join(each["filtered_resps"]) for each in theirs] == ours and len(set(ours)) > 5
