"""The seam between a decoder layer and the way in which it mixes tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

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

    is_recurrent: ClassVar[bool] = False  # whether it keeps a state in the place of keys and values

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

    def context_parallel_heads(self, arch: "Architecture") -> tuple[str, int]:
        """The heads that tensor and context parallelism divide between them, with their description."""
        return "attention heads", arch.heads

    def exchanged_width(self, arch: "Architecture", layout: Layout) -> float:
        """For the planner: the values of a token that context parallelism exchanges on a rank, there and back."""
        return 2 * (arch.heads / layout.tensor + max(arch.kv_heads / layout.tensor, layout.context)) * arch.head_size

    def per_token(self) -> int:
        """A token's multiply-adds that are in no linear layer, and do not depend on the tokens before it."""
        return 0

    def per_attended_key(self, arch: "Architecture") -> int:
        """The multiply-adds for one query and one key that it attends to: the score, and the value's share."""
        return 2 * arch.heads * arch.head_size

    @abstractmethod
    def config_options(self, arch: "Architecture") -> dict[str, Any]:
        """What it sets in Megatron's `TransformerConfig`."""

    @abstractmethod
    def configure(self, attention_spec: Any) -> None:
        """Put our modules into Megatron's spec of `self_attention`."""

    def activations(self, arch: "Architecture", layout: Layout, tokens: TokenCounts, *, selective: bool) -> float:
        """For the planner: the values that a rank saves for the backward pass, with or without selective recompute."""
        queries = arch.heads * arch.head_size / layout.tensor
        keys = max(arch.kv_heads / layout.tensor, 1) * arch.head_size
        if selective:
            values = 2 * queries + 2 * keys
        else:  # the rotated queries and keys, the values, and the output
            copies = layout.context / math.gcd(max(arch.kv_heads // layout.tensor, 1), layout.context)
            values = 2 * queries + 2 * keys * copies
            if layout.context > 1:  # the all-to-all's buffer, which the queries keep alive, and the returned output
                values += queries + 2 * keys * copies
        return tokens.in_attention * values + self.extra_activations(tokens, queries=queries, keys=keys)

    def extra_activations(self, tokens: TokenCounts, *, queries: float, keys: float) -> float:
        """The part of `activations` beyond plain attention's, at these local widths."""
        return 0
