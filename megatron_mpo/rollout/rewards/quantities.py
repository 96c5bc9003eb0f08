"""Read a number or a formula, with its unit, from an answer.

Math-Verify's own rules are not used for this. They take the last number of a sentence, and take `2t` or `2 million`
for 2.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

_MATH = re.compile(r"(?s)\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$((?:\\.|[^$\\])+)\$")
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox)\s*\{([^{}]*)\}")
_NUMBER = r"[-+]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?(?:/\d+)?"
_SHORT_UNIT = r"(?:[kcm]m|[km]g|m[lL]|ft|lbs?|oz|mph|min)\b"
_UNIT = re.compile(
    rf"(?s)(.*?[\d}})])\s*(?:\\[ ,;!]|~)*\s*"
    rf"(\\?%|\^\s*\{{?\\circ\}}?(?:\s*[CF]\b)?|\u00b0[CF]?|{_SHORT_UNIT}(?:/[a-z]+)?"
    r"|(?<=\s)(?:[mgshLNJWVAK]\b(?:/[a-z]+)?|[^\W\d_]{2,}(?:[ /][^\W\d_]{2,}){0,2})|[\u4e00-\u9fff]{1,3})"
    r"(\^\{?[23]\}?)?"
)
_UNIT_NAMES = {
    **{"percent": "%", "percentage": "%", "pct": "%", "degree": "\u00b0", "meter": "m", "metre": "m", "gram": "g"},
    **{"centimeter": "cm", "millimeter": "mm", "kilometer": "km", "kilogram": "kg", "minute": "min", "hour": "h"},
    **{"second": "s", "feet": "ft", "foot": "ft", "inche": "in", "inch": "in"},
}
_FUNCTIONS = "sin|cos|tan|cot|csc|log|exp|sqrt|pi|ln|mod"
_NUMBER_WORDS = (
    "two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    "|(?:four|fif|six|seven|eigh|nin|ten|twelf|hundred|thousand)ths?"
)
_GREEK = "alpha|beta|gamma|delta|theta|lambda|sigma|omega|phi"
_VARIABLES = re.compile(r"(?!cm|mm|km|nm|dm|kg|mg|ml|ft|lb|oz|in|mi|hr|yd|ms|am|pm|cc|kw|hz)[a-z]{2}|abc|xyz")
# Words that make a nearby number something other than the answer.
_CHANGES_MEANING = re.compile(
    rf"(?i)n't\b|[\u221a\u03c0<>\u2264\u2265\u2260\u00b1\u4e0d\u6216\u4e07\u4ebf\u5343\u767e\u500d\u8d1f\u2013]"
    rf"|[\u5927\u5c0f\u591a\u5c11]\u4e8e|\u4ee5[\u4e0a\u4e0b]|\b(?:{_FUNCTIONS}|{_NUMBER_WORDS}|{_GREEK}|not|no|never"
    r"|cannot|wrong|incorrect|or|maybe|than|least|most|more|less|fewer|over|under|above|below|between|except|minus|plus"
    r"|negative|twice|half|halves|thirds?|quarters?|squared|cubed|root|power|factorial|dozens?|hundreds?|thousands?"
    r"|[mb]illions?|trillions?|[mb]n|lakhs?|crores?|doubled|tripled|unlikely|doubt|square of|up to|out of)\b"
)
_HEADING = r"\b(?:step\W{1,3}|(?:part|case|stage|question|problem|figure|table|image|example|method)[ #]{1,2})\d+"
# What shows that a number is part of the working, and not its result.
_WORKING = re.compile(
    r"(?i)\b(?:suppose|assume|step one|need to|(?:start|begin)(?:s|ning|ing)? (?:with|by|from))\b"
    r"|\blet(?:'s| me| us)\b(?![a-z ]{0,80}[.:]\s+\D{0,200}\d)"  # unless a later sentence gives the number
    r"|(?:^|[.,;:] )(?:(?:if|given)\b[^.,;:]*[\d\\]"
    r"|(?:first|next|then)(?:,| (?:we|i|you|the|take|count|add|subtract|multiply|divide|find|compute|calculate)\b))"
    rf"|{_HEADING}|^\W*\d+[.)]\s+\w"
)
_BREAKS_OFF = re.compile(
    r"(?: (?:and|then|but|so|because|since|which|that|the|an|of|to|with|from|by|for|is|are|was|were|we)"
    r"|(?<=[a-z]{2}) (?:a|as|at|if|in|into|when|where|while|will)"  # after a number, these may be units
    r"|(?<!\\)[,:;?=\u2026])\s*\Z"
)
_VERB = r"\b(?:is|are|was|were|be|has|have|equals?|gets?|see|shows|contains)(?: (?:exactly|equal to|a total of))?|'s"
_STATES_A_VALUE = re.compile(rf"(?:{_VERB}|[=:])\s*\$?{_NUMBER}\S*(?: [^\W\d_]+){{0,3}}\s*\Z")


@dataclass(frozen=True)
class Quantity:
    formula: str  # in LaTeX
    unit: str = ""

    @classmethod
    def of(cls, text: str) -> Self | None:
        """Read a text that is only a formula and perhaps a unit. Several formulas may be listed."""
        text = _MATH.sub(lambda found: f" {_inside(found)} ", text).strip().rstrip(".")
        text = re.sub(r"\\?\$|[\u20ac\u00a3\u00a5]|\\!\s*", "", _TEXT.sub(r" \1", text)).strip()
        unit = ""
        if _BREAKS_OFF.search(text):
            return None
        if (found := _UNIT.fullmatch(text)) and not _VARIABLES.fullmatch(found[2]):
            text, unit = found[1], _unit_name(found[2]) + (found[3] or "").strip("^{}")
            if re.fullmatch(_FUNCTIONS, unit):
                text, unit = f"{text} \\{unit}", ""
        if not text or is_prose(text) or _CHANGES_MEANING.search(unit):
            return None
        text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?\d{1,3})$", r"\1 \\times 10^{\2}", text)
        return cls(re.sub(rf"(?<![\\a-zA-Z])({_FUNCTIONS})\b", r"\\\1", text), unit)

    def to_compare_with(self, truth: "Quantity") -> Iterator[tuple[str, str]]:
        """Pairs of formulas, this one's first, of which one must be equal. Either side may leave out the unit."""
        if self.unit and truth.unit and self.unit != truth.unit:
            return
        yield self.formula, truth.formula
        if {self.unit, truth.unit} == {"%", ""}:
            given, right = (rf"\frac{{{each.formula}}}{{100}}" if each.unit else each.formula for each in (self, truth))
            yield given, right


def quantity_in_prose(text: str, *, is_marked: bool = False) -> Quantity | None:
    """The only number or formula in some sentences, unless a word such as "not", "than" or "step" is there too.

    "Case 2" begins some working, unless it is all of a text that `is_marked` as the answer.
    """
    prose = _MATH.sub(" ", text)
    is_working = _WORKING.search(text) and not (is_marked and re.fullmatch(_HEADING, text, re.IGNORECASE))
    if is_working or _CHANGES_MEANING.search(_TEXT.sub(r" \1 ", prose)) or _BREAKS_OFF.search(text):
        return None
    formulas = [_inside(found) for found in _MATH.finditer(text)]
    formulas = [each for each in formulas if re.search(r"[\d\\]", each)]  # the others only name variables
    number = re.compile(rf"(?<![^\s$(\u4e00-\u9fff])({_NUMBER}(?:\s?%|\u00b0|\s?{_SHORT_UNIT})?)(?=[.,;)]?(?:\s|$))")
    if re.search(r"[\d\\^*+]|\s[-/]\s", number.sub(" ", prose)):  # a bare formula
        return None
    found = {Quantity.of(each) for each in (*formulas, *number.findall(prose))}
    return found.pop() if len(found) == 1 else None


def states_a_value(text: str) -> bool:
    """Whether a text ends as "there are 4 apples" does: a verb, a number or a formula, and perhaps what it counts."""
    return bool(_STATES_A_VALUE.search(_MATH.sub("0", text)[-200:]))


def is_prose(text: str) -> bool:
    """Whether the text has a word that is not part of a formula, or of a list of them."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"\\(?:begin|end)\{\w+\*?\}|\\[a-zA-Z]+|_\{\w+\}", " ", text))
    short = {"is", "it", "no", "of", "to", "in", "at", "as", "so", "be", "if"}
    return any(
        word.lower() in short or (len(word) > 2 and not word.isupper()) or word[0] >= "\u0400"
        for word in words
        if not re.fullmatch(f"and|{_FUNCTIONS}", word)
    ) or any(word in ("NOT", "NEVER") for word in words)


def _inside(math: re.Match[str]) -> str:
    return next(filter(None, math.groups())).strip()


def _unit_name(unit: str) -> str:
    unit = re.sub(r"\^\s*\{?\\circ\}?\s*", "\u00b0", unit).removeprefix("\\")
    unit = unit.lower().removesuffix("s") if len(unit) > 2 and not _CHANGES_MEANING.search(unit) else unit
    return _UNIT_NAMES.get(unit, unit)
