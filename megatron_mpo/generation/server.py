"""Generate on an OpenAI-compatible server, such as vLLM or SGLang."""

import io
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from megatron_mpo.data.chat import with_json_arguments
from megatron_mpo.data.formats.rollouts import FINISH_REASONS
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.data.prompts import expand_prompt
from megatron_mpo.errors import UserError
from megatron_mpo.generation.client import Client, RequestFailed, ServedModel, Server
from megatron_mpo.generation.generator import Generator, Outcome, Request, RolloutFields, Sampling
from megatron_mpo.records import Grid, Media

# Not all servers accept these fields. All but the first override what vLLM takes from a model's generation config.
_EXTENSIONS = {"return_token_ids": True, "top_k": -1, "repetition_penalty": 1.0, "min_p": 0.0}
_EXTENSIONS |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
_RETRIED_STATUSES = (408, 409, 429)  # by the client, as is every status from 500
_TOO_EARLY = 425
_RETRYING = "Some requests are failing, and are tried again."


@dataclass(frozen=True)
class _Call:
    """The request for one response."""

    body: dict[str, Any]  # which any server takes
    extensions: dict[str, Any]
    prompt: list[int]  # the tokens that training will see


class ServerGenerator(Generator):
    """Sends one request for each response, because some servers ignore `n`. Prefix caching makes up for it."""

    advice = " Finished prompts are kept: run the same command to resume."  # after a fault that may pass

    def __init__(
        self,
        server: Server,
        model: ServedModel,
        preprocessor: Preprocessor,
        sampling: Sampling,
        *,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(preprocessor, sampling)
        if model.max_length and sampling.max_tokens >= model.max_length:
            raise UserError(
                f"--max-new-tokens {sampling.max_tokens} leaves no room for a prompt in the {model.max_length:,} "
                f"tokens that {server.url} takes. Lower it, or raise the server's --max-model-len."
            )
        self._client = Client(server, on_retry=lambda: self._say_once(_RETRYING))
        self._server, self.model, self.concurrency, self._say = server, model, server.concurrency, say
        self._pool, self._has_extensions = ThreadPoolExecutor(server.concurrency), True
        self._fatal_error, self._has_given_up = "", threading.Event()
        self._said: set[str] = set()

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for responses in [self._submit(request) for request in requests]:
            try:
                outcomes.append(list(responses))
            except BadExample as fault:
                outcomes.append(fault)
        return outcomes

    def close(self) -> None:
        """Abandon the requests that are under way."""
        self._give_up("The requests were abandoned.")
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _give_up(self, reason: str) -> UserError:
        """Send no more requests. Returns the error that each then raises, which has the first reason given."""
        self._fatal_error = self._fatal_error or reason
        self._has_given_up.set()
        return UserError(self._fatal_error)

    def _submit(self, request: Request) -> Iterator[RolloutFields]:
        try:
            prompt = self._prompt(request)
        except BadExample as fault:  # its image has become unreadable
            return self._pool.map(_raise, [fault])
        settings = self.sampling
        body = {"model": self.model.name, "temperature": settings.temperature, "top_p": settings.top_p}
        body |= {"max_tokens": settings.max_tokens, **prompt}
        tokens = [*expand_prompt(request.encoded, self.preprocessor.media).tokens.tolist(), *request.prefill]
        extensions = self._extensions(body, tokens)
        seeds = ((request.seed + number) % 2**31 for number in range(request.count))
        return self._pool.map(self._complete, [_Call(body | {"seed": seed}, extensions, tokens) for seed in seeds])

    def _extensions(self, body: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
        if "messages" not in body:  # as text, a rendered chat could get a second BOS
            return _EXTENSIONS | {"logprobs": 0, "prompt": tokens}
        # vLLM otherwise wants a parser for tool calls. With "none" it keeps the tools in the prompt, unlike SGLang.
        choice = {"tool_choice": "none"} if "tools" in body and self.model.owner != "sglang" else {}
        return _EXTENSIONS | {"logprobs": True} | choice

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

    def _complete(self, call: _Call) -> RolloutFields:
        if not self._has_extensions:
            return self._post(call.body, call.prompt)
        try:
            return self._post(call.body | call.extensions, call.prompt)
        except BadExample:
            rollout = self._post(call.body, call.prompt)  # if this is refused too, the extensions were not the cause
            self._has_extensions = False
            self._say_once("The server refuses logprobs or vLLM's own fields, so they are no longer sent.")
            return rollout

    def _post(self, body: dict[str, Any], prompt: list[int]) -> RolloutFields:
        """The client retries a request that fails. This loop is for the replies that ask for another try."""
        route, retries = "chat/completions" if "messages" in body else "completions", self._server.retries
        url, reason = self._client.url(route), "its reply held no valid completion"
        for attempt in range(retries + 1):
            if attempt:
                self._say_once(_RETRYING)
            if self._has_given_up.wait(min(attempt**2 / 2, 60)):  # once one request has given up, all do
                break
            try:
                reply = self._client.call(route, body, retries=retries - attempt)
                choice = reply["choices"][0]
                self._check_prompt(reply.get("prompt_token_ids") or choice.get("prompt_token_ids"), prompt)
                return self._rollout(choice)
            except RequestFailed as error:
                status, reason = error.status, error.reason
                if status in (400, 413, 422):  # such as a prompt that is too long
                    raise BadExample("refused", f"{url} answered {reason}") from None
                if not status or status >= 500 or status in _RETRIED_STATUSES:
                    break
                if status != _TOO_EARLY:
                    advice = " Check --server and --served-model-name." if status == 404 else self.advice
                    raise self._give_up(f"{error}{advice}") from None
            except (ValueError, LookupError, TypeError, AttributeError):
                reason = "its reply held no valid completion"
        raise self._give_up(f"{url} failed {retries + 1} times, the last because {reason}.{self.advice}")

    def _check_prompt(self, theirs: list[int] | None, ours: list[int]) -> None:
        if not theirs:
            self._lacks("The server does not give the prompt's token ids, so nothing shows them to be training's.")
        elif theirs != ours:
            raise self._give_up(_describe_mismatch(theirs, ours, self.preprocessor))

    def _rollout(self, choice: dict[str, Any]) -> RolloutFields:
        reason, message = choice["finish_reason"], choice.get("message")
        text = choice["text"] if message is None else message.get("content")
        tokens = choice.get("token_ids") or choice.get("response_token_ids")  # vLLM's name, and SGLang's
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
        given = choice.get("logprobs") or {}
        logprobs = given.get("token_logprobs") or [each["logprob"] for each in given.get("content") or []]
        rollout: RolloutFields = {"text": text, "finish_reason": reason}
        if not tokens:
            self._lacks("The server gives no token ids, so training will tokenize the text, and have no old log-probs.")
        elif not self._knows_logprobs():
            self._say_once("Log-probs are not kept: servers differ on whether they apply the temperature to them.")
        elif len(logprobs) == len(tokens):
            rollout["logprobs"] = logprobs
        else:
            self._lacks("The server does not give a log-prob for every token, so none are kept.")
        return rollout | ({"token_ids": tokens} if tokens else {})

    def _knows_logprobs(self) -> bool:
        """Whether the server's log-probs are known to be at the sampling temperature."""
        return self.sampling.temperature == 1

    def _lacks(self, what: str) -> None:
        self._say_once(what)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


class PolicyGenerator(ServerGenerator):
    """For a training run, which needs token ids and log-probs, and has checked at what temperature those are."""

    advice = ""

    def _extensions(self, body: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
        end = self.preprocessor.chat.end_token  # a base model's generation config does not stop there
        return super()._extensions(body, tokens) | ({} if end is None else {"stop_token_ids": [end]})

    def _complete(self, call: _Call) -> RolloutFields:
        rollout = self._post(call.body | call.extensions, call.prompt)
        tokens = rollout["token_ids"]
        return rollout | {"text": self.decode(tokens if rollout["finish_reason"] == "length" else tokens[:-1])}

    def _knows_logprobs(self) -> bool:
        return True

    def _lacks(self, what: str) -> None:
        raise self._give_up(
            f"{what.partition(', so')[0]}. A training run needs a vLLM that has `return_token_ids`, with no proxy that "
            "drops fields."
        )


def _raise(fault: BadExample) -> RolloutFields:
    raise fault


def _describe_mismatch(theirs: list[int], ours: list[int], preprocessor: Preprocessor) -> str:
    features = preprocessor.media.feature_ids
    first = next(place for place, (a, b) in enumerate(itertools.zip_longest(theirs, ours)) if a != b)
    shown = [preprocessor.chat.tokenizer.decode(each[max(0, first - 4) : first + 8]) for each in (theirs, ours)]
    counts = [sum(token in features for token in each) for each in (theirs, ours)]
    cause = (
        "The likely cause is another chat template or tokenizer. Serve the files of --pretrained-checkpoint, and give "
        "the server any --chat-template that is given here."
    )
    if counts[0] != counts[1]:
        cause = (
            f"It makes {counts[0]:,} image tokens, not {counts[1]:,}. Give it the same min_pixels and max_pixels, or "
            "cap on tiles, in --mm-processor-kwargs."
        )
    elif counts[1]:
        cause += (
            " If it has those, it has rearranged a turn's parts: start it with --chat-template-content-format openai."
        )
    return (
        f"The server reads a prompt as other tokens than training does, so its responses cannot be used. At token "
        f"{first:,} it has {shown[0]!r}, and training {shown[1]!r}. {cause}"
    )
