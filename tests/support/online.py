"""Prompts and rewards for tiny online runs."""

import json
import shutil
import zlib

from megatron_mpo import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.rewards.inputs import Group, Response
from megatron_mpo.rollout.rewards.weighted import Rewards
from tests.support import rows

LENGTH = f"{__name__}:length"
SAMPLING = {"num_generations": 4, "max_new_tokens": 5, "rewards": [LENGTH]}


def length(text, row):
    return len(text) / 10


def varies_if_asked(text, row):
    return zlib.crc32(text.encode()) / 2**32 * row["asked"]


def inverse(text, row):
    return len(text) / row["asked"]


def prompts(folder, images=(1, 0, 2, 1), **columns):
    some = [{"prompt": row["prompt"], "images": row["images"]} for row in rows.pairs(folder, images)]
    some = [row | {name: values[number] for name, values in columns.items()} for number, row in enumerate(some)]
    return rows.write_jsonl(folder / "prompts.jsonl", some)


def terse(source, folder):
    """A copy of a model whose responses are short, because a quarter of its vocabulary are stop tokens."""
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(80))}))
    return folder


def samples(run, step=1):
    return rows.read_jsonl(run / f"samples/step_{step:07d}.jsonl")


def rewards_of(*specs, timeout=300.0, **options):
    cfg = Config()
    override(cfg, {"rewards": list(specs), **options})
    return Rewards(cfg, timeout=timeout)


def rewarded(rewards, text, row=None, where="", **how):
    """A trajectory with this text, and with its rewards."""
    (trajectory,) = rewards.complete(Group([Trajectory(text=text)], [Response(text, row or {}, **how)], where))
    return trajectory
