"""Check what a loss reads of an example beside its tokens, before any model is built: columns, and its teacher."""

import zlib

import numpy as np

from megatron_mpo.data.batching.routing import Routing
from megatron_mpo.data.dataset import Selection
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig


def check_columns(config: ResolvedConfig, data: Selection, world: World) -> dict[str, str]:
    """Returns the checksum of those columns, if there are any, which the examples' own checksums do not cover."""
    cfg, catalog, columns = config.cfg, data.catalog, config.objective.columns
    routing = Routing(list(cfg.checkpoint.teachers), cfg.objective.teacher_column)
    has_columns = routing.column or any(x is None or name in catalog.other_columns for name, x in columns.items())
    if not (has_columns or any(routing.teachers)):
        return {}
    indices = np.union1d(data.train.usable(data.train.indices), data.valid.indices[: None if cfg.evaluates_loss else 0])
    if not has_columns and len(indices):  # one example of each source will do
        starts = [catalog.span_of(source).start for source in catalog.sources]
        indices = indices[np.unique(np.searchsorted(indices, starts).clip(max=len(indices) - 1))]
    checksum, routed = 0, set[str]()
    with world.sync_errors("Checking the loss's columns"):
        for index in indices[world.rank :: world.size, None]:
            (example,) = data.train.examples(index)
            routed.add(teacher := routing(example))
            checksum += zlib.crc32(repr((example.checksum, teacher, columns and example.numbers(columns))).encode())
    checksums, routes = zip(*world.all_gather((checksum, routed)), strict=True)
    if config.is_training and (idle := set(routing.teachers).difference(*routes)):
        raise UserError(f"No example goes to the teacher {min(idle)}. Remove it, or check its name.")
    return {"the data that the loss reads from columns": str(sum(checksums))} if has_columns else {}
