"""Turn the rollouts that sample-rollouts wrote into preference pairs, in the format of the MMPR data set."""

from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.cli import sample_rollouts
from megatron_mpo.cli.options import ConfigParser, inference_helps, refuse_several_ranks
from megatron_mpo.config.schema import PairsConfig

_FOR_ROLLOUTS_ONLY = {
    *("num_generations", "rewards", "reward_timeout", "format_pattern", "top_logprobs", "teacher_checkpoint"),
}


def run(arguments: Sequence[str]) -> None:
    options = (sample_rollouts.OPTIONS - _FOR_ROLLOUTS_ONLY) | PairsConfig.model_fields.keys()
    helps = inference_helps("The model that wrote the rollouts, and that the dropout method generates with")
    helps["data_path"] = "The rollouts that sample-rollouts wrote."
    parser = ConfigParser("build-pairs", __doc__, only=options, helps=helps)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help=sample_rollouts.OUTPUT_HELP)
    cfg, parsed = parser.parse_config(arguments)
    refuse_several_ranks("build-pairs")
    from megatron_mpo.jobs.build_pairs import build_pairs

    build_pairs(cfg, parsed.output)
