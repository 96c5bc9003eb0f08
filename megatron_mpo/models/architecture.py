"""A model's shape, in terms that all families share, and the seam by which each of its layers mixes tokens."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from megatron_mpo.checkpoint.weight_mapping import WeightMappings
from megatron_mpo.errors import UserError
from megatron_mpo.models.rope import Rotary
from megatron_mpo.models.vision.encoder import VisionSpec
from megatron_mpo.parallel.layout import ParallelDims

if TYPE_CHECKING:
    from megatron_mpo.models.generic.structure import Structure

# The reasons that `Architecture.refuse_if_recurrent` gives.
NO_ROLLBACK = "their state cannot be rolled back past rejected tokens. Choose a target that has attention alone"
NOT_QUANTIZED = "no quantized form of them is defined here. Export in bf16, and quantize that with the server's tools"


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek's routing. A stored bias affects which groups and experts are chosen, but not the experts' weights."""

    groups: int
    chosen_groups: int
    gain: float


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    ffn: int
    renormalise: bool  # whether the chosen experts' weights are made to sum to 1
    layers: frozenset[int]
    shared_ffn: int = 0  # width of the shared experts, which every token also passes through
    sigmoid: SigmoidRouting | None = None  # in place of a softmax
    gates_shared: bool = field(default=False, repr=False)  # whether the shared experts' output has a sigmoid gate
    released_transposed: bool = field(default=False, repr=False)  # whether vLLM expects a stack's matrices transposed

    @property
    def index_type(self) -> str:
        """The numpy type in which an expert's number is kept, for router replay."""
        return "uint8" if self.count <= 256 else "int16"


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    norm_epsilon: float
    tied: bool
    rotary: Rotary
    pad_token_id: int | None  # its embedding gets no gradient from lookups
    mixers: tuple["TokenMixer", ...]  # one for each layer
    prefix: str = "model"  # of the decoder's tensors in a Hugging Face checkpoint
    vision: VisionSpec | None = None
    experts: Experts | None = None
    unused_prefixes: tuple[str, ...] = ()  # of stored MTP layers, which checkpoints and exports only carry along
    # Modules that transformers saves under another name than they have in memory: that in memory, and the saved one.
    saved_prefixes: tuple[tuple[str, str], ...] = ()
    max_positions: int | None = None  # beyond which transformers would rotate by other frequencies
    zero_centered_norms: bool = False  # whether a norm's gain is 1 + its weight
    vllm_adapts: tuple[str, ...] = ("decoder",)  # the parts on which vLLM applies an adapter that is in PEFT's form
    is_reward_model: bool = False  # whether a head of one row takes the place of the output layer
    # If transformers' own class computes the model. Only its name, depth, width, vocabulary and tie are then known.
    generic: "Structure | None" = field(default=None, compare=False, repr=False)

    @property
    def head_rows(self) -> int:
        return 1 if self.is_reward_model else self.vocab

    def refuse_if_reward_model(self, name: object) -> None:
        if self.is_reward_model:
            raise UserError(
                f"{name} is a reward model, and this needs a language model. A reward model is trained and evaluated "
                "with --recipe reward_model, and used with --rewards model --reward-model."
            )

    def refuse_if_generic(self, what: str) -> None:
        if self.generic:
            raise UserError(
                f"{what} needs a model that Megatron builds, and {self.name} runs on --engine transformers."
            )

    @property
    def is_recurrent(self) -> bool:
        return any(mixer.is_recurrent for mixer in self.mixers)

    def refuse_if_recurrent(self, what: str, because: str) -> None:
        if self.is_recurrent:
            raise UserError(f"{what} cannot be used with {self.name}, which has recurrent layers: {because}.")

    def name_in_memory(self, stored: str) -> str:
        """The name that transformers' model and PEFT have for a tensor, whichever name it is stored under."""
        if self.generic:
            return self.generic.names_in_memory.get(stored, stored)
        if not any(stored.startswith(f"{own}.") for own, _ in self.saved_prefixes):
            for own, saved in self.saved_prefixes:
                if stored.startswith(f"{saved}."):
                    return own + stored.removeprefix(saved)
        return stored

    def stored_names(self, stored: Iterable[str]) -> dict[str, str]:
        """The name of each stored tensor, by its name in memory."""
        return {self.name_in_memory(name): name for name in stored}

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def check_divides(self, layout: ParallelDims) -> None:
        """Refuse a layout whose ranks cannot split this model evenly."""
        tensor = f"--tensor-model-parallel-size {layout.tensor}"
        context = f"--context-parallel-size {layout.context}" + (f" x {tensor}" if layout.tensor > 1 else "")
        heads = [pair for mixer in dict.fromkeys(self.mixers) for pair in mixer.head_counts(self, layout)]
        needs = [(tensor, layout.tensor, *pair) for pair in (*heads, *self._column_parallel_widths().items())]
        for mixer in dict.fromkeys(self.mixers):
            needs.append((context, layout.tensor * layout.context, *mixer.context_parallel_heads(self)))
        if self.experts:
            expert_tensor = f"--expert-tensor-parallel-size {layout.expert_tensor}"
            needs.append(
                (f"--expert-model-parallel-size {layout.expert}", layout.expert, "experts", self.experts.count)
            )
            needs.append((expert_tensor, layout.expert_tensor, "units in an expert", self.experts.ffn))
        for flags, ranks, what, count in needs:
            if count % ranks:
                raise UserError(f"{flags} does not divide the model's {count} {what}. Choose a size that does.")

    def check_suits_fp8(self, layout: ParallelDims) -> None:
        """Refuse a layout that leaves a rank a matrix which FP8 GEMMs cannot take."""
        widths = {"hidden units": self.hidden}
        widths |= {what: width // layout.tensor for what, width in self._column_parallel_widths().items()}
        if self.experts:
            widths["units in an expert"] = self.experts.ffn // layout.expert_tensor
        for what, width in widths.items():
            if width % 16:
                raise UserError(
                    f"--precision fp8 needs widths in multiples of 16, but a rank would have {width} {what}. "
                    "Lower --tensor-model-parallel-size, or use bf16."
                )

    def _column_parallel_widths(self) -> dict[str, int]:
        widths: dict[str, int] = {}
        for mixer in dict.fromkeys(self.mixers):
            widths |= mixer.column_parallel_widths(self)
        if not all(map(self.is_sparse, range(self.layers))):
            widths["feed-forward units"] = self.ffn
        if self.experts:
            widths["units in the shared experts"] = self.experts.shared_ffn
        return widths


@dataclass(frozen=True)
class TokenCounts:
    """A micro-batch's tokens on one rank."""

    in_attention: float  # its share under context parallelism
    between_layers: float  # its share of those under sequence parallelism


class TokenMixer(ABC):
    """Describes the attention of one layer. It is a frozen record, and imports Megatron only in `configure`."""

    is_recurrent: ClassVar[bool] = False  # whether it keeps a state in the place of keys and values

    @abstractmethod
    def weight_rules(self, arch: Architecture, hf_layer: str) -> WeightMappings:
        """The rules of Megatron's `self_attention` module, for the Hugging Face layer named `hf_layer`."""

    @abstractmethod
    def column_parallel_widths(self, arch: Architecture) -> dict[str, int]:
        """The output sizes of the GEMMs that tensor parallelism splits, by a description for messages."""

    def head_counts(self, arch: Architecture, layout: ParallelDims) -> Iterator[tuple[str, int]]:
        """The counts other than widths that the tensor-parallel size must divide, each with its description."""
        yield "attention heads", arch.heads
        if layout.tensor % arch.kv_heads:  # with fewer key/value heads than ranks, Megatron repeats them
            yield "key/value heads", arch.kv_heads

    def context_parallel_heads(self, arch: Architecture) -> tuple[str, int]:
        """The heads that tensor and context parallelism divide between them, with their description."""
        return "attention heads", arch.heads

    def exchanged_width(self, arch: Architecture, layout: ParallelDims) -> float:
        """For the planner: the values of a token that context parallelism exchanges on a rank, there and back."""
        return 2 * (arch.heads / layout.tensor + max(arch.kv_heads / layout.tensor, layout.context)) * arch.head_size

    def per_token(self) -> int:
        """A token's multiply-adds that are in no linear layer, and do not depend on the tokens before it."""
        return 0

    def per_attended_key(self, arch: Architecture) -> int:
        """The multiply-adds for one query and one key that it attends to: the score, and the value's share."""
        return 2 * arch.heads * arch.head_size

    @abstractmethod
    def config_options(self, arch: Architecture) -> dict[str, Any]:
        """What it sets in Megatron's `TransformerConfig`."""

    @abstractmethod
    def configure(self, attention_spec: Any) -> None:
        """Put our modules into Megatron's spec of `self_attention`."""

    def activations(self, arch: Architecture, layout: ParallelDims, tokens: TokenCounts, *, selective: bool) -> float:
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
