"""Refuse an example that has two different prompts or responses, so that neither is silently dropped."""

import re
from collections.abc import Sequence

from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import QUESTIONS, Columns
from megatron_mpo.records import Message


def check_one_prompt(example: Columns) -> None:
    """Refuse an example with two prompt columns, unless the first contains the second.

    Alpaca's `instruction` and `input` are exempt, as they are joined. So is a column that is not a string.
    """
    first, *others = [name for name in ("prompt", *QUESTIONS, "input") if name in example] or [""]
    if not isinstance(asked := example.get(first), str):
        return
    for name in others:
        if (
            (first, name) != ("instruction", "input")
            and isinstance(example[name], str)
            and not _contains(asked, example[name])
        ):
            advice = f"Drop one, as in --rename-columns {name}=, or rename them to instruction and input to join them"
            raise BadExample("ambiguous", f"the example has both `{first}` and `{name}`, and they differ. {advice}")


def check_prompt_is_repeated(prompt: Sequence[Message], conversation: Sequence[Message]) -> None:
    """Refuse a response that is a whole conversation but lacks the example's prompt, which it would replace.

    Two texts match if either contains the other.
    """
    said = _texts(conversation)
    for text in _texts(prompt):
        if not any(_contains(other, text) or _contains(text, other) for other in said):
            advice = "If the conversation is right, drop the prompt's column with --rename-columns NAME="
            detail = "a response is a whole conversation that does not contain the example's prompt"
            raise BadExample("ambiguous", f"{detail}. {advice}")


def check_completion_is_repeated(completion: object, conversation: Sequence[Message]) -> None:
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
