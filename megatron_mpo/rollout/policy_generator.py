"""Generate on vLLM for a training run, which also needs each token's weights, experts and nucleus."""

import base64
import dataclasses
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.transcript import placeholder_tokens
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.records import Nuclei, Trajectory
from megatron_mpo.rollout.client import Completion, ServedModel
from megatron_mpo.rollout.sampler import Outcome, Request, Sampling
from megatron_mpo.rollout.server import Call, ServerGenerator
from megatron_mpo.rollout.vllm import Vllm

LARGEST_NUCLEUS = 2048  # tokens. Each one is sent, kept and scored


@dataclass
class Served:
    """How the servers are to be asked. The sampler changes it at each update, while requests are under way."""

    model: ServedModel
    arch: Architecture
    takes_tokens: bool  # whether every request goes to the token route
    gives_nuclei: bool
    latest: tuple[str | None, int] = (None, 0)  # the name of any adapter, and the version of the weights
    paused_seconds: float = 0.0  # for which updates may hold a request, beside its --timeout


class PolicyGenerator(ServerGenerator):
    """The run has checked the server's settings. Responses count only if it still has the run's label after them."""

    if_it_fails = ""
    if_it_lacks_fields = "A training run needs a vLLM that has `return_token_ids`, with no gateway that drops fields."
    _keeps_logprobs = True

    def __init__(
        self,
        vllm: Vllm,
        served: Served,
        preprocessor: Preprocessor,
        sampling: Sampling,
        *,
        say: Callable[[str], None],
        pool: ThreadPool,
    ) -> None:
        super().__init__(vllm.server, served.model, preprocessor, sampling, say=say, pool=pool)
        self._vllm, self._served = vllm, served

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        with self._vllm.noticing_loss():
            outcomes = super().attempt(requests)
        self._vllm.confirm_label()
        return outcomes

    @property
    def _timeout(self) -> float:
        return super()._timeout + self._served.paused_seconds

    @property
    def _settings(self) -> dict[str, Any]:
        """To report its nuclei, vLLM wants a temperature and a top-k."""
        if not self._served.gives_nuclei:
            return super()._settings
        if self.sampling.temperature:
            return super()._settings | {"top_k": min(LARGEST_NUCLEUS, self._served.arch.vocab)}
        return {"temperature": 1.0, "top_p": 1.0, "top_k": 1}

    def _submit(self, request: Request) -> Iterator[Trajectory]:
        if self._served.takes_tokens and not request.placeholder_tokens:
            sample, tokens = request.sample, request.encoded.prompt.tolist()
            tokens = placeholder_tokens(self.preprocessor, sample) if sample.media else tokens
            request = dataclasses.replace(request, placeholder_tokens=tokens)
        return super()._submit(request)

    def _complete(self, call: Call) -> Trajectory:
        """A response keeps the adapter that it began with. Whole weights change under it, and only labels show that."""
        adapter, version = self._served.latest
        reply = self._reply(dataclasses.replace(call, body=call.body | {"model": adapter or self.model.id}))
        try:
            found = self._versions(reply) if reply.extras.weight_versions and not adapter else np.array([version])
            return dataclasses.replace(
                self._trajectory(reply),
                weight_version=int(found[0]),
                weight_versions=found if found[0] != found[-1] else None,
                routed_experts=(self._experts(reply),) if self.sampling.keeps_experts else (),
                nuclei=self._nuclei(reply) if self._served.gives_nuclei else None,
            )
        except ValueError as error:
            raise UserError(f"{self._vllm.server.url} gave a reply that cannot be trained on: {error}.") from None

    def _versions(self, reply: Completion) -> np.ndarray:
        spans = reply.extras.weight_versions or []
        if [0, *(each.end for each in spans)] != [*(each.start for each in spans), len(reply.token_ids)]:
            raise ValueError("its weight_versions do not cover its tokens")
        versions = [self._vllm.version_of(each.version) for each in spans]
        return np.repeat(versions, [each.end - each.start for each in spans]).astype(np.int32)

    def _experts(self, reply: Completion) -> np.ndarray:
        arch, inputs = self._served.arch, len(reply.prompt_token_ids) + len(reply.token_ids) - 1
        assert arch.experts
        if not reply.extras.routed_experts:
            raise ValueError("it has no routed_experts")
        rows = np.lib.format.read_array(io.BytesIO(base64.b64decode(reply.extras.routed_experts)))
        if rows.shape == (inputs, arch.layers, arch.experts.top_k):  # vLLM has zeros for the dense layers
            rows = rows[:, sorted(arch.experts.layers)]
        if rows.shape != (shape := (inputs, len(arch.experts.layers), arch.experts.top_k)):
            raise ValueError(f"its routed_experts are {list(rows.shape)}, and its tokens call for {list(shape)}")
        in_order = np.sort(rows)
        has_repeats = (in_order[..., 1:] == in_order[..., :-1]).any()
        if rows.dtype.kind not in "iu" or has_repeats or not 0 <= rows.min() <= rows.max() < arch.experts.count:
            raise ValueError(f"its routed_experts are not {shape[2]} of the {arch.experts.count} for every token")
        return rows.astype(arch.experts.index_type)

    def _nuclei(self, reply: Completion) -> Nuclei:
        sets = reply.extras.sampling_mask or []
        if len(sets) != len(reply.token_ids) or not all(map(list.__contains__, sets, reply.token_ids)):
            raise ValueError("its sampling_mask does not hold each of its tokens")
        ids = np.fromiter(itertools.chain(*sets), np.int64)
        if ids.max() >= self._served.arch.vocab:
            raise ValueError("its sampling_mask has a token that is outside the vocabulary")
        return Nuclei(ids.astype(np.int32), np.array(list(map(len, sets)), np.int32))
