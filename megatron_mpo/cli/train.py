"""Train with MPO (Mixed Preference Optimization: DPO + BCO + SFT), DPO, another preference loss, SFT, GRPO or
distillation, or train a draft model for speculative decoding.

Launch it with torchrun to use several ranks.
"""

import argparse
import os
import sys
from collections.abc import Sequence

import megatron_mpo
from megatron_mpo.cli.options import TRAINING_OPTIONS, ConfigParser
from megatron_mpo.cli.plan import add_estimate_options, estimate_options
from megatron_mpo.cli.porting.defaults import differing_defaults
from megatron_mpo.cli.porting.table import VARIABLES
from megatron_mpo.config import Config
from megatron_mpo.config.checks import contradictions
from megatron_mpo.config.complaints import ConfigErrors
from megatron_mpo.config.ignored import OptionContext, reject_or_reset_ignored
from megatron_mpo.recipes.released import GPU_COUNTS
from megatron_mpo.slurm import adopt_slurm_variables


def run(arguments: Sequence[str]) -> None:
    parser = ConfigParser("train", __doc__, only=TRAINING_OPTIONS)
    parser.add_argument(
        "--dry-run", action="store_true", help="Print the resolved config and an estimate of GPU memory, and exit."
    )
    add_estimate_options(parser)
    cfg, parsed, complaints = parser.read_config(arguments)
    is_main = os.environ.get("RANK", "0") == "0"
    for name, advice in VARIABLES.items():
        if is_main and name in os.environ:
            print(f"warning: the variable {name} is not read. Write {advice}.", file=sys.stderr)
    if is_main and (text := differing_defaults(arguments, cfg)):
        print(f"warning: {text}", file=sys.stderr)
    _complain_of_the_rest(cfg, parsed, complaints)
    complaints.raise_if_any()
    if not parsed.dry_run:
        megatron_mpo.train(cfg)
    elif (text := _dry_run(cfg, parsed)) and is_main:
        print(text)


def _complain_of_the_rest(cfg: Config, parsed: argparse.Namespace, complaints: ConfigErrors) -> None:
    """Make the run's own first checks, each without what the one before refused, so that one message has it all."""
    from megatron_mpo.data.readers.sources import check_locations  # too slow for --help

    with complaints.collecting():
        reject_or_reset_ignored(OptionContext("launch", arguments=vars(parsed)))
    for option, message in list(contradictions(cfg)):
        complaints.add(message)
        cfg.reset(option)
    if not cfg.checkpoint.pretrained_checkpoint:
        return
    options_are_wrong = bool(complaints)
    with complaints.collecting():
        check_locations(cfg.dataset)
    if not options_are_wrong:
        return  # a mistyped path alone need not wait for torch, and otherwise the run resolves its options next
    from megatron_mpo.compat import Platform
    from megatron_mpo.parallel.layout import world_size
    from megatron_mpo.resolve.resolved import resolve

    with complaints.collecting():
        if parsed.dry_run:
            _dry_run(cfg, parsed)
        else:
            adopt_slurm_variables()
            resolve(cfg, Platform.detect(), world_size=world_size())


def _dry_run(cfg: Config, parsed: argparse.Namespace) -> str:
    from megatron_mpo.jobs.plan.report import dry_run
    from megatron_mpo.training.metric_names import check_best_metric

    check_best_metric(cfg)
    return dry_run(
        cfg, gpus=parsed.world_size, recipe_gpus=GPU_COUNTS.get(parsed.recipe, 1), **estimate_options(parsed)
    )
