"""What `eval` prints as it starts, and when it ends."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.jobs.evaluation.folder import EXAMPLES, METRICS, EvalFolder
from megatron_mpo.jobs.evaluation.intervals import CONFIDENCE
from megatron_mpo.jobs.evaluation.models import (
    changed_options,
    has_running_shift,
    objective_state,
    reference_weights,
    warnings_of,
)
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.held_out_set import HeldOutSet
from megatron_mpo.training.logging.metrics import SKIPPED
from megatron_mpo.training.run_record import RunRecord

_BY_SOURCE = ("loss", "rewards/accuracies", "rewards/margins", "generated/accuracy", "generated/reward")


def opening_facts(
    context: TrainContext, held_out: HeldOutSet, folder: EvalFolder, record: RunRecord | None, origin: str
) -> dict[str, str]:
    """`origin` says where the examples come from."""
    config, cfg, weights, data = context.config, context.config.cfg, context.weights, context.data
    facts = {"Model": f"{config.spec.arch.name} from {weights.pretrained.store.path}"}
    if weights.scored_adapter:
        facts["Model"] += f", with the adapter {weights.scored_adapter.path}"
    if (reference := reference_weights(weights)) and (config.generates or config.objective.needs_reference):
        facts["Reference"] = str(reference.store.path) + ("" if weights.reference else ", without the adapter")
    if weights.teacher:
        facts["Teacher"] = str(weights.teacher.store.path)
    if record:
        facts["Options"] = "; ".join([f"those of the run, from {record.path}", *changed_options(context, record)])
    if scheme := cfg.model.quantize:
        facts["Quantized"] = f"the decoder is fake-quantized to {scheme} for the loss. As in a run, not for generation"
    facts["Ranks"] = (
        f"{context.world.size} x {config.platform.device.type}, {config.spec.layout}, {config.spec.precision}"
    )
    if not cfg.online.on_policy:
        facts["Loss"] = str(config.objective)
    if has_running_shift(context):
        shift = "the run's" if objective_state(context, record) else "0, since these weights record none"
        facts["Loss"] += f"; BCO's shift is {shift}"
    counts = {"truncated": data.truncated, "skipped as bad": data.bad, "skipped as too long": data.too_long}
    facts["Data"] = f"{len(set(held_out.indices)):,} examples"
    facts["Data"] += "".join(f"; {len(each):,} {what}" for what, each in counts.items() if len(each))
    facts["Held out"] = origin
    if config.generates:
        temperature = cfg.generation.temperature
        how = f"at temperature {temperature:g}" if temperature else "greedy"
        facts["Generation"] = (
            f"{len(held_out.prompts):,} prompts, {how}, up to {cfg.generation.max_new_tokens:,} tokens"
        )
    if (responses := sum(map(len, folder.responses.values()))) or folder.scores:
        facts["Resume"] = f"{len(folder.scores):,} scored examples and {responses:,} responses found in {folder.path}"
    if harmless := cfg.command_line.harmless:
        facts["No effect"] = ", ".join(harmless)
    if found := list(warnings_of(context, record)):
        facts["Warning"] = "; ".join(found)
    return facts


def result_table(summary: Mapping[str, Any], output: Path) -> Iterator[str]:
    """Every metric with its interval, and then the main ones of each source, if there are several."""
    metrics, intervals, sources = summary["metrics"], summary.get("intervals", {}), summary["sources"]
    width = max(map(len, metrics), default=0)
    for key, value in metrics.items():
        interval = f"  {CONFIDENCE:.0%} interval {' to '.join(map(_shown, intervals[key]))}" if key in intervals else ""
        yield f"{key:<{width}}  {_shown(value):>10}{interval}"
    if len(sources) > 1:
        keys, width = [key for key in _BY_SOURCE if key in metrics], max(map(len, sources))
        yield "\n" + " " * width + "".join(f"{title:>20}" for title in ("examples", *keys))
        for name, source in sources.items():
            cells = [f"{source['examples']:,}", *(_shown(source["metrics"].get(key)) for key in keys)]
            yield f"{name:<{width}}" + "".join(f"{cell:>20}" for cell in cells)
    if None in metrics.values():
        yield f"Warning: some metrics are not finite. In {EXAMPLES}, the examples that cause it have null for them."
    skipped = f", and {SKIPPED} for {summary['skipped']:,} more" if summary["skipped"] else ""
    yield f"Wrote {METRICS} and {EXAMPLES} for {summary['examples']:,} examples{skipped}, in {output}"


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
