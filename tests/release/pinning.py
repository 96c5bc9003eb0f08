"""What every release's writer records: its public names, as compact JSON."""

import inspect
import json

import megatron_mpo
from megatron_mpo import recipes
from megatron_mpo.cli import COMMANDS
from megatron_mpo.kernels.head import linear_logprobs
from megatron_mpo.objectives import dspark_loss
from megatron_mpo.objectives.choice import KIND_OF
from tests.release import scenarios
from tests.support.ranks import ROOT


def write_json(path, content):
    path.write_text(json.dumps(content, separators=(",", ":")).replace('},"', '},\n"') + "\n")


def interface():
    defaults = megatron_mpo.Config().model_dump()

    def changes(cfg):
        return {
            f"{section}.{name}": value
            for section, options in cfg.model_dump().items()
            for name, value in options.items()
            if value != defaults[section][name]
        }

    functions = {"train": megatron_mpo.train, "register_mla": megatron_mpo.register_mla}
    functions |= {"kernels.linear_logprobs": linear_logprobs, "objectives.dspark_loss": dspark_loss}
    return {
        "commands": {name: scenarios.flags_of(name) for name in (*COMMANDS, "convert-checkpoint to-mla")},
        "tools": sorted(path.name for path in (ROOT / "tools").glob("*.py")),
        "options": defaults,
        "recipes": {name: changes(each()) for name, each in vars(recipes).items() if name.endswith("_config")},
        "losses": list(KIND_OF),
        "functions": {
            name: [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(each).parameters.values()]
            for name, each in functions.items()
        },
    }
