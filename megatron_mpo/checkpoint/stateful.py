"""The parts of a run that a checkpoint holds."""

from typing import Any

from megatron_mpo.checkpoint.distributed import DistributedStore


class Stateful:
    """A part of a run that saves and restores its own state. The defaults are for a part that has none."""

    def state_dict(self) -> dict[str, Any]:
        """Its entries of the checkpoint's manifest, as of the last finished step."""
        return {}

    def files(self) -> dict[str, bytes]:
        """What else the checkpoint must hold, by file name. Only the first rank is asked."""
        return {}

    def rank_files(self) -> dict[str, bytes]:
        """Like `files`, for what only this rank has. The name is `RANK_FILE`."""
        return {}

    def restore(self, checkpoint: DistributedStore) -> None:
        """Continue from a checkpoint. One of an earlier release may lack the part's entries."""
