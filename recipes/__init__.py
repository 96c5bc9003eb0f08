"""Recipes: the recipe `X` is the function `X_config()`, which returns a fresh `Config` to change as you like."""

from megatron_mpo.recipes.generic import (
    dflash_config,
    distill_config,
    dpo_config,
    dspark_config,
    grpo_config,
    mpo_config,
    sft_config,
)

__all__ = ["dflash_config", "distill_config", "dpo_config", "dspark_config", "grpo_config", "mpo_config", "sft_config"]
