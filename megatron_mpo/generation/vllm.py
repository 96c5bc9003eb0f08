"""The routes by which a training run controls a vLLM server. It has them in its development mode."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from megatron_mpo.errors import UserError
from megatron_mpo.generation.client import SHORT_TIMEOUT, Client, RequestFailed, Server
from megatron_mpo.generation.replies import WeightInfo

POLL_SECONDS = 1.0
REPLACED = "megatron_mpo weights"  # how the label starts once a run has replaced the weights that the server loaded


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


class Vllm(Client):
    """It gives each update a label, and so notices a restart that no request saw."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.label: str | None = None  # the last that was given to the server
        self.may_be_paused = False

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

    def begin_update(self, label: str) -> None:
        """Pause, which also clears the caches of prompts and images.

        The label goes first. If it went after the weights, a server that had restarted between the two would get it.
        """
        self.confirm_label()
        self.may_be_paused = True
        self.call("/pause?mode=wait", {})
        self.call("/update_weight_version", {"new_version": label})
        self.label = label

    def resume(self, *, timeout: float | None = None) -> None:
        self.call("/resume", {}, timeout=timeout)
        self.may_be_paused = False

    def confirm_label(self) -> None:
        try:
            found = stored_label(self)
        except RequestFailed as error:
            raise ServerLost(str(error)) from None
        if self.label is not None and found != self.label:
            raise ServerLost(
                f"{self.server.url} no longer has this run's weights: it has restarted, or another run is using it."
            )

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
