"""Undo what a Parquet or Arrow table does to its rows, in which each field has one type for all of them."""

from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from megatron_mpo.data.limits import BadExample

# The fields whose keys differ between examples.
_OPEN_FIELDS = ("arguments", "parameters", "params", "args", "input", "tool_calls", "tools", "functions")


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
    rows, schema = batch.to_pylist(), str(batch.schema)
    for column in (each for each in batch.schema if any(name in str(each.type) for name in ("float", "double"))):
        for row in rows:
            row[column.name] = _mark_numbers(row[column.name], column.type)
    return list(map(without_padding, rows)) if any(name in schema for name in _OPEN_FIELDS) else rows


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


def _mark_numbers(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, float) and kind in _NUMBER_OF:
        return _NUMBER_OF[kind](value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _mark_numbers(value[field.name], field.type) for field in kind}
    if isinstance(value, list) and not pa.types.is_map(kind) and hasattr(kind, "value_type"):
        item_kind = kind.value_type
        return [_mark_numbers(item, item_kind) for item in value]
    return value
