"""Where the reference's log-probs come from: a frozen copy, the policy with its adapter off, or a cache."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.cache import reference_scores, upkeep
from megatron_mpo.data.cache.reference_scores import ScoreCache
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.batches import RankLoader, forward_only_pass, gather_logprobs
from megatron_mpo.engine.task import build_reference
from megatron_mpo.files import cache_root
from megatron_mpo.models.cache_key import architecture_key
from megatron_mpo.models.model import ShardedModel
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import Example, TokenLogprobs
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.uploads import upload

Reference = Callable[[Batch], dict[int, TokenLogprobs]]
"""Gives the last pipeline stage the scores of each micro-batch, by its number. The other stages get nothing."""

EXAMPLES_IN_A_FILE = 256


def live_reference(config: ResolvedConfig, weights: RunWeights, policy: ShardedModel | None = None) -> Reference:
    """Score with a model. By default a policy with LoRA is its own reference, with its adapter turned off."""
    is_own_reference = policy and policy.is_own_reference and not weights.reference
    model = policy if policy and is_own_reference else build_reference(config, weights, policy)
    if model is policy and model.vision:
        model.vision.share_frozen_parts(model.vision)

    def score(batch: Batch) -> dict[int, TokenLogprobs]:
        with model.as_reference() if model is policy or not config.spec.arch.generic else contextlib.nullcontext():
            return token_logprobs(model, batch, config.objective)

    return score


def token_logprobs(model: ShardedModel, batch: Batch, objective: Objective) -> dict[int, TokenLogprobs]:
    """A model's log-probs at the objective's temperatures, as a `Reference` gives them."""
    return forward_only_pass(
        model, batch.micro_batches, lambda out: out.scores(objective.temperatures(out.micro_batch))
    )


@dataclass(frozen=True)
class Needed:
    """The examples whose scores a run will read from the cache. They are too many to hold as objects."""

    summaries: np.ndarray  # entries like those of `Catalog.summaries`
    examples: Callable[[np.ndarray], list[Example]]  # those at some indices of `summaries`


def examples_to_come(upcoming: Upcoming) -> Needed:
    """Each example that the job will still train or evaluate on."""
    data, order = upcoming.data, upcoming.order
    steps = upcoming.steps[: 2 * order.steps_per_epoch]  # two epochs' steps hold one whole epoch
    indices = np.unique(np.concatenate([data.valid.indices, *map(order.indices, steps)]))
    return Needed(data.catalog.summaries[indices], lambda places: data.train.examples(indices[places]))


def cached_reference(
    config: ResolvedConfig, weights: RunWeights, loader: RankLoader, needs: Sequence[Needed], *, title: str
) -> Reference:
    """Score whatever the job will need and the cache lacks. Call it before the policy takes its memory."""
    world, console = loader.world, loader.world.console
    root = cache_root(config.cfg.dataset.data_cache_path)
    upkeep.hold(folder := root / f"scores-v{reference_scores.FORMAT_VERSION}" / _key(config, weights, loader))
    cache = ScoreCache(folder)
    missing_here = (np.flatnonzero(cache.missing(each.summaries)) for each in needs)
    # Nodes may have a folder each.
    missing = [np.unique(np.concatenate(world.all_gather(each))) for each in missing_here]
    for path in cache.damaged:
        console.say(f"{path} cannot be read, so its examples are scored again.")
    total, count = sum(len(each.summaries) for each in needs), sum(map(len, missing))
    console.say(f"{title}: {total - count:,} examples found in {folder}, and {count:,} to score")
    if count:
        reference = live_reference(config, weights)
        for needed, places in zip(needs, missing, strict=True):
            _fill(loader, cache, reference, needed, places, batch_size=config.cfg.train.global_batch_size)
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

    is_last = parallel_state.get_pipeline_model_parallel_rank() == config.spec.layout.pipeline - 1
    return read if is_last else lambda _: {}


def _key(config: ResolvedConfig, weights: RunWeights, loader: RankLoader) -> str:
    """A hash of all that an example's scores depend on, other than the example. The layout is not part of it.

    The hashed text is part of format version 1.
    """
    cfg, adapter, world = config.cfg, weights.adapter, loader.world
    adapter_key = "None"
    if adapter and adapter.initial_weights and not weights.reference:
        settings = f"Settings(rank={adapter.settings.rank}, alpha={adapter.settings.alpha})"
        adapter_key = f"({adapter.initial_weights.digest(world)!r}, {settings})"
    digest = (weights.reference or weights.pretrained).store.digest(world)
    model = f"({digest!r}, {architecture_key(config.spec.arch)}, {adapter_key})"
    lengths = cfg.dataset.seq_length, cfg.dataset.truncate_responses and ("truncated", cfg.dataset.share_prompt)
    device = config.platform.device.type
    arithmetic = cfg.model.precision, cfg.model.transformer_impl, device, cfg.objective.sampling_temperature
    text = f"({model}, {loader.preprocessor.key!r}, {lengths}, {arithmetic})"
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _fill(
    loader: RankLoader, cache: ScoreCache, reference: Reference, needed: Needed, places: np.ndarray, *, batch_size: int
) -> None:
    world, size = loader.world, max(EXAMPLES_IN_A_FILE, batch_size)
    places = places[np.argsort(needed.summaries["prompt_key"][places], kind="stable")]  # to share most
    steps = (needed.examples(places[start : start + size]) for start in range(0, len(places), size))
    world.watchdog.note("the scoring with the reference")
    with world.console.counting("Scoring with the reference") as advance:
        for batch in loader.load(steps):
            scored = {
                (batch.examples[number].prompt_key, batch.examples[number].checksum): logprobs
                for number, logprobs in gather_logprobs(batch, reference(batch), world).items()
            }
            with world.sync_errors("Writing to the cache"), upkeep.writing(cache.folder):
                if os.environ.get("LOCAL_RANK", "0") == "0":
                    cache.write(scored)
            advance(batch.num_examples)
