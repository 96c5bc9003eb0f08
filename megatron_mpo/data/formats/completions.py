"""Divide an example's columns into a prompt and its completions, in any of the formats.

An example that has two different prompts or responses is refused, so that neither is silently dropped.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from megatron_mpo.data.formats.turns import from_transcript, text_of, to_turns, turn
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import PROMPT_COLUMNS, QUESTIONS, RESPONSE_COLUMNS, Columns
from megatron_mpo.records import Message

Turns = list[Message]
Completion = tuple[Turns, Turns]  # a prompt and its response

CHAT_COLUMNS = {"messages", "images", "videos", "system", "history", "tools", "chat_template_kwargs", "objects"}
"""An example with any of these is a chat, even if its prompt and responses are plain strings."""
BEGUN_TURN = "begun turn"
_SCORES_A_ROUND = {"rejected_response", "rejected_messages", "rejected_images", "rejected_videos", "label"}


def responses_of(example: Columns) -> list[Any]:
    """The chosen response, then the rejected if there is one. None stands for the last of `messages`."""
    # Beside `rejected`, a column such as `answer` is something else, and must not stand in for a missing `chosen`.
    names = ("chosen",) if "rejected" in example else RESPONSE_COLUMNS
    chosen = next((example[name] for name in names if name in example), None)
    if "messages" in example and "chosen" not in example:
        is_beside = "rejected" not in example and example.keys() & {"completion", "response", "output"}
        is_unanswered = is_beside and to_turns(example["messages"], "messages", role="user")[-1]["role"] != "assistant"
        chosen = chosen if is_unanswered else None
    elif chosen is None:
        raise BadExample("missing field", f"the example has no chosen response. Its columns are {', '.join(example)}")
    if found := [example[name] for name in ("rejected_messages", "rejected", "rejected_response") if name in example]:
        return [chosen, next((each for each in found if each != ""), "")]  # a table leaves the others empty
    if example.keys() & {"rejected_images", "rejected_videos"}:
        return [chosen, chosen]
    ranked = example.get("output")
    if isinstance(ranked, list) and len(ranked) == 2 and all(isinstance(each, str) for each in ranked):
        return ranked  # LLaMA-Factory's older Alpaca format
    return [chosen]


def plain_texts(example: Columns, raw_responses: list[Any]) -> tuple[str, tuple[str, ...]] | None:
    """The prompt and responses of an example in TRL's standard format, or None for a conversational one."""
    has_turns = any(isinstance(value, list | dict) for value in (example.get("prompt"), *raw_responses))
    if has_turns or example.keys() & CHAT_COLUMNS:
        return None
    texts = [text_of(raw, "a response") for raw in raw_responses]
    if "prompt" in example:
        return text_of(example["prompt"], "prompt"), tuple(texts)
    if example.keys() & {*QUESTIONS, "input"} or all(map(from_transcript, texts)):
        return None
    return _split_common(texts)


def has_implied_prompt(example: Columns) -> bool:
    """Whether the example's only prompt is the text that its two responses begin with."""
    chosen = example.get("chosen", example.get("output"))
    texts = chosen if isinstance(chosen, list) else [chosen]
    is_text = all(isinstance(each, str) and not from_transcript(each) for each in texts)
    return is_text and not example.keys() & {"messages", *PROMPT_COLUMNS}


def _split_common(texts: list[str]) -> tuple[str, tuple[str, ...]]:
    """Split off the implicit prompt: as in TRL, the texts' common prefix without its trailing space."""
    prompt = os.path.commonprefix(texts).removesuffix(" ") if len(texts) == 2 else ""  # noqa: RUF071
    if not prompt or (prompt.isascii() and prompt.isalnum() and not texts[0].startswith(f"{prompt} ")):  # half a word
        raise BadExample(
            "missing field", "the example has no prompt column, and no prefix shared by chosen and rejected"
        )
    return prompt, tuple(text[len(prompt) :] for text in texts)


def split_completions(example: Columns, raw_responses: list[Any]) -> list[Completion]:
    """The prompt and the response, as messages, for each of `raw_responses`."""
    prompt = prompt_of(example)
    if prompt is None and not any(isinstance(raw, list | dict) or from_transcript(raw) for raw in raw_responses):
        if example.keys() & {"images", "videos"}:
            raise BadExample("missing field", "the example has images or videos but no prompt")
        if example.keys() & CHAT_COLUMNS:
            raise BadExample("missing field", "the example is a chat, but has no question")
        asked, raw_responses = _split_common([text_of(raw, "a response") for raw in raw_responses])  # type: ignore[assignment]
        prompt = [turn("user", asked)]

    responses: list[Any] = [raw if raw is None else _response(raw, is_whole=prompt is None) for raw in raw_responses]
    last: Turns = []
    if prompt and responses[0] is None:
        # In ms-swift's pairs and in unpaired examples, the response is all that follows the last question.
        is_round = example.keys() & _SCORES_A_ROUND or (responses[-1] and _is_conversation(responses[-1]))
        prompt, last = _split_last_round(prompt) if is_round else split_last(prompt)
        if "completion" in example:
            _check_completion_is_repeated(example["completion"], prompt + last)
    elif prompt and "messages" in example and prompt[-1]["role"] == "assistant":
        prompt, repeated = split_last(prompt)  # as in UltraFeedback, where `messages` is the chosen conversation
        if responses[0][-1:] != repeated:
            raise BadExample("ambiguous", "`messages` ends with an assistant message that differs from `chosen`")
    elif prompt and "messages" not in example and all(each[0]["role"] == "assistant" for each in responses):
        check_not_begun(prompt)
    responses = [last if each is None else each for each in responses]
    if prompt and not last:
        opening = prompt[:1] if "messages" in example else prompt  # which then repeats only the chosen completion
        responses = [_with_prompt(opening if n else prompt, each, is_chosen=not n) for n, each in enumerate(responses)]
    completions = [
        _after_results(prompt, each) if prompt and not _is_conversation(each) else _split_last_round(each)
        for each in responses
    ]
    if len(completions) == 2 and all(map(_is_conversation, responses)):
        completions = _split_at_first_difference(*responses) or completions
    return [(with_system(example, prompt), response) for prompt, response in completions]


def prompt_of(example: Columns) -> Turns | None:
    if "messages" in example:
        return to_turns(example["messages"], "messages", role="user")
    name = next((name for name in PROMPT_COLUMNS if name in example), None)
    if name is None:
        return None
    asked = example[name]
    if name == "instruction" and example.get("input", "") != "":
        asked = "\n".join(filter(None, (text_of(asked, name), text_of(example["input"], "input"))))
    history = example.get("history", [])
    if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise BadExample("wrong type", "history must be a list of [question, answer] pairs")
    earlier = [turn(role, said) for each in history for role, said in zip(("user", "assistant"), each, strict=True)]
    return earlier + to_turns(asked, name, role="user")


def check_not_begun(prompt: Turns, advice: str = "Make that turn the start of each response") -> None:
    """Refuse a prompt that ends with an assistant turn, which transformers and TRL would continue."""
    if prompt[-1]["role"] == "assistant":
        detail = "the prompt ends with a begun assistant turn, and a response must be a whole turn"
        raise BadExample(BEGUN_TURN, f"{detail}. {advice}")


def _response(raw: Any, *, is_whole: bool) -> Turns:
    return (is_whole and from_transcript(raw)) or to_turns(raw, "a response", role="assistant")


def split_last(turns: Turns) -> Completion:
    if len(turns) < 2 or turns[-1]["role"] != "assistant":
        raise BadExample("missing field", "a conversation must have a prompt, and end with an assistant message")
    return turns[:-1], turns[-1:]


def _is_conversation(response: Turns) -> bool:
    """Whether a response is a whole conversation, which repeats any prompt."""
    return response[0]["role"] in ("system", "user")


def _with_prompt(prompt: Turns, response: Turns, *, is_chosen: bool) -> Turns:
    """A response that is a whole conversation replaces the prompt, so it gets any system turn that it lacks."""
    if not _is_conversation(response):
        return response
    if prompt[0]["role"] == "system" and response[0]["role"] != "system":
        response = [prompt[0], *response]
    # The rejected completion may have a system turn and earlier answers of its own.
    _check_prompt_is_repeated([each for each in prompt if is_chosen or each["role"] == "user"], response)
    return response


def _split_last_round(turns: Turns) -> Completion:
    """Split a conversation at the assistant's first turn after the last question, which may be a tool call."""
    prompt, last = split_last(turns)
    asked = max((number for number, each in enumerate(prompt) if each["role"] == "user"), default=len(prompt))
    return _after_results(prompt[:asked], prompt[asked:] + last)


def _after_results(prompt: Turns, response: Turns) -> Completion:
    """Move the turns that come before the assistant speaks, such as a tool's results, to the prompt."""
    first = next((number for number, each in enumerate(response) if each["role"] == "assistant"), None)
    if first is None:
        raise BadExample("missing field", "a response has no assistant message")
    return prompt + response[:first], response[first:]


def _split_at_first_difference(chosen: Turns, rejected: Turns) -> list[Completion] | None:
    """Split two conversations where they first differ, or return None if that is not at an assistant message."""
    at = next((n for n, (one, other) in enumerate(zip(chosen, rejected, strict=False)) if one != other), None)
    if not at or chosen[at]["role"] != "assistant" or rejected[at]["role"] != "assistant":
        return None
    return [(chosen[:at], chosen[at:]), (chosen[:at], rejected[at:])]


def with_system(example: Columns, prompt: Turns) -> Turns:
    if "system" not in example:
        return prompt
    system = turn("system", text_of(example["system"], "system"))
    if prompt[0]["role"] != "system":
        return [system, *prompt]
    if prompt[0] != system:
        raise BadExample("ambiguous", "the example has both a system column and a system message, and they differ")
    return prompt


def check_one_prompt(example: Columns) -> None:
    """Refuse an example with two prompt columns, unless the first contains the second.

    Alpaca's `instruction` and `input` are exempt, as they are joined. So is a column that is not a string.
    """
    first, *others = [name for name in PROMPT_COLUMNS if name in example] or [""]
    if not isinstance(asked := example.get(first), str):
        return
    for name in others:
        is_joined = (first, name) == ("instruction", "input")
        if not is_joined and isinstance(example[name], str) and not _contains(asked, example[name]):
            advice = f"Drop one, as in --rename-columns {name}=, or rename them to instruction and input to join them"
            raise BadExample("ambiguous", f"the example has both `{first}` and `{name}`, and they differ. {advice}")


def _check_prompt_is_repeated(prompt: Sequence[Message], conversation: Sequence[Message]) -> None:
    """Refuse a response that is a whole conversation but lacks the example's prompt, which it would replace.

    Two texts match if either contains the other.
    """
    said = _texts(conversation)
    for text in _texts(prompt):
        if not any(_contains(other, text) or _contains(text, other) for other in said):
            advice = "If the conversation is right, drop the prompt's column with --rename-columns NAME="
            detail = "a response is a whole conversation that does not contain the example's prompt"
            raise BadExample("ambiguous", f"{detail}. {advice}")


def _check_completion_is_repeated(completion: object, conversation: Sequence[Message]) -> None:
    """Refuse a `completion` that would go on from the last of `messages`, which is taken for the whole response."""
    if isinstance(completion, str) and not _contains("".join(_texts(conversation)), completion):
        detail = "`messages` ends with an assistant turn that lacks the `completion`"
        raise BadExample("ambiguous", f"{detail}. Join the two, or pass --rename-columns completion=")


def _texts(turns: Sequence[Message]) -> list[str]:
    return [part["text"] for each in turns for part in each["content"] if part["type"] == "text"]


def _contains(whole: str, part: str) -> bool:
    """Whether `whole` contains `part`, ignoring whitespace and media tags."""
    return part in whole or _bare(part) in _bare(whole)


def _bare(text: str) -> str:
    return re.sub(r"<image>|<video>|\s", "", text)
