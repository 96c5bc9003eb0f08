"""The eval command: score stored weights on held-out examples, with no optimizer."""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.compat import Platform
from megatron_mpo.compat.modelopt import require_modelopt
from megatron_mpo.config import Config
from megatron_mpo.data.batch_source import BatchOrder
from megatron_mpo.data.cache.catalog import Catalog, SkippedExample
from megatron_mpo.data.readers.sources import check_locations
from megatron_mpo.data.selecting import check_renames_apply, index_prompts
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.evaluation.folder import MODEL, REFERENCE, EvalFolder, check_output, open_folder
from megatron_mpo.jobs.evaluation.results import EvalResults
from megatron_mpo.jobs.evaluation.run_options import is_from_recipe, own_renames, spare_benchmarks, with_run_options
from megatron_mpo.jobs.evaluation.split import check_is_runs_data, held_out_of_run
from megatron_mpo.jobs.evaluation.summary import (
    check_frozen_models,
    check_has_reference,
    objective_state,
    opening_facts,
    reference_weights,
    result_table,
)
from megatron_mpo.jobs.loss_columns import check_columns
from megatron_mpo.jobs.opening import (
    JobContext,
    check_has_rewards,
    check_same_on_ranks,
    open_stored,
    resolve_job,
    select_for_loss,
)
from megatron_mpo.models.weights import Weights
from megatron_mpo.parallel.rendezvous import adopt_slurm_variables
from megatron_mpo.parallel.world import join_world
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge
from megatron_mpo.rollout.group_sampler import GroupSampler
from megatron_mpo.rollout.local import ServedSampler, StoredSampler
from megatron_mpo.rollout.replicas import Replicas, connect_replicas
from megatron_mpo.rollout.sampler import Sampler, Sampling
from megatron_mpo.training.guards import check_lost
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
    with open_evaluation(cfg, has_recipe=has_recipe) as (context, record, origin), contextlib.closing(context.prompts):
        held_out, world = context.held_out, context.world
        check_has_rewards(context.config.cfg, context.prompts)
        context.prompts.check_on_ranks(np.unique(context.data.valid.indices), world)
        with open_folder(output, context, held_out) as folder:
            context.console.facts(opening_facts(context, held_out, folder, record, origin))
            with context.with_megatron():
                _run_passes(context, folder, objective_state(context, record))
            check_lost(folder.lost, len(held_out.indices), context.config.cfg.train, which="the held-out")

            def finish() -> dict[str, Any]:
                results = EvalResults(context, held_out, folder.scores, folder.responses)
                folder.finish(results.lines(), summary := results.summary())
                return summary

            summary = world.on_main(f"Writing to {output}", finish)
        for line in result_table(summary, output):
            context.console.say(line)
    return summary


@contextlib.contextmanager
def open_evaluation(
    cfg: Config, *, has_recipe: bool | None = None
) -> Iterator[tuple[JobContext, RunRecord | None, str]]:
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
    judge(OptionContext("eval at once", cfg))
    platform = Platform.detect()
    config, sources = resolve_job(cfg, platform, is_training=False, check=check_has_reference)
    if spare_benchmarks(cfg.dataset, given, record, sources):
        config, sources = resolve_job(cfg, platform, is_training=False, check=check_has_reference)
    if config.cfg.model.quantize:
        require_modelopt()
    preprocessor = config.model.preprocessor(config.cfg.dataset)
    with join_world(platform, config.cfg.train.ranks_timeout) as world:
        weights, data = open_stored(config, world), select_for_loss(config.cfg, sources, preprocessor, world)
        with world.sync_errors("Checking the data"):
            data.check(config.cfg.dataset)
        check_same_on_ranks(data, world)
        context = JobContext(config, weights, world, preprocessor, data)
        context.verify_weights()
        context, others = _with_other_data(context, checked_against) if checked_against else (context, None)
        with world.sync_errors("Reading the run's record"):
            check_renames_apply(own_renames(cfg, record), data.catalog, *filter(None, [others]))
            check_frozen_models(context, record)
            if record and has_runs_paths:
                check_is_runs_data(data, record)
            data, origin = held_out_of_run(data, record, others)
        check_columns(config, data, world)
        yield dataclasses.replace(context, data=data), record, origin


def _with_other_data(context: JobContext, data_path: list[str]) -> tuple[JobContext, Catalog]:
    """The context with `data_path` among its options, and the prompts of that data."""
    cfg = context.config.cfg.editable_copy()
    cfg.dataset.data_path = data_path
    with context.console.counting("Reading --data-path") as advance:
        others = index_prompts(cfg.dataset, context.preprocessor, context.world, advance)
    return dataclasses.replace(context, config=dataclasses.replace(context.config, cfg=cfg.freeze())), others


def _run_passes(context: JobContext, folder: EvalFolder, state: Mapping[str, float]) -> None:
    """Do what the folder lacks. Each pass frees its models before the next. `state` is the objective's, if any."""
    weights, cfg = context.weights, context.config.cfg
    left = [batch for batch in context.held_out.batches if not folder.scores.keys() >= set(batch)]
    if left and not cfg.online.on_policy:
        _score(context, left, folder, state)
    if cfg.generates:
        _generate(context, folder, MODEL, weights.pretrained, weights.scored_adapter)
        if reference := reference_weights(weights):
            _generate(context, folder, REFERENCE, reference, None)


def _score(context: JobContext, batches: list[list[int]], folder: EvalFolder, state: Mapping[str, float]) -> None:
    # --quantize calibrates its ranges on the first batch of this order.
    order = BatchOrder(context.data.valid, batch_size=context.config.cfg.train.global_batch_size, seed=None)
    engine, lost = context.build_engine(order, range(0)), list[SkippedExample]()
    if state:
        engine.objective.load_state_dict(state)
    context.world.watchdog.note("the scoring")
    with (
        context.console.counting("Scoring", total=sum(map(len, batches))) as advance,
        contextlib.closing(context.held_out.score(engine, batches, lost.append)) as scored,
    ):
        for batch, scores in zip(batches, scored, strict=True):
            folder.add_scores(scores)
            advance(len(batch))
    folder.skip(lost)


def _generate(context: JobContext, folder: EvalFolder, who: str, weights: Weights, adapter: WeightStore | None) -> None:
    cfg, held_out, world = context.config.cfg, context.held_out, context.world
    if not (prompts := [index for index in held_out.prompts if index not in folder.responses[who]]):
        return
    gc.collect()  # an earlier pass's models refer to themselves through their hooks
    options, lost, sampler = cfg.generation, list[SkippedExample](), _sampler(context, who, weights, adapter)
    groups = GroupSampler(context.prompts, sampler, world, Sampling.of(options), options.num_generations)
    size = max(1, options.concurrency // options.num_generations) * world.size
    size *= 8 * len(options.server) if isinstance(sampler, ServedSampler) else 1  # a server idles as a part ends
    world.watchdog.note(f"the generation with the {who}")
    with context.console.counting(f"Generating with the {who}", total=len(prompts), unit="prompts") as advance:
        for part in (prompts[start : start + size] for start in range(0, len(prompts), size)):
            folder.add_responses(who, held_out.generate(groups, part, lost.append, seed=cfg.train.seed))
            advance(len(part))
    folder.skip(lost)


def _sampler(context: JobContext, who: str, weights: Weights, adapter: WeightStore | None) -> Sampler:
    cfg = context.config.cfg
    if who != MODEL or not cfg.generation.server:
        return StoredSampler(context.model_copy, weights, context.weights.adapter, adapter)
    with context.world.sync_errors("Connecting to --server"):
        served = connect_replicas(cfg, context.preprocessor, say=context.console.say)
    context.console.say(f"The server answers with {served[0].model.origin}.")
    return ServedSampler(context.model_copy, Replicas(served, first=context.world.rank))
