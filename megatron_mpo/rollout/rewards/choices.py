"""Read the options of a multiple-choice question that an answer or a ground truth names."""

import re
from dataclasses import dataclass
from typing import Self

_CHOICE = re.compile(r"(?s)(?:(?i:option|choice)\s+)?\(?([A-Za-z])(?:(?:[.:)]|\n|,? (?=because|since))(.*))?")
_DENIAL = re.compile(r"(?i)\b(?:is|was) (?:wrong|incorrect)|(?:n't|not) (?:be )?(?:right|correct|it|the answer)\b")
_HEDGES = "or|and|so|but|also|maybe|perhaps|possibly|probably|actually|instead|rather|is|be|option|choice"
_LABELLED = re.compile(  # a capital that is not an option, as in "vitamin D", "20 C" and "F = ma"
    r"(?:(?i:vitamin|hepatitis|type|point|group|class|plan|figure|image|line|curve|region|sample|angle|vertex|side"
    r"|segment|circle|node|city|country|company|firm|project|product|stage|phase|polymerase)s?|\d) ?[A-Z]\b|\b[A-Z] ?="
)
_OPENS_TEXT = re.compile(r"\A +(?:I\Z|[IJ]\.(?= [A-Z]))")  # a numeral or an initial, as in "B. I" and "B. J. Smith"
_NUMERAL = re.compile(r"\bI(?:II?|V)\b")
# The pronoun, and the numeral of a name such as World War I.
_WORD_I = re.compile(rf"\bI(?=['\u2019]|,? (?!(?:or|is)\b)[a-z])|\b(?!(?i:{_HEDGES})\b)[A-Z][a-z]+ I\b")
_WITH_TEXT = re.compile(r"(?s)\(?([A-Z])[.:)]\s+(.+)")
_NAME = re.compile(r"(?:[A-Z]\. )+[^\W\d_]{2,}")  # E. coli, J. K. Rowling


@dataclass(frozen=True)
class Option:
    letter: str
    text: str

    @classmethod
    def of(cls, text: str) -> Self | None:
        """Read a text that has the form of one option with its text, as `C. 12 kg` and `E. coli` do."""
        return cls(*found.groups()) if (found := _WITH_TEXT.fullmatch(text)) else None

    def is_listed_in(self, question: str) -> bool:
        """Whether a question has this option, and the one before or after it."""
        label = r"(?<![A-Z][.:)] )(?<![\w(])\(?{}[.:)]\s+".format
        neighbour = "B" if self.letter == "A" else chr(ord(self.letter) - 1)
        return all(re.search(each, question) for each in (label(self.letter) + re.escape(self.text), label(neighbour)))


def may_be_a_name(text: str) -> bool:
    """Whether the letter that a text begins with may be an initial, and not an option."""
    return bool(_NAME.fullmatch(text))


def after_option(answer: str, *, letter: str) -> str | None:
    """What follows the option `letter`. None if the answer does not start with it, names another or denies it."""
    if not (choice := _CHOICE.fullmatch(answer)) or choice[1].upper() != letter:
        return None
    rest = choice[2] or ""
    letters = "A-Z" if letter > "J" else "A-J"  # sets of ten run to J, and a later capital is likelier a name or a unit
    others = _options_in(_OPENS_TEXT.sub("", rest), letters) - {letter}
    return None if others or _DENIAL.search(rest) else rest.strip()


def listed_options(text: str) -> set[str]:
    """The options of a text that is only a list of several, such as `A, C` or `(A) and (C)`."""
    is_list = re.fullmatch(r"\(?[A-J]\)?(?:(?:[\s,;&]|and)+\(?[A-J]\)?)+", text)
    return set(re.findall("[A-J]", text)) if is_list else set()


def _options_in(text: str, letters: str) -> set[str]:
    text = re.sub(r"\bI\b", "", text) if _NUMERAL.search(text) else _WORD_I.sub("", text)
    announced = re.findall(
        r"\(([A-Za-z])\)"
        rf"|(?<![\w'.])([{letters}])[.:)]\s"
        rf"|(?:(?i:\b(?:{_HEDGES}))|[,;/&])[\s,:]*([{letters}]\b(?! [a-z]{{4}})|[b-hj]$)"
        rf"|^\s*([{letters}])$",
        text,
    )
    capital = rf"(?<![A-Za-z\d'.\u00b0-])(?!A [a-zA-Z]{{2}})[{letters}](?![\w'-]|\.\w)"
    return {"".join(groups).upper() for groups in announced} | set(re.findall(capital, _LABELLED.sub("_", text)))
