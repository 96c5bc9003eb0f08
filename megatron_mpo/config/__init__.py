"""The options of a run. Nothing here imports torch."""

from megatron_mpo.config.schema import Config

__all__ = ["Config"]
