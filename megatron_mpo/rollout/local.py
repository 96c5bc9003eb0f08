"""Generate with a transformers model: in this process, or with a copy of the policy on each rank."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.spans import joined, text_span
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError, is_out_of_memory
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.lora.applying import add_adapter
from megatron_mpo.models.weights import Weights
from megatron_mpo.parallel.world import World
from megatron_mpo.records import Trajectory
from megatron_mpo.rollout.hf_model import model_of_tensors, stop_tokens
from megatron_mpo.rollout.prefix_cache import Decoding, Prefix, PrefixCache
from megatron_mpo.rollout.sampler import (
    Attempt,
    Outcome,
    Play,
    PolicyWeights,
    Request,
    ResponseGenerator,
    Sampled,
    Sampler,
    Sampling,
    one_turn,
)


@dataclass
class _Response:
    request: int  # its index in the batch
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class TransformersGenerator(ResponseGenerator):
    """Holds each prompt's keys once for all its responses, and decodes up to `batch_size` responses together.

    A request's responses are always in one batch. Only `sampling` applies, not the model's own sampling config.
    """

    def __init__(self, model: Any, preprocessor: Preprocessor, sampling: Sampling, *, batch_size: int = 1) -> None:
        super().__init__(preprocessor, sampling)
        self._model, self._stops, self.batch_size = model, stop_tokens(model, preprocessor), batch_size

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        return [outcome for batch in self._batches(requests) for outcome in self.for_episodes(len(batch))(batch)]

    def outcomes(self, requests: Sequence[Request]) -> Iterator[Outcome]:
        return itertools.chain.from_iterable(map(self.attempt, self._batches(requests)))

    def _batches(self, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
        size = max(1, self.batch_size // max((request.count for request in requests), default=1))
        return (requests[start : start + size] for start in range(0, len(requests), size))

    def for_episodes(self, groups: int) -> Attempt:
        return functools.partial(self._respond, PrefixCache(self._model, self.preprocessor, trees=groups))

    def _respond(self, cache: PrefixCache, requests: Sequence[Request]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        prefixes: dict[int, Prefix] = {}
        for number, request in enumerate(requests):
            prompt = joined(request.encoded, text_span(np.array(request.prefill, np.int32)))
            try:
                prefixes[number] = cache.prefill(number if request.tree is None else request.tree, prompt)
            except BadExample as fault:
                outcomes[number] = fault
        if prefixes:
            responses = self._decode([requests[number] for number in prefixes], list(prefixes.values()), cache)
            outcomes |= zip(prefixes, responses, strict=True)
        return [outcomes[number] for number in range(len(requests))]

    def _decode(self, requests: list[Request], prefixes: list[Prefix], cache: PrefixCache) -> list[list[Trajectory]]:
        groups = [[_Response(number) for _ in range(request.count)] for number, request in enumerate(requests)]
        limits = [request.max_tokens or self.sampling.max_tokens for request in requests]
        active = list(itertools.chain(*groups))
        starts = [prefixes[response.request] for response in active]
        decoding, logits = Decoding(cache, starts), torch.stack([each.logits for each in starts])  # type: ignore[misc]
        # Each request draws from its own generator, so its responses do not depend on the rest of the batch.
        generators = [torch.Generator(logits.device).manual_seed(request.seed) for request in requests]
        while True:
            counts = collections.Counter(response.request for response in active)
            parts = zip(logits.split(list(counts.values())), counts, strict=True)
            drawn = [self._sample(part, generators[number]) for part, number in parts]
            tokens, logprobs = map(torch.cat, zip(*drawn, strict=True))
            for response, token, logprob in zip(active, tokens.tolist(), logprobs.tolist(), strict=True):
                response.tokens.append(token)
                response.logprobs.append(logprob)
            unfinished = [
                row
                for row, each in enumerate(active)
                if each.tokens[-1] not in self._stops and len(each.tokens) < limits[each.request]
            ]
            if len(unfinished) < len(active):
                decoding.keep(unfinished)
            if not (active := [active[row] for row in unfinished]):
                return [[self._trajectory(each.tokens, each.logprobs) for each in group] for group in groups]
            logits = decoding.append([each.tokens[-1] for each in active])

    def _sample(self, logits: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Sample a token for each response. Its log-prob is from before top-p, as training will compute it."""
        logprobs = (logits / (self.sampling.temperature or 1)).log_softmax(1)
        if logprobs.isnan().any():
            raise UserError("The model's logits are not finite, so it cannot sample. Check its weights, or lower --lr.")
        weights = logprobs.exp()
        if self.sampling.top_p < 1:
            ordered, order = weights.sort(1, descending=True)
            weights = weights.scatter(1, order, ordered * (ordered.cumsum(1) - ordered < self.sampling.top_p))
        tokens = (
            weights.multinomial(1, generator=generator) if self.sampling.temperature else logits.argmax(1, keepdim=True)
        )
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]

    def _trajectory(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Trajectory:
        has_ended = tokens[-1] in self._stops
        return Trajectory(
            text=self.decode(tokens[:-1] if has_ended else tokens),
            token_ids=np.array(tokens, np.int32),
            sampler_logprobs=np.array([round(value, 6) for value in logprobs]),
            truncated=not has_ended,
        )


@dataclass(frozen=True)
class ModelCopy:
    """How each rank builds a whole copy of the model in transformers, and samples its share of the prompts with it."""

    files: Path  # the folder with its config
    dtype: torch.dtype
    preprocessor: Preprocessor
    world: World
    batch_size: int

    def of_tensors(self, tensors: dict[str, Tensor]) -> Any:
        return model_of_tensors(self.files, tensors, self.world.device, self.dtype)

    def of_stored(self, weights: Weights, adapter: Adapter | None, values: dict[str, Tensor] | None) -> Any:
        """The adapter's `values` are not merged, because in bf16 that would round away much of what it has learned."""
        model = self.of_tensors({name: weights.store.read(name) for name in weights.table.tensors})
        if adapter and values:
            add_adapter(model, adapter, values)
        return model

    def sample(self, model: Any, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[Outcome]:
        """A rank that gets no request needs no `model`."""
        world, own = self.world, []
        with world.interruptible("Sampling"), _explain_out_of_memory():
            if share := requests[world.rank :: world.size]:
                generator = TransformersGenerator(model, self.preprocessor, sampling, batch_size=self.batch_size)
                own = play(generator, share)
        return world.interleave(own)


class LocalSampler(Sampler):
    """Samples on the job's own ranks. A copy lives only while it samples, so it shares no memory with activations."""

    likely_causes = (
        "Rounding in bf16 or fp8 can do that, above all with experts: see whether --precision fp32 closes the gap. "
        "So can an image that has changed on disk."
    )

    def __init__(self, copy: ModelCopy, policy: PolicyWeights) -> None:
        self._copy, self._policy = copy, policy

    def submit(
        self, requests: Sequence[Request], sampling: Sampling, version: int, play: Play = one_turn
    ) -> Callable[[int], Sampled]:
        world, stored, model = self._copy.world, self._policy.stored, None
        receivers = range(min(world.size, len(requests)))
        if stored.adapter:
            trained = self._policy.adapter_values(receivers=receivers)
        else:
            shards = self._policy.stream(receivers=receivers)
            trained = {name: tensor for shard in shards for name, tensor in shard.items()}
        with world.interruptible("Sampling"), _explain_out_of_memory():
            if trained and stored.adapter:
                model = self._copy.of_stored(stored.pretrained, stored.adapter, trained)
            elif trained:
                model = self._copy.of_tensors(trained)
        del trained  # on a GPU it is a second copy, in the host's memory
        sampled = Sampled(self._copy.sample(model, requests, sampling, play), version)
        return lambda _: sampled


class StoredSampler(Sampler):
    """Samples with stored `weights`, to which it adds the stored `values` of `adapter`."""

    def __init__(self, copy: ModelCopy, weights: Weights, adapter: Adapter | None, values: WeightStore | None) -> None:
        self._copy = copy
        with copy.world.sync_errors(f"Reading {weights.store.path}"):
            tensors = {name: values.read(name) for name in values.tensors} if values else None
            self._model = copy.of_stored(weights, adapter, tensors)

    def submit(
        self, requests: Sequence[Request], sampling: Sampling, version: int, play: Play = one_turn
    ) -> Callable[[int], Sampled]:
        sampled = Sampled(self._copy.sample(self._model, requests, sampling, play), version)
        return lambda _: sampled


@contextlib.contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "A rank ran out of memory while it sampled, which takes a whole copy of the model and a KV cache. Lower "
            f"--concurrency or --max-new-tokens, or train with a --server. ({str(error)[:400]})"
        ) from error
