"""Generate on an OpenAI-compatible server, such as vLLM or SGLang."""

import http.client
import io
import json
import os
import random
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from megatron_mpo.config import Config
from megatron_mpo.data.chat import with_json_arguments
from megatron_mpo.data.formats.rollouts import FINISH_REASONS
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.errors import UserError
from megatron_mpo.generation.generator import Generator, Outcome, Request, RolloutFields, Sampling
from megatron_mpo.records import Grid, Media

KEY_VARIABLE = "OPENAI_API_KEY"
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
# Not all servers accept these fields. The last two override what vLLM takes from a model's generation config.
_EXTENSIONS = {"return_token_ids": True, "top_k": -1, "repetition_penalty": 1.0}
_TRANSIENT_STATUSES = (408, 409, 425, 429)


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

    def weights(self) -> str | None:
        """Where the served model was loaded from, as vLLM lists it. None if the server does not say."""
        request = urllib.request.Request(f"{self.url.rstrip('/')}/models")
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=min(self.timeout, 10)) as response:
                return next(
                    (each.get("root") for each in json.load(response)["data"] if each["id"] == self.model), None
                )
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError):
            return None  # if the server is down, the first real request says so


class _Refused(Exception):
    """The server rejected a request that has the `_EXTENSIONS` fields."""


class ServerGenerator(Generator):
    """Sends one request for each response, because some servers ignore `n`. Prefix caching makes up for it."""

    def __init__(
        self, server: Server, preprocessor: Preprocessor, sampling: Sampling, *, say: Callable[[str], None]
    ) -> None:
        super().__init__(preprocessor, sampling)
        self._server, self.concurrency, self._say = server, server.concurrency, say
        self._pool, self._key = ThreadPoolExecutor(server.concurrency), os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} must hold only printable ASCII characters.")
        self._has_extensions, self._fatal_error = True, ""
        self._said: set[str] = set()

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for responses in [self._submit(request) for request in requests]:
            try:
                outcomes.append(list(responses))
            except BadExample as fault:
                outcomes.append(fault)
        return outcomes

    def _submit(self, request: Request) -> Iterator[RolloutFields]:
        settings = self.sampling
        body = {"model": self._server.model, "temperature": settings.temperature, "top_p": settings.top_p}
        body |= {"max_tokens": settings.max_tokens, **self._prompt(request)}
        seeds = ((request.seed + number) % 2**31 for number in range(request.count))
        return self._pool.map(lambda seed: self._complete(body | {"seed": seed}), seeds)

    def _prompt(self, request: Request) -> dict[str, Any]:
        sample, chat = request.sample, self.preprocessor.chat
        if isinstance(sample.prompt, str) or request.prefill:  # servers share no way to continue a chat turn
            text = (
                sample.prompt
                if isinstance(sample.prompt, str)
                else chat.render(sample.prompt, sample.template_options, add_generation_prompt=True)
            )
            return {"prompt": text + self.decode(request.prefill)}
        media = (self._image_part(*pair) for pair in zip(sample.media, request.encoded.grids, strict=True))
        messages = []
        for turn in sample.prompt:
            parts = [part if part["type"] == "text" else next(media) for part in turn["content"]]
            is_text = all(part["type"] == "text" for part in parts)
            fields = {name: value for name, value in turn.items() if name != "weight"}
            fields["content"] = "".join(part["text"] for part in parts) if is_text else parts
            messages.append(with_json_arguments(fields) if "tool_calls" in fields else fields)
        options = chat.date_arguments | sample.template_options
        tools = {"tools": options.pop("tools")} if "tools" in options else {}
        return {"messages": messages, **tools, **({"chat_template_kwargs": options} if options else {})}

    def _image_part(self, media: Media, grid: Grid) -> dict[str, Any]:
        """An image as a message part. It is sent at its training size, so that the server does not resize it."""
        if media.kind != "image":
            raise UserError("A server would sample different video frames than training does. Sample without --server.")
        self.preprocessor.media.image_for_server(media, grid).save(file := io.BytesIO(), "PNG")
        return {"type": "image_url", "image_url": {"url": data_uri(file.getvalue(), "image/png")}}

    def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._has_extensions:
            try:
                return self._post(body | _EXTENSIONS | {"logprobs": True if "messages" in body else 0})
            except _Refused:
                rollout = self._post(body)  # if this is refused too, the extensions were not the cause
                self._has_extensions = False
                self._say_once("The server refuses logprobs or vLLM's own fields, so they are no longer sent.")
                return rollout
        return self._post(body)

    def _post(self, body: dict[str, Any]) -> dict[str, Any]:
        endpoint = "chat/completions" if "messages" in body else "completions"
        url = f"{self._server.url.rstrip('/')}/{endpoint}"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        attempt = 0
        while not self._fatal_error:  # once one request has given up, all do
            wait = FIRST_WAIT * 2 ** min(attempt, 10) * random.uniform(0.5, 1)
            try:
                with urllib.request.urlopen(request, timeout=self._server.timeout) as response:
                    return self._rollout(json.load(response)["choices"][0])
            except urllib.error.HTTPError as error:
                reason = self._describe(error)
                if error.code in (400, 422) and "return_token_ids" in body:
                    raise _Refused from None
                if error.code in (400, 413, 422):  # such as a prompt that is too long
                    raise BadExample("refused", f"{url} answered {reason}") from None
                if error.code < 500 and error.code not in _TRANSIENT_STATUSES:
                    self._fatal_error = f"{url} answered {reason}."
                    break
                retry_after = error.headers.get("Retry-After", "")
                wait = max(wait, float(retry_after)) if retry_after.isdigit() else wait
            except (OSError, http.client.HTTPException) as error:
                reason = self._without_key(str(error))
            except (ValueError, LookupError, TypeError, AttributeError):
                reason = "its reply held no valid completion"
            if (attempt := attempt + 1) > self._server.retries:
                self._fatal_error = f"{url} failed {attempt} times, the last because {reason}."
            else:
                self._say_once("Some requests are failing, and are tried again.")
                time.sleep(min(wait, LONGEST_WAIT))
        raise UserError(f"{self._fatal_error} Finished prompts are kept: run the same command to resume.")

    def _rollout(self, choice: dict[str, Any]) -> dict[str, Any]:
        reason, message = choice["finish_reason"], choice.get("message")
        text = choice["text"] if message is None else message.get("content")
        tokens, logprobs = choice.get("token_ids"), choice.get("logprobs") or {}
        if message and (message.get("reasoning_content") or message.get("reasoning") or message.get("tool_calls")):
            if not tokens:
                raise UserError(
                    "The server strips reasoning or tool calls from its responses. Start it without those parsers."
                )
            text = self.decode(tokens)
        elif tokens and self.preprocessor.chat.has_content_token(decoded := self.decode(tokens)):
            text = decoded  # servers leave special tokens, such as those around a box, out of the text
        if reason not in FINISH_REASONS or reason == "abort" or not isinstance(text, str):
            raise ValueError(reason)
        logprobs = logprobs.get("token_logprobs") or [each["logprob"] for each in logprobs.get("content") or []]
        rollout: dict[str, Any] = {"text": text, "finish_reason": reason}
        if not tokens:
            self._say_once(
                "The server gives no token ids, so training will tokenize the text, and have no old log-probs."
            )
        elif self.sampling.temperature != 1:
            self._say_once("Log-probs are not kept: servers differ on whether they apply the temperature to them.")
        elif len(logprobs) == len(tokens):
            rollout["logprobs"] = logprobs
        else:
            self._say_once("The server does not give a log-prob for every token, so none are kept.")
        return rollout | ({"token_ids": tokens} if tokens else {})

    def _describe(self, error: urllib.error.HTTPError) -> str:
        try:
            detail = error.read(2**16).decode(errors="replace")
        except (OSError, http.client.HTTPException):
            detail = "with its reason cut off"
        return f"{error.code} {self._without_key(detail)[:300]!r}"

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)
