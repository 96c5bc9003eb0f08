"""The interface between the jobs that need responses and the backends that generate them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from megatron_mpo.config.schema import GenerationConfig
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.limits import BadExample
from megatron_mpo.records import EncodedSample, Sample

RolloutFields = dict[str, Any]
"""One response, as in a rollouts file: `text`, `finish_reason`, and if known `token_ids` and `logprobs`."""

Outcome = list[RolloutFields] | BadExample
"""A request's responses, or a fault of its prompt alone, such as an image that has become unreadable."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float

    @classmethod
    def of(cls, options: GenerationConfig) -> Self:
        return cls(options.max_new_tokens, options.temperature, options.top_p)


@dataclass(frozen=True)
class Request:
    """A request for `count` responses to one prompt."""

    sample: Sample
    encoded: EncodedSample
    count: int
    seed: int
    prefill: Sequence[int] = ()  # tokens that each response starts with; the prompt then has no media


class Generator(ABC):
    concurrency = 1  # how many concurrent calls of `generate` are useful

    def __init__(self, preprocessor: Preprocessor, sampling: Sampling) -> None:
        self.preprocessor, self.sampling = preprocessor, sampling

    @abstractmethod
    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        """The responses to each request, without its prefill, or why it has none."""

    def generate(self, requests: Sequence[Request]) -> list[list[RolloutFields]]:
        """Like `attempt`, but raise the first request's fault."""
        responses = []
        for outcome in self.attempt(requests):
            if isinstance(outcome, BadExample):
                raise outcome
            responses.append(outcome)
        return responses

    def decode(self, tokens: Sequence[int]) -> str:
        return self.preprocessor.chat.decode(tokens)
