"""The passes of `eval` over the examples that its folder lacks. Each frees its models before the next begins."""

import contextlib
import gc
from collections.abc import Mapping

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.generation.generator import Sampling
from megatron_mpo.jobs.evaluation.folder import MODEL, REFERENCE, EvalFolder
from megatron_mpo.jobs.evaluation.models import reference_weights
from megatron_mpo.models.weights import Weights
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.evaluation import score
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.online.held_out import generate_held_out
from megatron_mpo.training.online.local_sampler import StoredSampler
from megatron_mpo.training.tasks import TASKS


def run_passes(context: TrainContext, held_out: HeldOutSet, folder: EvalFolder, state: Mapping[str, float]) -> None:
    """`state` is the objective's, or empty."""
    weights = context.weights
    if not context.config.cfg.online.on_policy:
        left = [batch for batch in held_out.batches if not folder.scores.keys() >= set(batch)]
        _score(context, left, folder, state)
    if context.config.generates:
        _generate(context, held_out, folder, MODEL, weights.pretrained, weights.scored_adapter)
        if reference := reference_weights(weights):
            _generate(context, held_out, folder, REFERENCE, reference, None)


def _score(context: TrainContext, batches: list[list[int]], folder: EvalFolder, state: Mapping[str, float]) -> None:
    if not batches:
        return
    task, lost = TASKS[type(context.config.objective)](context), list[SkippedExample]()
    if state:
        task.objective.load_state_dict(state)
    context.world.watchdog.note("the scoring")
    with (
        context.console.counting("Scoring", total=sum(map(len, batches))) as advance,
        contextlib.closing(score(task, task.policy.stages, batches, lost.append)) as scored,
    ):
        for batch, scores in zip(batches, scored, strict=True):
            folder.add_scores(scores)
            advance(len(batch))
    folder.skip(lost)


def _generate(
    context: TrainContext,
    held_out: HeldOutSet,
    folder: EvalFolder,
    who: str,
    weights: Weights,
    adapter: WeightStore | None,
) -> None:
    if not (prompts := [index for index in held_out.prompts if index not in folder.responses[who]]):
        return
    gc.collect()  # an earlier pass's models refer to themselves through their hooks
    options, lost = context.config.cfg.generation, list[SkippedExample]()
    sampler, size = StoredSampler(context, weights, adapter), options.concurrency * context.world.size
    context.world.watchdog.note(f"the generation with the {who}")
    with context.console.counting(f"Generating with the {who}", total=len(prompts), unit="prompts") as advance:
        for part in (prompts[start : start + size] for start in range(0, len(prompts), size)):
            folder.add_responses(who, generate_held_out(context, sampler, Sampling.of(options), part, lost.append))
            advance(len(part))
    folder.skip(lost)
