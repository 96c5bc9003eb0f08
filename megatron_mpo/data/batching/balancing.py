"""Divide a step's work so that all ranks finish together.

Its prefix trees go to micro-batches and data-parallel ranks, and a micro-batch's media to the vision encoder's copies.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeVar, cast

import numpy as np

from megatron_mpo.records import Grid, Media


class Node(Protocol):
    """What planning reads of a `PrefixNode`."""

    @property
    def path(self) -> Sequence["Node"]: ...
    @property
    def tokens(self) -> int: ...
    @property
    def own_labels(self) -> int: ...
    @property
    def attended(self) -> float: ...
    @property
    def grids(self) -> tuple[Grid, ...]: ...


class Item(Protocol):
    """What planning reads of a `LossItem`."""

    @property
    def example(self) -> int: ...
    @property
    def branches(self) -> Sequence[Node]: ...
    @property
    def nodes(self) -> Sequence[Node]: ...


AnItem = TypeVar("AnItem", bound=Item)

_FINER = 0.85  # each try at levelling the ranks caps a subtree's cost at this fraction of the last try's costliest
_OPEN_SUBTREES = 16  # an item may join only the latest, or the time would grow with the square of a tree's size
_WORTHWHILE = 0.99  # the tries end when they cannot bring the step's cost below this fraction of the best so far


@dataclass(frozen=True)
class CostModel:
    """The multiply-adds of a forward pass. Only their ratios matter. The default counts tokens."""

    token: float = 1.0  # in the decoder's GEMMs
    attended: float = 0.0  # for each query and key that meet
    label: float = 0.0  # in the output layer
    media: Callable[[Grid], float] = lambda _: 0.0
    micro_batch: float = 0.0  # for a pass of any size, which a padded plan weighs against the padding

    def __call__(self, node: Node) -> float:
        encoder = sum(map(self.media, node.grids))
        return self.token * node.tokens + self.attended * node.attended + self.label * node.own_labels + encoder


@dataclass(frozen=True)
class BatchStats:
    """What some micro-batches compute, with a shared prompt or response counted once in each."""

    tokens: float
    attended: float  # the queries and keys that meet
    labels: float
    examples: float
    grids: Mapping[Grid, float]  # how many images or videos have each grid

    @classmethod
    def of(cls, micro_batches: Iterable[Sequence[Item]]) -> Self:
        nodes: list[Node] = []
        examples: set[int] = set()
        for items in micro_batches:
            nodes += {node for item in items for node in item.nodes}
            examples.update(item.example for item in items)
        return cls(
            tokens=sum(node.tokens for node in nodes),
            attended=sum(node.attended for node in nodes),
            labels=sum(node.own_labels for node in nodes),
            examples=len(examples),
            grids=collections.Counter(grid for node in nodes for grid in node.grids),
        )

    @property
    def patches(self) -> float:
        return sum(count * math.prod(grid) for grid, count in self.grids.items())

    def times(self, factor: float) -> "BatchStats":
        grids = {grid: factor * count for grid, count in self.grids.items()}
        tokens, attended = factor * self.tokens, factor * self.attended
        return BatchStats(tokens, attended, factor * self.labels, factor * self.examples, grids)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a step's micro-batches must keep to."""

    ranks: int
    capacity: int  # tokens in a micro-batch
    max_examples: int | None = None  # in a micro-batch
    multiple: int = 1  # of each rank's number of micro-batches
    padded: bool = False  # whether a rank's micro-batches are padded to one length, as in a pipeline
    pads_sequences: bool = False  # whether each sequence takes the room of its micro-batch's longest


@dataclass(slots=True)
class _Subtree:
    """Items that go into one micro-batch together: a whole tree, or part of one."""

    items: list[Item] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)
    examples: set[int] = field(default_factory=set)
    tokens: int = 0
    cost: float = 0.0

    @property
    def can_split(self) -> bool:
        return len(self.nodes) > len(self.items[0].nodes)


_Shares = list[list[list[_Subtree]]]


def plan_micro_batches(items: Sequence[AnItem], limits: Limits, cost_model: CostModel) -> list[list[list[AnItem]]]:
    """Assign each item to a micro-batch, and those to ranks, by which it lists them. Every item must fit on its own.

    A tree stays whole unless it does not fit, or the step ends sooner with it split, as when ranks would be idle. All
    ranks get the same number of micro-batches, the fewest that first-fit packing needs. Some may be empty.
    """
    if limits.pads_sequences:
        return _plan_padded(items, limits, cost_model)
    cost = cast(Callable[[Node], float], functools.cache(cost_model))
    trees, max_cost = _connected(items), math.inf
    by_tree = [_split(tree, limits, cost, max_cost=max_cost) for tree in trees]
    best = _schedule(list(itertools.chain(*by_tree)), limits)
    while splittable := [subtree.cost for subtree in itertools.chain(*by_tree) if subtree.can_split]:
        max_cost = _FINER * max(splittable)
        by_tree = [
            _split(tree, limits, cost, max_cost=max_cost) if any(subtree.cost > max_cost for subtree in own) else own
            for tree, own in zip(trees, by_tree, strict=True)
        ]
        subtrees = list(itertools.chain(*by_tree))
        if _cost(subtrees) / limits.ranks >= _WORTHWHILE * _duration(best, limits):
            break  # with the repeated prompts, not even perfect balance would gain
        best = min(best, _schedule(subtrees, limits), key=lambda shares: _duration(shares, limits))
    place: dict[Item, int] = {item: number for number, item in enumerate(items)}
    return [
        [[items[n] for n in sorted(place[item] for subtree in each for item in subtree.items)] for each in share]
        for share in best
    ]


def _plan_padded(items: Sequence[AnItem], limits: Limits, cost: CostModel) -> list[list[list[AnItem]]]:
    """Deal the items to the ranks by length, and cut each rank's into micro-batches of like lengths."""
    ordered = sorted(items, key=_longest_sequence, reverse=True)
    shares = [_cheapest_cuts(ordered[rank :: limits.ranks], limits, cost) for rank in range(limits.ranks)]
    count = max(1, *map(len, shares))
    return [share + [[] for _ in range(count - len(share))] for share in shares]


def _cheapest_cuts(items: list[AnItem], limits: Limits, cost: CostModel) -> list[list[AnItem]]:
    """Cut items that come longest first into micro-batches, wherever that saves more padding than a pass costs."""
    best = {len(items): (0.0, 0)}  # for the items from each on: their least cost, and the end of the first micro-batch
    for start in reversed(range(len(items))):
        length, tokens, examples, choices = _longest_sequence(items[start]), 0, set[int](), list[tuple[float, int]]()
        for end, item in enumerate(items[start:], start + 1):
            tokens += length * len(item.branches)
            examples.add(item.example)
            if choices and (tokens > limits.capacity or len(examples) > (limits.max_examples or math.inf)):
                break
            choices.append((cost.micro_batch + cost.token * tokens + best[end][0], end))
        best[start] = min(choices)
    micro_batches, start = [], 0
    while start < len(items):
        micro_batches.append(items[start : best[start][1]])
        start = best[start][1]
    return micro_batches


def _longest_sequence(item: Item) -> int:
    return max(sum(node.tokens for node in branch.path) for branch in item.branches)


def _connected(items: Sequence[Item]) -> list[list[Item]]:
    """Group items by tree. An item whose completions have different prompts or images joins their trees."""
    joined: dict[Node, Node] = {}

    def root(node: Node) -> Node:
        while node in joined:
            node = joined[node]
        return node

    for item in items:
        for branch in item.branches[1:]:
            if (first := root(item.nodes[0])) is not (other := root(branch.path[0])):
                joined[other] = first
    trees: dict[Node, list[Item]] = {}
    for item in items:
        trees.setdefault(root(item.nodes[0]), []).append(item)
    return list(trees.values())


def _split(tree: list[Item], limits: Limits, cost: Callable[[Node], float], *, max_cost: float) -> list[_Subtree]:
    """Cut a tree into subtrees that keep to the limits. Each item goes where it adds the fewest tokens."""
    subtrees: list[_Subtree] = []
    # Longest first packs tightly, and puts the items that have nodes in common next to each other.
    for item in sorted(tree, key=lambda item: [[-node.tokens for node in each.path[1:]] for each in item.branches]):
        nodes, best, fewest = item.nodes, None, math.inf
        for subtree in subtrees[-_OPEN_SUBTREES:]:
            new = [node for node in nodes if node not in subtree.nodes]
            tokens = sum(node.tokens for node in new)
            has_room = item.example in subtree.examples or len(subtree.examples) != limits.max_examples
            is_cheap = not new or subtree.cost + sum(map(cost, new)) <= max_cost
            if tokens < fewest and subtree.tokens + tokens <= limits.capacity and has_room and is_cheap:
                best, fewest = subtree, tokens
        if best is None:
            subtrees.append(best := _Subtree())
        new = [node for node in nodes if node not in best.nodes]
        best.items.append(item)
        best.nodes.update(new)
        best.examples.add(item.example)
        best.tokens += sum(node.tokens for node in new)
        best.cost += sum(map(cost, new))
    return subtrees


def _schedule(subtrees: list[_Subtree], limits: Limits) -> _Shares:
    """The fastest of three packings: level in cost, level in tokens, and first-fit, which alone is sure to succeed."""
    first_fit = _pack(subtrees, limits, count=len(subtrees), size=lambda subtree: subtree.tokens, level=False)
    assert first_fit is not None, "an item is longer than a micro-batch"
    first_fit = list(filter(None, first_fit))
    count = max(1, math.ceil(len(first_fit) / (limits.ranks * limits.multiple))) * limits.ranks * limits.multiple
    packings = (
        _pack(subtrees, limits, count=count, size=lambda subtree: subtree.cost, level=True),
        _pack(subtrees, limits, count=count, size=lambda subtree: subtree.tokens, level=True),
        first_fit + [[] for _ in range(count - len(first_fit))],
    )
    dealt = (_deal(packing, limits) for packing in packings if packing)
    return min(dealt, key=lambda shares: _duration(shares, limits))


def _pack(
    subtrees: list[_Subtree], limits: Limits, *, count: int, size: Callable[[_Subtree], float], level: bool
) -> list[list[_Subtree]] | None:
    """Put each subtree, largest first, in the emptiest of `count` micro-batches that has room.

    Without `level`, it goes in the first that has. Returns None if a subtree fits nowhere.
    """
    micro_batches: list[list[_Subtree]] = [[] for _ in range(count)]
    loads, tokens, examples = np.zeros((3, count))
    for subtree in sorted(subtrees, key=size, reverse=True):
        has_room = tokens <= limits.capacity - subtree.tokens
        if limits.max_examples:
            has_room &= examples <= limits.max_examples - len(subtree.examples)
        number = int(np.where(has_room, loads, math.inf).argmin() if level else has_room.argmax())
        if not has_room[number]:
            return None
        micro_batches[number].append(subtree)
        loads[number] += size(subtree)
        tokens[number] += subtree.tokens
        examples[number] += len(subtree.examples)
    return micro_batches


def _deal(micro_batches: list[list[_Subtree]], limits: Limits) -> _Shares:
    """Deal micro-batches to ranks in rounds. The costliest of a round goes to the rank with the least so far."""
    micro_batches = sorted(micro_batches, key=_cost, reverse=True)
    shares: _Shares = [[] for _ in range(limits.ranks)]
    for start in range(0, len(micro_batches), limits.ranks):
        lightest_first = sorted(shares, key=lambda share: _cost(itertools.chain(*share)))
        for share, micro_batch in zip(lightest_first, micro_batches[start : start + limits.ranks], strict=True):
            share.append(micro_batch)
    return shares


def _duration(shares: _Shares, limits: Limits) -> float:
    """The cost of the busiest rank."""
    costs = [list(map(_cost, share)) for share in shares]
    return max(len(each) * max(each) if limits.padded else sum(each) for each in costs)


def _cost(subtrees: Iterable[_Subtree]) -> float:
    return sum(subtree.cost for subtree in subtrees)


@dataclass(frozen=True)
class Piece:
    """An image, or consecutive frames of a video."""

    media_index: int  # its index among the micro-batch's media
    first_frame: int
    grid: Grid


@dataclass(frozen=True)
class MediaAssignment:
    pieces: list[list[Piece]]  # by rank
    padded_tokens: int  # the most feature tokens on any rank
    feature_indices: np.ndarray  # [image tokens] where each is, once every rank's features are padded and gathered


def assign_media(
    media: Sequence[tuple[Media, Grid]], *, ranks: int, cost: Callable[[Grid], float], tokens: Callable[[Grid], int]
) -> MediaAssignment:
    """Give each piece to the rank with the least work so far, the costliest first. Every rank computes the same result.

    An image stays whole, so that one rank decodes it. A video that is more than a rank's share is cut between frames.
    """
    share = sum(cost(grid) for _, grid in media) / ranks
    pieces = []
    for number, (item, grid) in enumerate(media):
        parts = 1 if item.kind == "image" else min(grid[0], math.ceil(cost(grid) / share - 1e-9))
        for start, stop in itertools.pairwise(grid[0] * part // parts for part in range(parts + 1)):
            pieces.append(Piece(number, start, (stop - start, *grid[1:])))

    loads, owners = [0.0] * ranks, {}
    for piece in sorted(pieces, key=lambda piece: -cost(piece.grid)):
        owners[piece] = loads.index(min(loads))
        loads[owners[piece]] += cost(piece.grid)
    by_rank = [[piece for piece in pieces if owners[piece] == rank] for rank in range(ranks)]

    padded_tokens = max(sum(tokens(piece.grid) for piece in own) for own in by_rank)
    ends, indices = [rank * padded_tokens for rank in range(ranks)], []
    for piece in pieces:
        indices.append(ends[owners[piece]] + np.arange(tokens(piece.grid)))
        ends[owners[piece]] += tokens(piece.grid)
    return MediaAssignment(by_rank, padded_tokens, np.concatenate(indices))
