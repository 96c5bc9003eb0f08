"""The examples that a plan is for: assumed ones of a given length, or a sample of the user's own."""

import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np

from megatron_mpo.compat import CPU
from megatron_mpo.data.batch_source import BatchOrder
from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.data.batching.prefix_tree import items_of
from megatron_mpo.data.selecting import Sources
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.opening import select_for_loss
from megatron_mpo.models.spec import IMAGE_SHARE, LABEL_SHARE
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import EncodedExample, ExampleKind
from megatron_mpo.resolve.resolved import ResolvedConfig

EXAMPLE_TOKENS = 1500  # about as in MMPR
LARGEST_IMAGE = 1280  # tokens, as the recipes cap it. A longer example has several, or a video's frames
SAMPLED_EXAMPLES = 2048


@dataclass(frozen=True)
class Workload:
    example: BatchStats  # a mean example, after what it shares with the others of its step
    origin: str  # of those lengths, for the report
    examples: int | None = None  # in an epoch
    response_tokens: int = 0  # of the mean response, in an online run


def assumed_workload(config: ResolvedConfig, tokens: int | None = None, response_tokens: int | None = None) -> Workload:
    """Examples of `tokens` tokens, or online such prompts. Most of those are an image's if the model reads images."""
    tokens = min(tokens or EXAMPLE_TOKENS, config.cfg.dataset.seq_length)
    labels, completions, grids = LABEL_SHARE * tokens, config.objective.example_kind.completions, {}
    prompt = tokens - labels
    if vision := config.spec.arch.vision:
        completion = max(1, round(math.sqrt(min(IMAGE_SHARE * tokens, LARGEST_IMAGE)))) * vision.merge
        grids[1, completion, completion] = IMAGE_SHARE * tokens * vision.merge**2 / completion**2
    if config.cfg.online.on_policy:
        length, said = _response_length(config, response_tokens)
        labels = config.cfg.generation.num_generations * length
        example = BatchStats(tokens + labels, tokens**2 / 2 + labels * (tokens + length / 2), labels, 1, grids)
        return Workload(example, f"assumed prompts of {tokens:,} tokens{said}", response_tokens=length)
    attended = prompt**2 / 2 + labels * (prompt + labels / completions / 2)
    return Workload(BatchStats(tokens, attended, labels, 1, grids), f"assumed examples of {tokens:,} tokens")


def _response_length(config: ResolvedConfig, given: int | None) -> tuple[int, str]:
    """The mean response's tokens, and the words for that."""
    longest = config.cfg.generation.max_new_tokens
    if not given:
        return longest, f" if every response has --max-new-tokens {longest:,}"
    if given > longest:
        raise UserError(f"--response-tokens {given} is over --max-new-tokens {longest}.")
    return given, f" if the mean response has {given:,}"


def measured_workload(config: ResolvedConfig, response_tokens: int | None = None) -> Workload:
    """The run's first steps. This checks all the data, as the run would, which then finds it in the cache."""
    cfg, example_kind, options = config.cfg, config.objective.example_kind, config.cfg.dataset
    preprocessor = config.model.preprocessor(options)
    with join_world(CPU) as world:
        data = select_for_loss(cfg, Sources.find(options), preprocessor, world)
    if not len(data.train):
        raise UserError("--data-path has no example that the run could use. `megatron-mpo check-data` says why.")
    size, seed = cfg.train.global_batch_size, cfg.train.seed if options.shuffle else None
    order = BatchOrder(data.train, batch_size=size, seed=seed, pairs_per_prompt=options.pairs_per_prompt)
    steps, count, (length, said) = [], 0, _response_length(config, response_tokens)
    for step in range(1, min(order.steps_per_epoch, math.ceil(SAMPLED_EXAMPLES / size)) + 1):
        encoded = [example.load() for example in order.examples(step)]
        count += len(encoded)
        if cfg.online.on_policy:
            encoded = _with_responses(encoded, config, length)
        steps.append(
            items_of(
                encoded, preprocessor.media, completions=example_kind.completions, share=config.cfg.dataset.share_prompt
            )
        )
    example = dataclasses.replace(BatchStats.of(steps).times(1 / count), examples=1)
    origin = f"{count:,} of your {len(data.train):,} examples, which compute {example.tokens:,.0f} tokens each"
    if cfg.online.on_policy:
        return Workload(example, origin + said, len(data.train), length)
    return Workload(example, origin, len(data.train))


def _with_responses(prompts: list[EncodedExample], config: ResolvedConfig, length: int) -> list[EncodedExample]:
    """What an online step trains on: distinct responses of that `length`, in the most pairs if paired."""
    options, examples = config.cfg.generation, list[EncodedExample]()
    for number, (prompt,) in enumerate(prompts):
        ids = range(number * options.num_generations, (number + 1) * options.num_generations)
        groups = [tuple(np.broadcast_to(np.int32(each), length) for each in ids)]
        if config.objective.example_kind is ExampleKind.PAIRS:
            groups = [*itertools.islice(itertools.combinations(groups[0], 2), config.cfg.pairs.max_pairs)]
        examples += [(dataclasses.replace(prompt, responses=group),) for group in groups]
    return examples
