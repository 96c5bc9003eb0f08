"""The eval command: score stored weights on held-out examples, with no optimizer."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_mpo.compat import Platform
from megatron_mpo.compat.modelopt import require_modelopt
from megatron_mpo.config import Config
from megatron_mpo.data.batch_source import FileBatchSource
from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.readers.sources import check_locations
from megatron_mpo.data.selecting import check_renames_apply, index_prompts
from megatron_mpo.errors import UserError
from megatron_mpo.generation.prompts import announce_skipped, check_prompts
from megatron_mpo.jobs.evaluation.folder import check_output, open_folder
from megatron_mpo.jobs.evaluation.models import check_frozen_models, objective_state
from megatron_mpo.jobs.evaluation.run_options import is_from_recipe, own_renames, with_run_options
from megatron_mpo.jobs.evaluation.split import check_is_runs_data, held_out_of_run
from megatron_mpo.jobs.evaluation.summary import opening_facts, result_table
from megatron_mpo.slurm import adopt_slurm_variables
from megatron_mpo.training.context import TrainContext, open_context
from megatron_mpo.training.guards import check_lost
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.megatron_setup import with_megatron
from megatron_mpo.training.run_record import RunRecord


def evaluate(cfg: Config, output: str | os.PathLike[str], *, has_recipe: bool | None = None) -> dict[str, Any]:
    """Evaluate into the folder `output`, on torchrun's or srun's ranks, or else alone. `cfg` is left as it was.

    The options that `cfg` leaves at a default are those of the model's run. A recipe's loss holds if the user chose
    the recipe, which `has_recipe` says where `cfg` cannot.

    Returns the content of metrics.json, on every rank.

    Raises:
        UserError: an option, a file or the folder needs the user's attention.
    """
    output = Path(output).expanduser()
    check_output(output)
    adopt_slurm_variables()
    with open_evaluation(cfg, has_recipe=has_recipe) as (context, record, origin):
        held_out, world = HeldOutSet(context), context.world
        with world.sync_errors("Checking the prompts"):
            data, share = (
                dataclasses.replace(context.data, train=context.data.valid),
                slice(world.rank, None, world.size),
            )
            own = check_prompts(data, context.config.cfg, context.preprocessor, share=share)
        announce_skipped(world.all_gather(own), context.config.cfg.dataset, context.console.say)
        with open_folder(output, context, held_out) as folder:
            context.console.facts(opening_facts(context, held_out, folder, record, origin))
            with with_megatron(context):
                from megatron_mpo.jobs.evaluation.passes import run_passes
                from megatron_mpo.jobs.evaluation.results import EvalResults

                run_passes(context, held_out, folder, objective_state(context, record))
            check_lost(folder.lost, len(held_out.indices), context.config.cfg.train, which="the held-out")
            summary: dict[str, Any] = {}
            with world.sync_errors(f"Writing to {output}"):
                if world.is_main:
                    results = EvalResults(context, held_out, folder.scores, folder.responses)
                    folder.finish(results.lines(), summary := results.summary())
        summary = world.broadcast(summary)
        for line in result_table(summary, output):
            context.console.say(line)
    return summary


@contextlib.contextmanager
def open_evaluation(
    cfg: Config, *, has_recipe: bool | None = None
) -> Iterator[tuple[TrainContext, RunRecord | None, str]]:
    """The context with the run's options and held-out examples, the run's record, and where the examples come from."""
    if (adapter := cfg.peft.lora_adapter) and not Path(adapter).is_dir():
        raise UserError(f"--lora-adapter {adapter} is not a folder.")
    record = RunRecord.find(adapter or cfg.checkpoint.pretrained_checkpoint)
    given = cfg.dataset
    cfg = with_run_options(cfg, record, has_recipe=is_from_recipe(cfg) if has_recipe is None else has_recipe)
    has_runs_paths = not (given.valid_data_path or (given.data_path and cfg.dataset.valid_fraction))
    # Unless the examples are a fraction of it, --data-path is only checked against, and need not suit this loss.
    checked_against = [] if cfg.dataset.valid_fraction else cfg.dataset.data_path
    if checked_against:
        check_locations(cfg.dataset)
        cfg.dataset.data_path = []
    with open_context(cfg, Platform.detect(), is_training=False) as context:
        context, others = _with_other_data(context, checked_against) if checked_against else (context, None)
        with context.world.sync_errors("Reading the run's record"):
            check_renames_apply(own_renames(cfg, record), context.data.catalog, *filter(None, [others]))
            check_frozen_models(context, record)
            if record and has_runs_paths:
                check_is_runs_data(context.data, record)
            data, origin = held_out_of_run(context.data, record, others)
        context = dataclasses.replace(context, data=data)
        if context.config.cfg.model.quantize:  # its input ranges are calibrated on the first batch of this source
            require_modelopt()
            size = context.config.cfg.train.global_batch_size
            source = FileBatchSource(data.valid, batch_size=size, seed=None, pairs_per_prompt=1)
            context = dataclasses.replace(context, batch_source=source)
        yield context, record, origin


def _with_other_data(context: TrainContext, data_path: list[str]) -> tuple[TrainContext, Catalog]:
    """The context with `data_path` among its options, and the prompts of that data."""
    cfg = context.config.cfg.editable_copy()
    cfg.dataset.data_path = data_path
    with context.console.counting("Reading --data-path") as advance:
        others = index_prompts(cfg.dataset, context.preprocessor, context.world, advance)
    return dataclasses.replace(context, config=dataclasses.replace(context.config, cfg=cfg.freeze())), others
