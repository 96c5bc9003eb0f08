"""The recipes of Qwen2.5-VL, such as `qwen2_5_vl_7b_mpo_config`. `megatron-mpo recipes` lists them."""

from typing import TYPE_CHECKING

from megatron_mpo.recipes import released

globals().update(released.recipes_of("qwen2_5_vl"))

if TYPE_CHECKING:

    def __getattr__(name: str) -> released.Recipe: ...
