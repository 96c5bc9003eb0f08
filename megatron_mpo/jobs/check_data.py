"""The check-data command: check the examples as a run would, and report on them."""

import contextlib

from megatron_mpo.config import Config
from megatron_mpo.data import pitfalls, statistics
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.job_data import read_data
from megatron_mpo.jobs.opening import prompts_of
from megatron_mpo.records import ExampleKind
from megatron_mpo.resolve.resolved import kind_in_files
from megatron_mpo.rollout.prompts import announce_skipped, sampled_indices


def check_data(cfg: Config, *, decoded: int, listed: int) -> None:
    """Print the report, with `decoded` examples in full and up to `listed` examples for each problem."""
    data, example_kind = read_data("check-data", cfg), kind_in_files(cfg)
    selection, options = data.selection, data.cfg.dataset
    if harmless := data.cfg.command_line.harmless:
        data.console.say(f"No effect: {', '.join(harmless)}\n")
    sharing = statistics.sharing(selection, data.cfg, data.preprocessor.media, completions=example_kind.completions)
    contradictions = pitfalls.contradictions(selection, example_kind, listed=listed)
    sections = {
        "Sources": statistics.sources(selection, options),
        "Lengths in tokens": statistics.lengths(selection, options),
        "Sharing between examples": sharing if example_kind.completions else (),
        "Examples, with supervised tokens in [[ ]]": statistics.examples(selection, data.preprocessor, count=decoded),
        "Length bias, in tokens": pitfalls.length_bias(selection, listed=listed)
        if example_kind is ExampleKind.PAIRS
        else (),
        "Contradictions": contradictions if example_kind in (ExampleKind.PAIRS, ExampleKind.UNPAIRED) else (),
        "Held-out examples": pitfalls.overlapping(selection, listed=listed),
        "Bad examples": statistics.bad_examples(selection, each=listed),
    }
    for title, lines in sections.items():
        if text := "".join(f"  {line}\n" for line in lines):
            data.console.say(f"{title}\n{text}")
    if (count := len(selection.bad)) and options.on_bad_row == "error":
        raise UserError(
            f"{count:,} bad example{'s' if count > 1 else ''}. Fix the data, or train with --on-bad-row skip."
        )
    selection.check(options)
    if data.cfg.generates and not data.cfg.validation.eval_prompts_path:
        indices = sampled_indices(selection, is_online=data.cfg.online.on_policy).tolist()
        with contextlib.closing(prompts_of(data.cfg, selection, data.preprocessor)) as prompts:
            announce_skipped([prompts.check(indices)], options, data.console.say)
