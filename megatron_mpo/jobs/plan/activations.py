"""Estimate the bytes of activations that a rank saves for one micro-batch's backward pass."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from megatron_mpo.kernels.tiling import KEEP_BYTES, TILE_BYTES
from megatron_mpo.models.architecture import TokenCounts
from megatron_mpo.models.draft.shape import DraftShape
from megatron_mpo.models.spec import ModelSpec


@dataclass(frozen=True)
class MicroBatchShape:
    tokens: float
    image_tokens: float  # produced by the vision encoder on the busiest rank
    supervised: float
    examples: float


def stage_bytes(spec: ModelSpec, stage: int, micro_batch: MicroBatchShape, *, trained_vision: Collection[str]) -> float:
    """The activations of one pipeline stage or model chunk, without the output layer's logits.

    `trained_vision` has the parts of the vision encoder that train. With none, it saves nothing.
    """
    arch, size, layout = spec.arch, spec.dtype.itemsize, spec.layout
    residual = size * arch.hidden * micro_batch.tokens / layout.token_multiple
    layers = enumerate(spec.stages[stage])
    kept = [residual if spec.recomputes(index) else layer_bytes(spec, layer, micro_batch) for index, layer in layers]
    total = sum(kept) + 4 * arch.head_size * micro_batch.tokens / layout.context  # plus the RoPE angles
    if stage == 0 and arch.vision and trained_vision:
        patches, backbone_trains = micro_batch.image_tokens * arch.vision.merge**2, "backbone" in trained_vision
        total += size * patches * arch.vision.saved_values(backbone_trains=backbone_trains, recompute=spec.recompute)
    if stage == len(spec.stages) - 1:
        total += residual + size * arch.hidden * micro_batch.supervised / layout.context
    return total


def layer_bytes(spec: ModelSpec, layer: int, micro_batch: MicroBatchShape) -> float:
    """The activations of one decoder layer."""
    arch, layout, size = spec.arch, spec.layout, spec.dtype.itemsize
    tokens = micro_batch.tokens / layout.context
    sp_tokens = micro_batch.tokens / layout.token_multiple  # between layers, where sequence parallelism splits them too
    values = 4 * arch.hidden * sp_tokens  # each norm's input and output
    counts = TokenCounts(in_attention=tokens, between_layers=sp_tokens)
    values += arch.mixers[layer].activations(arch, layout, counts, selective=spec.recompute == "selective")
    if not (experts := arch.experts) or not arch.is_sparse(layer):
        return size * (values + tokens * 3 * arch.ffn / layout.tensor)
    routed = sp_tokens * experts.top_k  # assuming balanced routing
    values += (
        routed * (2 * arch.hidden * layout.expert_tensor + 3 * experts.ffn)
        + tokens * 3 * experts.shared_ffn / layout.tensor
    )
    return size * values + 4 * sp_tokens * experts.count


def draft_bytes(spec: ModelSpec, draft: DraftShape, micro_batch: MicroBatchShape) -> tuple[float, float]:
    """The draft model's activations, and the number of slots (draft token positions) in the micro-batch."""
    arch, ranks = draft.arch, spec.layout.tensor
    slots = min(micro_batch.supervised, micro_batch.examples * draft.max_anchors) * draft.slots
    queries, keys = (heads * arch.head_size / ranks for heads in (arch.heads, arch.kv_heads))
    layer = slots * (4 * arch.hidden + 3 * queries + 4 * keys + 3 * arch.ffn / ranks)
    kept = arch.layers * slots * arch.hidden + layer if spec.recompute == "full" else arch.layers * layer
    context = micro_batch.tokens * ((2 * len(draft.target_layer_ids) + 2) * arch.hidden + arch.layers * 4 * keys)
    return spec.dtype.itemsize * (kept + context), slots


def head_bytes(spec: ModelSpec, tokens: float, *, models: int, weight_trains: bool) -> float:
    """The output layer's memory on a GPU: the saved logits of `models` models, its working tiles, and its gradient."""
    columns = spec.arch.head_rows / spec.layout.tensor
    logits, most = 4 * models * tokens * columns, KEEP_BYTES["cuda"]
    tile = min(TILE_BYTES["cuda"], 4 * tokens * columns)
    if models > 1:  # they are compared in equal blocks of tokens, and several blocks sum their gradient in float32
        blocks = math.ceil(logits / most) or 1
        kept, gradient_size = logits / blocks, 4 if blocks > 1 else spec.dtype.itemsize
    else:  # what is not kept is computed again, a tile at a time
        kept, gradient_size = min(logits, most + tile), spec.dtype.itemsize
    return kept + tile / 2 + (columns * spec.arch.hidden * gradient_size if weight_trains else 0)
