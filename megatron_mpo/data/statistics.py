"""Statistics of the selected examples, as lines of text for `megatron-mpo check-data` and a run's summary."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from megatron_mpo.config.schema import Config, DatasetConfig
from megatron_mpo.data.batching.balancing import CostModel, Limits, plan_micro_batches
from megatron_mpo.data.batching.prefix_tree import items_of, tokens_of
from megatron_mpo.data.cache.checking import UNREAD_COLUMNS_KEPT, ExampleFlags
from megatron_mpo.data.cache.indexer import renames_of
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.dataset import Selection
from megatron_mpo.data.media.processor import MediaProcessor

SAMPLED = 4096  # examples, for the table of what sharing saves
_BAR_WIDTH = 40
_DESCRIPTIONS = {
    ExampleFlags.IMAGES: "with images",
    ExampleFlags.VIDEO: "with video",
    ExampleFlags.IDENTICAL: "with identical responses",
    ExampleFlags.EMPTY: "with an empty response",
    ExampleFlags.STRAY_TAG: "with a tag such as <image> that is only text",
    ExampleFlags.SPECIAL_TOKEN_IN_TEXT: "with a special token in their text, which is encoded as plain text",
    ExampleFlags.SEVERAL_TURNS: "with several supervised turns",
    ExampleFlags.REASONING: "with reasoning",
    ExampleFlags.SKIPS_REASONING: "with a plain answer that teaches the model to skip its reasoning",
    ExampleFlags.TOOLS: "with tools",
    ExampleFlags.MASKED_TURN: "with an assistant turn that is not supervised",
    ExampleFlags.GROUNDING: "with box markers or other special tokens that are kept as tokens",
    ExampleFlags.OWN_PIXEL_LIMITS: "with their own pixel limits",
    ExampleFlags.EMBEDDED: "with messages or media paths written inside a text",
    ExampleFlags.UNDESIRABLE: "labelled undesirable",
    ExampleFlags.LABEL_0: "with a label of 0, which is taken for a class",
    ExampleFlags.IMPLIED_PROMPT: "whose prompt is what chosen and rejected begin with",
    ExampleFlags.ONE_ROLLOUT: "that are each one rollout",
    ExampleFlags.CUT_OFF: "that were cut off, and so get no end token",
    ExampleFlags.NO_LOGPROBS: "with rollouts that have no log-probs, which the starting weights score",
}


def counts(selection: Selection) -> str:
    """One line that counts the training examples, those with each flag, and those not trained on in full."""
    train = selection.train
    usable = len(train.usable(train.indices))
    others = {what: train.count(flag) for flag, what in _DESCRIPTIONS.items()} | {
        "of plain strings, which get no chat template": usable - train.count(ExampleFlags.CHAT),
        "rollouts left out as below --min-reward": selection.catalog.below_min_reward,
        "held out": len(selection.valid),
        "truncated": len(selection.truncated),
        "skipped as bad": len(selection.bad),
        "skipped as longer than --seq-length": len(selection.too_long),
    }
    parts = [f"{usable:,} examples to train on", *(f"{n:,} {what}" for what, n in others.items() if n)]
    return "; ".join(filter(None, [*parts, selection.overlap.note]))


def unread_columns(selection: Selection, options: DatasetConfig) -> str:
    """The names of the columns that no format reads and --rename-columns does not mention."""
    names = sorted(selection.catalog.other_columns - renames_of(options).keys())
    return _printable(", ".join(name[:40] for name in names[:UNREAD_COLUMNS_KEPT]))


def sources(selection: Selection, options: DatasetConfig) -> Iterator[str]:
    """A table of example counts for each source, followed by the totals."""
    columns = {"training": selection.train.indices, "held out": selection.valid.indices, "bad": selection.bad}
    columns["too long"] = selection.too_long
    catalog = selection.catalog
    width = max((len(source.name) for source in catalog.sources), default=0)
    yield " " * width + "".join(f"{title:>12}" for title in ("examples", *columns))
    for source in catalog.sources:
        span = catalog.span_of(source)
        inside = (np.count_nonzero((span.start <= indices) & (indices < span.stop)) for indices in columns.values())
        yield f"{source.name:<{width}}" + "".join(f"{number:>12,}" for number in (len(span), *inside))
    yield counts(selection)
    if unread := unread_columns(selection, options):
        yield f"Columns that are not read: {unread}. See --rename-columns."


def bad_examples(selection: Selection, *, each: int) -> Iterator[str]:
    """List the bad examples by cause, the most common first, with up to `each` examples for a cause."""
    totals: collections.Counter[str] = collections.Counter()
    shown = collections.defaultdict(list)
    for skipped in selection.problems(selection.bad):
        totals[skipped.cause] += 1
        if totals[skipped.cause] <= each:
            shown[skipped.cause].append(f"  {skipped}")
    for cause, total in totals.most_common():
        yield f"{cause}: {total:,}"
        yield from shown[cause]
        if total > each:
            yield f"  and {total - each:,} more; --max-listed shows more of them"


def lengths(selection: Selection, options: DatasetConfig) -> Iterator[str]:
    """Histograms of token lengths. Each example that is not bad counts once, even if it is too long."""
    indices = np.unique(np.concatenate([selection.train.indices, selection.valid.indices, selection.too_long]))
    if not len(indices):
        return
    summaries = selection.catalog.summaries
    prompts, responses, shared = (summaries[name][indices] for name in ("prompts", "responses", "shared"))
    saved = prompts[:, 1] * shared
    unshared = prompts.sum(1) + responses.sum(1)
    total = unshared - saved if options.share_prompt else unshared
    has_rollouts = selection.catalog.has_rollouts(indices)
    names = ("first rollout", "other rollouts together") if has_rollouts else ("chosen", "rejected")
    series = {"prompt": prompts[:, 0] + 1, names[0]: responses[:, 0], names[1]: responses[:, 1]}
    if responses.any():
        series["whole example"] = total
    for title, values in series.items():
        if values.any():
            yield from _histogram(title, values)
    too_long = (total + selection.reserved > options.seq_length).sum()
    room = (
        f", with the {selection.reserved:,} tokens that {selection.reserved_by} keeps free"
        if selection.reserved
        else ""
    )
    yield f"{too_long:,} of {len(indices):,} examples exceed --seq-length {options.seq_length:,}{room}."
    if has_rollouts and too_long > len(selection.too_long):
        yield f"{too_long - len(selection.too_long):,} of those are trained on in parts, because each rollout fits."
    if saved.any():
        fraction = saved.sum() / unshared.sum()
        yield f"Sharing the prompt saves {saved.sum():,} of {unshared.sum():,} tokens ({fraction:.0%}) within examples."


def sharing(selection: Selection, cfg: Config, processor: MediaProcessor, *, completions: int) -> Iterator[str]:
    """What --pairs-per-prompt saves, and costs in distinct prompts, in the first steps of a run on one rank."""
    dataset, size = selection.train, cfg.train.global_batch_size
    if not len(dataset):
        return
    limits, count = Limits(ranks=1, capacity=cfg.dataset.seq_length), min(len(dataset), max(1, SAMPLED // size) * size)
    yield f"In the first {count:,} examples of an epoch, in steps of --global-batch-size {size}:"
    yield f"{'--pairs-per-prompt':>18}{'tokens':>14}{'tokens saved':>22}{'prompts in a step':>20}"
    for together in sorted({1, 4, 8, cfg.dataset.pairs_per_prompt}):
        order = dataset.epoch_order(0, seed=cfg.train.seed, pairs_per_prompt=together)[:count]
        computed, unshared, prompts = 0, 0, []
        for start in range(0, count, size):
            step = dataset.examples(order[start : start + size])
            keys = [example.prompt_key for example in step]
            items = items_of([example.load() for example in step], processor, completions=completions, prompt_keys=keys)
            computed += sum(map(tokens_of, plan_micro_batches(items, limits, CostModel())[0]))
            unshared += sum(branch.path_tokens for item in items for branch in item.branches)
            prompts.append(len(set(keys)))
        saved = f"{unshared - computed:,} ({1 - computed / unshared:.0%})"
        yield f"{together:>18}{computed:>14,}{saved:>22}{np.mean(prompts):>20,.1f}"
    yield "The saving is over --no-share-prompt, which computes the prompt for every response."


def _histogram(title: str, values: np.ndarray) -> Iterator[str]:
    yield f"{title}: mean {values.mean():,.0f}, median {np.median(values):,.0f}, longest {values.max():,}"
    powers = np.bincount(np.frexp(values)[1])  # bin n counts the lengths from 2**(n - 1) to 2**n - 1
    for power in range(int(powers.nonzero()[0][0]), len(powers)):
        bar = "#" * int(np.ceil(_BAR_WIDTH * powers[power] / powers.max()))
        yield f"  {2**power // 2:>7,} to {2**power - 1:>7,} {powers[power]:>11,}  {bar}".rstrip()


def examples(selection: Selection, preprocessor: Preprocessor, *, count: int) -> Iterator[str]:
    """Decode `count` examples, spread over the training set, with supervised tokens in double brackets."""
    indices = selection.train.indices
    for index in indices[np.linspace(0, len(indices) - 1, min(count, len(indices))).astype(int)].tolist():
        yield selection.catalog.where(index)
        completions = iter(("chosen", "rejected"))
        for sample in selection.train.load(index):
            frames = (preprocessor.media.feature_tokens((1, *g[1:])) for g in sample.grids for _ in range(g[0]))
            sizes = dict(zip(sample.frame_indices.tolist(), frames, strict=True))
            yield f"  prompt    {_marked(sample.prompt, sample.supervised_indices, sizes, preprocessor)}"
            for number, response in enumerate(sample.responses):
                continues = sample.continues and sample.continues[number]
                label = "and" if continues else "rollout" if sample.rollouts else next(completions)
                context: np.ndarray | list[int] = sample.context_indices[number] if sample.continues else []
                supervised = np.delete(np.arange(len(response)), context)
                yield f"  {label:<9} {_marked(response, supervised, {}, preprocessor)}"


def _marked(ids: np.ndarray, supervised_indices: np.ndarray, sizes: dict[int, int], preprocessor: Preprocessor) -> str:
    """`sizes` gives the tokens that each media placeholder stands for, by its index."""
    supervised, text = set(supervised_indices.tolist()), ""
    for (is_supervised, size), indices in itertools.groupby(range(len(ids)), lambda n: (n in supervised, sizes.get(n))):
        span = _printable(preprocessor.chat.tokenizer.decode(ids[list(indices)].tolist()))
        if is_supervised:
            text += f"[[{span}]]"
        elif size:
            text += f"({size} x {span})"
        else:
            text += span
    return text


def _printable(text: str) -> str:
    """Escape line breaks and control characters, so that an example's text cannot control the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
