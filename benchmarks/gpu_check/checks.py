"""What the sections of the check have in common: their setting, and a table of errors that goes on past a failure."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import harness, workloads
from megatron_mpo.compat import Platform

FAILED = "FAILED"  # marks a failure wherever it stands in the report
Check = tuple[str, float, float]  # its name, its relative error, and the error that is allowed


class NotRun(Exception):
    """This machine lacks what a check needs."""


@dataclass(frozen=True)
class Setting:
    scratch: Path
    is_rehearsal: bool
    flash_attention: str | None = None  # by default a run chooses

    @property
    def options(self) -> dict[str, str]:
        """The training options that select the chosen flash attention, if there is one."""
        return {"flash_attention_impl": self.flash_attention} if self.flash_attention else {}

    @property
    def flash_attentions(self) -> tuple[str, ...]:
        """The versions of flash attention to check. FA2 is first, since a fault in another may spoil the process."""
        return (self.flash_attention,) if self.flash_attention else Platform.detect().flash_attentions[::-1]

    def checkpoint(self, shape: str) -> Path:
        """A random model in bf16, made once for all sections. A rehearsal has a tiny one of the same kind."""
        made = ("tiny MoE" if "MoE" in shape else "tiny") if self.is_rehearsal else shape
        if not (folder := self.scratch / shape).exists():
            torch.manual_seed(0)
            workloads.make_checkpoint(folder.with_suffix(".partial"), made, torch.bfloat16).rename(folder)
        return folder


def table_of(title: str, groups: dict[str, Callable[[], Iterable[Check]]]) -> str:
    """Run each group of checks. One that raises an exception gets a row, and its traceback follows the table."""
    tracebacks = []

    def rows() -> Iterator[list[str]]:
        for name, group in groups.items():
            try:
                for what, error, limit in group():
                    yield [what, f"{error:.1e}", f"{limit:.1e}", "passed" if error <= limit else FAILED]
            except NotRun as reason:
                yield [name, "", "", f"not run: {reason}"]
            except Exception:
                tracebacks.append(f"\n{name}:\n```\n{traceback.format_exc()}```\n")
                yield [name, "", "", f"{FAILED}: see below"]

    return harness.table(title, ["", "Relative error", "Allowed", ""], rows()) + "".join(tracebacks)
