"""What samples trajectories: a `ResponseGenerator` in one process, and a `Sampler` on all of a job's ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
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

    def adapter_values(self, *, receivers: Collection[int]) -> dict[str, Tensor]: ...

    def stream(self, *, receivers: Collection[int], for_vllm: bool = False) -> Iterator[dict[str, Tensor]]: ...

    def write(self, target: Path, *, for_vllm: bool = False) -> None: ...


@dataclass(frozen=True)
class Sampled:
    outcomes: list[Outcome]  # one for each request. Every trajectory has its `token_ids` and `sampler_logprobs`
    version: int  # the optimizer steps that the weights had taken


class Sampler(ABC):
    """Generates from the policy. All ranks make the same calls, and get the same results or `UserError`."""

    likely_causes: str  # of log-probs that differ from the trainer's, as sentences for the user

    @abstractmethod
    def submit(
        self, requests: Sequence[Request], sampling: Sampling, version: int, play: Play = one_turn
    ) -> Callable[[int], Sampled]:
        """Start to generate with the policy's weights as they are now, after `version` steps.

        The result waits for the responses, and takes the version by then, in case it must start again. The log-probs
        are at `sampling`'s temperature, and from before top-p.
        """

    def close(self) -> None:  # noqa: B027
        """Give up any requests that are under way."""
