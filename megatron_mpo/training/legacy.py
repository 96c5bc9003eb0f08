"""Resume a run of an earlier release, whose examples this one reads differently, or whose loss has changed since.

The run's place in the data is a position in a shuffle of the examples that it selected. Where an option gives it those
again, it is told which. Otherwise it keeps that selection, and passes over those of them that are bad or too long.
"""

import copy
import dataclasses
import json
from pathlib import Path

import numpy as np

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.config import Config
from megatron_mpo.console import Console
from megatron_mpo.data.cache.catalog import FAULTS, Catalog
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, Selection, bad_examples_error
from megatron_mpo.data.formats.completions import BEGUN_TURN
from megatron_mpo.data.formats.unread import UNREAD
from megatron_mpo.data.media.resolver import FETCH_FAILED
from megatron_mpo.engine import lacks_logprobs
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.objective import VERSION, version_of
from megatron_mpo.training import resume
from megatron_mpo.training.log import SKIPPED

_UNCHANGED = ExampleFlags.CHAT | ExampleFlags.IMAGES | ExampleFlags.VIDEO | ExampleFlags.EMPTY | ExampleFlags.IDENTICAL
_UNCHANGED |= (
    ExampleFlags.STRAY_TAG | ExampleFlags.SPECIAL_TOKEN_IN_TEXT | ExampleFlags.LABEL_0 | ExampleFlags.NO_LOGPROBS
)
_UNCHANGED |= ExampleFlags.CLASS_LABEL | ExampleFlags.IMPLIED_PROMPT
# The causes whose messages name an option under which the example is read as the earlier releases read it.
_UNDONE_BY_AN_OPTION = {UNREAD, BEGUN_TURN, FAULTS[ExampleFlags.STRAY_TAG].cause, FAULTS[ExampleFlags.LABEL_0].cause}


def check_same_reading(checkpoint: DistributedStore, now: Selection) -> None:
    """Say what to pass, if an earlier release began the run and an option restores its examples."""
    if now.train.fingerprint == checkpoint.manifest["data"] or "max_skipped_fraction" in resume.saved_options(
        checkpoint
    ):
        return
    if now.train.count(ExampleFlags.ONE_ROLLOUT):
        raise UserError(
            f"{checkpoint.path} was trained on the examples' own answers, and not on their rollouts. To go on with "
            "those answers, pass --rename-columns rollouts=. To train on the rollouts, begin a new run."
        )
    if now.train.options.on_bad_row == "error":
        refused = [each for each in now.problems(now.bad) if each.cause in _UNDONE_BY_AN_OPTION]
        if refused:
            raise bad_examples_error(refused[:PROBLEMS_SHOWN], len(refused))


def continued_selection(checkpoint: DistributedStore, cfg: Config, now: Selection, *, has_date: bool) -> Selection:
    """The selection that a run of release 835be89 began with, or `now` if no change of reading explains a difference.

    `has_date` says whether the chat template writes a date, which that release took from the clock.
    """
    fingerprint, catalog = checkpoint.manifest["data"], now.catalog
    is_same = now.train.fingerprint == fingerprint and (not len(now.bad) or cfg.dataset.on_bad_row == "skip")
    if is_same or not resume.keeps_groups_whole(checkpoint) or resume.changed_data_options(checkpoint, cfg):
        return now

    released = catalog.released_summaries()
    earlier = now.select_again(_with(catalog, _guess(checkpoint, catalog) if released is None else released))
    selected = np.unique(np.concatenate([earlier.train.indices, earlier.valid.indices]))
    current = catalog.summaries[selected]
    if released is not None:
        changed = selected[current["checksum"] != released["checksum"][selected]]
        if earlier.train.fingerprint != fingerprint:
            return now
        note = f"examples that are now read differently: {len(changed):,}"
    else:
        changed = selected[current["bad"] | (current["traits"] & ~np.uint32(_UNCHANGED) > 0) | has_date]
        causes = {problem.cause for problem in now.problems(np.intersect1d(now.bad, selected))}
        if causes & {"missing media", FETCH_FAILED} or not (len(changed) or len(earlier.bad) > len(now.bad)):
            return now
        note = f"examples that may now be read differently: {len(changed):,}"
    if len(changed):
        note += f" (the first is {catalog.where(int(changed[0]))})"
    if released is None:
        note += ". Without the run's earlier data cache, nothing can check that the files are the same"
        note += ", and other prompts are held out" if cfg.dataset.valid_fraction else ""
    now.check_skipped(cfg.dataset)
    return dataclasses.replace(now.continuing(earlier.train.indices, earlier.valid.indices), change_note=note)


def _with(catalog: Catalog, summaries: np.ndarray) -> Catalog:
    catalog = copy.copy(catalog)
    catalog.summaries = summaries
    return catalog


def _guess(checkpoint: DistributedStore, catalog: Catalog) -> np.ndarray:
    """Summaries in which just the examples that the run listed as skipped are unusable."""
    path, summaries = checkpoint.path.parent / SKIPPED, catalog.summaries.copy()
    listed = map(json.loads, path.read_text(encoding="utf-8").splitlines()) if path.is_file() else ()
    skipped = {(Path(each["file"]).name, each["line"]) for each in listed if each["cause"] != "lost in the template"}
    summaries["bad"], summaries["prompts"], summaries["responses"] = False, 0, 1
    for index in np.flatnonzero(np.isin(summaries["line"], [line for _, line in skipped])).tolist():
        summaries["bad"][index] = (catalog.file_of(index).name, summaries["line"][index]) in skipped
    return summaries


def check_same_loss(checkpoint: DistributedStore, cfg: Config, data: Selection, console: Console) -> None:
    """A run that began with version 1 of the losses must not change its loss unannounced."""
    if version_of(checkpoint.manifest["objective"]) >= VERSION:
        return
    began = f"{checkpoint.path} is from a run of an earlier release"
    is_first_resume = "version" not in checkpoint.manifest["objective"]
    if is_first_resume and "kto" in {*cfg.objective.loss_types} & {*resume.saved_options(checkpoint)["loss_types"]}:
        names = " ".join("apo_zero_unpaired" if name == "kto" else name for name in cfg.objective.loss_types)
        raise UserError(f"{began}, whose kto had no KL term. To resume with the same loss, pass --loss-types {names}.")
    if lacks_logprobs(data):
        console.say(
            f"Warning: {began}, and keeps its loss: a rollout without log-probs has no ratio, and is never clipped. "
            "A new run scores such rollouts with its starting weights."
        )
    if is_first_resume and cfg.peft.lora_dropout:
        console.say(f"Warning: {began}, which drew one dropout mask a step. Each token now has its own.")
