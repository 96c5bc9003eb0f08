"""Sample on vLLM servers, which get the policy's weights before each round.

Rank 0 controls them. The groups are divided among the ranks that reach them, so that no rank holds all the rollouts.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

import torch

from megatron_mpo.config import Config
from megatron_mpo.config.section import is_url
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.signals import in_pool
from megatron_mpo.parallel.world import World
from megatron_mpo.rollout.client import SHORT_TIMEOUT, Client, RequestFailed, ServedModel, Server
from megatron_mpo.rollout.policy_generator import PolicyGenerator, Served
from megatron_mpo.rollout.prompts import Prompts
from megatron_mpo.rollout.replicas import Replicas
from megatron_mpo.rollout.rewards.judge import KEY_VARIABLE as JUDGE_KEY
from megatron_mpo.rollout.rewards.model import KEY_VARIABLE as REWARD_KEY
from megatron_mpo.rollout.sampler import Outcome, Play, PolicyWeights, Request, Sampler, Sampling
from megatron_mpo.rollout.vllm import (
    OPEN,
    REPLACED,
    SIGNALLED,
    ServerLost,
    ServerNeeds,
    Vllm,
    on_each,
    outcome_of,
    report_seconds,
    reports_experts,
    start_request,
    stored_label,
)
from megatron_mpo.rollout.weight_senders import AdapterSender, DiskSender, NcclSender, WeightSender, sync_mode

POLL_SECONDS = 0.05  # for which a rank may hold up the others, one of which has a group to report
MOST_LOSSES = 3  # in a row, for the same requests, which may be what kills the server
_CAUSES = (
    "The server may compute in a lower precision than the run: see its --dtype, --quantization and --kv-cache-dtype. "
    "Rounding matters most with experts. Its config or its processor's settings may not be those of "
    "--pretrained-checkpoint. Or --server may be several servers behind one address, of which one gets the weights."
)
_ADAPTER_CAUSES = (
    " The server may also have loaded other weights than --pretrained-checkpoint, or have ignored a part of the "
    "adapter: its log says so, and --weight-sync-mode disk rules out both."
)


@dataclass
class _Job:
    request: Request
    sampling: Sampling
    play: Play
    version: int = 0  # of the servers' weights when it was last started
    future: Future[list[Outcome]] = dataclasses.field(default_factory=Future)


class _Connections:
    """One rank's threads and generators. They are given up together when a server is lost."""

    def __init__(self, replicas: Sequence[Vllm], served: Served, prompts: Prompts, world: World) -> None:
        self._replicas, self._served, self._prompts, self._world = replicas, served, prompts, world
        self._requests = [ThreadPool(vllm.server.concurrency) for vllm in replicas]
        # Twice as many as there are requests, since a group may be waiting for its rewards.
        self._groups = ThreadPool(2 * sum(vllm.server.concurrency for vllm in replicas))
        self._generators: dict[Sampling, Replicas] = {}
        self._opened: list[PolicyGenerator] = []

    def start(self, job: _Job) -> None:
        if job.sampling not in self._generators:
            shared, say = (self._served, self._prompts.preprocessor, job.sampling), self._world.console.say
            pairs = zip(self._replicas, self._requests, strict=True)
            self._opened += (own := [PolicyGenerator(vllm, *shared, say=say, pool=pool) for vllm, pool in pairs])
            self._generators[job.sampling] = Replicas(own, first=self._world.rank)
        generator, job.version = self._generators[job.sampling], self._served.latest[1]
        job.future = in_pool(self._groups, lambda: job.play(generator, [job.request]))

    def close(self) -> None:
        for generator in self._opened:
            generator.close()
        for pool in (self._groups, *self._requests):
            pool.close()


class ServerSampler(Sampler):
    def __init__(self, cfg: Config, needs: ServerNeeds, policy: PolicyWeights, prompts: Prompts, world: World) -> None:
        self._cfg, self._needs, self._prompts, self._options = cfg, needs, prompts, cfg.weight_sync
        self._world, self._say, options = world, world.console.say, cfg.weight_sync
        self._mode = sync_mode(options.weight_sync_mode, needs.adapter, is_online=needs.is_online)
        self.likely_causes = _CAUSES + (_ADAPTER_CAUSES if self._mode == "adapter" else "")
        self._replicas = replicas = _clients(cfg, world)
        if self._mode == "nccl":
            self._sender: WeightSender = NcclSender(policy, replicas, world, options.weight_bucket_gb)
        else:
            kind = AdapterSender if self._mode == "adapter" else DiskSender
            self._sender = kind(policy, replicas, world, options, cfg.checkpoint.save)
        self._version: int | None = None  # of the weights that the servers have, if they are this run's
        self._wanted = self._losses = 0
        self._jobs, self._tickets, self.ranks = dict[int, _Job](), itertools.count(), ()
        self._connections: _Connections | None = None
        world.watchdog.note("the wait for the server")
        self._served, self.reports_experts = start_request(world, self._connect)()

    @contextlib.contextmanager
    def holding(self, version: int) -> Iterator[None]:
        self._wanted, self._losses = version, 0
        self._despite_losses(self._make_ready)
        yield
        if self._options.server_sleep:
            with self._prompts.timeline.doing("transfer"):
                self._despite_losses(lambda: self._sender.request(Vllm.sleep))

    def submit(self, requests: Sequence[Request], sampling: Sampling, play: Play) -> list[int]:
        jobs = {next(self._tickets): _Job(request, sampling, play) for request in requests}
        self._jobs |= jobs
        self._start(jobs.values())
        return list(jobs)

    def poll(self, tickets: Collection[int], *, for_all: bool) -> dict[int, Outcome]:
        world, futures = self._world, {self._jobs[ticket].future: ticket for ticket in tickets}
        when = concurrent.futures.FIRST_EXCEPTION if for_all else concurrent.futures.FIRST_COMPLETED
        seconds = report_seconds(world) if for_all or world.size == 1 else POLL_SECONDS
        done = concurrent.futures.wait(futures, seconds, when).done
        errors = [outcome_of(future)[1] for future in done if future.exception()]
        if world.signals.arrived.is_set() and len(done) < len(futures):
            errors = [UserError(SIGNALLED)]
        first = min(filter(None, errors), key=_is_not_a_loss, default=None)
        if error := min(filter(None, world.all_gather(first)), key=_is_not_a_loss, default=None):
            self._recover(error)
            self._despite_losses(self._make_ready)
            return {}
        return {ticket: self._jobs.pop(ticket).future.result()[0] for ticket in sorted(map(futures.__getitem__, done))}

    def close(self) -> None:
        """The run may be failing, so this is no collective, and raises nothing."""
        if self._connections:
            self._connections.close()
        if not self._world.is_main:
            return
        cut_off = [vllm for vllm in self._replicas if vllm.may_be_paused]
        # Other ranks' requests are not known here, and none may go on to read an adapter that is gone.
        aborts = self._mode == "adapter" and bool(self._cfg.online.max_staleness or self._jobs)
        for vllm in (each for each in self._replicas if each in cut_off or (aborts and not each.is_asleep)):
            try:
                if aborts and not vllm.is_asleep:
                    vllm.abort_requests(timeout=SHORT_TIMEOUT)
                vllm.resume(timeout=SHORT_TIMEOUT)
            except RequestFailed as error:
                self._say(f"Warning: the server may still be paused. POST {vllm.url('/resume')}. {error}")
        try:
            self._sender.close()
        except (UserError, OSError) as error:
            self._say(f"Warning: the weights that were sent to the server could not be removed: {error}")
        for vllm in self._replicas:
            vllm.close()
            if vllm.is_asleep:
                self._say(f"{vllm.server.url} is left asleep. POST {vllm.url('/wake_up')} wakes it.")
            if self._mode == "adapter":
                continue
            if vllm in cut_off:
                self._say(
                    f"Warning: an update was cut off, so {vllm.server.url} may hold a mixture of weights. Restart it."
                )
            elif self._version is not None:
                self._say(
                    f"{vllm.server.url} keeps the weights of step {self._version}. Restart it before you use it for "
                    "anything else."
                )

    def _start(self, jobs: Collection[_Job]) -> None:
        with self._world.sync_errors("Sampling"):
            for job in jobs:
                self._connections = self._connections or _Connections(
                    self._replicas, self._served, self._prompts, self._world
                )
                self._connections.start(job)

    def _despite_losses(self, work: Callable[[], object]) -> None:
        while True:
            try:
                work()
                return
            except ServerLost as error:
                self._recover(error)

    def _recover(self, error: UserError) -> None:
        """If a server was lost, wait for it. Whatever has not been sampled whole is started again by `_make_ready`."""
        if not isinstance(error, ServerLost):
            raise error
        self._version, self._losses = None, self._losses + 1
        if self._losses == MOST_LOSSES:
            raise UserError(f"The server was lost {self._losses} times over the same prompts. See its log. {error}")
        self._say(f"Warning: {error} It will be given the current weights, and its requests are repeated.")
        for job in self._unfinished():
            job.future = Future()  # one that was under way might go on to confirm the next label
        if self._connections:
            self._connections.close()
        self._connections = None
        self._served, _ = start_request(self._world, self._connect)()

    def _unfinished(self) -> list[_Job]:
        return [job for job in self._jobs.values() if not job.future.done() or job.future.exception()]

    def _connect(self) -> tuple[Served, bool]:
        """On rank 0: wait for the servers, and check that they suit the run. Also says whether they report experts."""
        labels, models, settings = zip(*on_each(self._replicas, self._check), strict=True)
        self._sender.connect(labels)
        wants_versions = bool(self._cfg.online.max_staleness) and self._mode != "adapter"
        takes_tokens = (wants_versions or self._needs.nuclei) and all(on_each(self._replicas, Vllm.has_token_route))
        if self._needs.nuclei and not takes_tokens:
            raise UserError("With both --temperature and --top-p, the server needs --enable-scale-out.")
        if wants_versions and not takes_tokens:
            self._say(
                "The server has no --enable-scale-out, so it cannot say which weights wrote each token. A response "
                "counts as being of those that it was asked of."
            )
        served = Served(models[0], self._needs.arch, takes_tokens, gives_nuclei=self._needs.nuclei)
        return served, all(map(reports_experts, settings))

    def _check(self, vllm: Vllm) -> tuple[str, ServedModel, Any]:
        label = _await_server(vllm, self._cfg, self._say)
        if vllm.versions and not self._options.server_sleep:  # to sleep is to abort too
            vllm.abort_requests()
        vllm.is_labelled, model, settings = False, vllm.served_model(), vllm.settings()
        try:
            faults = list(self._needs.faults(settings, model, mode=self._mode))
        except (LookupError, TypeError, AttributeError) as error:
            faults = [f"Its /server_info is unlike that of vLLM 0.32, so its settings cannot be checked: {error!r}."]
        if self._mode == "adapter" and label.startswith(REPLACED):
            faults.append("An earlier run has replaced its weights, so it lacks the adapter's base. Restart it.")
        if faults:
            raise UserError(" ".join([f"{vllm.server.url} cannot serve this run.", *faults]))
        return label, model, settings

    def _make_ready(self) -> None:
        """Have the servers awake, with the weights that are wanted."""
        was_lost = self._version is None
        with self._prompts.timeline.doing("transfer"):
            if self._version != self._wanted:
                self._update(self._wanted)
            elif self._options.server_sleep:
                self._free_memory()
                self._sender.request(Vllm.resume)
        self.ranks = self.ranks or self._choose_ranks()
        if was_lost:
            self._start(self._unfinished())

    def _update(self, version: int) -> None:
        world, running = self._world, self._unfinished() if self._version is not None else []
        oldest = min(world.all_gather(min((job.version for job in running), default=version + 1)))
        began = time.monotonic()
        self._sender.prepare(version, oldest=oldest)
        self._free_memory()
        label = world.broadcast(self._sender.new_label(version))
        for vllm in self._replicas:
            vllm.versions[label.removesuffix(OPEN)] = version
        world.all_gather(None)  # no reply may bear the label before every rank knows it
        self._sender.request(lambda vllm: vllm.begin_update(label, keeps_requests=oldest <= version))
        self._sender.send(label)
        self._served.latest = self._sender.adapter_name, version
        self._sender.request(Vllm.resume)
        self._version, pauses = version, self._cfg.online.max_staleness
        self._served.paused_seconds = max(self._served.paused_seconds, 2 * pauses * (time.monotonic() - began))
        for vllm in self._replicas:
            vllm.is_labelled = True

    def _free_memory(self) -> None:
        """A server that shares the GPUs needs what the last step has left in torch's cache."""
        if self._options.server_sleep:
            torch.cuda.empty_cache()
            self._world.all_gather(None)

    def _choose_ranks(self) -> list[int]:
        """The ranks that sample: those that reach every replica, and no more than can each have a group under way."""
        world, options = self._world, self._cfg.generation

        def is_ours(vllm: Vllm) -> bool:
            with contextlib.suppress(RequestFailed):  # as on another node than that of a server on loopback
                return stored_label(vllm, timeout=SHORT_TIMEOUT) in vllm.versions
            return False

        reaches = world.all_gather(
            world.is_main or (all(on_each(self._replicas, is_ours)) and _reaches_rewards(self._cfg))
        )
        if len(able := [rank for rank, does in enumerate(reaches) if does]) < world.size:
            self._say(f"Only {len(able)} of the {world.size} ranks reach every server, so they hold all the rollouts.")
        count = min(len(able), max(1, options.concurrency // options.num_generations))
        ranks = [able[number * len(able) // count] for number in range(count)]  # spread over the nodes
        for vllm in self._replicas if world.rank in ranks else ():
            share = len(range(ranks.index(world.rank), options.concurrency, count))
            vllm.server = dataclasses.replace(vllm.server, concurrency=share)
        return ranks


def put_to_sleep(cfg: Config, world: World) -> None:
    """Have the servers leave the GPUs, before the run builds its models there."""
    replicas = _clients(cfg, world)
    world.watchdog.note("the wait for the server")
    start_request(world, lambda: on_each(replicas, lambda vllm: _await_server(vllm, cfg, world.console.say)))()


def _reaches_rewards(cfg: Config) -> bool:
    """Whether any judge and any served reward model answer this rank."""
    urls = {JUDGE_KEY: cfg.judge.judge_server, REWARD_KEY: cfg.generation.reward_model}
    for variable, url in urls.items():
        try:
            if url and is_url(url):
                server = Server.of_other_model(url, cfg.generation, option="Its URL", key_variable=variable)
                Client(server).call("models", timeout=SHORT_TIMEOUT)
        except RequestFailed as error:
            if error.status is None:
                return False
    return True


def _clients(cfg: Config, world: World) -> list[Vllm]:
    with world.sync_errors("Opening the client"):
        return list(map(Vllm, Server.replicas(cfg.generation, cfg.checkpoint.pretrained_checkpoint)))


def _await_server(vllm: Vllm, cfg: Config, say: Callable[[str], None]) -> str:
    """Wait until it is up and, under --server-sleep, asleep. Returns its label."""
    label = vllm.wait_until_up(cfg.weight_sync.server_wait_minutes, say)
    vllm.find_whether_asleep()
    if cfg.weight_sync.server_sleep:
        if not vllm.settings().get("vllm_config", {}).get("model_config", {}).get("enable_sleep_mode"):
            raise UserError(f"--server-sleep needs {vllm.server.url} to be started with --enable-sleep-mode.")
        vllm.sleep()
    return label


def _is_not_a_loss(error: UserError) -> bool:
    """A lost server explains the other failures."""
    return not isinstance(error, ServerLost)
