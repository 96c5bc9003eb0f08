"""Scores in, loss terms out. Nothing here knows of a model or of other ranks."""

from megatron_mpo.objectives.draft import dspark_loss

__all__ = ["dspark_loss"]
