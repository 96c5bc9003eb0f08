"""Configs for tiny runs, and what to read from them."""

import re

import torch

from benchmarks.stepping import open_stepper
from megatron_mpo import recipes
from megatron_mpo.checkpoint.locate import open_weights
from megatron_mpo.cli.command import TRAINING_OPTIONS, ConfigCommand
from megatron_mpo.compat import CPU
from megatron_mpo.config.overrides import override
from megatron_mpo.jobs.train import open_run
from tests.support.rows import read_jsonl

_MEASURED = re.compile("second|tflops|mfu|peak_memory")
SHORT_NAMES = {
    "tp": "tensor_model_parallel_size",
    "sp": "sequence_parallel",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "recompute": "recompute_granularity",
}


def config(checkpoint, data, recipe="mpo", **options):
    cfg = getattr(recipes, f"{recipe}_config")()
    defaults = {"pretrained_checkpoint": checkpoint, "data_path": data, "precision": "fp32", "num_workers": 1}
    if options.get("valid_data_path", ()) == data:
        defaults["valid_shares"] = "prompts"
    override(cfg, defaults | {SHORT_NAMES.get(name, name): value for name, value in options.items()})
    return cfg


class _Options(ConfigCommand):
    name, options = "train", TRAINING_OPTIONS

    def check(self, *_):
        """No file need exist."""


def parsed(line):
    """The config that `train` reads from a command line, before any check."""
    return _Options.parse(line.split())[1]


def repeatable_metrics(run):
    """Every line of a run's metrics, without what measures the machine."""
    lines = read_jsonl(run / "metrics.jsonl")
    return [{name: value for name, value in line.items() if not _MEASURED.search(name)} for line in lines]


def steps_of(run):
    return [line for line in read_jsonl(run / "metrics.jsonl") if "step" in line]


def evaluations_of(run):
    return [line for line in read_jsonl(run / "metrics.jsonl") if "eval/step" in line]


def gradient_config(checkpoint, data, rows, **options):
    """One step on all the rows, after which Adam's first moment is the gradient."""
    fixed = {"global_batch_size": rows, "train_iters": 1, "shuffle": False, "adam_beta1": 0.0, "clip_grad": 0.0}
    return config(checkpoint, data, **fixed | options)


def open_and_close(cfg):
    """Everything that a run does before it builds its models, in this process."""
    with open_run(cfg, CPU) as context:
        return context


def one_step(cfg, policy, *, steps_before=0):
    """On a rank: a step, with the weights that train taken from `policy`, if given.

    Returns the metrics, and this rank's part of the gradient.
    """

    with open_stepper(cfg) as trainer:
        batches = trainer.batches()
        for _ in range(steps_before):
            trainer.train_step(next(batches))
        if policy:
            trained = [shard for shard in trainer.policy.shards.values() if shard.parameter.requires_grad]
            open_weights(str(policy)).fill(chunk for shard in trained for chunk in shard.chunks())
        (batch,) = batches
        values = trainer.train_step(batch) | {"tokens": batch.tokens}
        prefix = "state/exp_avg/"
        chunks = [c for c in trainer.engine.weights.optimizer_chunks(copies=True) if c.name.startswith(prefix)]
        return values, [(c.name.removeprefix(prefix), c.box, c.data.cpu().clone()) for c in chunks]


def assemble(results, like):
    """The whole gradient from every rank's part. Copies held by several ranks must agree, and none may be missing."""
    whole = {name: torch.full(tensor.shape, torch.nan) for name, tensor in like.items()}
    for name, box, data in (chunk for _, chunks in results for chunk in chunks):
        earlier = whole[name][box]
        torch.testing.assert_close(earlier.where(~earlier.isnan(), data), data, msg=f"the copies of {name} differ")
        whole[name][box] = data
    assert not [name for name, tensor in whole.items() if tensor.isnan().any()]
    return whole


def relative_errors(actual, expected):
    def size(name):
        # Without RoPE, a key's bias shifts all of a query's scores alike. Its gradient is 0, and what is computed is
        # the rounding error of sums like those for the query's bias.
        if name.endswith("k_proj.bias") and ("vision_model" in name or "vision_tower" in name):
            name = name.replace("k_proj", "q_proj")
        return expected[name].norm().clamp(min=1e-12).cpu()

    return {name: float((actual[name] - wanted.cpu()).norm() / size(name)) for name, wanted in expected.items()}
