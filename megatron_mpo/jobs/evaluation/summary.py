"""What `eval` checks and says of the weights that it scores, and the table that it prints at the end."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.checkpoint import locate
from megatron_mpo.checkpoint.distributed import MANIFEST
from megatron_mpo.config.overrides import read_yaml
from megatron_mpo.config.schema import READING_OPTIONS, RECORDED_OPTIONS, SPLIT_OPTIONS
from megatron_mpo.config.section import flag
from megatron_mpo.errors import UserError
from megatron_mpo.evaluation import HeldOutSet
from megatron_mpo.intervals import CONFIDENCE
from megatron_mpo.jobs.evaluation.folder import EXAMPLES, SUMMARY, EvalFolder
from megatron_mpo.jobs.opening import JobContext
from megatron_mpo.models.weights import Weights
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.training.log import CONFIG, SKIPPED
from megatron_mpo.training.run_record import RunRecord


def reference_weights(weights: RunWeights) -> Weights | None:
    """What the model is compared with, if anything: --reference-checkpoint, or else the base of an adapter."""
    return weights.reference or (weights.pretrained if weights.adapter else None)


def has_running_shift(context: JobContext) -> bool:
    cfg = context.config.cfg
    return "bco_shift" not in context.config.ignored and cfg.objective.bco_shift == "running"


def objective_state(context: JobContext, record: RunRecord | None) -> dict[str, float]:
    """BCO's running mean of the rewards, if the loss needs it and the run has recorded one."""
    state = record.objective_state if record else {}
    return state if has_running_shift(context) and state.get("reward_count") else {}


def check_frozen_models(context: JobContext, record: RunRecord | None) -> None:
    """Refuse a reference or a teacher taken from the run if it has changed since."""
    if not (record and record.checkpoint):
        return
    frozen = record.checkpoint.manifest["frozen"]
    for name, store in context.weights.read_only.items():
        option = name.partition(" ")[0]
        is_taken = option in ("reference_checkpoint", "teacher_checkpoint") and not context.config.cfg.checkpoint.given(
            option
        )
        if is_taken and not store.has_fingerprint(frozen.get(name, frozen["pretrained_checkpoint"])):
            raise UserError(f"{store.path} has changed since the run in {record.path} used it. Give {flag(name)}.")


def changed_options(context: JobContext, record: RunRecord) -> Iterator[str]:
    """The renames, which decide what is scored, and the options that the user has given otherwise than the run."""
    cfg, run = context.config.cfg, record.options()
    passed_over = {*READING_OPTIONS, *SPLIT_OPTIONS, *context.config.ignored, "global_batch_size", "rewards"}
    if run.get("rename_columns") or cfg.dataset.rename_columns:
        yield f"--rename-columns {' '.join(cfg.dataset.rename_columns)}"
    for name in sorted(RECORDED_OPTIONS.intersection(run) - passed_over):
        if run[name] != (now := cfg.value_of(name)):
            yield f"{flag(name)} {now} (the run's: {run[name]})"


def warnings_of(context: JobContext, record: RunRecord | None) -> Iterator[str]:
    """The reasons to think that the results are not those that the user means to get."""
    weights, cfg = context.weights, context.config.cfg
    if weights.adapter:
        adapter = dataclasses.replace(weights.adapter, initial_weights=weights.scored_adapter)
        if reason := adapter.other_base(weights.pretrained.store):
            yield f"--lora-adapter may not suit --pretrained-checkpoint: {reason}"
    elif weights.reference and weights.reference.store.has_fingerprint(weights.pretrained.store.fingerprint):
        yield "--reference-checkpoint has the model's own weights, so every margin and difference is 0"
    if record and not record.is_complete and "beta" not in context.config.ignored and not cfg.objective.given("beta"):
        yield f"an export of an earlier release does not record its --beta, and {cfg.objective.beta:g} is assumed"


def check_has_reference(config: ResolvedConfig) -> None:
    """Refuse an `eval` in which the model would be its own reference, or an adapter would not have its run's."""
    cfg = config.cfg
    if cfg.checkpoint.reference_checkpoint or cfg.online.on_policy or not config.objective.needs_reference:
        return
    checkpoint = locate.model_files(name).parent if (name := cfg.peft.lora_adapter) else config.model.folder.parent
    is_of_a_run = (checkpoint / MANIFEST).is_file() and (checkpoint / CONFIG).is_file()
    run = read_yaml(checkpoint / CONFIG) if is_of_a_run else {}
    separate, start, adapter = map(run.get, ("reference_checkpoint", "pretrained_checkpoint", "lora_adapter"))
    if cfg.peft.lora_adapter and not (separate or adapter):
        return
    used = separate or (f"{start} with the adapter {adapter} merged in" if adapter else start)
    hint = (
        f"The run that saved {checkpoint} used {used}" if used else "It is usually the model that training began with"
    )
    raise UserError(
        f"The loss ({config.objective}) compares the model with a reference. Give --reference-checkpoint. {hint}."
    )


_BY_SOURCE: tuple[str, ...] = (
    "loss",
    "rewards/accuracies",
    "rewards/margins",
    "generated/accuracy",
    "generated/reward",
)
_BY_SOURCE += ("reference/generated/accuracy", "reference/generated/reward")


def opening_facts(
    context: JobContext, held_out: HeldOutSet, folder: EvalFolder, record: RunRecord | None, origin: str
) -> dict[str, str]:
    """`origin` says where the examples come from."""
    config, cfg, weights, data = context.config, context.config.cfg, context.weights, context.data
    facts = {"Model": f"{config.spec.arch.name} from {weights.pretrained.store.path}"}
    if weights.scored_adapter:
        facts["Model"] += f", with the adapter {weights.scored_adapter.path}"
    if (reference := reference_weights(weights)) and (config.cfg.generates or config.objective.needs_reference):
        facts["Reference"] = str(reference.store.path) + ("" if weights.reference else ", without the adapter")
    for name, location in context.config.cfg.checkpoint.teachers.items():
        facts[f"Teacher {name}".strip()] = (
            str(weights.teachers[name].store.path) if name in weights.teachers else location
        )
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
    if config.cfg.generates:
        temperature = cfg.generation.temperature
        how = f"at temperature {temperature:g}" if temperature else "greedy"
        if (count := cfg.generation.num_generations) > 1:
            how = f"{count} responses each {how}"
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
        yield "\n" + " " * width + "".join(f"{title.replace('/generated/', '/'):>20}" for title in ("examples", *keys))
        for name, source in sources.items():
            cells = [f"{source['examples']:,}", *(_shown(source["metrics"].get(key)) for key in keys)]
            yield f"{name:<{width}}" + "".join(f"{cell:>20}" for cell in cells)
    if None in metrics.values():
        yield f"Warning: some metrics are not finite. In {EXAMPLES}, the examples that cause it have null for them."
    skipped = f", and {SKIPPED} for {summary['skipped']:,} more" if summary["skipped"] else ""
    yield f"Wrote {SUMMARY} and {EXAMPLES} for {summary['examples']:,} examples{skipped}, in {output}"


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"
