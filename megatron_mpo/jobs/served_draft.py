"""Measure a draft's speed-up in vLLM: the same prompts on a server that speculates, and on one that does not."""

import dataclasses
import itertools
import re
import time
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_mpo.errors import UserError
from megatron_mpo.jobs.job_data import JobData
from megatron_mpo.rollout.client import Client, Server
from megatron_mpo.rollout.prompts import read_prompt
from megatron_mpo.rollout.sampler import Request, Sampling
from megatron_mpo.rollout.server import ServerGenerator


class _Uncached(ServerGenerator):
    """Its requests find nothing in the server's prefix cache that an earlier generator's left there."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._salt = uuid.uuid4().hex

    @property
    def _settings(self) -> dict[str, Any]:
        return super()._settings | {"cache_salt": self._salt}


def on_servers(data: JobData, *, baseline: str, levels: Sequence[int], prompts: int) -> dict[str, Any]:
    (server,) = Server.replicas(data.cfg.generation, data.cfg.checkpoint.pretrained_checkpoint)
    servers = {"plain": dataclasses.replace(server, url=baseline, option="--baseline-server"), "speculative": server}
    if not _counters(server) or _counters(servers["plain"]):
        raise UserError("By their /metrics, --server must decode with a draft, and --baseline-server without one.")
    indices = itertools.islice(dict.fromkeys(data.selection.train.indices.tolist()), prompts)
    found = (read_prompt(data.selection.catalog, index, data.cfg.dataset, data.preprocessor) for index in indices)
    requests = [each.request(1, each.seed(data.cfg.train.seed)) for each in found]
    if len(requests) < max(levels):
        raise UserError(f"{len(requests)} prompts cannot keep {max(levels)} under way. Lower --concurrency-levels.")
    report = []
    for level in levels:
        for each in servers.values():
            _timed(data, each, requests[:level], level)  # a server may compile at a new batch size
        before, times = _counters(server), {name: _timed(data, x, requests, level) for name, x in servers.items()}
        rounds, accepted = (now - then for now, then in zip(_counters(server), before, strict=True))
        plain, speculative = (each["tokens"] / each["seconds"] for each in times.values())
        length = 1 + accepted / rounds if rounds else 1.0
        report.append({"concurrency": level, **times, "speed_up": speculative / plain, "accepted_length": length})
        data.console.say(
            f"At concurrency {level}: speed-up {speculative / plain:.2f}, from {plain:,.0f} to {speculative:,.0f} "
            f"tokens a second. Accepted length {length:.2f}"
        )
    return {"prompts": len(requests), "levels": report}


def _timed(data: JobData, server: Server, requests: Sequence[Request], level: int) -> dict[str, float]:
    server, sampling = dataclasses.replace(server, concurrency=level), Sampling.of(data.cfg.generation)
    generator = _Uncached(server, Client(server).served_model(), data.preprocessor, sampling, say=data.console.say)
    began = time.perf_counter()
    tokens = sum(np.size(np.asarray(each.token_ids)) for (each,) in generator.generate(requests))
    return {"tokens": tokens, "seconds": time.perf_counter() - began}


def _counters(server: Server) -> list[float]:
    """The rounds of speculation so far, and the tokens that they accepted. A server with no draft has neither."""
    text = Client(server).call("/metrics", read=bytes.decode, retries=server.retries)
    names = (rf"(?m)^vllm:spec_decode_num_{each}_total(?:{{.*}})? (\S+)" for each in ("drafts", "accepted_tokens"))
    return [sum(map(float, values)) for name in names if (values := re.findall(name, text))]
