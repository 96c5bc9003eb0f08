"""The worker process of `formulas.py`. It answers each line of JSON on its input with `true` or `false`."""

import decimal
import itertools
import json
import logging
import re
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended import NormalizationConfig, is_expr_of_only_symbols
from math_verify.grader import is_equation, take_last_relation
from sympy.core.function import AppliedUndef

MEMORY_BYTES = 4 * 2**30
RELATIVE_TOLERANCE = 1e-5
_HARMLESS = re.compile(rb"from sympy import \*|[-+ ]*(?:Integer|Float|Symbol) ?\('?[-+\w.]+'? ?\)|[A-Z] ?")
_PROBABILITY = re.compile(r"^(?:P|\\Pr) ?(?:\\left)?\([^()]*(?:[=<>]|\\[lg]eq?\b)[^()]*\)(?= *=)")  # is not parsed
_CLEANING = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last")
_ONLY_THE_BOX = math_verify.LatexExtractionConfig(False, boxed_match_priority=0, normalization_config=_CLEANING)


def _refuse_to_run_text(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. SymPy reads any string that it is handed by running it as Python, so only literals may pass."""
    is_sympy = event == "compile" and sys._getframe(1).f_globals["__name__"] == "sympy.parsing.sympy_parser"
    if is_sympy and not (isinstance(arguments[0], bytes) and _HARMLESS.fullmatch(arguments[0])):
        raise ValueError("a formula is never run as code")


def _parse(formula: str) -> Any:
    formula = _PROBABILITY.sub("p", formula)
    text = f"\\boxed{{{' '.join(formula.split())}}}"
    return next(iter(math_verify.parse(text, [_ONLY_THE_BOX], "no_fallback", "first_match", None)), None)


def _is_right(answer: Any, truth: Any) -> bool:
    return answer is not None and truth is not None and _equal(answer, truth) and _equalities_hold(answer, truth)


def _equal(answer: Any, truth: Any) -> bool:
    if not math_verify.verify(truth, answer, timeout_seconds=None):
        return False
    # Math-Verify rounds to six places, which makes all small numbers equal.
    answer, truth = (take_last_relation(each).rhs if is_equation(each) else each for each in (answer, truth))
    if not all(isinstance(each, sympy.Expr) and each.is_number for each in (answer, truth)):
        return True
    if not truth.doit().is_finite:
        return True
    tolerance = RELATIVE_TOLERANCE if answer.has(sympy.Float) or truth.has(sympy.Float) else 1e-20
    error = abs((answer - truth).doit().evalf(30))
    return bool(error.is_finite and error <= tolerance * abs(truth.doit().evalf()) + 1e-100)


def _equalities_hold(answer: Any, truth: Any) -> bool:
    """Math-Verify takes a chain's last term, so 2x = 4 and x = 3 = 4 would both pass for 4."""
    longest_in_truth = max(map(len, _chains(truth)), default=0)
    for terms in _chains(answer):
        values = list(itertools.dropwhile(_is_name, terms))
        if len(values) < len(terms):
            values = [each for each in values if not _is_formula_for(each, values[-1])]
        is_compared_whole = len(terms) <= longest_in_truth and any(term.free_symbols for term in terms)
        if not (is_compared_whole or all(_gives(value, values[-1]) for value in values[:-1])):
            return False
    return True


def _is_name(term: Any) -> bool:
    """Whether a term only names a value, as x, AB, f(2) and dy/dx do."""
    return is_expr_of_only_symbols(term) or isinstance(term, AppliedUndef | sympy.Derivative)


def _is_formula_for(term: Any, result: Any) -> bool:
    """Whether a term has variables whose values the result has put in. A number times letters may be 5 cm."""
    if not (isinstance(term, sympy.Expr) and term.free_symbols - result.free_symbols):
        return False
    number, rest = term.as_independent(*term.free_symbols, as_Add=False)
    has_unit = number.is_Number and number != 1 and not rest.has(sympy.Add, sympy.Function)
    return not has_unit


def _gives(term: Any, result: Any) -> bool:
    """Whether a term equals the result or, if that is a decimal, rounds to it."""
    if _equal(term, result):
        return True
    if not (isinstance(result, sympy.Float) and isinstance(term, sympy.Expr) and term.is_number):
        return False
    places = max(1, -int(decimal.Decimal(str(result)).normalize().as_tuple().exponent))
    error = abs((term - result).doit().evalf(30))
    return bool(error.is_finite and error <= (0.5 + RELATIVE_TOLERANCE) / 10**places)


def _chains(formula: Any) -> Iterator[list[Any]]:
    """The terms of each chain of equalities in a formula, which may be a list of them."""
    if is_equation(formula):
        links = formula._unsorted_args if isinstance(formula, sympy.And) else [formula]
        yield [links[0].lhs, *(link.rhs for link in links)]
    elif isinstance(formula, sympy.Set | sympy.Tuple):
        for each in formula.args:
            yield from _chains(each)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm sends it to every process. This one ends with its input.
    logging.disable(logging.WARNING)  # Math-Verify warns that its own time limit is off
    math_verify.parser.get_last_eq = lambda latex: latex  # or a chain that it cannot parse becomes its last term
    _is_right(_parse("x + 1"), _parse("1 + x"))  # loads the parser, outside any time limit
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.addaudithook(_refuse_to_run_text)
    for line in sys.stdin:
        answer, truth, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, its signal ends the process
        verdict = _is_right(_parse(answer), _parse(truth))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
