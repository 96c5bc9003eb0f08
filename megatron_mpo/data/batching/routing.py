"""Choose each example's teacher, by a column or by its data source."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.data.readers.containers import column_name
from megatron_mpo.errors import UserError
from megatron_mpo.records import Example


@dataclass(frozen=True)
class Routing:
    teachers: Collection[str] = ()  # their names. A sole teacher without one has every example
    column: str | None = None

    def __call__(self, example: Example) -> str:
        if not any(self.teachers):
            return ""
        if self.column:
            if (value := example.row().get(column_name(self.column))) is not None and str(value) in self.teachers:
                return str(value)
            raise UserError(f"{example.origin}: its {self.column} is {value!r:.40}. {self._listed}.")
        stem = Path(example.source).name.partition(".")[0]
        found = [name for name in self.teachers if name in (example.source, stem)]
        if len(found) != 1:
            raise UserError(
                f"The data source {example.source} has {len(found) or 'no'} teachers. {self._listed}. Name one {stem}, "
                "or choose them by a --teacher-column."
            )
        return found[0]

    @property
    def _listed(self) -> str:
        return f"The teachers are {', '.join(self.teachers)}"
