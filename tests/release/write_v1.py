"""Wrote `v1/`. It runs only in a checkout of 835be89, and nothing in `v1/` is ever written again by later code.

Copy this folder's modules into that checkout, and run `python -m tests.release.write_v1 FOLDER` there.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokenizers
import transformers

from megatron_mpo.models.families import read_architecture
from megatron_mpo.records import Wanted
from tests.release import scenarios
from tests.release.pinning import interface, write_json
from tests.support import models, rows
from tests.support.ranks import ROOT, on_ranks
from tests.support.reading import Reading

FAMILIES = ("qwen3_vl_moe", "qwen3_vl-mla", "qwen3_moe", "qwen2", "llama-tied", "deepseek_v3", "deepseek_v3-plain")


def write_inputs(folder):
    for name in FAMILIES:
        models.config_of(name).save_pretrained(folder / "configs" / name)
    models.TEXT |= {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 8}
    models.VISION |= {"depth": 2, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2}
    models.VISION |= {"deepstack_visual_indexes": [0]}
    models.save(folder / "model", "qwen3_vl-tied")
    write_json(folder / "model/generation_config.json", {"eos_token_id": list(range(80))})  # so that answers end
    os.chdir(folder)
    Path("images").mkdir()
    pairs = rows.pairs(Path("images"), (1, 0, 2, 1, 0, 1))
    pairs[4]["videos"] = [[str(rows.noise_image(Path(f"images/frame{n}.png"), (32, 32), n)) for n in range(4)]]
    chats = [
        {"messages": [*each["prompt"], *each["chosen"], rows.user("and"), *each["rejected"]], "images": each["images"]}
        for each in pairs
    ]
    rows.write_jsonl(Path("pairs.jsonl"), pairs)
    rows.write_jsonl(Path("chats.jsonl"), chats)
    os.chdir(ROOT)


def write_long_group(folder, scratch):
    for options in (f"--save {scratch}", "--save long_group --exit-interval 1"):
        on_ranks(1, scenarios.run_in, folder, f"{scenarios.LONG_GROUP} {options}")
    lines = rows.read_jsonl(scratch / "metrics.jsonl")
    write_json(folder / "long_group.json", [line | dict.fromkeys(scenarios.TIMINGS) for line in lines])


def write_reread(folder, scratch, versions):
    ask, say = rows.user, rows.assistant
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    examples = [
        *rows.read_jsonl(folder / "pairs.jsonl")[:3],
        {"prompt": [ask("where")], "chosen": [call, {"role": "tool", "content": "left"}, say("in the left")]},
        {"prompt": [ask("a")], "chosen": [say("d") | {"reasoning_content": "be round"}]},
    ]
    examples = [{"rejected": [say(f"shape {number}")]} | each for number, each in enumerate(examples)]
    examples.append(
        {"input": {"messages": [ask("e")]}, "preferred_output": [say("f")], "non_preferred_output": [say("g")]}
    )
    rows.write_jsonl(folder / "reread.jsonl", examples)
    for options in (f"--save {scratch}", "--save reread --exit-interval 1"):
        line = f"{scenarios.REREAD} --data-cache-path cache {options}"
        on_ranks(1, scenarios.run_with_fixed_keys, folder, line, versions)
    lines = rows.read_jsonl(scratch / "metrics.jsonl")
    write_json(folder / "reread.json", [line | dict.fromkeys(scenarios.TIMINGS) for line in lines])


def main(folder):
    write_inputs(folder)
    versions = {"transformers": transformers.__version__, "tokenizers": tokenizers.__version__}
    scratch = Path(tempfile.mkdtemp())
    os.environ["XDG_CACHE_HOME"] = str(scratch)

    def run(line, ranks=1):
        on_ranks(ranks, scenarios.run_in, folder, line)

    run(scenarios.SAMPLE)
    run(scenarios.BUILD_PAIRS)
    for name in scenarios.STOPPED:
        run(f"train {scenarios.RUNS[name]} --save {name} --exit-interval 2 --tensor-model-parallel-size 2", 2)
    curves = {}
    for name, options in scenarios.RUNS.items():
        run(f"train {options} --save {scratch / name} --export-hf {scratch / name / 'export'}")
        lines = rows.read_jsonl(scratch / name / "metrics.jsonl")
        curves[name] = [line | dict.fromkeys(line.keys() & scenarios.TIMINGS) for line in lines]
    write_long_group(folder, scratch / "long_group")
    cached = f"train {scenarios.RUNS['cached']} --data-cache-path cache"
    on_ranks(1, scenarios.run_with_fixed_keys, folder, cached, versions)
    write_reread(folder, scratch / "reread", versions)
    run("convert-checkpoint import --hf-path model --megatron-path imported")
    run("convert-checkpoint export --megatron-path lora --hf-path adapter")
    run(f"{scenarios.EVAL_DRAFT} --output eval-draft.json")
    shutil.copyfile(scratch / "full/export/megatron_mpo.json", folder / "megatron_mpo.json")

    def tokens(name, wanted):
        found = Reading(folder / "model", folder / name, wanted=wanted).sequences()
        return [{key: each[key].tolist() for key in ("input_ids", "labels", "positions")} for each in found]

    pinned = {
        "versions": versions,
        "curves": curves,
        "tokens": {"pairs": tokens("pairs.jsonl", Wanted.PAIRS), "chats": tokens("chats.jsonl", Wanted.CHOSEN)},
        "architectures": {name: repr(read_architecture(folder / "configs" / name)) for name in FAMILIES},
    }
    write_json(folder / "pinned.json", pinned)
    write_json(folder / "interface.json", interface())


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
