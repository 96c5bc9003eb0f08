"""A KV cache for transformers' models that holds what sequences have in common once, and keeps it between turns.

The sequences of one prompt form a *tree*. Each tree has a pool of keys and values, to which every computed token is
appended, and a sequence is a list of slots in that pool. The queries of a tree attend to its pool in one call, under a
mask of each one's slots. So a step reads a shared key once and copies none.
"""

import contextvars
import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.spans import MediaNumbers, common_length, cut
from megatron_mpo.data.media.processor import expand_prompt
from megatron_mpo.records import EncodedSample
from megatron_mpo.rollout.hf_model import cache_argument, model_inputs

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
"""Takes a layer's number, its new queries, keys and values [batch, heads, tokens, size], and the scale."""

_ATTENTION = "megatron_mpo_prefix_cache"
_attend: contextvars.ContextVar[Attend] = contextvars.ContextVar("attend")
_GROWTH = 1.5


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    return _attend.get()(module.layer_idx, query, key, value, scaling).transpose(1, 2), None


transformers.AttentionInterface.register(_ATTENTION, _attention)


class _RecurrentStates(transformers.DynamicCache):
    """transformers' cache for the layers that have no keys, such as delta nets. Keys and values pass through it."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return keys, values

    @property
    def has_states(self) -> bool:
        return not all(isinstance(layer, transformers.cache_utils.DynamicLayer) for layer in self.layers)

    @staticmethod
    def of_rows(parts: Sequence["_RecurrentStates"], rows: list[int]) -> "_RecurrentStates":
        """A new batch, with these rows of each of the `parts`."""
        replaced = {}
        for layers in zip(*(part.layers for part in parts), strict=True):
            for name in {"conv_states", "recurrent_states"}.intersection(vars(layers[0])):
                first, *_ = states = [getattr(layer, name) for layer in layers]
                replaced[id(first)] = {
                    key: None if first[key] is None else torch.cat([each[key][rows] for each in states])
                    for key in first
                }
        return copy.deepcopy(parts[0], replaced)


@dataclass(frozen=True)
class Prefix:
    """A sequence that the cache holds."""

    tree: int
    symbols: np.ndarray  # its tokens, as `MediaNumbers` gives them
    slots: np.ndarray  # in its tree's pool, ascending
    next_position: int
    states: _RecurrentStates  # after its last token
    logits: Tensor | None = None  # [vocabulary] for the token that follows


class PrefixCache:
    def __init__(self, model: Any, preprocessor: Preprocessor, *, trees: int, keeps_experts: bool = False) -> None:
        self._model, self._preprocessor, self._media = model, preprocessor, MediaNumbers()
        self.ends = np.zeros(trees, np.int64)  # how many slots of each pool are in use
        self.known: list[list[Prefix]] = [[] for _ in range(trees)]
        self._pools: dict[int, list[Tensor]] = {}  # by layer, the keys and the values [trees, heads, slots, size]
        layers = model.get_decoder().layers if keeps_experts else ()
        self._routed = [each.mlp.experts for each in layers if hasattr(each.mlp, "experts")]
        self._experts: list[list[np.ndarray]] = [[] for _ in range(trees)]  # for each slot, [MoE layers, top k]

    def prefill(self, tree: int, prompt: EncodedSample) -> Prefix:
        """Compute what the tree lacks of the prompt."""
        symbols, states = self._media.symbols(prompt), _RecurrentStates(config=self._model.config)
        known, start = None, 0
        for each in self.known[tree]:
            common = common_length(each.symbols, symbols)
            if common == len(each.symbols) == len(symbols) and each.logits is not None:
                return each
            common = min(common, len(symbols) - 1)
            if common > start and (common == len(each.symbols) or not states.has_states):
                known, start = each, common
        before = expand_prompt(cut(prompt, 0, start), self._preprocessor.media)
        inputs = model_inputs(cut(prompt, start, len(symbols)), self._preprocessor)
        inputs["position_ids"] += before.next_position
        new = self.ends[tree] + np.arange(inputs["input_ids"].shape[1])
        self.ends[tree] += len(new)
        slots = np.concatenate([known.slots[: len(before.tokens)], new]) if known else new
        states = _RecurrentStates.of_rows([known.states], [0]) if known else states
        (logits,) = self.run(inputs, states, functools.partial(self._attend_in_prefill, tree, slots), [tree] * len(new))
        position = int(inputs["position_ids"][..., -1].max()) + 1
        self.known[tree].append(Prefix(tree, symbols, slots, position, states, logits))
        return self.known[tree][-1]

    @torch.no_grad()
    def run(self, inputs: dict[str, Tensor], states: _RecurrentStates, attend: Attend, trees: Iterable[int]) -> Tensor:
        """The float32 logits [batch, vocabulary] after the last of the `inputs`. `trees` has that of each token."""
        model, config, chosen = self._model, self._model.get_decoder().config, list[Tensor]()
        moved = {name: each.to(model.device) for name, each in inputs.items()}
        previous, config._attn_implementation, token = config._attn_implementation, _ATTENTION, _attend.set(attend)
        hooks = [each.register_forward_pre_hook(lambda _, given: chosen.append(given[1])) for each in self._routed]
        try:
            logits = model(**moved, **cache_argument(model, states), logits_to_keep=1).logits[:, 0].float()
        finally:
            config._attn_implementation = previous
            _attend.reset(token)
            for hook in hooks:
                hook.remove()
        if chosen:
            for tree, row in zip(trees, torch.stack(chosen, dim=1).short().cpu().numpy(), strict=True):
                self._experts[tree].append(row)
        return logits

    def experts_of(self, prefix: Prefix) -> tuple[np.ndarray, ...]:
        """The `routed_experts` of a sequence that it holds, if it keeps them."""
        if not self._routed:
            return ()
        rows = np.array([self._experts[prefix.tree][slot] for slot in prefix.slots])
        return (rows.astype(np.uint8) if rows.max() < 256 else rows,)

    def positions(self, of_rows: np.ndarray) -> Tensor:
        """The `position_ids` of one text token in each row."""
        column, axes = torch.from_numpy(of_rows)[:, None], self._preprocessor.media.position_axes
        return column.expand(axes, -1, -1) if axes > 1 else column

    def pools(self, layer: int, *like: Tensor) -> list[Tensor]:
        """The layer's keys and values, up to the end of the fullest pool."""
        needed, old = int(self.ends.max()), self._pools.get(layer)
        if not old or old[0].shape[2] < needed:
            room = int(_GROWTH * needed)
            self._pools[layer] = [each.new_zeros(len(self.ends), each.shape[1], room, each.shape[3]) for each in like]
            for pool, content in zip(self._pools[layer], old or (), strict=False):
                pool[:, :, : content.shape[2]] = content
        return [pool[:, :, :needed] for pool in self._pools[layer]]

    def _attend_in_prefill(
        self, tree: int, slots: np.ndarray, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        count, path, pools = query.shape[2], torch.from_numpy(slots).to(key.device), self.pools(layer, key, value)
        for pool, new in zip(pools, (key, value), strict=True):
            pool[tree].index_copy_(1, path[-count:], new[0])
        if count == len(slots):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
        mask = torch.ones(1, count, len(slots), dtype=torch.bool, device=key.device).tril(len(slots) - count)
        keys, values = (pool[tree, None].index_select(2, path) for pool in pools)
        return _attend_under_mask(query, keys, values, mask, scale)


class Decoding:
    """Sequences of a `PrefixCache` that grow by a token at a time. Those of a tree must be next to each other."""

    def __init__(self, cache: PrefixCache, prefixes: Sequence[Prefix]) -> None:
        self._cache, self._prefixes = cache, list(prefixes)
        self._states = _RecurrentStates.of_rows([each.states for each in prefixes], [0])
        self._tokens = np.zeros((len(prefixes), 0), np.int32)
        self._is_visible = np.zeros((len(prefixes), cache.ends.max()), bool)
        for row, each in enumerate(prefixes):
            self._is_visible[row, each.slots] = True

    def append(self, tokens: Sequence[int]) -> Tensor:
        """Give each sequence a token, and return the logits [sequences, vocabulary] that follow."""
        cache, trees = self._cache, np.array([each.tree for each in self._prefixes])
        rows = np.arange(len(trees))
        places = rows - np.searchsorted(trees, trees)  # among those of its tree
        slots = cache.ends[trees] + places
        np.add.at(cache.ends, trees, 1)
        self._is_visible = np.pad(self._is_visible, ((0, 0), (0, cache.ends.max() - self._is_visible.shape[1])))
        self._is_visible[rows, slots] = True
        # A tree with fewer sequences than the largest has spare queries. They see every slot, so that none is NaN.
        span = slice(trees[0], trees[-1] + 1)
        mask = np.ones((np.ptp(trees) + 1, places.max() + 1, cache.ends.max()), bool)
        mask[trees - trees[0], places] = self._is_visible

        @functools.cache
        def on(device: torch.device) -> list[Tensor]:
            return [torch.from_numpy(each).to(device) for each in (trees - trees[0], places, slots, mask)]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            tree, place, slot, visible = on(key.device)
            keys, values = (pool[span] for pool in cache.pools(layer, key, value))
            keys[tree, :, slot], values[tree, :, slot] = key[:, :, 0], value[:, :, 0]
            queries = query.new_zeros(len(visible), query.shape[1], visible.shape[1], query.shape[3])
            queries[tree, :, place] = query[:, :, 0]
            return _attend_under_mask(queries, keys, values, visible, scale)[tree, :, place][:, :, None]

        positions = np.array([each.next_position for each in self._prefixes]) + self._tokens.shape[1]
        self._tokens = np.column_stack([self._tokens, np.array(tokens, np.int32)])
        inputs = {"input_ids": torch.tensor(tokens)[:, None], "position_ids": cache.positions(positions)}
        return cache.run(inputs, self._states, attend, trees)

    def keep(self, rows: list[int]) -> dict[int, Prefix]:
        """Go on with these sequences alone. Returns the others by their rows. The cache keeps them for later turns."""
        ended = {}
        for row in sorted(set(range(len(self._prefixes))).difference(rows)):
            first, tokens = self._prefixes[row], self._tokens[row]
            symbols, slots = np.concatenate([first.symbols, tokens]), np.flatnonzero(self._is_visible[row])
            states = _RecurrentStates.of_rows([self._states], [row])
            ended[row] = Prefix(first.tree, symbols, slots, first.next_position + len(tokens), states)
            self._cache.known[first.tree].append(ended[row])
        self._prefixes = [self._prefixes[row] for row in rows]
        self._states = _RecurrentStates.of_rows([self._states], rows)
        self._tokens, self._is_visible = self._tokens[rows], self._is_visible[rows]
        return ended


def _attend_under_mask(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`mask` is [batch, queries, keys]. The query heads of a group become further queries, so no key is repeated."""
    batch, heads, count, size = query.shape
    group = heads // key.shape[1]
    folded, mask = query.reshape(batch, -1, group * count, size), mask.repeat(1, group, 1)[:, None]
    return F.scaled_dot_product_attention(folded, key, value, mask, scale=scale).reshape(batch, heads, count, -1)
