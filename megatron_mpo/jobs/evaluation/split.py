"""Choose the examples that `eval` scores: those that the run held out, and none that it is known to have trained on."""

from pathlib import Path

import numpy as np

from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.dataset import PROBLEMS_SHOWN, Selection, bad_examples_error
from megatron_mpo.data.selecting import Keys, KnownSplit, distinct, is_in
from megatron_mpo.errors import UserError
from megatron_mpo.training.run_record import RunRecord
from megatron_mpo.training.selection import DataSnapshot

_NO_KEYS = np.zeros(0, np.uint64)


def held_out_of_run(drawn: Selection, record: RunRecord | None, others: Catalog | None) -> tuple[Selection, str]:
    """The selection by what `record` knows in place of the one just `drawn`, and what to tell the user of it.

    `others` has further prompts that the model was trained on.
    """
    options, catalog, snapshot = drawn.valid.options, drawn.catalog, record.snapshot() if record else None
    data, held_out, lists_all = drawn, None, bool(snapshot and snapshot.keys)
    trained = [_all_keys(others)] if others else []
    if others and options.on_bad_row == "error" and len(bad := np.flatnonzero(others.summaries["bad"])):
        raise bad_examples_error([others.problem(int(index)) for index in bad[:PROBLEMS_SHOWN]], len(bad))
    if record:
        trained += [record.keys("overlapping"), _trained(catalog, snapshot) if snapshot else _NO_KEYS]
        if options.valid_fraction and (held_out := _held_out(drawn, record, snapshot)) is None and not lists_all:
            raise UserError(
                f"{record.path} does not show which of these examples its run held out with --valid-fraction "
                f"{options.valid_fraction:g}, so eval could score some that it trained on. Give the run's own data "
                "and options, or its checkpoint in place of an export, or a held-out file as --valid-data-path."
            )
    if trained:
        data = drawn.select_again(catalog, known=KnownSplit(held_out, np.concatenate(trained)))
    said = [_origin(data, held_out), data.overlap.note, _check(data, others, lists_all=lists_all)]
    return data, "; ".join(filter(None, said))


def check_is_runs_data(data: Selection, record: RunRecord) -> None:
    """Refuse files that are at the run's paths and lack its held-out prompts. A relative path may name any file."""
    if not (snapshot := record.snapshot()) or not len(snapshot.valid):
        return
    catalog, options = data.catalog, data.valid.options
    if snapshot.keys:
        found = _all_keys(catalog)
        missing = int(np.count_nonzero(~is_in(snapshot.keys["held_out"], found)))
        knows_any = bool(is_in(found, np.concatenate([snapshot.keys["held_out"], snapshot.keys["trained"]])).any())
    else:  # release de7c3b7 knew prompts by their tokens, some of which are read differently since
        missing, knows_any = 0, bool(len(_with_tokens_of(catalog, snapshot, snapshot.valid)))
    if not knows_any or missing > len(data.bad):
        paths = " ".join([*options.data_path, *options.valid_data_path])
        option = "--data-path" if options.valid_fraction else "--valid-data-path"
        raise UserError(
            f"{paths}, as found from {Path.cwd()}, lacks prompts that the run in {record.path} held out. Start eval in "
            f"the run's working directory, or name the files with {option}."
        )


def _all_keys(catalog: Catalog) -> np.ndarray:
    return Keys.of(catalog, np.arange(len(catalog.summaries))).values


def _origin(data: Selection, held_out: np.ndarray | None) -> str:
    if held_out is None:
        return "a split drawn from --data-path and --seed" if data.valid.options.valid_fraction else ""
    missing = np.count_nonzero(~is_in(held_out, Keys.of(data.catalog, data.valid.indices).values))
    return "the run's own split" + (f", less {missing:,} of its {len(held_out):,} prompts" if missing else "")


def _check(data: Selection, others: Catalog | None, *, lists_all: bool) -> str:
    options = data.valid.options
    if options.valid_shares == "prompts":
        return "they may be training examples, by --valid-shares prompts"
    against = ["what the run trained on"] if lists_all else []
    if others or options.data_path:
        bad = np.count_nonzero(others.summaries["bad"]) if others else 0
        against.append(f"--data-path, except for {bad:,} bad examples of it" if bad else "--data-path")
    if against:
        return f"checked for overlap with {' and '.join(against)}"
    return "these weights lack a full list of their training data: give --data-path to check for overlap"


def _trained(catalog: Catalog, snapshot: DataSnapshot) -> np.ndarray:
    return snapshot.keys["trained"] if snapshot.keys else _with_tokens_of(catalog, snapshot, snapshot.train)


def _held_out(drawn: Selection, record: RunRecord, snapshot: DataSnapshot | None) -> np.ndarray | None:
    """The prompts that the run held out, if it drew this fraction and the data has any of them."""
    catalog = drawn.catalog
    if drawn.valid.options.valid_fraction != record.options().get("valid_fraction"):
        return None
    if "run" in record.note:
        keys = record.keys("held_out")
    elif snapshot:
        keys = _with_tokens_of(catalog, snapshot, snapshot.valid)
    else:  # a checkpoint of release 835be89 has only a fingerprint of its training examples
        released = drawn.select_again(catalog, shares="prompts")
        is_same = record.checkpoint and released.train.fingerprint == record.checkpoint.manifest["data"]
        keys = Keys.of(catalog, released.valid.indices).prompts().values if is_same else _NO_KEYS
    usable = Keys.of(catalog, drawn.train.indices, drawn.valid.indices)
    return keys if is_in(keys, usable.values).any() else None


def _with_tokens_of(catalog: Catalog, snapshot: DataSnapshot, indices: np.ndarray) -> np.ndarray:
    """The content keys of the prompts that have the tokens of a run's examples, for a run that kept no such keys."""
    same = np.flatnonzero(is_in(catalog.summaries["prompt_key"], snapshot.summaries["prompt_key"][indices]))
    return distinct(Keys.of(catalog, same).prompts().values)
