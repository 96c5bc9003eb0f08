"""Put the page together."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from megatron_mpo.console import Console, printable
from megatron_mpo.jobs.report.charts import PANELS, Chart, chart, number
from megatron_mpo.jobs.report.results import (
    BY_SOURCE,
    MARGIN,
    REWARD,
    SIZES,
    ReportInput,
    read_results,
    split_source,
    worst_examples,
)
from megatron_mpo.jobs.report.verdict import data_of, reference_of, verdict, weights_of
from megatron_mpo.training.log import CONFIG

_HEADLINES = ("generated/accuracy", REWARD, "rewards/accuracies", "loss")  # what best says how well a model does
_FIRST_COLUMNS = (*_HEADLINES[:-1], "logps/accuracies", MARGIN, "loss")
_COMPARED = ("", "reference/", "difference/")


def render_page(paths: Sequence[Path]) -> bytes:
    found = [read_results(path, name) for name, path in _named(paths).items()]
    runs, evaluations = [each for each in found if each.is_run], [each for each in found if not each.is_run]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "count": "{:,}".format, "turns": _turns, "pieces": _pieces}
    environment.filters |= {each.__name__: each for each in (verdict, weights_of, reference_of, data_of)}
    script = environment.get_template("page.js").render()
    page = environment.get_template("page.html").render(
        found=runs + evaluations,
        runs=runs,
        charts=_charts(runs),
        scores=_scores(runs + evaluations),
        headlines=_FIRST_COLUMNS,
        options={title: _options(each) for title, each in (("runs", runs), ("evaluations", evaluations)) if each},
        worst=[_worst(each) for each in evaluations],
        episodes=[(run, *latest) for run in runs if (latest := _latest_episodes(run))],
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="backslashreplace")  # a file's name may not be UTF-8


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """Name each path by the part that it does not share with the others."""
    absolute = [Path(os.path.normpath(path.absolute())) for path in paths]
    absolute = [path.parent if path.name == "metrics.jsonl" else path for path in absolute]
    root = os.path.commonpath([path.parent for path in absolute])
    return {os.path.relpath(whole, root): path for whole, path in zip(absolute, paths, strict=True)}


def _charts(runs: Sequence[ReportInput]) -> dict[str, list[Chart]]:
    names = dict.fromkeys(name for run in runs for name in run.curves)
    keys = dict.fromkeys(name.removeprefix("eval/") for name in names if not name.startswith(BY_SOURCE))
    first = [key for key in _FIRST_COLUMNS if key in keys]
    first += [key for pattern in PANELS.values() for key in keys if re.fullmatch(pattern, key) and key not in first]
    headline = next((key for key in _HEADLINES if f"eval/{key}" in names), None)
    by_source = {
        name.removeprefix("eval/"): split_source(name, run.curves)
        for run in runs
        for name in run.curves
        if name.startswith(BY_SOURCE)
    }
    return {
        "main": [chart(key, key, runs) for key in first],
        f"Held-out {headline} by source": [
            chart(source, name, runs) for name, (source, key) in by_source.items() if key == headline
        ],
        "Other metrics": [chart(key, key, runs) for key in keys if key not in (*first, "step", *SIZES)],
    }


def _scores(found: Sequence[ReportInput]) -> dict[str | None, dict[str, list[Any]]]:
    """By source and metric, each folder with its value, the reference's and the gain."""
    tables: dict[str | None, dict[str, list[Any]]] = {}
    for source in dict.fromkeys([None, *(source for each in found for source in each.scores)]):
        own = [(each, each.scores[source]) for each in found if source in each.scores]
        keys = [key for _, metrics in own for key in metrics if not key.startswith(_COMPARED[1:])]
        for key in dict.fromkeys([*(key for key in _FIRST_COLUMNS if key in keys), *keys]):
            rows = ((each, [x.get(prefix + key, "") for prefix in _COMPARED]) for each, x in own if key in x)
            tables.setdefault(source, {})[key] = list(rows)
    return tables


def _pieces(spans: Sequence[tuple[bool, str]]) -> Iterator[tuple[str, str]]:
    """A text as pieces with their classes: special tokens, roles, the spaces at its two ends, and the rest."""
    plain = [place for place, (is_special, text) in enumerate(spans) if text and not is_special]
    if not any(spans[place][1].strip() for place in plain):
        yield "empty", "(empty)"
    for place, (is_special, text) in enumerate(spans):
        if is_special:
            yield "special", text
        elif place and (role := re.match(r"(system|user|assistant|model|tool)\n", text)):
            yield from (("role", role[1]), ("", text[role.end() :]))
        else:
            start, middle, end = re.fullmatch(r"(?s)( *)(.*?)( *)", text).groups()  # type: ignore[union-attr]
            yield from ((kind, each) for kind, each in (("space", start), ("", middle), ("space", end)) if each)


def _options(found: Sequence[ReportInput]) -> dict[str, Any]:
    known = [each for each in found if each.options]
    values = {name: [each.options.get(name) for each in known] for result in known for name in result.options}
    return {
        "known": known,
        "unknown": [each for each in found if not each.options],
        "different": {name: row for name, row in values.items() if len(set(row)) > 1},
        "common": {name: row[0] for name, row in values.items() if len(set(row)) == 1},
    }


def _turns(messages: Any, observation: Any) -> Any:
    from megatron_mpo.jobs.report.episodes import shown_episode  # torch takes seconds to import

    return shown_episode(messages, observation)


def _latest_episodes(run: ReportInput) -> Any:
    if run.options.get("episodes.tools", "[]") == "[]" and run.options.get("episodes.environment", "null") == "null":
        return None
    from megatron_mpo.jobs.report.episodes import latest_groups

    return latest_groups(run.folder)


def _worst(evaluation: ReportInput) -> dict[str, Any]:
    lists, shown, reasons = worst_examples(evaluation.folder), [], list[str]()
    if examples := [each for ranking in lists for each in ranking.examples]:
        from megatron_mpo.jobs.report.contents import find_contents  # torch takes seconds to import

        contents, reasons = find_contents(evaluation.folder, examples)
        shown = list(zip(examples, contents, strict=True))
    if reasons:
        hidden = sum(content is None for _, content in shown)
        reasons = [
            f"The text of {hidden} of these {len(shown)} examples is not shown.",
            *reasons,
            f"If files have only moved, correct their paths in {evaluation.folder / CONFIG}, and run report again.",
        ]
        Console(shown=True).say(f"warning: {evaluation.folder}: {' '.join(reasons)}")
    lists_shown = [(own, [each for each in shown if each[0] in own.examples]) for own in lists]
    return {"evaluation": evaluation, "lists": lists_shown, "reasons": reasons}
