"""Generate with a transformers model: in this process, or with a copy of the policy on each rank."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.spans import joined, text_span
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.processor import expand_prompt
from megatron_mpo.errors import RankError, UserError, is_out_of_memory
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
    Sampler,
    Sampling,
)
from megatron_mpo.rollout.timeline import Timeline


@dataclass
class _Response:
    request: int  # its index in the batch
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    experts: tuple[np.ndarray, ...] = ()


class TransformersGenerator(ResponseGenerator):
    """Holds each prompt's keys once for all its responses, and decodes up to `batch_size` responses together.

    A request's responses are always in one batch. Only `sampling` applies, not the model's own sampling config.
    """

    def __init__(
        self,
        model: Any,
        preprocessor: Preprocessor,
        sampling: Sampling,
        *,
        batch_size: int = 1,
        version: int | None = None,
    ) -> None:
        super().__init__(preprocessor, sampling)
        self._version = version  # of the weights, in a run
        self._model, self._stops, self.batch_size = model, stop_tokens(model, preprocessor), batch_size

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        return [outcome for batch in self._batches(requests) for outcome in self.for_episodes(len(batch))(batch)]

    def outcomes(self, requests: Sequence[Request]) -> Iterator[Outcome]:
        return itertools.chain.from_iterable(map(self.attempt, self._batches(requests)))

    def _batches(self, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
        size = max(1, self.batch_size // max((request.count for request in requests), default=1))
        return (requests[start : start + size] for start in range(0, len(requests), size))

    def for_episodes(self, groups: int) -> Attempt:
        cache = PrefixCache(self._model, self.preprocessor, trees=groups, keeps_experts=self.sampling.keeps_experts)
        return functools.partial(self._respond, cache)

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
                for row, sequence in decoding.keep(unfinished).items():
                    active[row].experts = cache.experts_of(sequence)
            if not (active := [active[row] for row in unfinished]):
                return [list(map(self._finished, group)) for group in groups]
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

    def _finished(self, response: _Response) -> Trajectory:
        trajectory = self._trajectory(response.tokens, response.logprobs)
        return replace(trajectory, weight_version=self._version, routed_experts=response.experts)

    def _trajectory(self, tokens: Sequence[int], logprobs: Sequence[float]) -> Trajectory:
        has_ended = tokens[-1] in self._stops
        return Trajectory(
            text=self.decode(tokens[:-1] if has_ended else tokens),
            token_ids=np.array(tokens, np.int32),
            sampler_logprobs=np.array([round(value, 6) for value in logprobs]),
            truncated=not has_ended,
        )


class PaddedGenerator(TransformersGenerator):
    """For any model: its own `generate` decodes a padded batch, and we choose the tokens."""

    def for_episodes(self, groups: int) -> Attempt:
        return self._generate

    def _generate(self, requests: Sequence[Request]) -> list[Outcome]:
        outcomes, images, media = dict[int, Outcome](), dict[int, list[Any]](), self.preprocessor.media
        for number, request in enumerate(requests):
            try:
                images[number] = list(map(media.image_for_server, request.encoded.media, request.encoded.grids))
            except BadExample as fault:
                outcomes[number] = fault
        responses = [_Response(number) for number in images for _ in range(requests[number].count)]
        if responses:
            self._fill(responses, requests, [images[each.request] for each in responses])
        for number in images:
            outcomes[number] = [self._finished(each) for each in responses if each.request == number]
        return [outcomes[number] for number in range(len(requests))]

    def _fill(self, responses: list[_Response], requests: Sequence[Request], images: list[list[Any]]) -> None:
        model, media, stop = self._model, self.preprocessor.media, self.preprocessor.chat.tokenizer.eos_token_id
        prompts = [torch.tensor([*expand_prompt(x.encoded, media).tokens, *x.prefill]).long() for x in requests]
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        tokens = pad([prompts[each.request] for each in responses], padding_value=stop)
        inputs = {"input_ids": tokens, "attention_mask": pad([torch.ones_like(prompts[x.request]) for x in responses])}
        inputs |= media.token_inputs(tokens) | media.image_inputs(images)
        generators = [torch.Generator(model.device).manual_seed(request.seed) for request in requests]
        limits = [request.max_tokens or self.sampling.max_tokens for request in requests]

        def is_over(each: _Response) -> bool:
            return len(each.tokens) == limits[each.request] or not self._stops.isdisjoint(each.tokens[-1:])

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            chosen, active = [stop] * len(responses), (row for row, each in enumerate(responses) if not is_over(each))
            for number, group in itertools.groupby(list(active), key=lambda row: responses[row].request):
                drawn = self._sample(logits[rows := list(group)], generators[number])
                for row, token, logprob in zip(rows, *(each.tolist() for each in drawn), strict=True):
                    responses[row].tokens.append(token)
                    responses[row].logprobs.append(logprob)
                    chosen[row] = stop if is_over(responses[row]) else token
            return torch.zeros_like(logits).scatter_(1, torch.tensor(chosen, device=logits.device)[:, None], 1)

        plain = GenerationConfig(eos_token_id=stop, pad_token_id=stop, max_new_tokens=max(limits))
        moved = {name: x.to(model.device, model.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
        with mock.patch.object(model, "generation_config", plain):  # or its own would fill in what that leaves unset
            model.generate(**moved, logits_processor=LogitsProcessorList([choose]))


@dataclass(frozen=True)
class ModelCopy:
    """How each rank builds a whole copy of the model in transformers, and samples its share of the prompts with it."""

    files: Path  # the folder with its config
    dtype: torch.dtype
    preprocessor: Preprocessor
    world: World
    batch_size: int
    is_generic: bool  # whether nothing is known of its layers, so that it must keep its own cache

    def build(self, tensors: dict[str, Tensor], adapter: Adapter | None, values: Mapping[str, Tensor]) -> Any:
        """The adapter's `values` are not merged, because in bf16 that would round away much of what it has learned."""
        model = model_of_tensors(self.files, tensors, self.world.device, self.dtype)
        if adapter and values:
            add_adapter(model, adapter, values)
        return model


class _OnRanks(Sampler):
    """Each rank samples its requests as soon as it gets them, with its own copy of the model."""

    reports_experts = True

    def __init__(self, copy: ModelCopy) -> None:
        self._copy, self.ranks, self._tickets = copy, range(copy.world.size), itertools.count()
        self._model: Any = None
        self._version, self._outcomes = 0, dict[int, Outcome]()

    def submit(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[int]:
        copy, tickets = self._copy, [next(self._tickets) for _ in requests]
        with copy.world.interruptible("Sampling"), _explain_out_of_memory():
            if requests:
                self._outcomes |= zip(tickets, self._played(requests, sampling, play), strict=True)
        return tickets

    def _played(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[Outcome]:
        copy, kind = self._copy, PaddedGenerator if self._copy.is_generic else TransformersGenerator
        generator = kind(self._model, copy.preprocessor, sampling, batch_size=copy.batch_size, version=self._version)
        return play(generator, requests)

    def poll(self, tickets: Collection[int], *, for_all: bool) -> dict[int, Outcome]:
        return {ticket: self._outcomes.pop(ticket) for ticket in tickets}


class LocalSampler(_OnRanks):
    """Samples on the job's own ranks. A copy lives only while it samples, so it shares no memory with activations."""

    likely_causes = (
        "Rounding in bf16 or fp8 can do that, above all with experts: see whether --precision fp32 closes the gap. "
        "So can an image that has changed on disk."
    )

    def __init__(self, copy: ModelCopy, policy: PolicyWeights, timeline: Timeline) -> None:
        super().__init__(copy)
        self._policy, self._timeline = policy, timeline

    @contextlib.contextmanager
    def holding(self, version: int) -> Iterator[None]:
        with self._timeline.doing("transfer"):
            with _explain_out_of_memory(RankError):
                tensors, values = self._policy.on_every_rank()
            with self._copy.world.interruptible("Sampling"), _explain_out_of_memory():
                self._model, self._version = self._copy.build(tensors, self._policy.stored.adapter, values), version
        del tensors, values
        try:
            yield
        finally:
            self._model = None


class StoredSampler(_OnRanks):
    """Samples with stored `weights`, to which it adds the stored `values` of `adapter`."""

    def __init__(self, copy: ModelCopy, weights: Weights, adapter: Adapter | None, values: WeightStore | None) -> None:
        super().__init__(copy)

        def read(store: WeightStore, names: Iterable[str]) -> dict[str, Tensor]:
            return {name: store.read(name).to(copy.world.device) for name in names}

        with copy.world.sync_errors(f"Reading {weights.store.path}"), _explain_out_of_memory():
            tensors = read(weights.store, weights.table.tensors)
            self._model = copy.build(tensors, adapter, read(values, values.tensors) if values else {})

    def holding(self, version: int) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class ServedSampler(_OnRanks):
    """Each rank asks a server that already has the weights, and so needs no copy of them."""

    def __init__(self, copy: ModelCopy, generator: ResponseGenerator) -> None:
        super().__init__(copy)
        self._generator = generator

    def holding(self, version: int) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def _played(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[Outcome]:
        with ThreadPool(self._generator.concurrency) as pool:
            return pool.map(lambda request: play(self._generator, [request])[0], requests, chunksize=1)


@contextlib.contextmanager
def _explain_out_of_memory(kind: type[UserError] = UserError) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise kind(
            "A rank ran out of memory while it sampled, which takes a whole copy of the model and a KV cache. Lower "
            f"--concurrency or --max-new-tokens, or train with a --server. ({str(error)[:400]})"
        ) from error
