"""Check that a refactoring has changed no result: `python -m tests.release.same_runs COMMIT FOLDER`.

Short jobs run under COMMIT and under the working tree, on this machine, and every file that they write must be the same
bit for bit. The working tree also resumes COMMIT's runs, and must find all that it needs in COMMIT's cache.
FOLDER keeps COMMIT's results for the next call.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import models, online, rows, runs
from tests.support.ranks import ROOT, torchrun_command

DATA = "--pretrained-checkpoint ../model --num-workers 1 --data-cache-path ../cache"
PAIRS = "--data-path ../pairs.jsonl --valid-data-path ../valid.jsonl --eval-interval 2"
SAMPLING = "--num-generations 4 --max-new-tokens 5 --rewards ../reward.py:length"
ONLINE = f"{PAIRS} {SAMPLING}"
RUNS = {
    "mpo": f"--recipe mpo {PAIRS} --eval-at-start --load-best-model-at-end --most-recent-k 1 --save-interval 1",
    "mpo_cached": f"--recipe mpo {PAIRS} --reference cache --precision bf16 --async-save --save-interval 2",
    "mpo_lora": f"--recipe mpo {PAIRS} --lora-rank 2 --lora-dropout 0.1 --max-new-tokens 5 --rewards format",
    "kto": "--recipe kto --data-path ../unpaired.jsonl --valid-fraction 0.3 --reference cache",
    "distill": f"--recipe distill {PAIRS} --teacher-checkpoint ../teacher",
    "draft": f"--recipe dspark {PAIRS} --draft-num-layers 1 --block-size 3 --markov-rank 4",
    "grpo": "--recipe grpo --data-path ../rollouts.jsonl --scale-rewards batch",
    "grpo_online": f"--recipe grpo_online {ONLINE} --steps-per-generation 2 --temperature 0.8 --top-p 0.9",
    "grpo_online_lora": f"--recipe grpo_online {ONLINE} --num-iterations 2 --dynamic-sample --lora-rank 2",
    "mpo_online": f"--recipe mpo_online {ONLINE}",
    "distill_online": f"--recipe distill_online {ONLINE} --teacher-checkpoint ../teacher",
}
JOBS = [
    f"sample-rollouts {DATA} --data-path ../pairs.jsonl {SAMPLING} --teacher-checkpoint ../teacher --output r.jsonl",
    f"build-pairs {DATA} --data-path r.jsonl --output by_reward.jsonl",
    f"build-pairs {DATA} --data-path r.jsonl --method dropout --max-new-tokens 9 --output by_dropout.jsonl",
    "eval --pretrained-checkpoint mpo/unbroken --max-new-tokens 5 --rewards ../reward.py:length --output eval "
    "--data-cache-path ../cache",
]
IN_ONE_PROCESS = (
    "import json, sys; from megatron_mpo.cli import main; [main(x.split()) for x in json.loads(sys.argv[1])]"
)
RANKS = {1: list(RUNS), 2: ["mpo", "grpo_online"]}


def train(name, folder):
    steps = "--train-iters 5 --global-batch-size 3 --lr 1e-3 --no-tensorboard"
    return f"train {DATA} {RUNS[name]} {steps} --save {name}/{folder} --export-hf {name}/{folder}-hf"


def write_inputs(folder):
    online.terse(models.save(folder / "talkative", "qwen3_vl"), folder / "model")
    models.save(folder / "teacher", "qwen3_vl", drift=0.3)
    pairs = rows.pairs(folder, (1, 0, 2, 1, 0, 1, 1))
    rows.write_jsonl(folder / "pairs.jsonl", pairs)
    rows.write_jsonl(folder / "valid.jsonl", rows.pairs(folder, (1, 0, 1, 0), seed=1))
    prompts = [{"prompt": row["prompt"], "images": row["images"]} for row in pairs]
    labelled = [row | {"completion": pairs[n]["chosen"], "label": n % 2 == 0} for n, row in enumerate(prompts)]
    rows.write_jsonl(folder / "unpaired.jsonl", labelled)
    rollouts = [{"text": text, "reward": len(text)} for text in ("red", "a small square", "left of it")]
    rows.write_jsonl(folder / "rollouts.jsonl", [row | {"rollouts": rollouts} for row in prompts])
    (folder / "reward.py").write_text("def length(text, row):\n    return len(text) / 10\n")


def run(code, folder, ranks, commands):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-c", IN_ONE_PROCESS, json.dumps(commands)]
    environment = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = torchrun_command("--no-python", *command) if ranks > 1 else command
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def content(path):
    """torch gives each save a random id, which is in .metadata and so in the manifest's checksums."""
    if path.name == "metrics.jsonl":
        return runs.repeatable_metrics(path.parent)
    if path.name == "manifest.json":
        manifest = json.loads(path.read_text())
        return manifest | {"crc32": None, "files": sorted(manifest["files"])}
    return None if path.name == ".metadata" else hashlib.sha256(path.read_bytes()).hexdigest()


def contents(folder, pattern):
    return {str(path.relative_to(folder)): content(path) for path in folder.glob(pattern) if path.is_file()}


def train_all(code, folder, ranks, *, is_base):
    """Both commits run in one place, since some files hold their own path."""
    names, place, stopped = RANKS[ranks], folder / f"on_{ranks}", folder / f"stopped_on_{ranks}"
    shutil.rmtree(place, ignore_errors=True)
    if is_base:
        run(code, place, ranks, [f"{train(name, 'carried')} --exit-interval 3" for name in names])
        shutil.copytree(place, stopped)
    else:
        shutil.copytree(stopped, place)
    stopping = [f"{train(name, 'resumed')} --exit-interval 3" for name in names]
    to_the_end = [train(name, each) for name in names for each in ("unbroken", "resumed", "carried")]
    run(code, place, ranks, stopping + to_the_end)


def results(code, folder, *, is_base):
    cached = set(folder.glob("cache/*/*"))
    with ThreadPoolExecutor(1 if is_base else 2) as pool:
        list(pool.map(lambda ranks: train_all(code, folder, ranks, is_base=is_base), RANKS))
    assert is_base or set(folder.glob("cache/*/*")) == cached, "the runs have missed the cache"
    run(code, folder / "on_1", 1, JOBS)
    return contents(folder, "on_*/**/*")


def main(commit, folder):
    if not (pinned := folder / f"{commit}.json").exists():
        (code := folder / commit).mkdir(parents=True)
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        for library in ROOT.glob("megatron_mpo/kernels/*.so"):
            shutil.copy(library, code / "megatron_mpo/kernels")
        write_inputs(folder)
        pinned.write_text(json.dumps(results(code, folder, is_base=True)))
    before, after = json.loads(pinned.read_text()), results(ROOT, folder, is_base=False)
    differing = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    print(*differing, f"{len(differing)} of {len(before)} files differ from those of {commit}.", sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
