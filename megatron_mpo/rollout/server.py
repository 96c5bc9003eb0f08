"""Generate on an OpenAI-compatible server, such as vLLM or SGLang."""

import functools
import io
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any, Self

import numpy as np

from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.template import with_json_arguments
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import decode_image
from megatron_mpo.data.media.processor import MediaProcessor, expand_prompt
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.errors import UserError
from megatron_mpo.records import Grid, Media, Message, Trajectory
from megatron_mpo.rollout.client import Client, Completion, RequestFailed, ServedModel, Server
from megatron_mpo.rollout.sampler import Outcome, Request, ResponseGenerator, Sampling
from megatron_mpo.rollout.vllm import NO_ROUTE, REPLACED, TOKEN_ROUTE, stored_label

# These override what vLLM takes from a model's generation config. OpenAI's interface lacks some.
_NO_DEFAULTS: dict[str, Any] = {
    "top_k": -1,
    "repetition_penalty": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_EXTENSIONS = {"return_token_ids": True} | _NO_DEFAULTS


@dataclass(frozen=True)
class Call:
    """The request for one response."""

    body: dict[str, Any]  # which any server takes
    extensions: dict[str, Any]
    prompt: list[int]  # the tokens that training will see


class ServerGenerator(ResponseGenerator):
    """Sends one request for each response, because some servers ignore `n`. Prefix caching makes up for it."""

    if_it_fails = " Finished prompts are kept: run the same command to resume."
    if_it_lacks_fields = (
        "Use vLLM or SGLang, with no gateway that drops fields. If the server has only OpenAI's interface, pass "
        "--server-api openai: its own chat template and sampling defaults then apply, and it gives text alone."
    )
    _keeps_logprobs = False

    def __init__(
        self,
        server: Server,
        model: ServedModel,
        preprocessor: Preprocessor,
        sampling: Sampling,
        *,
        say: Callable[[str], None],
        pool: ThreadPool | None = None,
    ) -> None:
        """Generators that share a `pool` of threads have no more requests under way than one would."""
        super().__init__(preprocessor, sampling)
        if model.max_model_len and sampling.max_tokens >= model.max_model_len:
            raise UserError(
                f"--max-new-tokens {sampling.max_tokens} leaves no room for a prompt in the {model.max_model_len:,} "
                f"tokens that {server.url} takes. Lower it, or raise the server's --max-model-len."
            )
        self._client = Client(server, on_retry=self._say_first_retry)
        self._server, self.model, self.concurrency, self._say = server, model, server.concurrency, say
        self._pool = pool or ThreadPool(server.concurrency)  # an executor's would keep a stopped run from exiting
        self._close_pool = (lambda: None) if pool else weakref.finalize(self, self._pool.close)
        # Each turn of each episode sends its images again.
        self._image_url = functools.lru_cache(4 * server.concurrency)(functools.partial(as_png, preprocessor.media))
        self._fatal_error, self._has_retried, self._watches_label = "", False, False

    @classmethod
    def connect(
        cls, server: Server, preprocessor: Preprocessor, sampling: Sampling, *, say: Callable[[str], None]
    ) -> Self:
        """A generator for the weights that the server has loaded. It refuses any that a training run has sent."""
        generator = cls(server, Client(server).served_model(), preprocessor, sampling, say=say)
        if server.api == "vllm" or generator.model.owned_by == "vllm":
            generator._watches_label = generator._check_label()
        if server.api == "vllm":
            generator._keeps_logprobs = generator._has_usable_logprobs()
            if not generator._keeps_logprobs:
                say(
                    "The server's log-probs are not from after the temperature and before top-p, so they are not kept. "
                    "GRPO will score these rollouts with its starting weights."
                )
        return generator

    def attempt(self, requests: Sequence[Request]) -> list[Outcome]:
        return list(self.outcomes(requests))

    def outcomes(self, requests: Sequence[Request]) -> Iterator[Outcome]:
        for responses in [self._submit(request) for request in requests]:
            try:
                yield list(responses)
            except BadExample as fault:
                yield fault
        if self._watches_label:  # a run may have begun meanwhile
            self._check_label()

    def close(self) -> None:
        """Abandon the requests that are under way."""
        self._give_up("The requests were abandoned.")
        self._close_pool()

    def _give_up(self, reason: str) -> UserError:
        """Send no more requests. Returns the error that each then raises, which has the first reason given."""
        self._fatal_error = self._fatal_error or reason
        self._client.close()
        return UserError(self._fatal_error)

    def _check_label(self) -> bool:
        """Refuse a server whose weights a training run has replaced. Returns whether it has a label to tell by."""
        try:
            label = stored_label(self._client, retries=self._server.retries)
        except RequestFailed as error:
            if error.may_pass or self._watches_label:
                raise self._failed(error) from None
            return False  # a gateway may forbid the routes beside /v1
        if label and label.startswith(REPLACED):
            raise self._give_up(
                f"A training run has replaced the weights of {self._server.url}, so it is not {self.model.id}. Restart "
                "it, on that model or on the run's export."
            )
        return label is not None

    def _has_usable_logprobs(self) -> bool:
        """Whether the server's log-probs are from after the temperature and before top-p. Servers differ, so ask."""
        needs_temperature, has_top_p = self.sampling.temperature not in (0, 1), self.sampling.top_p < 1
        if not (needs_temperature or has_top_p):
            return True
        # So low a top-p leaves only the likeliest token, whose log-prob after top-p is 0.
        body = _EXTENSIONS | {"model": self.model.id, "prompt": "The", "max_tokens": 1, "top_p": 1e-6, "logprobs": 0}
        try:
            cold, hot = (sum(self._call(body | {"temperature": each}).logprobs) for each in (0.1, 2.0))
        except RequestFailed:  # if the server is at fault, the first real request says so
            return False
        if hot > -1e-6:  # vLLM applies both or neither
            return not has_top_p
        return cold > hot / 2 or not needs_temperature

    def _submit(self, request: Request) -> Iterator[Trajectory]:
        try:
            prompt = self._token_prompt(request) if request.placeholder_tokens else self._prompt(request)
        except BadExample as fault:  # its image has become unreadable
            return map(_raise, [fault])
        settings = self._settings | {"max_tokens": request.max_tokens or self.sampling.max_tokens}
        tokens = [*expand_prompt(request.encoded, self.preprocessor.media).tokens.tolist(), *request.prefill]
        body, seeds = {"model": self.model.id, **prompt}, [(request.seed + n) % 2**31 for n in range(request.count)]
        if request.placeholder_tokens:
            settings = _NO_DEFAULTS | settings | self._stops | {"logprobs": 0}
            calls = [Call(body | {"sampling_params": settings | {"seed": seed}}, {}, tokens) for seed in seeds]
        else:
            calls = [Call(body | settings | {"seed": seed}, self._extensions(body, tokens), tokens) for seed in seeds]
        complete = self._complete if self._server.api == "vllm" else self._complete_as_text
        return self._pool.imap(complete, calls)

    @property
    def _timeout(self) -> float:
        return self._server.timeout

    @property
    def _settings(self) -> dict[str, Any]:
        return {"temperature": self.sampling.temperature, "top_p": self.sampling.top_p}

    @property
    def _stops(self) -> dict[str, Any]:
        end = self.preprocessor.chat.end_token  # a base model's generation config does not stop there
        ids = [*([] if end is None else [end]), *self.preprocessor.media.stop_ids]
        return {"stop_token_ids": ids} if ids else {}

    def _extensions(self, body: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
        common = _EXTENSIONS | self._stops
        if "messages" not in body:  # as text, a rendered chat could get a second BOS
            return common | {"logprobs": 0, "prompt": tokens}
        # vLLM otherwise wants a parser for tool calls. With "none" it keeps the tools in the prompt, unlike SGLang.
        choice = {"tool_choice": "none"} if "tools" in body and self.model.owned_by != "sglang" else {}
        return common | {"logprobs": True} | choice

    def _token_prompt(self, request: Request) -> dict[str, Any]:
        media = zip(request.encoded.media, request.encoded.grids, strict=True)
        parts = [{"type": "image_url", **self._image_part(*pair)["image_url"]} for pair in media]
        return {"token_ids": list(request.placeholder_tokens), "content_parts": parts, "return_token_ids": True}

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
        messages = as_messages(sample.prompt, media)
        options = chat.date_arguments | sample.template_options
        tools = {"tools": options.pop("tools")} if "tools" in options else {}
        return {"messages": messages, **tools, **({"chat_template_kwargs": options} if options else {})}

    def _image_part(self, media: Media, grid: Grid) -> dict[str, Any]:
        """An image as a message part. It is sent at its training size, so that the server does not resize it."""
        if media.kind != "image":
            raise UserError("A server would sample different video frames than training does. Sample without --server.")
        return {"type": "image_url", "image_url": {"url": self._image_url(media, grid)}}

    def _complete(self, call: Call) -> Trajectory:
        return self._trajectory(self._reply(call))

    def _reply(self, call: Call) -> Completion:
        try:
            reply = self._post(call.body | call.extensions)
        except BadExample as refusal:
            if not call.extensions:
                raise
            self._post(call.body)  # if this is refused too, the prompt is the cause
            raise self._lacks(f"refuses a request for token ids and log-probs: {refusal}") from None
        if not (reply.token_ids and reply.prompt_token_ids):
            raise self._lacks(f"does not give the {'prompt' if reply.token_ids else 'response'}'s token ids.")
        if self._keeps_logprobs and not reply.logprobs:
            raise self._lacks("gives no log-probs.")
        if reply.prompt_token_ids != call.prompt:
            raise self._give_up(_describe_mismatch(reply.prompt_token_ids, call.prompt, self.preprocessor))
        return reply

    def _trajectory(self, reply: Completion) -> Trajectory:
        tokens = reply.token_ids
        # The server's own text may lack reasoning, tool calls and special tokens, such as those around a box.
        return Trajectory(
            text=self.decode(tokens if reply.is_cut_off else tokens[:-1]),
            token_ids=np.array(tokens, np.int32),
            sampler_logprobs=np.array(reply.logprobs) if self._keeps_logprobs else None,
            truncated=reply.is_cut_off,
        )

    def _complete_as_text(self, call: Call) -> Trajectory:
        if (reply := self._post(call.body)).text is None:
            raise self._give_up(
                "The server strips reasoning or tool calls from its responses. Start it without those parsers."
            )
        return Trajectory(text=reply.text, truncated=reply.is_cut_off)

    def _call(self, body: dict[str, Any]) -> Completion:
        vocab_size = self.preprocessor.media.config.get_text_config().vocab_size
        most = body.get("sampling_params", body)["max_tokens"]
        read = functools.partial(Completion.read, vocab_size=vocab_size, max_tokens=most)
        route = TOKEN_ROUTE if "token_ids" in body else "chat/completions" if "messages" in body else "completions"
        return self._client.call(route, body, read=read, retries=self._server.retries, timeout=self._timeout)

    def _post(self, body: dict[str, Any]) -> Completion:
        try:
            return self._call(body)
        except RequestFailed as error:
            if error.status in (400, 413, 422):  # such as a prompt that is too long
                raise BadExample("refused", str(error).rstrip(".")) from None
            if error.status in NO_ROUTE and "token_ids" in body:
                raise self._give_up(f"{error} Episodes need a vLLM that was started with --enable-scale-out.") from None
            raise self._failed(error) from None

    def _failed(self, error: RequestFailed) -> UserError:
        tries = f" The request failed {self._server.retries + 1} times." if error.may_pass and self._has_retried else ""
        advice = " Check --server and --served-model-name." if error.status == 404 else self.if_it_fails
        return self._give_up(f"{error}{tries}{advice}")

    def _lacks(self, fault: str) -> UserError:
        return self._give_up(f"The server {fault.rstrip('.')}. {self.if_it_lacks_fields}")

    def _say_first_retry(self, error: RequestFailed) -> None:
        if not self._has_retried:
            self._has_retried = True
            self._say(f"Some requests are failing, and are tried again. {error}")


def as_messages(turns: Sequence[Message], media: Iterator[dict[str, Any]]) -> list[Message]:
    """A chat as a server takes it. `media` has the part for each of its images."""
    messages = []
    for turn in turns:
        parts = [part if part["type"] == "text" else next(media) for part in turn["content"]]
        is_text = all(part["type"] == "text" for part in parts)
        fields = {name: value for name, value in turn.items() if name != "weight"}
        fields["content"] = "".join(part["text"] for part in parts) if is_text else parts
        messages.append(with_json_arguments(fields) if "tool_calls" in fields else fields)
    return messages


def image_url(file: str | bytes, longest_side: int | None = None) -> str:
    """An image file as a data URI, upright and in RGB. With a `longest_side` it is a JPEG, and else it is exact."""
    image, content = decode_image(file), io.BytesIO()
    if longest_side:
        image.thumbnail((longest_side, longest_side))
        image.save(content, "JPEG", quality=92)
    else:
        image.save(content, "PNG", compress_level=1)
    return data_uri(content.getvalue(), "image/jpeg" if longest_side else "image/png")


def as_png(processor: MediaProcessor, media: Media, grid: Grid) -> str:
    processor.image_for_server(media, grid).save(file := io.BytesIO(), "PNG")
    return data_uri(file.getvalue(), "image/png")


def _raise(fault: BadExample) -> Trajectory:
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
