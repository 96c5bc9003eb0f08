"""Share the requests among several servers of one model."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from megatron_mpo.config import Config
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.errors import UserError
from megatron_mpo.rollout.client import Server
from megatron_mpo.rollout.sampler import Attempt, Outcome, Request, ResponseGenerator, Sampling
from megatron_mpo.rollout.server import ServerGenerator


class Replicas(ResponseGenerator):
    """A call goes to the replica with the fewest responses under way. So a group and all its turns share one cache."""

    def __init__(self, generators: Sequence[ResponseGenerator], *, first: int = 0) -> None:
        """Processes that share the replicas should each have another `first` choice among those that are idle."""
        super().__init__(generators[0].preprocessor, generators[0].sampling)
        self._generators, self.concurrency = generators, sum(each.concurrency for each in generators)
        self._lock, self._loads, self._turn = threading.Lock(), [0] * len(generators), first

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        return self.for_episodes(len(requests))(requests)

    def for_episodes(self, groups: int) -> Attempt:
        chosen: list[int] = []

        def attempt(requests: Sequence[Request]) -> list[Outcome]:
            with self._busy(chosen, sum(request.count for request in requests)) as generator:
                return generator.attempt(requests)

        return attempt

    @contextlib.contextmanager
    def _busy(self, chosen: list[int], responses: int) -> Iterator[ResponseGenerator]:
        """Count some responses against the `chosen` replica, which is chosen now if it has not been."""
        with self._lock:
            if not chosen:
                in_turn = ((self._turn + step) % len(self._loads) for step in range(len(self._loads)))
                chosen.append(min(in_turn, key=self._loads.__getitem__))
                self._turn += 1
            self._loads[chosen[0]] += responses
        try:
            yield self._generators[chosen[0]]
        finally:
            with self._lock:
                self._loads[chosen[0]] -= responses


def connect_replicas(cfg: Config, preprocessor: Preprocessor, *, say: Callable[[str], None]) -> list[ServerGenerator]:
    """A generator for each --server, with the weights that it has loaded."""
    servers, sampling = (
        Server.replicas(cfg.generation, cfg.checkpoint.pretrained_checkpoint),
        Sampling.of(cfg.generation),
    )
    served = [ServerGenerator.connect(each, preprocessor, sampling, say=say) for each in servers]
    if len(roots := {str(each.model.root) for each in served}) > 1:
        raise UserError(f"The replicas of --server have loaded different weights: {', '.join(sorted(roots))}.")
    return served
