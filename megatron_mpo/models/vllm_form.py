"""Where vLLM needs a model's tensors or config in another form than transformers may save them in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.weights import WeightTable


@dataclass(frozen=True)
class VllmForm:
    transposed: frozenset[str]  # the stacks of experts that are stored the other way round
    settings: Mapping[str, Any]  # of the text config, which vLLM reads and transformers 5 no longer saves

    @classmethod
    def of(cls, arch: Architecture, table: WeightTable) -> Self:
        if not (experts := arch.experts):
            return cls(frozenset(), {})
        stacks = (source for rule in table.rules.values() for source in rule.sources if source.expert)
        transposed = frozenset(each.name for each in stacks if each.transposed != experts.released_transposed)
        return cls(transposed, {"norm_topk_prob": experts.renormalise} if experts.released_transposed else {})

    def tensor(self, name: str, stored: Tensor) -> Tensor:
        return stored.transpose(1, 2).contiguous() if name in self.transposed else stored

    def config(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | ({"text_config": stored["text_config"] | self.settings} if self.settings else {})

    def differs_from(self, stored_config: dict[str, Any]) -> bool:
        return bool(self.transposed) or self.config(stored_config) != stored_config
