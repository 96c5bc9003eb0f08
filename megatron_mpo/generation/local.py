"""Generate in this process, with a transformers model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.generation.generator import Generator, Request, RolloutFields, Sampling
from megatron_mpo.generation.hf_model import Continuation, model_inputs, stop_tokens


class TransformersGenerator(Generator):
    """Prefills each prompt once for all its responses. Only `sampling` applies, not the model's own sampling config."""

    def __init__(self, model: Any, preprocessor: Preprocessor, sampling: Sampling) -> None:
        super().__init__(preprocessor, sampling)
        self._model, self._stops = model, stop_tokens(model, preprocessor)

    def generate(self, requests: Sequence[Request]) -> list[list[RolloutFields]]:
        return list(map(self._respond, requests))

    def _respond(self, request: Request) -> list[RolloutFields]:
        continuation = Continuation(self._model, model_inputs(request.encoded, self.preprocessor, request.prefill))
        # Of the cache's ways to select rows, only this one also serves the states of recurrent layers.
        continuation.cache.reorder_cache(torch.zeros(request.count, dtype=torch.long))
        logits = continuation.first_logits.expand(request.count, -1)
        generator = torch.Generator(logits.device).manual_seed(request.seed)
        responses: list[list[tuple[int, float]]] = [[] for _ in range(request.count)]
        active = list(responses)
        while True:
            tokens, logprobs = self._sample(logits, generator)
            for response, token, logprob in zip(active, tokens.tolist(), logprobs.tolist(), strict=True):
                response.append((token, logprob))
            unfinished = [index for index, response in enumerate(active) if response[-1][0] not in self._stops]
            if not unfinished or len(active[0]) == self.sampling.max_tokens:
                return [self._rollout(*zip(*response, strict=True)) for response in responses]
            if len(unfinished) < len(active):
                continuation.cache.reorder_cache(torch.tensor(unfinished))
            active = [active[index] for index in unfinished]
            logits = continuation.append(tokens[unfinished, None])[0][:, 0]

    def _sample(self, logits: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Sample a token for each response. Its log-prob is from before top-p, as training will compute it."""
        logprobs = (logits / (self.sampling.temperature or 1)).log_softmax(1)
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
