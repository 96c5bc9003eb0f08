"""Print docs/options.md, which is generated from the config's schema."""

from megatron_mpo.cli.options import ALIASES, metavar
from megatron_mpo.config import Config
from megatron_mpo.config.section import flag


def page() -> str:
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
                ", ".join(f"`{each}`" for each in (f"{flag(name)} {metavar(field)}".strip(), *ALIASES.get(name, ()))),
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
    print(page(), end="")
