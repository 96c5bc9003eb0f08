"""The seam between a decoder layer and the way in which it mixes tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_mpo.checkpoint.rules import Rules
from megatron_mpo.parallel.layout import Layout

if TYPE_CHECKING:
    from megatron_mpo.models.architecture import Architecture


@dataclass(frozen=True)
class TokenCounts:
    """A micro-batch's tokens on one rank."""

    in_attention: float  # its share under context parallelism
    between_layers: float  # its share of those under sequence parallelism


class TokenMixer(ABC):
    """Describes the attention of one layer. It is a frozen record, and imports Megatron only in `configure`."""

    @abstractmethod
    def weight_rules(self, arch: "Architecture", hf_layer: str) -> Rules:
        """The rules of Megatron's `self_attention` module, for the Hugging Face layer named `hf_layer`."""

    @abstractmethod
    def column_parallel_widths(self, arch: "Architecture") -> dict[str, int]:
        """The output sizes of the GEMMs that tensor parallelism splits, by a description for messages."""

    def head_counts(self, arch: "Architecture", layout: Layout) -> Iterator[tuple[str, int]]:
        """The counts other than widths that the tensor-parallel size must divide, each with its description."""
        yield "attention heads", arch.heads
        if layout.tensor % arch.kv_heads:  # with fewer key/value heads than ranks, Megatron repeats them
            yield "key/value heads", arch.kv_heads

    def per_attended_key(self, arch: "Architecture") -> int:
        """The multiply-adds for one query and one key that it attends to: the score, and the value's share."""
        return 2 * arch.heads * arch.head_size

    @abstractmethod
    def config_options(self, arch: "Architecture") -> dict[str, Any]:
        """What it sets in Megatron's `TransformerConfig`."""

    @abstractmethod
    def configure(self, attention_spec: Any) -> None:
        """Put our modules into Megatron's spec of `self_attention`."""

    @abstractmethod
    def extra_activations(self, tokens: TokenCounts, *, queries: float, keys: float) -> float:
        """For the planner: the values saved for the backward pass beyond plain attention's, at these local widths."""
