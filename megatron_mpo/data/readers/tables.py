"""Undo what a Parquet or Arrow table does to its rows, in which each field has one type for all of them."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from megatron_mpo.data.limits import BadExample

# The fields whose keys differ between examples.
_OPEN_FIELDS = ("arguments", "parameters", "params", "args", "input", "tool_calls", "tools", "functions")
_JSON_FIELDS = (*_OPEN_FIELDS, "function_call", "content", "value")  # those that can become JSON text
_MAY_HOLD_TOOLS = re.compile("tool|function|chat_template_kwargs")  # by a column's name, before any is renamed


class TableNumber(float):
    """A value of a floating-point field. The table does not keep how it was written."""

    width: ClassVar[type[np.floating[Any]]] = np.float64

    def text(self, what: str) -> str:
        """The shortest text that gives this value in its field's type. `what` names it in errors."""
        if self.is_integer():
            raise BadExample(
                "ambiguous",
                f"{what} has {self:.0f} or {self:.1f}, which a table's floating-point field cannot tell apart. "
                "Store it as text",
            )
        return repr(float(str(self.width(self))))


class _Single(TableNumber):
    width = np.float32


class _Half(TableNumber):
    width = np.float16


_NUMBER_OF = {pa.float64(): TableNumber, pa.float32(): _Single, pa.float16(): _Half}


def table_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    rows = batch.to_pylist()
    for column in batch.schema:
        if mark := _marker(column.type, is_json=column.name in _JSON_FIELDS):
            for row in rows:
                row[column.name] = mark(row[column.name])
    padded = [each.name for each in batch.schema if any(name in f"{each.name} {each.type}" for name in _OPEN_FIELDS)]
    return [without_padding(row, padded) for row in rows] if padded else rows


def without_padding(row: dict[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """Drop from the tools and calls in `columns` the nulls with which a table gives each struct the others' fields.

    A null is the call's own where its tool requires that argument and allows null, as strict function calling does.
    """
    nullable = set(_nullable_arguments([value for name, value in row.items() if _MAY_HOLD_TOOLS.search(name)]))

    def unpadded(value: Any, is_open: bool, called: str | None = None) -> Any:
        if isinstance(value, list):
            return [unpadded(item, is_open) for item in value]
        if not isinstance(value, dict):
            return value
        name = value["name"] if isinstance(value.get("name"), str) else None
        return {
            key: unpadded(item, is_open or key in _OPEN_FIELDS, name if key == "arguments" else None)
            for key, item in value.items()
            if item is not None or not is_open or (called, key) in nullable
        }

    return row | {name: unpadded(row[name], name in _OPEN_FIELDS) for name in columns}


def _nullable_arguments(tools: Any) -> Iterator[tuple[str, str]]:
    """The function's name and the argument's, for each argument that `tools` require and allow to be null."""
    match _parsed(tools):
        case [*several]:
            for each in several:
                yield from _nullable_arguments(each)
        case {"function": dict(inner)} | {"tools": inner}:
            yield from _nullable_arguments(inner)
        case {"name": str(function), "parameters": parameters}:
            match _parsed(parameters):
                case {"properties": dict(schemas), "required": list(required)}:
                    yield from ((function, key) for key in schemas if key in required and _allows_null(schemas[key]))


def _allows_null(schema: Any) -> bool:
    match schema:
        case {"type": "null"} | {"nullable": True}:
            return True
        case {"type": list(types)}:
            return "null" in types
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return any(map(_allows_null, options))
    return False


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):  # the format that reads these tools reports it, with the example's line
        return None


def as_written(value: Any, what: str) -> Any:
    """`value` with each `TableNumber` as the float that its text means, for a structure that becomes JSON text."""
    if isinstance(value, list):
        return [as_written(item, what) for item in value]
    if isinstance(value, dict):
        return {key: as_written(item, what) for key, item in value.items()}
    return float(value.text(what)) if isinstance(value, TableNumber) else value


def _marker(kind: pa.DataType, *, is_json: bool) -> Callable[[Any], Any] | None:
    """What turns the floats in a value of this type into `TableNumber`s, or None if none of them can become text.

    A list of floats, such as an embedding, can only where it `is_json`.
    """
    if number := _NUMBER_OF.get(kind):
        return lambda value: None if value is None else number(value)
    if pa.types.is_struct(kind):
        markers = {each.name: _marker(each.type, is_json=is_json or each.name in _JSON_FIELDS) for each in kind}
        fields = {name: mark for name, mark in markers.items() if mark}
        return (lambda value: value and value | {n: mark(value[n]) for n, mark in fields.items()}) if fields else None
    is_list = hasattr(kind, "value_field") and not pa.types.is_map(kind)
    if is_list and (is_json or kind.value_type not in _NUMBER_OF):
        item = _marker(kind.value_type, is_json=is_json)
        return (lambda value: value and list(map(item, value))) if item else None
    return None
