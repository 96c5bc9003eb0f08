"""Read a server's replies. Each field that is used is checked here, and a fault is a `ValueError` that names it."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

# vLLM writes -9999 for a log-prob that is not finite, and rounding can put one a little above 0.
Logprob = Annotated[float, Field(gt=-9999, le=1e-3, allow_inf_nan=False)]
TokenIds = list[NonNegativeInt]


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


class _Choice(Reply):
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
        return cls(text, choice.finish_reason in ("length", "content_filter"), tokens, logprobs, prompt)
