"""Check rows as a run would, and report on them. It needs no weights, and leaves its work in the run's cache."""

from collections.abc import Sequence

from megatron_mpo.cli.options import ConfigParser
from megatron_mpo.config.checks import check_config, drop_unused
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.errors import UserError

_OPTIONS = {*DatasetConfig.model_fields, "pretrained_checkpoint", "seed", "loss_types"} - {"on_bad_row", "shuffle"}


def run(arguments: Sequence[str]) -> None:
    parser = ConfigParser("check-data", __doc__, only=_OPTIONS)
    parser.add_argument("--max-listed", type=int, default=20, metavar="N", help="Bad rows to list for each cause.")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="Rows to show decoded.")
    cfg, parsed = parser.parse_config(arguments)
    check_config(cfg)
    if min(parsed.max_listed, parsed.examples) < 0:
        raise UserError("--max-listed and --examples cannot be below 0.")

    import torch

    from megatron_mpo.checkpoint.locate import model_files
    from megatron_mpo.data import report
    from megatron_mpo.data.dataset import Sources, select_rows
    from megatron_mpo.data.encoder import Encoder
    from megatron_mpo.models.families import read_architecture
    from megatron_mpo.objectives.preference import responses_needed
    from megatron_mpo.parallel.world import join_world
    from megatron_mpo.training.console import Terminal
    from megatron_mpo.training.plan import unused_media_options

    responses, sources = responses_needed(cfg.objective), Sources.find(cfg.dataset)
    folder = model_files(str(cfg.checkpoint.pretrained_checkpoint))
    drop_unused(cfg, dict(unused_media_options(read_architecture(folder))))
    encoder = Encoder(folder, cfg.dataset)
    with join_world(torch.device("cpu")) as world:
        terminal = Terminal(shown=world.is_main)
        with terminal.counting("Checking the data") as advance:
            selection = select_rows(
                sources, encoder, cfg.dataset, world, responses=responses, seed=cfg.train.seed, advance=advance
            )
    sections = {
        "Sources": report.sources(selection),
        "Lengths in tokens": report.lengths(selection, cfg.dataset),
        "Examples, with supervised tokens in [[ ]]": report.examples(selection, encoder, count=parsed.examples),
        "Bad rows": report.bad_rows(selection, each=parsed.max_listed),
    }
    for title, lines in sections.items():
        if text := "".join(f"  {line}\n" for line in lines):
            terminal.say(f"{title}\n{text}")
    if count := len(selection.bad):
        raise UserError(f"{count:,} bad row{'s' * (count > 1)}. Fix the data, or train with --on-bad-row skip.")
    selection.check(cfg.dataset)
