"""The recipes of Qwen3-VL, such as `qwen3_vl_8b_mpo_config`. `megatron-mpo recipes` lists them."""

from typing import TYPE_CHECKING

from megatron_mpo.recipes import released
from megatron_mpo.recipes.released import GPU_COUNTS as GPU_COUNTS

globals().update(released.recipes_of("qwen3_vl"))

if TYPE_CHECKING:

    def __getattr__(name: str) -> released.Recipe: ...
