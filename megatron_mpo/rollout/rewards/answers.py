"""The `answer` reward. Choices and words are compared here, and numbers and formulas by Math-Verify.

Paying for a wrong answer is worse than missing a right one, so whatever is in doubt earns 0.
"""

import re
import string
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_mpo.rollout.rewards import formulas
from megatron_mpo.rollout.rewards.choices import Option, after_option, listed_options, may_be_a_name
from megatron_mpo.rollout.rewards.extraction import after_thought, final_answer, stated_answers
from megatron_mpo.rollout.rewards.quantities import Quantity, is_prose, quantity_in_prose, states_a_value

MOST_WORDS = 25  # of a ground truth. A longer one is a solution or a description, which no response repeats exactly.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_LIST_OF_TEXTS = re.compile(rf"\s*\[\s*(?:{_QUOTED}[\s,]*)+\]\s*")  # NumPy writes no commas
# Times, ranges, dates, other bases and chemical formulas, which only look like arithmetic.
_LITERAL = re.compile(r"\d+(?:[-:]\d+)+|\d+/\d+/\d+|\d+_\{?\d+\}?|(?=.*\d)(?:[A-Z][a-z]?\d*){2,}")
_NUMBER = re.compile(r"\$?(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?) ?%?\.?")
_SUPERSCRIPTS = re.compile("[\u207a\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207f]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")


def answer_reward(text: str, truth: Any, row: Mapping[str, Any] | None = None) -> float:
    """1.0 if the final answer in `text`, a response that was not cut off, equals `truth`, and else 0.0.

    `truth` is a text, a number, a list of which any one is right, or an object with a `ground_truth`. The
    example's `row` may give a plain number an `answer_rel_tol` or an `answer_abs_tol`.
    """
    truths, answers = _right_answers(truth), stated_answers(text)
    is_marked = answers != [after_thought(text)]
    answers = list(map(_normalized, answers))
    if not (answers and all(answers)):
        return 0.0

    def is_right(answer: str, right: str | Option) -> bool:
        return _is_close(answer, right, row or {}) or _matches(answer, right, is_marked=is_marked)

    return float(any(all(is_right(each, right) for each in answers) for right in truths))


def _is_close(answer: str, truth: str | Option, row: Mapping[str, Any]) -> bool:
    relative, absolute = (float(row.get(f"answer_{kind}_tol") or 0) for kind in ("rel", "abs"))
    if not (relative or absolute) or isinstance(truth, Option):
        return False
    given, right = (_NUMBER.fullmatch(_without_markup(each)) for each in (answer, truth))
    return bool(given and right) and abs(_number(given) - _number(right)) <= max(
        relative * abs(_number(right)), absolute
    )


def _number(match: Any) -> float:
    return float(match[1].replace(",", ""))


def as_option(truth: Any, row: Mapping[str, Any]) -> Any:
    """The option that `truth` is, if its example shows that. Otherwise `truth` as it is."""
    # A letter names an option whatever the options' texts are, and a number may be an index.
    if not isinstance(truth, str) or re.fullmatch(r"\(?[A-Za-z]\)?", text := truth.strip()):
        return truth
    labelled = Option.of(text)
    listed = [str(each).strip() for each in _as_list(row.get("choices") or row.get("options"))]
    options = list(map(Option, string.ascii_uppercase, listed))
    if len(found := [each for each in options if each.text == text]) == 1:
        return labelled if labelled and labelled.letter == found[0].letter else found[0]
    if labelled and may_be_a_name(text):
        return labelled if labelled in options or any(map(labelled.is_listed_in, _strings_in(row))) else truth
    return truth


def check_truth(truth: Any) -> None:
    """Raise ValueError if no response could be expected to match `truth`."""
    shortest = [each.letter if isinstance(each, Option) else each for each in _right_answers(truth)]
    lengths = [len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", each)) for each in shortest]
    if not lengths:
        raise ValueError(f"the ground truth {truth!r:.60} has no final answer")
    if min(lengths) > MOST_WORDS:
        raise ValueError(
            f"the ground truth {truth!r:.60} has {min(lengths)} words, which a response would have to repeat exactly. "
            "Mark its final answer with \\boxed{} or <answer>, or name a reward of your own"
        )


def _right_answers(truth: Any) -> list[str | Option]:
    if isinstance(truth, Option):
        return [Option(truth.letter, _normalized(truth.text))]
    return [_option_in(answer) or answer for text in _texts_of(truth) if (answer := _normalized(final_answer(text)))]


def _option_in(truth: str) -> Option | None:
    """The option that a truth gives with its text, unless it goes on to another."""
    option = Option.of(plain := _without_markup(truth))
    return option if option and not may_be_a_name(plain) and after_option(plain, letter=option.letter) else None


def _texts_of(truth: Any) -> list[str]:
    """The texts of the right answers. Raises ValueError if there is none, or one that is not a text or a number."""
    for key in ("ground_truth", "target"):  # as in verl's `reward_model`
        if isinstance(truth, Mapping) and key in truth:
            return _texts_of(truth[key])
    if listed := _as_list(truth):
        texts = [text for each in listed if each != "" for text in _texts_of(each)]
        if len(set(texts)) > 1 and all(re.fullmatch(r"\(?[A-J]\)?", each) for each in texts):
            raise ValueError(
                f"the ground truth {truth!r:.60} may mean all of those options or any one. For all of them, write "
                f"{', '.join(texts)} as one text"
            )
        return [truth, *texts] if isinstance(truth, str) else texts
    if isinstance(truth, str | int | float) and truth == truth and str(truth).strip():
        return [str(truth)]
    raise ValueError(f"a ground truth must be a text, a number or a list of them, not {truth!r:.60}")


def _as_list(value: Any) -> list[Any]:
    """The items of a list, or of a list of texts that a table's cell holds. The text [1, 2] is an interval."""
    if isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value):
        return [re.sub(r"""\\([\\'"])""", r"\1", each[1:-1]) for each in re.findall(_QUOTED, value)]
    return list(value) if isinstance(value, list | tuple) else []


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(each)


def _matches(answer: str, expected: str | Option, *, is_marked: bool) -> bool:
    if isinstance(expected, Option):
        return _is_option(answer, expected, is_marked=is_marked)
    plain, plain_truth = _without_markup(answer), _without_markup(expected)
    named, options = listed_options(plain), listed_options(plain_truth)
    if options:
        return options == (named or set(plain))  # the letters may run together, as in AC
    if named and plain_truth == "".join(sorted(named)):
        return True
    if re.fullmatch(r"\(?[A-Z]\)?", plain_truth):
        return after_option(plain, letter=plain_truth.strip("()")) is not None
    return _has_value(answer, expected, is_marked=is_marked)


def _is_option(answer: str, option: Option, *, is_marked: bool) -> bool:
    """Whether an answer gives an option's letter, its text, or both."""
    plain, text = _without_markup(answer), option.text
    if (rest := after_option(plain, letter=option.letter)) is not None:
        before_reasons = re.split(r"\n|\. |,? ?\b(?:because|since)\b", rest)[0]
        if not before_reasons or any(_has_value(each, text, is_marked=True) for each in (rest, before_reasons)):
            return True
    if given := Option.of(plain):  # the text may itself name options, or begin with an initial
        words = _words(_without_markup(text))
        return _words(plain) == words or (given.letter == option.letter and _words(given.text) == words)
    return _words(plain) == _words(f"{option.letter} {text}") or _has_value(answer, text, is_marked=is_marked)


def _has_value(answer: str, expected: str, *, is_marked: bool) -> bool:
    """Whether an answer has the truth's words, symbols or value."""
    plain, plain_truth = _without_markup(answer), _without_markup(expected)
    if _symbols(plain) == _symbols(plain_truth):
        return True
    if not re.search(r"[\d\\=+^<>]", plain_truth) and (is_prose(plain_truth) or not re.search("[!'/]", plain_truth)):
        return _words(plain) == _words(plain_truth) != []
    if _LITERAL.fullmatch(plain_truth) or re.fullmatch(r"\d+_\{?\d+\}?|\d+(?: (?!\d{3}\b)\d+)+", plain):
        return False
    if not is_prose(answer) and plain.count("'") != plain_truth.count("'"):  # Math-Verify drops a derivative's prime
        return False
    given, right = Quantity.of(answer), Quantity.of(expected)
    if right and not given:
        given = quantity_in_prose(answer, is_marked=is_marked)
    elif given and not right and states_a_value(expected):
        right = quantity_in_prose(expected)
    if given is None or right is None:
        return is_prose(expected) and _words(plain) == _words(plain_truth)
    return any(formulas.equal(*pair) for pair in given.to_compare_with(right))


def _normalized(text: str) -> str:
    """Rewrite Unicode as ASCII and LaTeX, and drop Markdown. Powers go first, since NFKC makes 5² into 52."""
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(lambda found: rf"\frac{{{unicodedata.normalize('NFKC', found[0])}}}", text)
    text = unicodedata.normalize("NFKC", text).replace("\u2044", "}{").replace("\u2212", "-")
    text = text.replace(" ", "") if re.fullmatch(r"-?\d{1,3}(?: \d{3})+", text) else text
    text = re.sub(r"\u221a *(\d+(?:\.\d+)?|[a-z])", r"\\sqrt{\1}", text.replace("\u03c0", r"\pi "))
    text = re.sub(r"(\d\D+)\.{3}\s*\Z", "\\1\u2026", text)  # prose that trails off keeps the sign of it
    return re.sub(r"(?<!\w)\*\*|\*\*(?![\w(])|`", "", text).strip().rstrip(".\u3002").strip()


def _without_markup(text: str) -> str:
    text = re.sub(r"\\(?:text\w*|mathrm|mathbf)\{(.*?)\}", r"\1", text)
    return re.sub(r"\\?\$|\\[()\[\]]|\\(?=%)", "", text).strip().rstrip(".").strip()


def _words(text: str) -> list[str]:
    """Split text into words, numbers and operators, ignoring case, articles and sentence punctuation."""
    text = re.sub(r"(?:^A|\b(?:a|(?i:an|the)))\s+(?=[^\W\d_]{2})(?!and\b|or\b)", "", text)
    return re.findall(r"\d+(?:[.,]\d+)*!?|\w+|[^\w\s.,;:!?'\"]", text.casefold())


def _symbols(text: str) -> list[str]:
    """Split a formula into its symbols. Case counts in variables and units, and not in words or in 5 PM."""
    symbols = re.findall(r"\\?[^\W\d_]+|[\d.]+|\S", re.sub(r"(?<=_)\{(\w+)\}", r"\1", text))
    return [each.casefold() if re.fullmatch(r"(?i)\w{3,}|[ap]m", each) else each for each in symbols]
