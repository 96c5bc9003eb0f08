"""Undo what a Parquet or Arrow table does to its rows, in which each field has one type for all of them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from megatron_mpo.data.limits import BadExample

# The fields whose keys differ between examples.
_OPEN_FIELDS = ("arguments", "parameters", "params", "args", "input", "tool_calls", "tools", "functions")
_JSON_FIELDS = (*_OPEN_FIELDS, "function_call", "content", "value")  # those that can become JSON text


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
        name, spelling = column.name, f"{column.name} {column.type}"
        steps = [_marker(column.type, is_json=name in _JSON_FIELDS)]
        if any(each in spelling for each in _OPEN_FIELDS):
            steps.append(functools.partial(without_padding, is_open=name in _OPEN_FIELDS))
        for step, row in itertools.product(filter(None, steps), rows):
            row[name] = step(row[name])
    return rows


def without_padding(value: Any, is_open: bool = False) -> Any:
    """A table gives each struct the fields of all the others, as nulls. In tools and their calls, drop those."""
    if isinstance(value, list):
        return [without_padding(item, is_open) for item in value]
    if not isinstance(value, dict):
        return value
    fields = ((key, item) for key, item in value.items() if item is not None or not is_open)
    return {key: without_padding(item, is_open or key in _OPEN_FIELDS) for key, item in fields}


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
