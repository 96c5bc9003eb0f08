"""Read the examples of a JSON, JSON Lines, CSV, Parquet or Arrow file, in one pass and in bounded memory."""

import collections
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from megatron_mpo.data import limits
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.readers.tables import table_rows
from megatron_mpo.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_READ_CHARS = 2**20
_HEADER_SEARCH_LINES = 50
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_BETWEEN_LINES = " \t\r\n\ufeff\x1a"  # files that were joined keep their byte-order marks


class RawExample(NamedTuple):
    """One example as it is stored in its file, not yet parsed."""

    line: int  # from 1; in Parquet and Arrow, the row's number
    content: Any  # JSON text, which is left for the workers to parse, a mapping, or a BadExample
    size: int


class Cells(dict[str, Any]):
    """A row of a CSV or TSV file. Every value is text, and a list is written as JSON."""


def is_data_file(path: Path) -> bool:
    """Whether the name is that of a file of examples. Hidden files and those `datasets` keeps for itself are not."""
    name = path.name.lower()
    if name in _METADATA_FILES or name.startswith((".", "cache-")):
        return False
    return name.removesuffix(".gz").endswith(SUFFIXES)


def read_examples(path: Path, known_columns: Collection[str] | None) -> Generator[RawExample, None, None]:
    """Yield each example in the file, whose format is detected from its first bytes and its suffix.

    `known_columns` identify a CSV header, which is otherwise the first line. A fault that hides how many examples are
    lost raises `UserError`, whatever --on-bad-row says.
    """
    try:
        with path.open("rb") as file:
            magic = file.peek(8)
            if magic.startswith(b"PAR1"):
                yield from _batch_rows(pq.ParquetFile(file).iter_batches(batch_size=64))
            elif magic.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                yield from _batch_rows(map(reader.get_batch, range(reader.num_record_batches)))
            elif magic.startswith(b"\xff\xff\xff\xff"):
                yield from _batch_rows(pa.ipc.open_stream(file))
            elif magic.startswith(b"PK\x03\x04"):
                raise UserError(f"{path} is a zip archive or a workbook. Unpack it, or save it as CSV.")
            else:
                stream: Any = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
                yield from _text_rows(path, stream, known_columns)
    except (OSError, EOFError, zlib.error, ValueError, OverflowError, pa.ArrowException) as error:
        reason = str(error).rstrip(".")
        raise UserError(f"{path} cannot be read: {reason}. Check that the file is complete and readable.") from None


def _batch_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[RawExample]:
    line = itertools.count(1)
    for batch in batches:
        for start in range(0, len(batch), 64):
            piece = batch.slice(start, 64)
            if piece.nbytes <= limits.EXAMPLE_BYTES:
                yield from (RawExample(next(line), row, piece.nbytes // len(piece)) for row in table_rows(piece))
                continue
            for row in (piece.slice(number, 1) for number in range(len(piece))):
                fits = row.nbytes <= limits.EXAMPLE_BYTES
                yield RawExample(next(line), table_rows(row)[0] if fits else limits.example_too_large(), row.nbytes)


def _text_rows(path: Path, stream: Any, known_columns: Collection[str] | None) -> Iterator[RawExample]:
    encoding = json.detect_encoding(stream.peek(4)[:4])
    # A byte that is not UTF-8 becomes a lone surrogate, so that only its own example is bad.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
    with io.TextIOWrapper(stream, encoding, errors) as text:
        start = text.read(_READ_CHARS).lstrip()
        text.seek(0)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in (".csv", ".tsv"):
            yield from _delimited_rows(path, text, known_columns)
        elif re.match(r"\[\s*[{\]]|\{[ \t]*\n", start) or (suffix == ".json" and not _starts_with_whole_line(start)):
            yield from _json_values(path, text)
        else:
            for number, line in enumerate(_lines(text), start=1):
                if line is None:
                    yield RawExample(number, limits.example_too_large(), 0)
                elif line := line.strip(_BETWEEN_LINES):
                    yield RawExample(number, line, len(line))


def _starts_with_whole_line(start: str) -> bool:
    first, newline, _ = start.partition("\n")
    return not newline or first.rstrip().endswith("}")


def _lines(text: IO[str]) -> Iterator[str | None]:
    """Yield each line, or None in place of one that is over the size limit."""
    while line := text.readline(limits.EXAMPLE_BYTES + 1):
        if len(line) <= limits.EXAMPLE_BYTES or line.endswith("\n"):
            yield line
            continue
        yield None
        while line and not line.endswith("\n"):
            line = text.readline(_READ_CHARS)


def _json_values(path: Path, text: IO[str]) -> Iterator[RawExample]:
    """Yield the text of each element of a JSON array, or of each value in a sequence, with the line it starts on.

    `ijson` cannot do this: it gives no line numbers, respells 1e3, and ends the whole file at one NaN or bad byte.
    """
    decoder = json.JSONDecoder()
    buffer, at, line = "", 0, 1
    opened, closed = None, False

    def read_more() -> bool:
        nonlocal buffer, at
        more = text.read(max(_READ_CHARS, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while True:
        gap = _BETWEEN_VALUES.match(buffer, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(buffer):
            if read_more():
                continue
            break
        if closed:
            raise UserError(f"{path}:{line}: there is more text after the JSON array ends. Keep one array in a file.")
        if opened is None:
            opened = buffer[at] == "["
            if opened:
                at += 1
                continue
        if opened and buffer[at] == "]":
            closed, at = True, at + 1
            continue
        try:
            end = decoder.raw_decode(buffer, at)[1]
        except RecursionError:
            raise UserError(f"{path}:{line}: {limits.nested_too_deep()}. Fix or remove it.") from None
        except json.JSONDecodeError as error:
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated string")
            place = line + buffer.count("\n", at, error.pos)
            if cut_short and len(buffer) - at > limits.EXAMPLE_BYTES:
                raise UserError(f"{path}:{line}: {limits.example_too_large()}. Fix or remove it.") from None
            if cut_short and read_more():
                continue
            raise UserError(
                f"{path}:{place}: the JSON is broken ({error.msg}), so later examples cannot be found. Fix the file."
            ) from None
        content = buffer[at:end] if end - at <= limits.EXAMPLE_BYTES else limits.example_too_large()
        yield RawExample(line, content, end - at)
        line, at = line + buffer.count("\n", at, end), end
    if opened and not closed:
        raise UserError(f"{path} is cut short: its JSON array is never closed. Download or write it again.")


def _delimited_rows(path: Path, text: IO[str], known_columns: Collection[str] | None) -> Iterator[RawExample]:
    def whole_lines() -> Iterator[str]:
        for line in _lines(text):
            if line is None:
                raise csv.Error("field larger than field limit")
            yield line

    csv.field_size_limit(limits.EXAMPLE_BYTES)
    lines, line, skipped = whole_lines(), 1, 0
    try:
        skipped, delimiter, header = _find_header(path, lines, known_columns)
        # Only the header can tell whether a space after the delimiter belongs to it or begins a response.
        spaced = all(name.startswith(" ") for name in header[1:])
        line = skipped + 1
        for cells, count in _records(lines, delimiter, spaced=spaced, columns=len(header)):
            if any(cell.strip() for cell in cells) and cells != header:
                yield RawExample(line, _cells(header, cells), sum(map(len, cells)))
            line += count
    except csv.Error as error:
        fault = limits.example_too_large() if "field limit" in str(error) else f"the quoting is broken ({error})"
        raise UserError(f"{path}:{line}: {fault}, so later examples cannot be found. Fix the file.") from None


def _records(lines: Iterator[str], delimiter: str, *, spaced: bool, columns: int) -> Iterator[tuple[list[str], int]]:
    """Yield each record's cells, and the number of its lines.

    Many writers of TSV quote nothing. So a line that has all its cells, and is not valid quoting, is taken as it is.
    """
    again: collections.deque[str] = collections.deque()
    taken: list[str] = []

    def source() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(source(), delimiter=delimiter, skipinitialspace=spaced, strict=True), None)
        except csv.Error:
            if delimiter != "\t" or not taken or taken[0].count("\t") != columns - 1:
                raise
            cells = []
        if cells is None:
            return
        if delimiter == "\t" and len(cells) != columns and taken[0].count("\t") == columns - 1:
            cells = taken[0].rstrip("\n").split("\t")
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
        yield cells, len(taken)


def _find_header(path: Path, lines: Iterator[str], known_columns: Collection[str] | None) -> tuple[int, str, list[str]]:
    """Find the header, the first line that names known columns, and return its number, delimiter and cells.

    The delimiter is the one that yields the most known columns.
    """

    def is_known(cell: str) -> bool:
        return bool(cell.strip()) if known_columns is None else column_name(cell) in known_columns

    for number, line in enumerate(itertools.islice(lines, _HEADER_SEARCH_LINES), start=1):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in ",;\t|"}
        delimiter = max(splits, key=lambda each: sum(map(is_known, splits[each])))
        known = [column_name(cell) for cell in splits[delimiter] if is_known(cell)]
        if len(known) > len(set(known)):
            raise UserError(f"{path}:{number}: the header names a column twice. Rename or remove one of them.")
        if len(known) > (known_columns is not None) or known in (["messages"], ["conversations"]):
            return number, delimiter, splits[delimiter]
    raise UserError(
        f"{path} has no header with columns such as prompt, chosen and rejected in its first {_HEADER_SEARCH_LINES} "
        "lines. Add one, or map other names with --rename-columns OLD=NEW."
    )


def _cells(header: list[str], cells: list[str]) -> Cells | BadExample:
    named = max(place for place, name in enumerate(header, start=1) if name.strip())
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        detail = f"the row has {len(cells)} cells, but the header has {named}"
        return BadExample("wrong number of cells", f"{detail}. A cell with a delimiter or a line break needs quotes")
    return Cells((name, cell) for name, cell in zip(header, cells, strict=False) if name.strip())


def column_name(key: str) -> str:
    """Normalize a column's name: lower case, with underscores for spaces and hyphens."""
    return key.strip().lower().replace(" ", "_").replace("-", "_")
