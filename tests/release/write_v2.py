"""Wrote `v2/`. It runs only in a checkout of de7c3b7, and nothing in `v2/` is ever written again by later code.

Copy this folder's modules into that checkout, and run `python -m tests.release.write_v2 FOLDER` there.
Some files name that folder, which was /data/v2.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import transformers

from tests.release import scenarios, scenarios_v2
from tests.release.pinning import interface, write_json
from tests.support import rows
from tests.support.ranks import on_ranks


def main(folder):
    versions = {"transformers": transformers.__version__, "tokenizers": tokenizers.__version__}
    scratch = Path(tempfile.mkdtemp())
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    scenarios_v2.copy_inputs(folder)

    def run(line):
        on_ranks(1, scenarios.run_in, folder, line)

    def curve(run_folder):
        lines = rows.read_jsonl(run_folder / "metrics.jsonl")
        return [line | {key: None for key in line if "second" in key or key in scenarios.TIMINGS} for line in lines]

    labelled = [
        {"prompt": each["prompt"], "images": each["images"], "completion": each[side], "label": side == "chosen"}
        for each in rows.read_jsonl(folder / "pairs.jsonl")[:3]
        for side in ("chosen", "rejected")
    ]
    rows.write_jsonl(folder / "labelled.jsonl", labelled)
    run(scenarios_v2.SAMPLE)
    run(scenarios_v2.BUILD_PAIRS)
    sampled = rows.read_jsonl(folder / "rollouts.jsonl")
    for rollout in (each for example in sampled for each in example["rollouts"]):
        del rollout["logprobs"]
    rows.write_jsonl(folder / "no_logprobs.jsonl", sampled)
    curves = {}
    for name, options in scenarios_v2.RUNS.items():
        run(f"train {options} --save {name} --exit-interval 2 --most-recent-k 1")
        run(f"train {options} --save {scratch / name}" + " --export-adapter adapter" * (name == "lora"))
        curves[name] = curve(scratch / name)
    on_ranks(1, scenarios.run_with_fixed_keys, folder, f"{scenarios_v2.CACHED} --save {scratch / 'cached'}", versions)
    curves["cached"] = curve(scratch / "cached")
    run(scenarios_v2.EVAL)
    run("convert-checkpoint import --hf-path model --megatron-path native --keys megatron")
    (folder / "full-export").rename(folder / "export")

    write_json(folder / "pinned.json", {"versions": versions, "curves": curves})
    write_json(folder / "interface.json", interface())
    for path in (folder / name for name in (*scenarios_v2.INPUTS, "reward.py")):
        (shutil.rmtree if path.is_dir() else os.remove)(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
