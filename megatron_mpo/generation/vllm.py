"""The routes by which a training run controls a vLLM server. It has them in its development mode."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from megatron_mpo.errors import UserError
from megatron_mpo.generation.client import Client, RequestFailed, Server

POLL_SECONDS = 1.0


class ServerLost(UserError):
    """The server has died, or no longer holds the weights that it was given."""


class Vllm(Client):
    """vLLM keeps a *label* for its weights, which a restart resets. So it shows a restart that no request saw."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.label: str | None = None  # the last that was given to the server
        self.may_be_paused = False

    def wait_until_up(self, minutes: float, say: Callable[[str], None], *, signalled: threading.Event) -> str:
        """Wait for the server, unless the run is `signalled` to stop. Returns the label that the server has."""
        deadline, has_said = time.monotonic() + 60 * minutes, False
        while True:
            try:
                return self._stored_label(timeout=10)
            except RequestFailed as error:
                if error.status == 404:
                    raise UserError(
                        f"{self.server.url} cannot be given new weights: it has no /weight_info. It must be vLLM 0.32 "
                        "or later, started with VLLM_SERVER_DEV_MODE=1."
                    ) from None
                if error.status and error.status < 500:
                    raise
                if time.monotonic() > deadline:
                    raise UserError(f"No server came up in --server-wait-minutes {minutes:g}. {error}") from None
            if not has_said:
                has_said = True
                say(f"Waiting up to {minutes:g} minutes for {self.server.url}.")
            if signalled.wait(POLL_SECONDS):
                raise UserError(f"Stopped by a signal, while waiting for {self.server.url}.")

    def settings(self) -> dict[str, Any]:
        """How the server was started: its `vllm_config` and its `vllm_env`."""
        return self.call("/server_info?config_format=json")

    def begin_update(self, label: str) -> None:
        """Pause, which also clears the caches of prompts and images.

        The label goes first. If it went after the weights, a server that had restarted between the two would get it.
        """
        self.confirm_label()
        self.may_be_paused = True
        self.call("/pause?mode=wait", {})
        self.call("/update_weight_version", {"new_version": label})
        self.label = label

    def resume(self) -> None:
        self.call("/resume", {})
        self.may_be_paused = False

    def confirm_label(self) -> None:
        try:
            found = self._stored_label(timeout=None)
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
            if isinstance(error, RequestFailed) and error.status is None:
                raise ServerLost(str(error)) from None
            self.confirm_label()
            raise

    def _stored_label(self, *, timeout: float | None) -> str:
        reply = self.call("/weight_info", timeout=timeout)
        if not isinstance(reply, dict) or "weight_version" not in reply:
            raise RequestFailed(self.url("/weight_info"), 404, "with no weight_version")
        return str(reply["weight_version"])
