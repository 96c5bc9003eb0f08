"""What samples trajectories: a `ResponseGenerator` in one process, and a `Sampler` on all of a job's ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from torch import Tensor

from megatron_mpo.config.schema import GenerationConfig
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.limits import BadExample
from megatron_mpo.records import EncodedSample, Sample, Trajectory
from megatron_mpo.resolve.weights import RunWeights

Outcome = list[Trajectory] | BadExample
"""A request's responses, or a fault of its prompt alone, such as an image that has become unreadable."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float
    keeps_experts: bool = False  # whether each trajectory is to have its `routed_experts`

    @classmethod
    def of(cls, options: GenerationConfig) -> Self:
        return cls(options.max_new_tokens, options.temperature, options.top_p)

    @property
    def recorded(self) -> dict[str, float]:
        """As the settings of an output hold it."""
        return {"max_tokens": self.max_tokens, "temperature": self.temperature, "top_p": self.top_p}


@dataclass(frozen=True)
class Request:
    """A request for `count` responses to one prompt."""

    sample: Sample
    encoded: EncodedSample
    count: int
    seed: int
    prefill: Sequence[int] = ()  # tokens that each response starts with; the prompt then has no media
    # These are for a turn of an episode.
    max_tokens: int | None = None  # if it is below the generator's
    tree: int | None = None  # the number of its group, among those that `for_episodes` was told of
    placeholder_tokens: Sequence[int] = ()  # `encoded`, with the template's one placeholder for each image


Attempt = Callable[[Sequence[Request]], list[Outcome]]


class ResponseGenerator(ABC):
    concurrency = 1  # how many concurrent calls of `generate` are useful
    batch_size = 1  # how many responses one call should ask for

    def __init__(self, preprocessor: Preprocessor, sampling: Sampling) -> None:
        self.preprocessor, self.sampling = preprocessor, sampling

    @abstractmethod
    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        """The responses to each request, without its prefill, or why it has none."""

    def outcomes(self, requests: Sequence[Request]) -> Iterator[Outcome]:
        """Like `attempt`, but yield each as soon as it and those before it are there."""
        yield from self.attempt(requests)

    def for_episodes(self, groups: int) -> Attempt:
        """An `attempt` for the turns of some groups of episodes, which may keep what it computes between its calls."""
        return self.attempt

    def generate(self, requests: Sequence[Request], play: "Play | None" = None) -> list[list[Trajectory]]:
        """Like `attempt` or `play`, but raise the first request's fault."""
        responses = []
        for outcome in (play or one_turn)(self, requests):
            if isinstance(outcome, BadExample):
                raise outcome
            responses.append(outcome)
        return responses

    def decode(self, tokens: Sequence[int]) -> str:
        return self.preprocessor.chat.decode(tokens)


Play = Callable[[ResponseGenerator, Sequence[Request]], list[Outcome]]
"""Gets each request's trajectories from a generator: `one_turn`, or what `play_of` returns."""


def one_turn(generator: ResponseGenerator, requests: Sequence[Request]) -> list[Outcome]:
    return generator.attempt(requests)


class PolicyWeights(Protocol):
    """What a sampler needs of the model that trains. `engine.weights` is one, and its methods are collectives."""

    stored: RunWeights

    def on_every_rank(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]: ...

    def buckets_for_vllm(self, most_bytes: int | None) -> Iterator[dict[str, Tensor]]: ...

    def write(self, target: Path, *, for_vllm: bool = False) -> None: ...


class Sampler(ABC):
    """Generates from the policy. All ranks make the same calls, each with its own requests, and share any `UserError`.

    Every trajectory has its `token_ids`, its `weight_version`, and `sampler_logprobs` at the sampling temperature.
    Those are from before top-p, unless it has its `nuclei`.
    """

    likely_causes: str  # of log-probs that differ from the trainer's, as sentences for the user
    ranks: Sequence[int]  # that take requests. It is known within `holding`
    reports_experts = False  # whether it can give the experts of each token

    @abstractmethod
    def holding(self, version: int) -> AbstractContextManager[None]:
        """Sample in this block, with the policy's weights as they are now, after `version` steps."""

    @abstractmethod
    def submit(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[int]:
        """Start to generate, and return a ticket for each request. A server goes on after `holding` has ended."""

    @abstractmethod
    def poll(self, tickets: Collection[int], *, for_all: bool) -> dict[int, Outcome]:
        """Wait a short while for the first of these requests or for all, and hand over those that have ended."""

    def close(self) -> None:  # noqa: B027
        """Give up any requests that are under way."""
