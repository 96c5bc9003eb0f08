"""Check and tokenize the examples as a run would, and report on them. It needs no weights, and fills the data cache."""

from collections.abc import Sequence

from megatron_mpo.cli.options import ConfigParser, bounded
from megatron_mpo.config.schema import DatasetConfig

_OPTIONS = {
    *DatasetConfig.model_fields,
    "pretrained_checkpoint",
    "hf_model",
    "teacher_checkpoint",
    "seed",
    "loss_types",
    "global_batch_size",
    "on_policy",
    "max_new_tokens",
    "rewards",
    "answer_column",
}


def run(arguments: Sequence[str]) -> None:
    parser = ConfigParser("check-data", __doc__, only=_OPTIONS - {"shuffle"})
    add, count = parser.add_argument, bounded(int, 0)
    add("--max-listed", type=count, default=20, metavar="N", help="Examples to list for each problem. (default: 20)")
    add("--examples", type=count, default=3, metavar="N", help="Examples to print as the model sees them. (default: 3)")
    cfg, parsed = parser.parse_config(arguments)
    from megatron_mpo.jobs.check_data import check_data

    check_data(cfg, decoded=parsed.examples, listed=parsed.max_listed)
