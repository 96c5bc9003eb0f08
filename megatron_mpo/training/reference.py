"""Where the reference's log-probs come from: a frozen copy, the policy with its adapter off, or a cache."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.cache import reference_scores, upkeep
from megatron_mpo.data.cache.reference_scores import ScoreCache
from megatron_mpo.files import cache_root
from megatron_mpo.models.cache_key import architecture_key
from megatron_mpo.models.lora.layers import AdaptedModel
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Example, TokenLogprobs
from megatron_mpo.training.batches import load_batches
from megatron_mpo.training.building import build_reference
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.forward_backward import forward_only_pass
from megatron_mpo.uploads import upload

Reference = Callable[[Batch], dict[int, TokenLogprobs]]
"""Gives the last pipeline stage the scores of each micro-batch, by its number. The other stages get nothing."""

EXAMPLES_IN_A_FILE = 256


def live_reference(context: TrainContext, policy: ShardedModel | None = None) -> Reference:
    """Score with a model. By default a policy with LoRA is its own reference, with its adapter turned off."""
    is_own_reference = isinstance(policy, AdaptedModel) and not context.weights.reference
    model = policy if policy and is_own_reference else build_reference(context, policy)
    if model is policy and model.vision:
        model.vision.share_frozen_parts(model.vision)
    temperatures = context.config.objective.temperatures

    def score(batch: Batch) -> dict[int, TokenLogprobs]:
        with model.as_reference() if isinstance(model, AdaptedModel) else contextlib.nullcontext():
            return forward_only_pass(model, batch.micro_batches, lambda out: out.scores(temperatures(out.micro_batch)))

    return score


@dataclass(frozen=True)
class Needed:
    """The examples whose scores a run will read from the cache. They are too many to hold as objects."""

    summaries: np.ndarray  # entries like those of `Catalog.summaries`
    examples: Callable[[np.ndarray], list[Example]]  # those at some indices of `summaries`


def steps_to_come(context: TrainContext) -> range:
    """The steps whose batches the run will still load. A resumed run may try its checkpoint on the last one taken."""
    return range(max(1, context.weights.steps_done), context.steps + 1)


def examples_to_come(context: TrainContext) -> Needed:
    """Each example that the run will still train or evaluate on."""
    source = context.batch_source
    steps = steps_to_come(context)[: 2 * source.steps_per_epoch]  # two epochs' steps hold one whole epoch
    indices = np.unique(np.concatenate([context.data.valid.indices, *map(source.indices, steps)]))
    return Needed(context.data.catalog.summaries[indices], lambda places: context.data.train.examples(indices[places]))


def cached_reference(context: TrainContext, needs: Sequence[Needed], *, title: str = "Reference scores") -> Reference:
    """Score whatever the run will need and the cache lacks. Call it before the policy takes its memory."""
    world, console = context.world, context.console
    root = cache_root(context.config.cfg.dataset.data_cache_path)
    upkeep.hold(folder := root / f"scores-v{reference_scores.FORMAT_VERSION}" / _key(context))
    cache = ScoreCache(folder)
    missing_here = (np.flatnonzero(cache.missing(each.summaries)) for each in needs)
    missing = [
        np.unique(np.concatenate(world.all_gather(each))) for each in missing_here
    ]  # nodes may have a folder each
    for path in cache.damaged:
        console.say(f"{path} cannot be read, so its examples are scored again.")
    total, count = sum(len(each.summaries) for each in needs), sum(map(len, missing))
    console.say(f"{title}: {total - count:,} examples found in {folder}, and {count:,} to score")
    if count:
        reference = live_reference(context)
        for needed, places in zip(needs, missing, strict=True):
            _fill(context, cache, reference, needed, places)
        cache.reopen()

    def read(batch: Batch) -> dict[int, TokenLogprobs]:
        stored = {
            number: cache.read(batch.examples[number]) for number in {u.example for us in batch.items for u in us}
        }
        scores = {}
        for number, (micro_batch, items) in enumerate(zip(batch.micro_batches, batch.items, strict=True)):
            parts = (stored[item.example][item.first_label :][: item.labels] for item in items)
            values = torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *parts]))
            table = micro_batch.tabulate(upload(values, world.device))
            scores[number] = TokenLogprobs(table, torch.zeros_like(table), micro_batch.lengths)
        return scores

    is_last = parallel_state.get_pipeline_model_parallel_rank() == context.config.spec.layout.pipeline - 1
    return read if is_last else lambda _: {}


def _key(context: TrainContext) -> str:
    """A hash of all that an example's scores depend on, other than the example. The layout is not part of it.

    The hashed text is part of format version 1.
    """
    config, cfg, adapter = context.config, context.config.cfg, context.weights.adapter
    adapter_key = "None"
    if adapter and adapter.initial_weights and not context.weights.reference:
        settings = f"Settings(rank={adapter.settings.rank}, alpha={adapter.settings.alpha})"
        adapter_key = f"({adapter.initial_weights.digest(context.world)!r}, {settings})"
    digest = (context.weights.reference or context.weights.pretrained).store.digest(context.world)
    weights = f"({digest!r}, {architecture_key(config.spec.arch)}, {adapter_key})"
    lengths = cfg.dataset.seq_length, cfg.dataset.truncate_responses and ("truncated", cfg.dataset.share_prompt)
    device = config.platform.device.type
    arithmetic = cfg.model.precision, cfg.model.transformer_impl, device, cfg.objective.sampling_temperature
    text = f"({weights}, {context.preprocessor.key!r}, {lengths}, {arithmetic})"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _fill(context: TrainContext, cache: ScoreCache, reference: Reference, needed: Needed, places: np.ndarray) -> None:
    world, size = context.world, max(EXAMPLES_IN_A_FILE, context.config.cfg.train.global_batch_size)
    places = places[np.argsort(needed.summaries["prompt_key"][places], kind="stable")]  # to share most
    steps = (needed.examples(places[start : start + size]) for start in range(0, len(places), size))
    world.watchdog.note("the scoring with the reference")
    with context.console.counting("Scoring with the reference") as advance:
        for batch in load_batches(context, steps):
            scored = {
                (batch.examples[number].prompt_key, batch.examples[number].checksum): logprobs
                for number, logprobs in gather_logprobs(batch, reference(batch), world).items()
            }
            with world.sync_errors("Writing to the cache"), upkeep.writing(cache.folder):
                if os.environ.get("LOCAL_RANK", "0") == "0":
                    cache.write(scored)
            advance(batch.num_examples)


def gather_logprobs(batch: Batch, scores: dict[int, TokenLogprobs], world: World) -> dict[int, np.ndarray]:
    """Give every rank the log-probs of each example's responses, end to end, by the example's index in the batch."""
    is_duplicate = parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank()
    by_rank = world.all_gather({} if is_duplicate else _by_item(batch, scores))
    parts = dict(each for of_rank in by_rank for each in of_rank.items())
    by_example = itertools.groupby(sorted(parts), key=lambda key: key[0])
    return {number: np.concatenate([parts[key] for key in keys]) for number, keys in by_example}


def _by_item(batch: Batch, scores: dict[int, TokenLogprobs]) -> dict[tuple[int, int], np.ndarray]:
    """The log-probs of this rank's items, by their `example` and `first_label`."""
    found = {}
    for number, each in scores.items():
        items, values = batch.items[number], each.logprobs.flatten()[batch.micro_batches[number].response_indices]
        for item, logprobs in zip(items, values.cpu().split([item.labels for item in items]), strict=True):
            found[item.example, item.first_label] = logprobs.numpy()
    return found
