"""Recipes: the recipe `X` is the function `X_config()`, which returns a fresh `Config` to change as you like."""

from megatron_mpo.recipes.generic import *  # noqa: F403
from megatron_mpo.recipes.internvl3 import *  # noqa: F403
from megatron_mpo.recipes.qwen2_5_vl import *  # noqa: F403
from megatron_mpo.recipes.qwen3_5 import *  # noqa: F403
from megatron_mpo.recipes.qwen3_vl import *  # noqa: F403
