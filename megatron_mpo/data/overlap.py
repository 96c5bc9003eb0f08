"""Keep held-out examples apart from the training examples, by the content of their prompts and images.

A prompt is its text with its media, so one question about different images is no overlap. A video counts as an image.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.cache.content_keys import KIND_BITS, ContentKind
from megatron_mpo.data.shuffling import permutation
from megatron_mpo.errors import UserError

COMMON = 50  # an image in more prompts than this may be a logo or a few-shot example
FIXED = 3  # a user's turn under more system messages than this is a fixed one, and those hold the question
MOST_LOST, MAY_ALWAYS_GO = 0.5, 2  # the share of a source or of the held-out set that may be left out, and the examples


def _none() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class Overlap:
    """How the held-out examples were kept apart from the training examples."""

    DETAIL = "the held-out example has a prompt or an image that is also in the training data"

    left_out: np.ndarray = field(default_factory=_none)  # held-out examples, by their index in the catalog
    note: str = ""  # for the user


@dataclass(frozen=True)
class KnownSplit:
    """What a run has recorded of its examples, as content keys, for `eval`."""

    held_out: np.ndarray | None  # the prompts of its --valid-fraction. If None, the fraction is drawn anew
    trained: np.ndarray  # prompts and images


@dataclass(frozen=True)
class Keys:
    """The content keys of some of a catalog's examples: those of each one's prompts and images."""

    examples: np.ndarray  # [keys] the catalog's index of each key's example, ascending
    values: np.ndarray  # [keys] uint64
    kinds: np.ndarray  # [keys] `ContentKind`

    @classmethod
    def of(cls, catalog: Catalog, *indices: np.ndarray) -> Self:
        offsets, values = catalog.content_keys()
        examples = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
        kinds = (values & KIND_BITS).astype(np.uint8)
        keys = cls(examples, values - kinds, kinds).among(np.concatenate([_none(), *indices]))
        is_fixed = keys._are(ContentKind.NO_SYSTEM) & is_in(keys.values, keys._fixed_turns())
        return keys._where(~is_fixed & ~is_in(keys.values, keys._fixtures()))

    def among(self, indices: np.ndarray) -> Self:
        return self._where(np.isin(self.examples, indices))

    def prompts(self) -> Self:
        """One key for each example: that of its whole prompt."""
        return self._where(self.kinds == 0)

    def held_out(self) -> Self:
        """The keys that count for a held-out example. Its earlier rounds do not: many chats begin alike."""
        return self._where(~self._are(ContentKind.EARLIER))

    def unshared(self, shares: str) -> Self:
        """The keys that must not be on both sides, under --valid-shares `shares`."""
        return self._where(np.where(self._are(ContentKind.MEDIA), shares == "nothing", shares != "prompts"))

    def linking(self) -> Self:
        """Without the earlier rounds that are no example's prompt."""
        return self._where(is_in(self.values, self.held_out().values))

    def examples_with(self, values: np.ndarray) -> np.ndarray:
        return distinct(self.examples[is_in(self.values, values)])

    def groups(self, node_of: np.ndarray, count: int) -> np.ndarray:
        """For each of `count` nodes, the lowest that a chain of shared keys links it to. `node_of` is by example."""
        order = np.argsort(self.values)
        nodes, is_link = node_of[self.examples[order]], np.diff(self.values[order]) == 0
        links, group = np.stack([nodes[:-1][is_link], nodes[1:][is_link]]), np.arange(count)
        while (links := links[:, links[0] != links[1]]).size:
            np.minimum.at(group, links.max(0), links.min(0))
            while not np.array_equal(group, group[group]):
                group = group[group]
            links = group[links]
        return group

    def _are(self, kind: ContentKind) -> np.ndarray:
        return self.kinds & int(kind) > 0

    def _fixed_turns(self) -> np.ndarray:
        places = np.flatnonzero(self._are(ContentKind.NO_SYSTEM))
        places = places[np.unique(self.values[places - 1], return_index=True)[1]]  # one for each system message
        values, counts = np.unique(self.values[places], return_counts=True)
        return values[counts > FIXED]

    def _fixtures(self) -> np.ndarray:
        """The common images that always come beside a rarer one, which is the one that tells examples apart."""
        prompts = self.prompts()
        firsts = prompts.examples[np.unique(prompts.values, return_index=True)[1]]
        images = self._where(self._are(ContentKind.MEDIA)).among(firsts)
        values, counts = np.unique(images.values, return_counts=True)
        is_common = is_in(images.values, common := values[counts > COMMON])
        alone = images.values[is_common & ~np.isin(images.examples, images.examples[~is_common])]
        return common[~is_in(common, alone)]

    def _where(self, mask: np.ndarray) -> Self:
        return dataclasses.replace(self, **{name: array[mask] for name, array in vars(self).items()})


def hold_out(
    catalog: Catalog, pool: np.ndarray, keys: Keys, *, fraction: float, seed: int, known: KnownSplit | None
) -> np.ndarray:
    """The examples of a seeded `fraction` of the prompts in `pool`. Those that share one of `keys` stay together."""
    if known and known.held_out is not None:
        return Keys.of(catalog, pool).prompts().examples_with(known.held_out)
    node_of = np.zeros(len(catalog.summaries), np.int32)
    prompts, node_of[pool] = np.unique(catalog.summaries["prompt_key"][pool], return_inverse=True)
    if (wanted := max(1, round(fraction * len(prompts)))) == len(prompts):
        raise UserError(
            f"--valid-fraction {fraction:g} of {len(prompts)} prompts leaves none to train on. Lower it, or add data."
        )
    group_of = keys.among(pool).linking().groups(node_of, len(prompts))
    groups, sizes = np.unique(group_of, return_counts=True)
    order = permutation(len(groups), seed, "hold out")
    if not len(order := order[sizes[order] <= wanted]):
        raise UserError(
            f"--valid-fraction {fraction:g} is {wanted:,} of {len(prompts):,} prompts, but shared images tie the "
            f"prompts into groups of at least {sizes.min():,}. Hold out more, or give --valid-data-path. If the "
            "held-out examples are meant to be new questions about trained images, pass --valid-shares images."
        )
    chosen = order[: np.searchsorted(sizes[order].cumsum(), wanted) + 1]
    if len(chosen) == len(groups):
        chosen = chosen[:-1]
    return pool[np.isin(group_of[node_of[pool]], groups[chosen])]


def find_overlap(
    catalog: Catalog, keys: Keys, *, train: np.ndarray, valid: np.ndarray, known: KnownSplit | None
) -> Overlap:
    """The examples of `valid` that have one of `keys` in common with training. It is an error if most have."""
    held_out, trained = (
        keys.among(valid).held_out(),
        np.concatenate([keys.among(train).values, *([known.trained] if known else [])]),
    )
    if not len(shared := held_out.examples_with(trained)):
        return Overlap()
    prompts, first = len(held_out.unshared("images").examples_with(trained)), catalog.where(int(shared[0]))
    kinds = f"{prompts:,} by their prompt and {len(shared) - prompts:,} by an image, first at {first}"
    total = len(distinct(valid))

    def is_most(count: int) -> bool:
        return count == total or count > max(MAY_ALWAYS_GO, MOST_LOST * total)

    if is_most(len(shared)):
        meant = "to score the training data itself" if is_most(prompts) else "as new questions about trained images"
        raise UserError(
            f"{'All' if len(shared) == total else f'{len(shared):,} of'} {total:,} held-out examples overlap with the "
            f"training data: {kinds}. Hold out other examples. If they are meant {meant}, pass --valid-shares "
            f"{'prompts' if is_most(prompts) else 'images'}."
        )
    return Overlap(shared, f"{len(shared):,} held-out examples left out for overlapping with training ({kinds})")


def distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, which is much slower on millions of values."""
    values = np.sort(values)
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def is_in(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, which is much slower on millions of hashes."""
    if not len(others := np.sort(others)):
        return np.zeros(len(values), bool)
    return others[np.searchsorted(others, values).clip(max=len(others) - 1)] == values
