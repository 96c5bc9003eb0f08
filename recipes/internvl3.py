"""The recipes of InternVL3 and 3.5, such as `internvl3_5_8b_mpo_config`. `megatron-mpo recipes` lists them."""

from typing import TYPE_CHECKING

from megatron_mpo.recipes import released

globals().update(released.recipes_of("internvl3"))

if TYPE_CHECKING:

    def __getattr__(name: str) -> released.Recipe: ...
