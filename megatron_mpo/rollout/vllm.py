"""Control a vLLM server from a training run, by the routes of its development mode, and check its settings."""

import concurrent.futures
import contextlib
import functools
import json
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.lora.adapter import VLLM_RANKS, Adapter
from megatron_mpo.parallel.signals import in_thread
from megatron_mpo.parallel.world import World
from megatron_mpo.rollout.client import SHORT_TIMEOUT, Client, Reply, RequestFailed, ServedModel, Server, WeightInfo
from megatron_mpo.rollout.sampler import Sampling

T = TypeVar("T")
POLL_SECONDS, REPORT_SECONDS = 1.0, 5.0
REPLACED = "megatron_mpo weights"  # how the label starts once a run has replaced the weights that the server loaded
SIGNALLED = "Stopped by a signal, while waiting for the server."
OPEN = " (unfinished)"  # ends the label while vLLM has an update over NCCL open
TOKEN_ROUTE = "/inference/v1/generate"  # the chat route would tokenize an episode's earlier turns again
NO_ROUTE = (403, 404)  # what that answers without --enable-scale-out


class ServerLost(UserError):
    """The server has died, or no longer holds the weights that it was given."""


def stored_label(client: Client, *, retries: int = 0, timeout: float | None = None) -> str | None:
    """The *label* that vLLM keeps for its weights, and that a restart resets. None if the server has no such route."""

    def read(content: bytes) -> str | None:
        with contextlib.suppress(ValueError):  # some servers answer every route
            return WeightInfo.read(content).weight_version
        return None

    try:
        return client.call("/weight_info", read=read, retries=retries, timeout=timeout)
    except RequestFailed as error:
        if error.status in (404, 405, 501):
            return None
        raise


class _Sleeping(Reply):
    is_sleeping: bool


class Vllm(Client):
    """It gives each update a label, and so notices a restart that no request saw."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.versions: dict[str, int] = {}  # of the weights, by each label that the run has made since it connected
        self.is_labelled = self.may_be_paused = self.is_asleep = False

    def wait_until_up(self, minutes: float, say: Callable[[str], None]) -> str:
        """Returns the label that the server has."""
        deadline, has_said = time.monotonic() + 60 * minutes, False
        while True:
            try:
                label = stored_label(self, timeout=SHORT_TIMEOUT)
                break
            except RequestFailed as error:
                if not error.may_pass:
                    raise
                cause = str(error)
                if error.timed_out:
                    cause += " If a run was killed as it sent weights over NCCL, the server waits for them: restart it."
            if not has_said:
                has_said = True
                say(f"Waiting up to {minutes:g} minutes for the server. {cause}")
            if time.monotonic() > deadline or self.closed.wait(POLL_SECONDS):
                raise UserError(f"No server came up in --server-wait-minutes {minutes:g}. {cause}")
        if label is None:
            raise UserError(
                f"{self.server.url} cannot be given new weights: it has no /weight_info. It must be vLLM 0.32 or "
                "later, started with VLLM_SERVER_DEV_MODE=1."
            )
        return label

    def settings(self) -> Any:
        """How the server was started: its `vllm_config` and its `vllm_env`."""
        return self.call("/server_info?config_format=json", read=json.loads)

    def has_token_route(self) -> bool:
        try:
            self.call(TOKEN_ROUTE, {}, timeout=SHORT_TIMEOUT)
        except RequestFailed as error:
            if error.status is None:
                raise
            return error.status not in NO_ROUTE
        return True

    def find_whether_asleep(self) -> None:
        self.is_asleep = self.call("/is_sleeping", read=_Sleeping.read).is_sleeping

    def sleep(self) -> None:
        """At level 1 the weights wait in host memory. Level 2 would turn all that is not sent again into garbage."""
        self.call("/sleep?level=1", {})
        self.is_asleep = True

    def abort_requests(self, *, timeout: float | None = None) -> None:
        """Abort all requests. Abandoned ones would hold up the next update, and might read an adapter that is gone."""
        self.may_be_paused = True
        self.call("/pause?mode=abort", {}, timeout=timeout)

    def begin_update(self, label: str, *, keeps_requests: bool) -> None:
        """Pause, which also clears the caches of prompts and images. Requests that are kept go on after `resume`.

        The label goes first. If it went after the weights, a server that had restarted between the two would get it.
        """
        self.confirm_label()
        self.may_be_paused = True
        if self.is_asleep:  # its KV cache takes no memory until `resume`
            self.call("/wake_up?tags=weights", {})  # a server that was only paused says that it sleeps, and now goes on
        self.call(f"/pause?mode={'keep' if keeps_requests else 'wait'}", {})
        self.call("/update_weight_version", {"new_version": label})
        self.is_labelled = True

    def resume(self, *, timeout: float | None = None) -> None:
        if self.is_asleep:
            self.call("/wake_up", {}, timeout=timeout)
            self.is_asleep = False
        self.call("/resume", {}, timeout=timeout)
        self.may_be_paused = False

    def confirm_label(self) -> None:
        try:
            found = stored_label(self, retries=min(2, self.server.retries))
        except RequestFailed as error:
            raise ServerLost(str(error)) from None
        if self.is_labelled:
            self.version_of(str(found))

    def version_of(self, label: str) -> int:
        if (version := self.versions.get(label.removesuffix(OPEN))) is None:
            raise ServerLost(
                f"{self.server.url} no longer has this run's weights: it has restarted, or another run is using it."
            )
        return version

    @contextlib.contextmanager
    def noticing_loss(self) -> Iterator[None]:
        """Turn a failure of the block into `ServerLost`, if that is its cause."""
        try:
            yield
        except UserError as error:
            self.raise_if_lost(error)
            raise

    def raise_if_lost(self, error: UserError) -> None:
        if isinstance(error, RequestFailed) and error.status is None:
            raise ServerLost(str(error)) from None
        self.confirm_label()


def on_each(replicas: Sequence[Vllm], work: Callable[[Vllm], T]) -> list[T]:
    """Do `work` with all the replicas at once. A failure is raised when all have ended."""
    futures = [in_thread(functools.partial(work, each), "server") for each in replicas]
    concurrent.futures.wait(futures)
    return [future.result() for future in futures]


@dataclass(frozen=True)
class ServerNeeds:
    """What a run needs of its server."""

    sampling: Sampling
    is_online: bool  # or else it only evaluates, and reads no log-probs
    adapter: Adapter | None
    arch: Architecture
    longest_prompt: int
    router_replay: str

    @property
    def nuclei(self) -> bool:
        """vLLM's log-probs are from before both the temperature and top-p, or from after both."""
        return self.is_online and self.sampling.temperature != 1 and self.sampling.top_p < 1

    def faults(self, settings: Any, model: ServedModel, *, mode: str) -> Iterator[str]:
        """What the server lacks, by the settings that it reports. Each sentence names a flag to start it with."""
        config = settings["vllm_config"]
        logprobs_mode, has_mask = (
            config["model_config"]["logprobs_mode"],
            config["model_config"].get("return_sampling_mask"),
        )
        if self.nuclei and not has_mask:
            yield (
                "With both --temperature and --top-p, training needs the tokens that each was drawn from. Start it "
                "with --return-sampling-mask --logprobs-mode processed_logprobs --enable-scale-out, or set one to 1."
            )
        elif has_mask and not self.nuclei:
            yield "Only a run with both --temperature and --top-p reads its --return-sampling-mask. Start it without."
        elif self.is_online and not self.nuclei:
            yield from _logprob_faults(self.sampling, logprobs_mode)
        if self.router_replay == "sampler" and not reports_experts(settings):
            yield "--router-replay sampler needs the server's --enable-return-routed-experts."
        if mode == "adapter" and self.adapter:
            yield from _lora_faults(self.adapter, config["lora_config"], settings["vllm_env"])
        elif config["parallel_config"]["worker_cls"].endswith("CPUWorker") and self.arch.tied:
            yield "On a CPU, vLLM does not update a tied output layer. Train with --lora-rank, or serve on a GPU."
        if mode == "nccl" and (config["weight_transfer_config"] or {}).get("backend") != "nccl":
            yield """--weight-sync-mode nccl needs the server's --weight-transfer-config '{"backend": "nccl"}'."""
        longest, new = self.longest_prompt, self.sampling.max_tokens
        if model.max_model_len and longest + new > model.max_model_len:
            yield (
                f"It takes {model.max_model_len:,} tokens, and the longest prompt has {longest:,} before its "
                f"--max-new-tokens {new}. Start it with --max-model-len {longest + new} or more."
            )


def reports_experts(settings: Any) -> bool:
    sections = (settings["vllm_config"].get(name) or {} for name in ("aux_output_config", "model_config"))
    return any(each.get("enable_return_routed_experts") for each in sections)


def _logprob_faults(options: Sampling, mode: str) -> Iterator[str]:
    suits = {"raw_logprobs": options.temperature == 1, "processed_logprobs": options.top_p == 1}
    if not suits.get(mode):
        yield (
            f"Training needs log-probs at --temperature {options.temperature:g} and from before top-p, and the "
            f"server's are {mode}. Start it with --logprobs-mode {max(suits, key=suits.__getitem__)}."
        )


def _lora_faults(adapter: Adapter, lora: dict[str, Any] | None, variables: dict[str, Any]) -> Iterator[str]:
    flags = f"Start it with {adapter_flags(adapter)}, or use --weight-sync-mode disk."
    if not variables.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        yield "It takes no adapter while it runs. Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
    if not lora:
        yield f"It has LoRA turned off. {flags}"
    elif lora["max_lora_rank"] < adapter.settings.rank:
        yield f"It takes adapters of at most rank {lora['max_lora_rank']}. {flags}"
    elif adapter.adapts_vision and not lora["enable_tower_connector_lora"]:
        yield f"It would drop the part of the adapter that is on the vision encoder. {flags}"
    if lora and lora.get("target_modules"):
        yield "It would drop the part of the adapter that is outside its --lora-target-modules. Start it without."


def adapter_flags(adapter: Adapter) -> str:
    """The flags with which vLLM applies the whole of `adapter`."""
    flags, rank = ["--enable-lora"], adapter.settings.rank
    if adapter.adapts_vision:
        flags.append("--enable-tower-connector-lora")
    if rank > VLLM_RANKS[0]:
        flags.append(f"--max-lora-rank {next((each for each in VLLM_RANKS if each >= rank), rank)}")
    return " ".join(flags)


def report_seconds(world: World) -> float:
    """How long a rank may wait for a server before it tells the others that it is alive."""
    return min(REPORT_SECONDS, world.timeout.total_seconds() / 10)


def start_request(world: World, work: Callable[[], T]) -> Callable[[], T]:
    """Start `work` with the server, in a thread of rank 0. The result is a collective that waits for its outcome.

    Rank 0 reports every few seconds, so that neither the collective nor the watchdog takes a long wait for a hang.
    After a signal it gives the work up, so that the run has time to save.
    """
    seconds, future = report_seconds(world), in_thread(work, "server") if world.is_main else None

    def result() -> T:
        report: list[Any] = [None]
        while report[0] is None:
            if future and concurrent.futures.wait([future], seconds).done:
                report = [outcome_of(future)]
            elif future and world.signals.arrived.is_set():
                report = [(None, UserError(SIGNALLED))]
            if world.size > 1:
                dist.broadcast_object_list(report, src=0, group=world.group)
            world.watchdog.note()
        value, error = report[0]
        if error:
            raise error
        return value

    return result


def outcome_of(future: "Future[T]") -> tuple[T | None, UserError | None]:
    try:
        return future.result(), None
    except ServerLost as error:
        return None, error
    except (UserError, OSError) as error:
        return None, UserError(str(error))
    except Exception as error:  # the other ranks must hear of it too, or the run could not save
        traceback.print_exc()
        return None, UserError(f"A rank's work with the server failed: {error!r}")
