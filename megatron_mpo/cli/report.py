"""Plot the metrics of one or several runs, or with --html write a page about runs and evaluations."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.cli.options import Parser
from megatron_mpo.errors import UserError
from megatron_mpo.files import locked, write_atomically


def run(arguments: Sequence[str]) -> None:
    parser = Parser("report", __doc__)
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="A run's --save folder, or its metrics.jsonl. With --html, also the --output folder of eval.",
    )
    parser.add_argument(
        "--html",
        action="store_true",
        help="Write one page that needs no network: the curves, the options that differ, results by source, skipped "
        "examples, and each evaluation's worst examples. An --output that ends in .html implies it.",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="The PNG, SVG, PDF or HTML file to write. (default: report.png or report.html in the first RUN's folder)",
    )
    parsed = parser.parse(arguments)
    folder = parsed.runs[0] if parsed.runs[0].is_dir() else parsed.runs[0].parent
    output = parsed.output or folder / ("report.html" if parsed.html else "report.png")
    if parsed.html and output.suffix != ".html":
        raise UserError(f"With --html, --output {output} must end in .html.")
    with locked(output):
        content = _render(parsed.runs, output)
        try:
            write_atomically(output.resolve(), content)
        except OSError as error:
            raise UserError(f"Writing {output} failed: {error}") from error
    print(f"Wrote {output}")


def _render(runs: Sequence[Path], output: Path) -> bytes:
    if output.suffix == ".html":
        from megatron_mpo.jobs.report_page.page import render_page

        return render_page(runs)
    if output.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {output} must end in .png, .svg or .pdf, or in .html for a page.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("Plotting needs matplotlib. Install the package's extra: pip install '.[report]'")
    from megatron_mpo.jobs.report import render_picture

    return render_picture(runs, output.suffix[1:])
