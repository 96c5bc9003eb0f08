"""Requests to an OpenAI-compatible server. The `openai` package sends and retries them."""

import json
import os
import posixpath
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import openai

from megatron_mpo.config import Config
from megatron_mpo.errors import UserError

KEY_VARIABLE = "OPENAI_API_KEY"


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    concurrency: int
    timeout: float
    retries: int

    @classmethod
    def of(cls, cfg: Config) -> Self | None:
        """The server that the options name, if they name one."""
        options = cfg.generation
        if not options.server:
            return None
        model = options.served_model_name or str(cfg.checkpoint.pretrained_checkpoint)
        return cls(options.server, model, options.concurrency, options.timeout, options.retries)

    def __post_init__(self) -> None:
        parts = urllib.parse.urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise UserError(f"--server must be like http://host:8000/v1. A key belongs in {KEY_VARIABLE}.")


@dataclass(frozen=True)
class ServedModel:
    """A model as the server lists it. Servers differ in what they say."""

    name: str
    root: str | None = None  # where it was loaded from
    max_length: int | None = None  # of a prompt and its response
    owner: str | None = None  # such as vllm or sglang


class RequestFailed(UserError):
    """`status` is None if no reply came."""

    def __init__(self, url: str, status: int | None, reason: str) -> None:
        super().__init__(f"{url} answered {reason}." if status else f"{url} did not answer: {reason}.")
        self.status, self.reason = status, reason


class Client:
    """The key goes only to the server's own address, since no redirect is followed, and is in no message."""

    def __init__(self, server: Server, *, on_retry: Callable[[], None] = lambda: None) -> None:
        self.server, self._key = server, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} must hold only printable ASCII characters.")
        # No connection is kept, because a request that is sent only once must not meet one that the server has closed.
        limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=None, max_keepalive_connections=0)
        self._client = openai.OpenAI(
            base_url=server.url,
            api_key=self._key or "unsent",
            on_retry=lambda _: on_retry(),
            http_client=openai.DefaultHttpxClient(follow_redirects=False, limits=limits),
        )
        unsent = ["OpenAI-Organization", "OpenAI-Project", *([] if self._key else ["Authorization"])]
        self._headers = dict.fromkeys(unsent, openai.omit)

    def url(self, route: str) -> str:
        """A route that starts with a slash lies beside /v1, and any other in it."""
        base = self.server.url.rstrip("/")
        return base.removesuffix("/v1") + route if route.startswith("/") else f"{base}/{route}"

    def call(self, route: str, body: Any = None, *, retries: int = 0, timeout: float | None = None) -> Any:
        """POST `body`, or without one GET. Returns the reply's JSON, or None if it is not JSON."""
        url, seconds = self.url(route), min(timeout or self.server.timeout, self.server.timeout)
        options: openai.RequestOptions = {"headers": self._headers, "max_retries": retries, "timeout": seconds}
        try:
            if body is None:
                content = self._client.get(url, cast_to=bytes, options=options)
            else:
                content = self._client.post(url, cast_to=bytes, body=body, options=options)
        except openai.APIStatusError as error:
            reason = f"{error.status_code} {self._without_key(error.response.text)[:300]!r}"
            raise RequestFailed(url, error.status_code, reason) from None
        except openai.APIConnectionError as error:
            raise RequestFailed(url, None, self._without_key(str(error.__cause__ or error)).rstrip(".")) from None
        try:
            return json.loads(content)
        except ValueError:
            return None

    def served_model(self) -> ServedModel:
        """The server's entry for the model. If it lists none, the first real request shows whether that is a fault."""
        wanted = self.server.model
        try:
            listed = {
                each["id"]: ServedModel(each["id"], each.get("root"), each.get("max_model_len"), each.get("owned_by"))
                for each in self.call("models", timeout=10)["data"]
            }
        except (RequestFailed, LookupError, TypeError, AttributeError):
            return ServedModel(wanted)
        for name in (wanted, *listed):  # ./export and export/ are the folder export
            if name in listed and posixpath.normpath(str(name)) == posixpath.normpath(wanted):
                return listed[name]
        if any(each.owner == "vllm" for each in listed.values()):  # others answer to names that they do not list
            raise UserError(
                f"{self.server.url} does not serve {wanted}, but {', '.join(listed)}. If that is the same model, give "
                "its name as --served-model-name."
            )
        return ServedModel(wanted)

    def close(self) -> None:
        self._client.close()

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text
