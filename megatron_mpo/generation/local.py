"""Generate in this process, with a transformers model."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.generation.generator import Generator, Outcome, Request, RolloutFields, Sampling
from megatron_mpo.generation.hf_model import Continuation, model_inputs, stop_tokens


@dataclass
class _Response:
    request: int  # its index in the batch
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class TransformersGenerator(Generator):
    """Prefills each prompt once for all its responses, and decodes up to `batch_size` responses together.

    A request's responses are always in one batch. Only `sampling` applies, not the model's own sampling config.
    """

    def __init__(self, model: Any, preprocessor: Preprocessor, sampling: Sampling, *, batch_size: int = 1) -> None:
        super().__init__(preprocessor, sampling)
        self._model, self._stops, self._batch_size = model, stop_tokens(model, preprocessor), batch_size

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        size = max(1, self._batch_size // max((request.count for request in requests), default=1))
        return [each for start in range(0, len(requests), size) for each in self._respond(requests[start:][:size])]

    def _respond(self, requests: Sequence[Request]) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        prefilled: dict[int, Continuation] = {}
        for number, request in enumerate(requests):
            try:
                inputs = model_inputs(request.encoded, self.preprocessor, request.prefill)
                prefilled[number] = Continuation(self._model, inputs)
            except BadExample as fault:
                outcomes[number] = fault
        if prefilled:
            responses = self._decode([requests[number] for number in prefilled], list(prefilled.values()))
            outcomes |= zip(prefilled, responses, strict=True)
        return [outcomes[number] for number in range(len(requests))]

    def _decode(self, requests: list[Request], prefilled: list[Continuation]) -> list[list[RolloutFields]]:
        continuation, *others = prefilled
        groups = [[_Response(number) for _ in range(request.count)] for number, request in enumerate(requests)]
        active = list(itertools.chain(*groups))
        rows = torch.tensor([response.request for response in active])
        logits = torch.stack([each.first_logits for each in prefilled])[rows]
        continuation.absorb(others)
        continuation.select(rows)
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
            unfinished = [row for row, response in enumerate(active) if response.tokens[-1] not in self._stops]
            if not unfinished or len(active[0].tokens) == self.sampling.max_tokens:
                return [[self._rollout(each.tokens, each.logprobs) for each in group] for group in groups]
            if len(unfinished) < len(active):
                continuation.select(torch.tensor(unfinished))
            active = [active[row] for row in unfinished]
            logits = continuation.append(tokens[unfinished, None])[0][:, 0]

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

    def _rollout(self, tokens: Sequence[int], logprobs: Sequence[float]) -> dict[str, Any]:
        has_ended = tokens[-1] in self._stops
        return {
            "text": self.decode(tokens[:-1] if has_ended else tokens),
            "token_ids": list(tokens),
            "logprobs": [round(value, 6) for value in logprobs],
            "finish_reason": "stop" if has_ended else "length",
        }
