"""Map a raw row to one of a known format: by the user's --preprocess, or because it is a public benchmark's."""

import ast
import contextlib
import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_mpo.config.user_code import describe_error
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.columns import COLUMNS, PROMPT_COLUMNS, RESPONSE_COLUMNS, Columns, parse_json
from megatron_mpo.data.readers.containers import Cells, column_name, read_examples

_PUBLISHED = {"question", "query", "answer", "image"}  # the columns of our formats that the benchmarks have
_ADDED = {*PROMPT_COLUMNS, *RESPONSE_COLUMNS, "messages", "conversations", "chosen_messages", "rollouts"} - _PUBLISHED
_MMMU_TAG = re.compile(r"<image (\d)>")
_SHORT_ANSWER = "Answer the question using a single word or phrase."


def preprocessed(content: Any, function: Callable[[Any], Any]) -> Any:
    """What the user's `function` makes of the `content` of a `RawExample`."""
    if isinstance(content, BadExample):
        return content
    row = parse_json(content, "the example") if isinstance(content, str) else dict(content)
    try:
        mapped = function(row)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise BadExample("--preprocess", f"--preprocess failed: {describe_error(error)}") from None
    if not isinstance(mapped, dict):
        raise BadExample("--preprocess", f"--preprocess must return a dict, and returned {mapped!r:.40}")
    return mapped


def of_benchmark(row: Columns) -> Columns | None:
    """A row of MMMU, MathVista or ChartQA as a question with its answer, or None if it has other columns."""
    if not (convert := _converter(row)):
        return None
    try:
        return convert(row) | {name: row[name] for name in row if column_name(name) in COLUMNS - _PUBLISHED}
    except (ValueError, LookupError, TypeError, SyntaxError) as error:
        raise BadExample(
            "wrong type", f"the example has a benchmark's columns, but not its values: {error!r}"
        ) from None


def benchmark_columns(file: Path) -> set[str]:
    """If the file is a benchmark's, the columns that it has and those that it is read into."""
    with contextlib.closing(read_examples(file, None)) as examples:
        row = next((each.content for each in examples), None)
    if not (isinstance(row, dict) and _converter(row)):
        return set()
    return {*map(column_name, row), "question", "images", "answer"}


def _converter(row: Columns) -> Callable[[Columns], Columns] | None:
    """A row to which someone has added a prompt or responses is theirs, and no longer the benchmark's."""
    if not _ADDED.isdisjoint(map(column_name, row)):
        return None
    convert = next((convert for columns, convert in _BENCHMARKS if columns <= row.keys()), None)
    return None if isinstance(row, Cells) or (convert is _chart_qa and not _is_chart_qa(row)) else convert


def _mmmu(row: Columns) -> Columns:
    """An image stands where it is first named, or else before the question."""
    options = row.get("options") or []
    options = ast.literal_eval(options) if isinstance(options, str) else options
    lines = [
        row["question"],
        *(f"{letter}. {each}" for letter, each in zip(string.ascii_uppercase, options, strict=False)),
    ]
    lines.append("Answer with the option's letter from the given choices directly." if options else _SHORT_ANSWER)
    text, named = "\n".join(lines), list[str]()

    def place(tag: re.Match[str]) -> str:
        if tag[1] in named:
            return f"image {tag[1]}"
        named.append(tag[1])
        return "<image>"

    text = _MMMU_TAG.sub(place, text)
    others = [number for number in "1234567" if row.get(f"image_{number}") and number not in named]
    images = [row[f"image_{number}"] for number in others + named]
    answer = {} if row.get("answer") in (None, "?") else {"answer": row["answer"]}  # a test split may have none
    return {"id": row.get("id"), "question": "<image>" * len(others) + text, "images": images, **answer}


def _math_vista(row: Columns) -> Columns:
    """Its `query` has the authors' hint and the choices. A decimal is right if it rounds to the answer."""
    rounding = {"answer_abs_tol": 0.5 * 10 ** -row["precision"]} if row.get("precision") else {}
    known = {name: row[name] for name in ("pid", "answer", "choices") if row.get(name)}
    return {"question": row["query"], "images": [row["decoded_image"]], **known, **rounding}


def _is_chart_qa(row: Columns) -> bool:
    return "human_or_machine" in row or row["type"] in ("human_test", "augmented_test")


def _chart_qa(row: Columns) -> Columns:
    """Its relaxed accuracy takes a number within 5%, arXiv:2203.10244."""
    question, answer = (row["query"], row["label"][0]) if "label" in row else (row["question"], row["answer"])
    return {
        "question": f"{question}\n{_SHORT_ANSWER}",
        "images": [row["image"]],
        "answer": answer,
        "answer_rel_tol": 0.05,
    }


_BENCHMARKS: list[tuple[set[str], Callable[[Columns], Columns]]] = [
    ({"question", "question_type", "image_1", "subfield"}, _mmmu),
    ({"pid", "query", "decoded_image", "answer_type"}, _math_vista),
    ({"query", "label", "image", "human_or_machine"}, _chart_qa),
    ({"question", "answer", "image", "type"}, _chart_qa),
]
