"""Recipes: the recipe `X` is the function `X_config()`, which returns a fresh `Config` to change as you like."""

from megatron_mpo.recipes.generic import dpo_config, mpo_config, sft_config

__all__ = ["dpo_config", "mpo_config", "sft_config"]
