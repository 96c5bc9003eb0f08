"""Recipes: the recipe `X` is the function `X_config()`, which returns a fresh `Config` to change as you like.

A released model's is named FAMILY_SIZE_TASK, as in `qwen3_vl_8b_mpo_config`. `megatron-mpo recipes` lists them.
"""

from typing import TYPE_CHECKING

from megatron_mpo.recipes import released
from megatron_mpo.recipes.generic import *  # noqa: F403

globals().update(released.BY_FUNCTION_NAME)

if TYPE_CHECKING:

    def __getattr__(name: str) -> released.Recipe: ...
