"""The interface between a run's ranks and whatever generates with its current weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_mpo.generation.generator import Outcome, Request, Sampling


@dataclass(frozen=True)
class Sampled:
    outcomes: list[Outcome]  # one for each request. Every response has its `token_ids` and `logprobs`
    version: int  # the optimizer steps that the weights had taken


class Sampler(ABC):
    """Generates rollouts from the policy. All ranks make the same calls, and get the same results or `UserError`."""

    likely_causes: str  # of log-probs that differ from the trainer's, as sentences for the user

    @abstractmethod
    def submit(self, requests: Sequence[Request], sampling: Sampling) -> Callable[[], Sampled]:
        """Start to generate with the policy's weights as they are now. The result waits for the responses.

        The log-probs are at `sampling`'s temperature, and from before top-p.
        """

    def close(self) -> None:  # noqa: B027
        """Give up any requests that are under way."""
