"""Choose the examples that `eval` scores: those that the run held out, and none that it is known to have trained on."""

import numpy as np

from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.dataset import Selection
from megatron_mpo.data.overlap import Keys, KnownSplit, distinct, is_in
from megatron_mpo.errors import UserError
from megatron_mpo.training.run_record import RunRecord
from megatron_mpo.training.selection import Start

_NO_KEYS = np.zeros(0, np.uint64)


def held_out_of_run(drawn: Selection, record: RunRecord | None) -> tuple[Selection, str]:
    """The selection by what `record` knows in place of the one just `drawn`, and what to tell the user of it."""
    options, catalog = drawn.valid.options, drawn.catalog
    start = record and record.start()
    lists_all = bool(start and start.keys)
    trained, held_out, said = _NO_KEYS, None, []
    if record:
        trained = np.concatenate([record.prompts("overlapping"), _trained(catalog, start) if start else _NO_KEYS])
    if record and options.valid_fraction:
        held_out = _held_out(drawn, record, start)
        if held_out is None and not lists_all:
            raise UserError(
                f"{record.path} does not show which of these examples its run held out with --valid-fraction "
                f"{options.valid_fraction:g}, so eval could score some that it trained on. Give the run's own data "
                "and options, or its checkpoint in place of an export, or a held-out file as --valid-data-path."
            )
    if options.valid_fraction:
        said.append("a split drawn from --data-path and --seed" if held_out is None else "the run's own split")
    data = drawn.select_again(catalog, known=KnownSplit(held_out, trained)) if record else drawn

    against = [*(["what the run trained on"] if lists_all else []), *(["--data-path"] if options.data_path else [])]
    if options.valid_shares == "prompts":
        said.append("they may be training examples, by --valid-shares prompts")
    elif against:
        said.append(data.overlap.note or f"none overlaps with {' or '.join(against)}")
    else:
        said += [
            data.overlap.note,
            "these weights lack a full list of their training data: give --data-path to check",
        ]
    return data, "; ".join(filter(None, said))


def _trained(catalog: Catalog, start: Start) -> np.ndarray:
    return start.keys["trained"] if start.keys else _with_tokens_of(catalog, start, start.train)


def _held_out(drawn: Selection, record: RunRecord, start: Start | None) -> np.ndarray | None:
    """The prompts that the run held out, if it drew this fraction and the data has any of them."""
    catalog = drawn.catalog
    if drawn.valid.options.valid_fraction != record.options().get("valid_fraction"):
        return None
    if "run" in record.note:
        keys = record.prompts("held_out")
    elif start:
        keys = _with_tokens_of(catalog, start, start.valid)
    else:  # a checkpoint of release 835be89 has only a fingerprint of its training examples
        released = drawn.select_again(catalog, shares="prompts")
        is_same = record.checkpoint and released.train.fingerprint == record.checkpoint.manifest["data"]
        keys = Keys.of(catalog, released.valid.indices).prompts().values if is_same else _NO_KEYS
    usable = Keys.of(catalog, drawn.train.indices, drawn.valid.indices)
    return keys if is_in(keys, usable.values).any() else None


def _with_tokens_of(catalog: Catalog, start: Start, indices: np.ndarray) -> np.ndarray:
    """The content keys of the prompts that have the tokens of a run's examples, for a run that kept no such keys."""
    same = np.flatnonzero(is_in(catalog.summaries["prompt_key"], start.summaries["prompt_key"][indices]))
    return distinct(Keys.of(catalog, same).prompts().values)
