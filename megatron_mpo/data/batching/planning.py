"""Plan a step, with no rank loading more of its examples than its own share.

A *family* is the examples that may share a prefix tree. One rank loads each family, and tells the others its
*outline*: a few integers for each node. Every rank makes the same plan from the outlines, and then loads the families
that its micro-batches need. An example that only one rank holds, as a sampled one is, is sent to those that need it.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_mpo.data.batching.balancing import AnItem, BatchStats, CostModel, Limits, plan_micro_batches
from megatron_mpo.data.batching.prefix_tree import LossItem, nodes_of, tokens_of, tree_key
from megatron_mpo.data.batching.routing import Routing
from megatron_mpo.data.limits import BadExample
from megatron_mpo.parallel.world import World
from megatron_mpo.records import EncodedExample, Example, Grid

Grow = Callable[[Sequence[Example], Sequence[EncodedExample]], list[LossItem]]
"""Cuts some examples, which it also gets as they were loaded, into items."""


@dataclass(frozen=True)
class Plan:
    """One data-parallel rank's micro-batches, and the sizes of everyone's."""

    items: list[list[LossItem]]
    teachers: list[str]  # of each
    tokens_by_rank: list[list[int]]
    load: BatchStats
    pad_token: int  # the step's first token. Its activations occur in the data, so they widen no quantization range


@dataclass(frozen=True)
class _Outline:
    """Of the families that one rank has loaded."""

    data_rank: int
    nodes: np.ndarray  # [nodes, 4]: its parent's index or -1, its tokens and labels, and how many grids it has
    grids: np.ndarray  # [grids, 3]
    items: np.ndarray  # [items, 5]: its example, place and family, its teacher's number, and how many branches it has
    branches: np.ndarray  # [branches] indices into the nodes
    first_token: int  # of the step, if this rank has it, or else 0


class _Node:
    __slots__ = ("attended", "grids", "own_labels", "path", "tokens")

    def __init__(self, parent: "_Node | None", tokens: int, own_labels: int, grids: tuple[Grid, ...]) -> None:
        self.path: tuple[_Node, ...] = (*(parent.path if parent else ()), self)
        self.tokens, self.own_labels, self.grids = tokens, own_labels, grids
        self.attended = tokens * (sum(node.tokens for node in self.path) - (tokens - 1) / 2)


@dataclass(frozen=True, eq=False, slots=True)
class _Item:
    example: int
    place: int
    family: int
    teacher: int
    branches: tuple[_Node, ...]
    nodes: tuple[_Node, ...]


@dataclass(frozen=True)
class Planner:
    grow: Grow
    limits: Limits
    cost: CostModel
    routing: Routing
    data_rank: int
    world: World

    def begin(self, examples: list[Example]) -> Callable[[], Plan]:
        """Do the collective part of planning. Any thread may call the result, which does the rest."""
        is_held = self.world.size > 1 and any(example.holder is not None for example in examples)
        if self.limits.ranks == 1 and not is_held:
            return functools.partial(self._plan_alone, examples)
        with self.world.sync_errors("Reading the data cache"), _reading():
            loaded = self._load_share(examples, is_held=is_held)
        keys = {number: tree_key(each) for number, each in loaded.items()}
        families = self._families(examples, keys)
        with self.world.sync_errors("Reading the data cache"), _reading():
            rank, size = self.world.rank, self.world.size
            own = [each for n, each in enumerate(families) if (each[0] in loaded if is_held else n % size == rank)]
            loaded = {n: loaded.get(n) or examples[n].load() for n in itertools.chain(*own)}
            outline = self._outline(examples, loaded, own)
        outlines, members = self.world.all_gather(outline), {each[0]: each for each in families}
        if not is_held:
            return lambda: self._own_part(examples, self._plan(outlines), outlines, members, {})
        plan, teachers = self._plan(outlines)

        @functools.cache
        def needed(data_rank: int) -> dict[int, EncodedExample]:
            wanted = {item.family for items in plan[data_rank] for item in items}
            return {number: loaded[number] for family in wanted.intersection(loaded) for number in members[family]}

        parts = self.world.exchange([needed(each.data_rank) for each in outlines])
        received = {number: each for part in parts for number, each in part.items()}
        return lambda: self._own_part(examples, (plan, teachers), outlines, members, received)

    def _plan_alone(self, examples: list[Example]) -> Plan:
        with _reading():
            encoded = [example.load() for example in examples]
        routes = [self._teacher_of(example) for example in examples]
        (own,), teachers = self._by_teacher(self.grow(examples, encoded), lambda item: routes[item.example])
        pad_token = int(encoded[0][0].prompt[0]) if examples else 0
        return Plan(own, teachers, [list(map(tokens_of, own))], BatchStats.of(own), pad_token)

    def _load_share(self, examples: list[Example], *, is_held: bool) -> dict[int, EncodedExample]:
        rank, size = self.world.rank, self.world.size
        own = (n for n, each in enumerate(examples) if (each.holder if is_held else n % size) == rank)
        return {number: examples[number].load() for number in own}

    def _families(self, examples: list[Example], keys: dict[int, int]) -> list[list[int]]:
        """The numbers of each family's examples. `keys` are those of this rank's share."""
        families, everyones = collections.defaultdict(list), self.world.all_gather(keys)
        for number, key in sorted(pair for of_rank in everyones for pair in of_rank.items()):
            families[key, examples[number].holder].append(number)
        return list(families.values())

    def _items(self, examples: list[Example], loaded: dict[int, EncodedExample], family: list[int]) -> list[LossItem]:
        items = self.grow([examples[number] for number in family], [loaded[number] for number in family])
        return [dataclasses.replace(item, example=family[item.example]) for item in items]

    def _outline(self, examples: list[Example], loaded: dict[int, EncodedExample], own: list[list[int]]) -> _Outline:
        items = {item: family[0] for family in own for item in self._items(examples, loaded, family)}
        index = {node: number for number, node in enumerate(nodes_of(items))}
        nodes = [(index[x.parent] if x.parent else -1, x.tokens, x.own_labels, len(x.grids)) for x in index]
        teachers = {number: self._teacher_of(examples[number]) for number in loaded}
        rows = [(x.example, x.place, family, teachers[x.example], len(x.branches)) for x, family in items.items()]
        return _Outline(
            self.data_rank,
            np.array(nodes, np.int32),
            np.array([grid for node in index for grid in node.grids], np.int32),
            np.array(rows, np.int32),
            np.array([index[branch] for item in items for branch in item.branches], np.int32),
            int(loaded[0][0].prompt[0]) if 0 in loaded else 0,
        )

    def _plan(self, outlines: list[_Outline]) -> tuple[list[list[list[_Item]]], list[str]]:
        items = sorted(itertools.chain(*map(_items_in, outlines)), key=lambda item: (item.example, item.place))
        return self._by_teacher(items, lambda item: item.teacher)

    def _own_part(
        self,
        examples: list[Example],
        planned: tuple[list[list[list[_Item]]], list[str]],
        outlines: list[_Outline],
        members: dict[int, list[int]],
        received: dict[int, EncodedExample],
    ) -> Plan:
        (plan, teachers), found = planned, dict[tuple[int, int], LossItem]()
        for family in {item.family for items in plan[self.data_rank] for item in items}:
            with _reading():
                loaded = {number: received.get(number) or examples[number].load() for number in members[family]}
            found |= {(item.example, item.place): item for item in self._items(examples, loaded, members[family])}
        own = [[found[item.example, item.place] for item in items] for items in plan[self.data_rank]]
        tokens = [[sum(x.tokens for x in {x for item in each for x in item.nodes}) for each in share] for share in plan]
        tokens[self.data_rank] = list(map(tokens_of, own))  # so that the loader notices if it is not as planned
        pad_token = max(each.first_token for each in outlines)
        return Plan(own, teachers, tokens, BatchStats.of(itertools.chain(*plan)), pad_token)

    @property
    def _teachers(self) -> list[str]:
        return sorted(self.routing.teachers) or [""]

    def _teacher_of(self, example: Example) -> int:
        return self._teachers.index(self.routing(example))

    def _by_teacher(
        self, items: Sequence[AnItem], teacher_of: Callable[[AnItem], int]
    ) -> tuple[list[list[list[AnItem]]], list[str]]:
        """Each teacher's items are planned apart, so that all ranks run the same teacher at the same time."""
        plan: list[list[list[AnItem]]] = [[] for _ in range(self.limits.ranks)]
        teachers: list[str] = []
        for teacher in sorted(set(map(teacher_of, items))) or [0]:
            part = plan_micro_batches([item for item in items if teacher_of(item) == teacher], self.limits, self.cost)
            plan = [earlier + share for earlier, share in zip(plan, part, strict=True)]
            teachers += [self._teachers[teacher]] * len(part[0])
        return plan, teachers


def _items_in(outline: _Outline) -> Iterator[_Item]:
    nodes: list[_Node] = []
    grids, indices = (tuple(each) for each in outline.grids.tolist()), iter(outline.branches.tolist())
    for parent, tokens, labels, count in outline.nodes.tolist():
        nodes.append(_Node(nodes[parent] if parent >= 0 else None, tokens, labels, (*itertools.islice(grids, count),)))
    for example, place, family, teacher, count in outline.items.tolist():
        branches = tuple(nodes[index] for index in itertools.islice(indices, count))
        distinct = tuple(dict.fromkeys(node for branch in branches for node in branch.path))
        yield _Item(example, place, family, teacher, branches, distinct)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BadExample as fault:
        raise OSError(f"another job has found that an example has become unreadable: {fault}") from None
