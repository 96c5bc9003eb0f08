"""Requests to an OpenAI-compatible server, and its replies.

Each field of a reply that is used is checked here, and a fault is a `ValueError` that names it. The `openai` package is
not used, because it sends what its own variables hold, such as keys and headers, to any server.
"""

import contextlib
import functools
import ipaddress
import math
import os
import posixpath
import threading
import time
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import httpx2
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from megatron_mpo.config.schema import GenerationConfig
from megatron_mpo.errors import UserError

# vLLM writes -9999 for a log-prob that is not finite, and rounding can put one a little above 0.
Logprob = Annotated[float, Field(gt=-9999, le=1e-3, allow_inf_nan=False)]
TokenIds = list[NonNegativeInt]


KEY_VARIABLE = "MEGATRON_MPO_API_KEY"
FIRST_DELAY, LONGEST_DELAY = 0.5, 8.0  # seconds before a request is tried again, unless the server asks for more
SHORT_TIMEOUT = 10.0  # for a request that gives the server no work
_CUT_OFF = ("length", "content_filter")
_PASSING_STATUSES = (200, 408, 409, 425, 429)  # as is every status from 500. With 200, the reply was not valid


class Reply(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def read(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            field, found = ".".join(map(str, first["loc"])) or "the reply", repr(first["input"])
            shown = f" is {found}" if len(found) < 40 and first["type"] != "missing" else ""
            raise ValueError(f"{field}{shown}: {first['msg']}") from None


class ServedModel(Reply):
    """A model as the server lists it. Servers differ in what they say."""

    id: str
    root: str | None = None  # where it was loaded from
    max_model_len: PositiveInt | None = None  # of a prompt and its response
    owned_by: str | None = None  # such as vllm or sglang

    @property
    def origin(self) -> str:
        return self.root or self.id


class ModelList(Reply):
    data: list[ServedModel]


class WeightInfo(Reply):
    weight_version: str


class WorldSize(Reply):
    world_size: PositiveInt


class _Message(Reply):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[object] | None = None


class _Token(Reply):
    logprob: Logprob


class _Logprobs(Reply):
    content: list[_Token] | None = None  # from the chat route
    token_logprobs: list[Logprob] | None = None  # from the route for plain text


class VersionSpan(Reply):
    version: str  # the label of the weights
    start: NonNegativeInt
    end: NonNegativeInt


class Extras(Reply):
    """What vLLM can add to a response for a training run."""

    routed_experts: str | None = None  # a .npy file in base64
    sampling_mask: list[TokenIds] | None = None
    weight_versions: list[VersionSpan] | None = None


class _Choice(Extras):
    finish_reason: Literal["stop", "eos", "tool_calls", "length", "content_filter"]
    text: str | None = None
    message: _Message = _Message()
    # vLLM's name, and SGLang's
    token_ids: TokenIds | None = Field(None, validation_alias=AliasChoices("token_ids", "response_token_ids"))
    prompt_token_ids: TokenIds | None = None
    logprobs: _Logprobs | None = None


class _Choices(Reply):
    choices: Annotated[list[_Choice], Field(min_length=1, max_length=1)]
    prompt_token_ids: TokenIds | None = None


@dataclass(frozen=True)
class Completion:
    """One response. A list is empty if the server has not given it."""

    text: str | None  # None if the server has taken reasoning or tool calls out of it
    is_cut_off: bool
    token_ids: list[int]
    logprobs: list[float]
    prompt_token_ids: list[int]
    extras: Extras

    @classmethod
    def read(cls, content: bytes, *, vocab_size: int, max_tokens: int) -> Self:
        reply = _Choices.read(content)
        (choice,) = reply.choices
        message, given = choice.message, choice.logprobs or _Logprobs()
        tokens, prompt = choice.token_ids or [], reply.prompt_token_ids or choice.prompt_token_ids or []
        logprobs = given.token_logprobs or [each.logprob for each in given.content or ()]
        text = message.content if choice.text is None else choice.text
        if message.reasoning or message.reasoning_content or message.tool_calls:
            text = None
        elif text is None and not tokens:
            raise ValueError("the response has neither text nor token_ids")
        if (largest := max(tokens + prompt, default=0)) >= vocab_size:
            raise ValueError(f"the token id {largest} is outside the model's vocabulary of {vocab_size:,}")
        if len(tokens) > max_tokens:
            raise ValueError(f"the response has {len(tokens):,} token_ids, and max_tokens was {max_tokens}")
        if tokens and logprobs and len(logprobs) != len(tokens):
            raise ValueError(f"the response has {len(tokens):,} token_ids and {len(logprobs):,} logprobs")
        return cls(text, choice.finish_reason in _CUT_OFF, tokens, logprobs, prompt, choice)


def read_answer(content: bytes) -> str | None:
    """The text of a chat's reply, without any reasoning that the server has taken out. None if it was cut off."""
    (choice,) = _Choices.read(content).choices
    return None if choice.finish_reason in _CUT_OFF else choice.message.content or ""


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    concurrency: int
    timeout: float
    retries: int
    api: str = "vllm"
    option: str = "--server"  # that names it
    key_variable: str = KEY_VARIABLE

    @classmethod
    def replicas(cls, options: GenerationConfig, checkpoint: str | None) -> list[Self]:
        """The servers that the options name, if any. They serve `checkpoint`, unless the options name a model."""
        model, limits = options.served_model_name or str(checkpoint), (options.concurrency, options.timeout)
        return [cls(url, model, *limits, options.retries, options.server_api) for url in options.server]

    @classmethod
    def of_other_model(cls, url: str, options: GenerationConfig, *, option: str, key_variable: str) -> Self:
        """The server of a judge, a reward model or a teacher. It has the limits of --server, and a key of its own."""
        limits = options.concurrency, options.timeout, options.retries
        return cls(url, "", *limits, option=option, key_variable=key_variable)

    def __post_init__(self) -> None:
        with contextlib.suppress(httpx2.InvalidURL):
            url = httpx2.URL(self.url)
            if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query):
                return
        raise UserError(f"{self.option} must be like http://host:8000/v1. A key belongs in {self.key_variable}.")

    def may_use_proxy(self, *, has_key: bool) -> bool:
        """A proxy cannot reach this machine's loopback, and it can read a key that is sent without TLS."""
        parts = urllib.parse.urlsplit(self.url)
        try:
            address = ipaddress.ip_address(parts.hostname or "")
            is_local = address.is_loopback or address.is_unspecified
        except ValueError:
            is_local = parts.hostname == "localhost"
        return not is_local and (parts.scheme == "https" or not has_key)


class RequestFailed(UserError):
    """`status` is None if no reply came."""

    def __init__(self, url: str, status: int | None, reason: str, *, timed_out: bool = False, wait: int = 0) -> None:
        super().__init__(f"{url} answered {status} {reason}." if status else f"{url} did not answer: {reason}.")
        self.status, self.timed_out = status, timed_out
        self.wait = wait  # the seconds that the server asks for before another try

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in _PASSING_STATUSES


class Client:
    """The key goes only to the server's own address, since no redirect is followed, and is in no message."""

    def __init__(self, server: Server, *, on_retry: Callable[[RequestFailed], None] = lambda _: None) -> None:
        self.server, self._on_retry, self._key = server, on_retry, os.environ.get(server.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{server.key_variable} must hold only printable ASCII characters.")
        # No connection is kept, because a request that is sent only once must not meet one that the server has closed.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        # A client that is given a transport reads no proxy from the environment.
        direct = None if server.may_use_proxy(has_key=bool(self._key)) else httpx2.HTTPTransport(limits=limits)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx2.Client(headers=headers, limits=limits, transport=direct)
        self.closed = threading.Event()

    def url(self, route: str) -> str:
        """A route that starts with a slash lies beside /v1, and any other in it."""
        base = self.server.url.rstrip("/")
        return base.removesuffix("/v1") + route if route.startswith("/") else f"{base}/{route}"

    def call(
        self,
        route: str,
        body: Any = None,
        *,
        read: Callable[[bytes], Any] = bytes,
        retries: int = 0,
        timeout: float | None = None,
        within: float = math.inf,
    ) -> Any:
        """POST `body`, or without one GET. `read` turns the reply into the result, or raises `ValueError`.

        `timeout` is for each try, and `within` for them all.
        """
        url, seconds, delay = self.url(route), timeout or self.server.timeout, FIRST_DELAY
        deadline = time.monotonic() + within
        for _ in range(retries):
            try:
                return self._send(url, body, read, min(seconds, within))
            except RequestFailed as error:
                pause = max(delay, error.wait)
                within = deadline - time.monotonic() - pause
                if self.closed.is_set() or not error.may_pass or within <= 0:
                    raise
                self._on_retry(error)
                self.closed.wait(pause)
            delay = min(2 * delay, LONGEST_DELAY)
        return self._send(url, body, read, min(seconds, within))

    def served_model(self) -> ServedModel:
        """The server's entry for the model. If it lists none, the first real request shows whether that is a fault."""
        wanted = self.server.model
        try:
            listed = {each.id: each for each in self.call("models", read=ModelList.read, timeout=SHORT_TIMEOUT).data}
        except RequestFailed:
            return ServedModel(id=wanted)
        for name in (wanted, *listed):  # ./export and export/ are the folder export
            if name in listed and posixpath.normpath(name) == posixpath.normpath(wanted):
                return listed[name]
        if any(each.owned_by == "vllm" for each in listed.values()):  # others answer to names that they do not list
            raise UserError(
                f"{self.server.url} does not serve {wanted}, but {', '.join(listed)}. If that is the same model, give "
                "its name as --served-model-name."
            )
        return ServedModel(id=wanted)

    @functools.cached_property
    def sole_model(self) -> ServedModel:
        """The one model of a server that is named by its URL alone."""
        listed = self.call("models", read=ModelList.read, timeout=SHORT_TIMEOUT, retries=2).data
        if len({each.origin for each in listed}) != 1:
            raise UserError(f"{self.server.url} must serve one model, and lists {len(listed)}.")
        return listed[0]

    def close(self) -> None:
        """Send no more requests, and repeat none."""
        self.closed.set()

    def _send(self, url: str, body: Any, read: Callable[[bytes], Any], timeout: float) -> Any:
        if self.closed.is_set():
            raise RequestFailed(url, None, "the request was abandoned")
        limits = httpx2.Timeout(timeout, connect=min(timeout, 60))
        try:
            reply = self._http.request("GET" if body is None else "POST", url, json=body, timeout=limits)
        except httpx2.RequestError as error:
            reason = self.without_key(str(error) or type(error).__name__).rstrip(".")
            raise RequestFailed(url, None, reason, timed_out=isinstance(error, httpx2.ReadTimeout)) from None
        if not reply.is_success:
            reason, wait = repr(self.without_key(reply.text)[:300]), reply.headers.get("Retry-After", "")
            if reply.status_code in (401, 403):
                reason += f". Its key belongs in {self.server.key_variable}"
            raise RequestFailed(url, reply.status_code, reason, wait=min(int(wait), 60) if wait.isdecimal() else 0)
        try:
            return read(reply.content)
        except ValueError as error:
            raise RequestFailed(url, 200, f"with a reply that is not valid: {self.without_key(str(error))}") from None

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text
