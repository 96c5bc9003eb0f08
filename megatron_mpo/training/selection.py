"""The examples that a run began with. Its place in the data is a position in their shuffle, so it must keep them."""

import dataclasses
import functools
import io
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.config import Config
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, Overlap, Selection, bad_examples_error
from megatron_mpo.data.selecting import Keys, distinct, is_in
from megatron_mpo.errors import check_format
from megatron_mpo.training import guards, legacy, resume

FILE = "selection.npz"
FORMAT_VERSION = 2  # 1 lacks the content keys and `is_by_prompt`
_KEPT = ("checksum", "prompt_key", "bad")
_KEYS = ("trained", "held_out", "overlapping")


@dataclass(frozen=True)
class DataSnapshot:
    train: np.ndarray  # indices into the catalog
    valid: np.ndarray
    summaries: dict[str, np.ndarray]  # some fields of the whole catalog's
    note: str  # for a run of release 835be89, which of its examples are now read differently
    keys: dict[str, np.ndarray]  # for `eval`, as `_content_keys` gives them; none in format version 1
    is_by_prompt: bool  # whether the run began with a release that let held-out examples overlap with training

    @classmethod
    def of(cls, data: Selection, *, is_by_prompt: bool) -> Self:
        summaries = {name: data.catalog.summaries[name] for name in _KEPT}
        return cls(
            data.train.indices, data.valid.indices, summaries, data.change_note, _content_keys(data), is_by_prompt
        )

    @classmethod
    def read(cls, checkpoint: DistributedStore) -> Self:
        with np.load(checkpoint.path / FILE, allow_pickle=False) as stored:
            check_format(checkpoint.path / FILE, stored["format_version"], FORMAT_VERSION)
            train, valid = (stored[name].cumsum(dtype=np.int32) for name in ("train", "valid"))
            summaries, keys = ({name: stored[name] for name in names if name in stored} for names in (_KEPT, _KEYS))
            return cls(train, valid, summaries, str(stored["note"]), keys, bool(stored.get("is_by_prompt", True)))

    @functools.cached_property
    def content(self) -> bytes:
        arrays: dict[str, Any] = {"train": np.diff(self.train, prepend=0), "valid": np.diff(self.valid, prepend=0)}
        arrays |= self.summaries | self.keys | {"note": self.note, "is_by_prompt": self.is_by_prompt}
        np.savez_compressed(file := io.BytesIO(), format_version=FORMAT_VERSION, **arrays)
        return file.getvalue()


def selection_of_run(
    now: Selection, cfg: Config, checkpoint: DistributedStore | None, *, has_date: bool
) -> tuple[Selection, DataSnapshot]:
    """What to train on, given what the files hold `now`. `has_date` is as `released_runs` takes it."""
    snapshot = DataSnapshot.read(checkpoint) if checkpoint and (checkpoint.path / FILE).is_file() else None
    if is_by_prompt := snapshot.is_by_prompt if snapshot else checkpoint is not None:
        now = _split_by_prompt(now)
    if checkpoint:
        legacy.check_same_reading(checkpoint, now)
    if checkpoint and snapshot:
        if (
            len(snapshot.summaries["bad"]) == len(is_bad := now.catalog.summaries["bad"])
            and cfg.dataset.on_bad_row == "skip"
        ):
            lost = snapshot.valid[is_bad[snapshot.valid]]
            guards.check_lost(list(now.problems(lost)), len(snapshot.valid), cfg.train, which="the held-out")
        if snapshot.note or now.train.fingerprint != checkpoint.manifest["data"]:
            continued = _continued(now, cfg, checkpoint, snapshot)
            return continued, dataclasses.replace(snapshot, keys=snapshot.keys or _content_keys(continued))
    elif checkpoint:
        now = legacy.continued_selection(checkpoint, cfg, now, has_date=has_date)
    if not now.change_note:
        now.check(cfg.dataset)
    return now, DataSnapshot.of(now, is_by_prompt=is_by_prompt)


def _content_keys(data: Selection) -> dict[str, np.ndarray]:
    """Of the training prompts and images, of the held-out prompts, and of what overlapping examples shared."""
    train, valid, left_out = data.train.indices, data.valid.indices, data.overlap.left_out
    keys = Keys.of(data.catalog, train, valid, left_out)
    trained, held_out = distinct(keys.among(train).values), distinct(keys.among(valid).prompts().values)
    held_out = held_out[~is_in(held_out, keys.among(train).prompts().values)]
    overlapping = distinct(keys.among(left_out).held_out().values)
    return {"trained": trained, "held_out": held_out, "overlapping": overlapping[is_in(overlapping, trained)]}


def _split_by_prompt(now: Selection) -> Selection:
    """The split of releases 835be89 and de7c3b7. A run of theirs keeps it, so that its evaluations stay comparable."""
    if not len(now.valid):
        return now
    data = now.select_again(now.catalog, shares="prompts")
    train, valid = data.train.indices, data.valid.indices
    keys = Keys.of(data.catalog, train, valid).unshared(data.train.options.valid_shares)
    if not (count := len(keys.among(valid).held_out().examples_with(keys.among(train).values))):
        return data
    note = f"as when this run began, {count:,} held-out examples overlap with training. `eval` leaves them out"
    return dataclasses.replace(data, overlap=Overlap(note=note))


def _continued(now: Selection, cfg: Config, checkpoint: DistributedStore, snapshot: DataSnapshot) -> Selection:
    """The starting selection, if all that differs is which examples are bad."""
    then, summaries = snapshot.summaries, now.catalog.summaries
    if reason := resume.changed_data_options(checkpoint, cfg):
        raise resume.other_examples(checkpoint, reason)
    if len(summaries) != (count := len(then["bad"])):
        raise resume.other_examples(checkpoint, f"its files held {count:,} examples, and now hold {len(summaries):,}")
    trained = np.unique(snapshot.train)
    differs = (summaries["checksum"] != then["checksum"]) & ~summaries["bad"] & ~then["bad"]
    if len(changed := trained[differs[trained]]):
        where = now.catalog.where(int(changed[0]))
        raise resume.other_examples(checkpoint, f"the text or media of {len(changed):,} have changed, first at {where}")
    if not snapshot.note and np.array_equal(summaries["bad"], then["bad"]):
        raise resume.other_examples(checkpoint, "other shares of them are selected")

    lost = trained[(summaries["bad"] & ~then["bad"])[trained]]
    if len(lost) and cfg.dataset.on_bad_row == "error":
        raise bad_examples_error(list(now.problems(lost[:PROBLEMS_SHOWN])), len(lost))
    guards.check_lost(list(now.problems(lost)), len(trained), cfg.train, which="the run's")
    if not snapshot.note:  # what the run has lost since it began is up to --max-lost-fraction
        dataclasses.replace(now, drawn={}).check(cfg.dataset)
    summaries["prompt_key"][lost] = then["prompt_key"][lost]  # the shuffle reads them
    counts = {
        "have gone bad since the run began": np.count_nonzero(summaries["bad"] & ~then["bad"]),
        "were bad when it began, and stay out": np.count_nonzero(then["bad"] & ~summaries["bad"]),
    }
    notes = [snapshot.note, *(f"examples that {what}: {count:,}" for what, count in counts.items() if count)]
    continued = now.continuing(snapshot.train, snapshot.valid, fingerprint=checkpoint.manifest["data"])
    continued.train.lost = lost
    return dataclasses.replace(continued, change_note="; ".join(filter(None, notes)))
