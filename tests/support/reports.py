"""Folders for `report --html`, with markup in every text that a user controls."""

import json
import math
import random

import yaml
from PIL import Image

from megatron_mpo.cli import main
from tests.support import rows
from tests.support.ranks import on_ranks

MARKUP = "<img src=x onerror=alert(1)>\"' onfocus='alert(2) &amp; {{ 7*7 }} <!--"  # it can be a folder's name
CLOSING = "</script></style></title></div><script>alert(3)</script>"
SOURCE = f"data/{MARKUP}/loss"
COLOURS = [(40 * n, 250 - 20 * n, 30 * (n % 2)) for n in range(6)]
SPIKE, DIP = 0.61803, 0.3001  # where they are, as shares of the run
_OTHER_KEYS = """loss/sigmoid loss/bco_pair loss/sft logps/chosen logps/rejected logps/accuracies rewards/chosen
rewards/rejected rewards/margins rewards/accuracies lr step_seconds tokens tokens_per_second data_wait_seconds tflops
peak_memory_gb"""


def write_run(folder, *, steps, lr, every_key=False):
    """A run with one spike in grad_norm, one dip in the loss, and one loss that is not finite."""
    folder.mkdir(parents=True)
    rng, lines = random.Random(lr), []
    for step in range(1, steps + 1):
        line = {"step": step, "loss": 0.5 + math.exp(-5 * step / steps) + rng.random() / 10, CLOSING: 1}
        line |= {key: step / steps + rng.gauss(0, 0.1) for key in _OTHER_KEYS.split() * every_key}
        lines.append(line | {"grad_norm": 777 if step == round(SPIKE * steps) else 1 + rng.random()})
        lines[-1] |= {round(DIP * steps): {"loss": 0.0123}, 7: {"loss": None}}.get(step, {})
        if step % (steps // 4) == 0:
            own = {"loss": steps / step, "loss/sft": 0.25}
            by_source = {f"eval/sources/{SOURCE}/{key}": value / 8 for key, value in own.items()}
            lines.append({"eval/step": step, **{f"eval/{key}": value for key, value in own.items()}, **by_source})
    rows.write_jsonl(folder / "metrics.jsonl", lines)
    options = {"format_version": 1, "optimizer": {"lr": lr, "clip_grad": 1.0}, "dataset": {"system_prompt": CLOSING}}
    (folder / "run_config.yaml").write_text(yaml.safe_dump(options))
    problems = [{"file": MARKUP, "line": n, "cause": MARKUP, "detail": CLOSING} for n in range(25)]
    rows.write_jsonl(folder / "skipped_rows.jsonl", problems)
    return folder


def evaluate_pairs(folder, checkpoint):
    """Evaluate pairs into folder/eval. The even ones reverse the odd ones, so any model gets one of each two wrong."""
    (data := folder / MARKUP).mkdir(parents=True)
    pairs = []
    for number, colour in enumerate(COLOURS):
        Image.new("RGB", (64, 64), colour).save(data / f"{number}.png")
        prompt = {"question": f"<image>\nwhich {number} {CLOSING}", "image": f"{number}.png"}
        answers = [f"red {number} {CLOSING}", f"blue {number} {MARKUP}\n\u05d0 <|im_end|>"]
        pairs += [prompt | dict(zip(("chosen", "rejected"), each, strict=True)) for each in (answers, answers[::-1])]
    options = {
        "--recipe": "dpo",
        "--loss-types": "simpo",
        "--pretrained-checkpoint": checkpoint,
        "--valid-data-path": rows.write_jsonl(data / "pairs.jsonl", pairs),
        "--num-workers": 1,
        "--output": folder / "eval",
    }
    on_ranks(1, main, ["eval", *(str(word) for option in options.items() for word in option)])
    return pairs


def repeat_examples(folder, count):
    """Make an evaluation as long as `count`, with examples that the model gets less wrong."""
    lines = rows.read_jsonl(folder / "examples.jsonl")
    more = [lines[0] | {"line": 1000 + n, "rewards/margins": n / count} for n in range(count - len(lines))]
    rows.write_jsonl(folder / "examples.jsonl", lines + more)
    summary = json.loads((folder / "metrics.json").read_text())
    (folder / "metrics.json").write_text(json.dumps(summary | {"examples": count}))
