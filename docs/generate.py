"""Write docs/porting.md from the table of other trainers' flags, and docs/options.md from the config's schema."""

import re
from collections.abc import Iterable
from pathlib import Path

from megatron_mpo.cli.command import metavar
from megatron_mpo.cli.porting.defaults import TRAINERS, Default
from megatron_mpo.cli.porting.rows import Alias, Derived, Harmless, Refused, Row
from megatron_mpo.cli.porting.table import ROWS, SWITCH, VARIABLES
from megatron_mpo.cli.reading import flags_of
from megatron_mpo.config import Config
from megatron_mpo.config.section import flag
from megatron_mpo.resolve.option_rule import OptionRule
from megatron_mpo.resolve.rules import RULES

_INTRODUCTION = """\
# Porting a launch script

`make docs` writes this page from the table that the parser reads.

Replace the start of the command, keep its flags, and launch it or add `--dry-run`. Either it runs, or one message lists
every unknown flag, refused flag and wrong value. Once those are right, a second lists any options that the model or the
loss would ignore.

| From | Start with |
|---|---|
| ms-swift's `megatron sft`, `swift sft` | `torchrun --nproc-per-node N -m megatron_mpo train --recipe sft` |
| `megatron rlhf`, `swift rlhf` | `torchrun --nproc-per-node N -m megatron_mpo train`, with their `--rlhf_type dpo` |
| TRL's DPO and SFT scripts, Megatron-LM | The same, with `--recipe dpo` or `--recipe sft` |
| Megatron-Bridge's `run_recipe.py` | The same. `--recipe qwen3_vl_8b_sft_config` and its kin exist here |

```console
$ megatron-mpo train --rlhf_type dpo --model Qwen/Qwen3-VL-8B-Instruct --dataset pairs.jsonl#500 \\
    --sequence_parallel true --max_length 2048 --learning_rate fast --eval_steps 100
error: There are 3 things to change:
  - --learning_rate (optimizer.lr) cannot be 'fast'. ...
  - --max_length 2048: It bounds each side of a pair, ... Here that is --seq-length 4096.
  - --eval_steps (here --eval-interval) would have no effect, because there is no --valid-data-path ...
```

A flag that has the name of one of [our options](options.md) is that option. Hyphens and underscores are the same, and
a switch can be followed by `true` or `false`. The flags below are for `train` and `plan`. Another command takes the
aliases of its own options. Megatron-Bridge's `model.attention_backend=flash` is read as `--attention_backend flash`.
Of a flag's rows, one with a value or a condition comes before one without. [Conversion](conversion.md) covers the
weights.

## Defaults that differ

A command with the flags of Megatron-SWIFT, which is ms-swift's Megatron trainer, or with those of TRL begins by listing
each of these that it leaves to a default which differs here.

| Trainer | Its default | To get that |
|---|---|---|
{defaults}

Megatron-SWIFT also recomputes attention, puts one example in a micro-batch, and looks names up on ModelScope. TRL's
SFT also supervises the user's turns of a `messages` example. Neither has this trainer's shuffle, whatever the seed.

In Megatron-LM, `--seq-length` is the length of each sample, and here it bounds a packed micro-batch. Its
`--data-path 0.3 a 0.7 b` is `--data-path a b --data-weights 0.3 0.7`. Megatron-Bridge's recipes share their names with
ours, and not their values.
"""


def porting_page() -> str:
    def rows(*kinds: type[Row]) -> Iterable[tuple[str, str]]:
        return ((_theirs(row), _meaning(row)) for row in ROWS if isinstance(row, kinds))

    ours = [
        (f"`{flag(name)}`", f"Where {rule.because.replace(' ({loss})', '')}")
        for rule in RULES["train"]
        if isinstance(rule, OptionRule) and rule.harmless
        for name in rule.options
    ]
    sections = [
        _section("Aliases", "Each sets the option beside it.", "Here", rows(Alias, Derived)),
        _section(
            "Harmless flags",
            "These are accepted, and the line `No effect` of the run's summary lists them.",
            "Why",
            [*ours, *rows(Harmless)],
        ),
        _section("Refused flags", "Their meaning differs, or the feature is absent.", "What to do", rows(Refused)),
        _section(
            "Environment variables",
            "ms-swift's are not read. A run warns of each that is set.",
            "Write",
            ((f"`{name}`", text) for name, text in VARIABLES.items()),
        ),
    ]
    defaults = (_default(trainer.name, each) for trainer in TRAINERS for each in trainer.defaults)
    return "\n".join([_INTRODUCTION.format(defaults="\n".join(defaults)), *sections])


def _default(trainer: str, default: Default) -> str:
    meaning = f"{default.meaning}, {default.when.words}" if default.when else default.meaning
    return f"| {trainer} | {meaning[0].upper()}{meaning[1:]} | `{default}` |"


def _section(title: str, text: str, heading: str, rows: Iterable[tuple[str, str]]) -> str:
    lines = (f"| {theirs} | {_flags_as_code(meaning)} |\n" for theirs, meaning in rows)
    return f"## {title}\n\n{text}\n\n| Theirs | {heading} |\n|---|---|\n{''.join(lines)}"


def _theirs(row: Row) -> str:
    parts = [", ".join(f"`{each}`" for each in row.flags.split())]
    if row.values not in ("", SWITCH):
        parts.append("set to " + " or ".join(f"`{each}`" for each in row.values.split()))
    if row.when:
        parts.append(row.when.words)
    return ", ".join(parts)


def _meaning(row: Row) -> str:
    if isinstance(row, Alias):
        return f"`{row.text}`. {row.note}" if row.note else f"`{row.text}`"
    return row.text


def _flags_as_code(text: str) -> str:
    return re.sub(r"`[^`]*`|(--[a-z][\w-]*)", lambda found: f"`{found[1]}`" if found[1] else found[0], text)


def options_page() -> str:
    lines = [
        "# Options",
        "",
        "`make docs` writes this page from the schema. A [recipe](training.md#recipes) changes some of the defaults.",
        "Each option can also be written `section.option_name=value`, and each switch has a `--no-` form.",
        "[Porting](porting.md) lists the flags of other trainers that are accepted too.",
    ]
    for title, section in Config().sections():
        lines += [
            "",
            f"## `{title}`",
            "",
            " ".join(str(type(section).__doc__).split()),
            "",
            "| Option | Default | Meaning |",
            "|---|---|---|",
        ]
        for name, field in type(section).model_fields.items():
            cells = (
                ", ".join(
                    f"`{each}`"
                    for each in (
                        f"{flag(name)} {metavar(field)}".strip(),
                        *(["-n"] if "-n" in flags_of(name, field) else []),
                    )
                ),
                _format_default(getattr(section, name)),
                " ".join(str(field.description).split()),
            )
            lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _format_default(default: object) -> str:
    if isinstance(default, list):
        return " ".join(map(str, default))
    if isinstance(default, bool):
        return "on" if default else "off"
    return "" if default is None else str(default)


if __name__ == "__main__":
    Path("docs/options.md").write_text(options_page(), encoding="utf-8")
    Path("docs/porting.md").write_text(porting_page(), encoding="utf-8")
