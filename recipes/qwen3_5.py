"""The recipes of Qwen3.5, such as `qwen3_5_9b_mpo_config`. `megatron-mpo recipes` lists them."""

from typing import TYPE_CHECKING

from megatron_mpo.recipes import released

globals().update(released.recipes_of("qwen3_5"))

if TYPE_CHECKING:

    def __getattr__(name: str) -> released.Recipe: ...
