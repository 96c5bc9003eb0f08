"""A model's shape, in terms that all families share."""

from dataclasses import dataclass

from megatron_mpo.errors import UserError
from megatron_mpo.parallel.layout import Layout


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each pair of coordinates
    axes: tuple[int, ...]  # which of a token's positions turns each pair
    gain: float = 1.0  # YaRN scales queries and keys by this


@dataclass(frozen=True)
class Vision:
    depth: int
    hidden: int
    ffn: int
    heads: int
    patch: tuple[int, int, int, int]  # channels, frames, height, width
    merge: int  # side of the square of patches that becomes one token
    table_side: int  # of the square of learned positions
    taps: tuple[int, ...]  # blocks whose output DeepStack adds to the decoder's first layers
    rotary: Rotary


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek's: a stored bias steers the choice of experts, first among groups, and not their weights."""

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
    shared_ffn: int = 0  # units that every token passes through as well
    sigmoid: SigmoidRouting | None = None  # in place of a softmax


@dataclass(frozen=True)
class Bottleneck:
    """Latent attention as `to-mla` makes it: the source's keys and values, compressed after their norms."""

    rank: int
    pairs: tuple[tuple[tuple[int, ...], ...], ...]  # for each layer and key/value group, the pairs that still turn

    def width(self, groups: int, head_size: int) -> int:
        """Of what is compressed: the values, and the keys' other coordinates."""
        return groups * 2 * (head_size - len(self.pairs[0][0]))


@dataclass(frozen=True)
class Latent:
    """Latent attention as DeepSeek has it. A head is its plain coordinates and then its rotary ones."""

    query_rank: int | None
    rank: int
    rotary_size: int
    value_size: int
    scale: float
    pairs_adjacent: bool  # whether a rotary pair is two neighbours, and not one from each half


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
    pad_token_id: int | None  # looking it up gives the embedding no gradient
    prefix: str = "model"  # of the decoder's tensors in a checkpoint
    qk_norm: bool = False
    qkv_bias: bool = False
    vision: Vision | None = None
    experts: Experts | None = None
    attention: Bottleneck | Latent | None = None  # by default, grouped queries
    passed_over: tuple[str, ...] = ()  # how the names of stored tensors begin that are no part of the model

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def check_divides(self, layout: Layout) -> None:
        """Refuse a layout that cannot share this model."""

        def need(count: int, what: str, ranks: int, flags: str) -> None:
            if count % ranks:
                raise UserError(f"{flags} does not divide the model's {count} {what}. Choose a size that does.")

        tensor = f"--tensor-model-parallel-size {layout.tensor}"
        need(self.heads, "attention heads", layout.tensor, tensor)
        if layout.tensor % self.kv_heads:  # with fewer key heads than ranks, Megatron repeats them
            need(self.kv_heads, "key/value heads", layout.tensor, tensor)
        if isinstance(self.attention, Bottleneck):
            need(self.kv_heads, "key/value groups", layout.tensor, tensor)
        if isinstance(latent := self.attention, Latent):
            need(latent.query_rank or 0, "query latents", layout.tensor, tensor)
            need(latent.rank + latent.rotary_size, "latents and rotary coordinates", layout.tensor, tensor)
        need((self.heads + 2 * self.kv_heads) * self.head_size, "query, key and value rows", layout.tensor, tensor)
        context = f"--context-parallel-size {layout.context}" + (f" x {tensor}" if layout.tensor > 1 else "")
        need(self.heads, "attention heads", layout.tensor * layout.context, context)
        if not all(map(self.is_sparse, range(self.layers))):
            need(self.ffn, "feed-forward units", layout.tensor, tensor)
        if self.vision:
            need(self.vision.heads, "vision heads", layout.tensor, tensor)
            need(self.vision.ffn, "vision feed-forward units", layout.tensor, tensor)
        if self.experts:
            need(self.experts.count, "experts", layout.expert, f"--expert-model-parallel-size {layout.expert}")
            need(self.experts.shared_ffn, "units in the shared experts", layout.tensor, tensor)
            flags = f"--expert-tensor-parallel-size {layout.expert_tensor}"
            need(self.experts.ffn, "units in an expert", layout.expert_tensor, flags)

    def check_suits_fp8(self, layout: Layout) -> None:
        """Refuse a layout that leaves a rank a matrix which FP8's products cannot take."""
        widths = {"hidden units": self.hidden}
        if isinstance(latent := self.attention, Latent):
            widths["query latents"] = (latent.query_rank or 0) // layout.tensor
            widths["latents and rotary coordinates"] = (latent.rank + latent.rotary_size) // layout.tensor
        else:
            widths["query, key and value rows"] = (self.heads + 2 * self.kv_heads) * self.head_size // layout.tensor
        if not all(map(self.is_sparse, range(self.layers))):
            widths["feed-forward units"] = self.ffn // layout.tensor
        if self.experts:
            widths["units in an expert"] = self.experts.ffn // layout.expert_tensor
            widths["units in the shared experts"] = self.experts.shared_ffn // layout.tensor
        for what, width in widths.items():
            if width % 16:
                raise UserError(
                    f"--precision fp8 needs widths in multiples of 16, but a rank would have {width} {what}. "
                    "Lower --tensor-model-parallel-size, or use bf16."
                )

    def split_layers(self, stages: int, *, first: int | None = None, last: int | None = None) -> list[range]:
        """The layers of each pipeline stage, as even as they can be. The ends have other work, so they get fewest."""
        deepstack = len(self.vision.taps) if self.vision else 0
        sizes: list[int | None] = [first, *[None] * (stages - 2), last][:stages]

        def spread() -> list[int]:
            free = [stage for stage in (*range(1, stages), 0) if sizes[stage] is None]
            share, extra = divmod(self.layers - sum(filter(None, sizes)), max(len(free), 1))
            return [size or share + (stage in free[:extra]) for stage, size in enumerate(sizes)]

        if first is None and spread()[0] < deepstack:
            sizes[0] = deepstack
        counts = spread()
        if sum(counts) != self.layers or min(counts) < 1 or counts[0] < deepstack:
            needs = f", and the first needs {deepstack} for DeepStack" if deepstack > 1 else ""
            raise UserError(
                f"The model's {self.layers} layers cannot be split over {stages} pipeline stages as asked: each needs "
                f"a layer{needs}. Change --pipeline-model-parallel-size or the options that go with it."
            )
        return [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(stages)]
