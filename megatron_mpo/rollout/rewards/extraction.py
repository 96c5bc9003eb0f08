"""Find the final answer in a response."""

import re

_REST = r"(\$\$.+?\$\$|\\\[.+?\\\]|[^\n]+)"
_NUMBER = r"(-?\$?[\d,.]+)"
_MARKERS = (
    re.compile(r"(?is).*(<answer>)(.*?)(?:</answer>|(?P<cut_off>\Z))"),
    re.compile(rf"(?ms).*^(####) *{_NUMBER}\s*\Z"),  # as in GSM8K
    re.compile(rf"(?is).*(final answer)(?: is\b)?[\s*:\uff1a]*{_REST}"),
    re.compile(rf"(?is).*(\banswer(?: is\b|[*\s]*[:\uff1a])|\u7b54\u6848[:\uff1a\u662f\u4e3a]+)[\s*:]*{_REST}"),
    re.compile(rf"(?is).*\b(correct (?:option|choice) is\b)[\s*:]*{_REST}"),
)
_RESTATED = re.compile(rf"(?ims)<answer>(.*?)</answer>|\banswer\**:[\s*]*([^\n]+?)(?:\.\s|$)|^#### *{_NUMBER} *$")
_BARE_BOX = re.compile(r"\\(?:boxed|fbox) +([^\s${}]+?)(?=\.?(?:[\s$]|\\[)\]]|\Z))")  # MATH has $\boxed 2$
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_JOINS_BOXES = re.compile(
    r"(?i)[^.\n]*\band\b[^.\n]*|[\W_]*[,;/][\W_]*(?:\w+\s*=\s*)?|[\s$]*|(?s:.*\b(?:or|maybe)\b.*)"
)
_EQUALS = re.compile(r"[\s$]*=[\s$]*")
_LONGEST_JOIN = 40
_OPTION = re.compile(r"\s*\(?[A-Z][.:)]\s")  # what follows it is its text or its reason, and holds no further answer
# What makes a marked answer one of several, a denial or a part of a formula.
_DOUBT_BEFORE = re.compile(
    r"(?i)(?:\b(?:or|not|never|otherwise|alternatively|doubt|wrong|incorrect)|n't(?: think| believe)?|not think)"
    r"(?: +(?:be|that|the|final))*[ ,*$]*(?:\\\( *)?\Z|</answer>\s*\Z|(?:[-+]|[\^_]\{?)\Z"
)
_DOUBT_AFTER = re.compile(
    r"(?i)(?:\\[)\]]|[\s$*.,])*(?:or\b(?!,? (?:equivalently|approximately|about|in|simply)\b)|wait\b)"
    r"| *(?:\\(?:pi|sqrt|times|cdot)\b|[+/^] *\d)"
)


def after_thought(text: str) -> str:
    """What follows the reasoning. It is empty if the reasoning never ends."""
    rest = re.split("</think(?:ing)?>", text)[-1]
    return "" if re.search("<think(?:ing)?>", rest) else rest


def final_answer(text: str) -> str:
    """The content of the last \\boxed{}, <answer>, ####, "Final answer:" or "Answer:", in that order, or else the text.

    Boxes that are listed together are one answer, so that a hedge between two is not taken for its last.
    """
    answer = _marked(_conclusion(text))[0]
    return answer if _OPTION.match(answer) else _marked(answer)[0]  # as in <answer>The answer is A.</answer>


def stated_answers(text: str) -> list[str]:
    """The final answer and each that is marked after it, which must all be right. Empty if the text hedges."""
    answers = _stated(_conclusion(text))
    if not answers or _OPTION.match(answers[0]):
        return answers
    inner = _stated(answers[0])
    return inner and inner + answers[1:]


def _conclusion(text: str) -> str:
    return _BARE_BOX.sub(r"\\boxed{\1}", after_thought(text))


def _stated(text: str) -> list[str]:
    answer, start, end = _marked(text)
    if _DOUBT_BEFORE.search(text[:start][-100:]) or _DOUBT_AFTER.match(text, end):
        return []
    return [answer, *(final_answer("".join(found.groups(""))) for found in _RESTATED.finditer(text, end))]


def _marked(text: str) -> tuple[str, int, int]:
    """The final answer, and where it starts and ends with its marker."""
    if boxes := _last_boxes(text):
        contents = (_BOX.sub("{", text[text.index("{", start) + 1 : end - 1]).strip() for start, end in boxes)
        is_chain = len(boxes) > 1 and _EQUALS.fullmatch(text, boxes[-2][1], boxes[-1][0])
        return (" = " if is_chain else ", ").join(dict.fromkeys(contents)), boxes[0][0], boxes[-1][1]
    for marker in _MARKERS:
        if found := marker.match(text):
            is_whole = found.groupdict().get("cut_off") is None
            return found[2] if is_whole else "", found.start(1), found.end()
    return text, 0, len(text)


def _last_boxes(text: str) -> list[tuple[int, int]]:
    boxes: list[tuple[int, int]] = []
    end = 0
    while opening := _BOX.search(text, end):
        depth, stop = 1, None
        for brace in re.compile(r"\\.|[{}]").finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                stop = brace.end()
                break
        if stop is None:
            return []  # it was cut off, and the earlier boxes were not its last word
        gap = text[end : opening.start()]
        if len(gap) > _LONGEST_JOIN or not (_JOINS_BOXES.fullmatch(gap) or _EQUALS.fullmatch(gap)):
            boxes = []
        boxes.append((opening.start(), stop))
        end = stop
    return boxes
