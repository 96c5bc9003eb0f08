"""The eval command: score stored weights on held-out examples, with no optimizer."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.generation.prompts import check_prompts
from megatron_mpo.jobs.evaluation.folder import check_output, open_folder
from megatron_mpo.jobs.evaluation.summary import opening_facts, result_table
from megatron_mpo.slurm import adopt_slurm_variables
from megatron_mpo.training.context import open_context
from megatron_mpo.training.guards import check_lost
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.megatron_setup import with_megatron


def evaluate(cfg: Config, output: str | os.PathLike[str]) -> dict[str, Any]:
    """Evaluate into the folder `output`, on torchrun's or srun's ranks, or else alone. `cfg` is left as it was.

    Returns the content of metrics.json, on every rank.

    Raises:
        UserError: an option, a file or the folder needs the user's attention.
    """
    output = Path(output).expanduser()
    check_output(output)
    adopt_slurm_variables()
    with open_context(cfg, Platform.detect(), is_training=False) as context:
        held_out, world = HeldOutSet(context), context.world
        with world.sync_errors("Checking the prompts"):
            data, share = (
                dataclasses.replace(context.data, train=context.data.valid),
                slice(world.rank, None, world.size),
            )
            check_prompts(data, context.config.cfg, context.preprocessor, share=share)
        with open_folder(output, context, held_out) as folder:
            context.console.facts(opening_facts(context, held_out, folder))
            with with_megatron(context):
                from megatron_mpo.jobs.evaluation.passes import run_passes
                from megatron_mpo.jobs.evaluation.results import Results

                run_passes(context, held_out, folder)
            check_lost(folder.lost, len(held_out.indices), context.config.cfg.train, which="the held-out")
            summary: dict[str, Any] = {}
            with world.sync_errors(f"Writing to {output}"):
                if world.is_main:
                    results = Results(context, held_out, folder.scores, folder.responses)
                    folder.finish(results.lines(), summary := results.summary())
        summary = world.broadcast(summary)
        for line in result_table(summary, output):
            context.console.say(line)
    return summary
