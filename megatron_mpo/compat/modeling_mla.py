"""Models converted to multi-head latent attention (MLA), which caches a latent, not keys and values.

This file is copied into each converted checkpoint, so it imports nothing but torch and transformers. Load such a
checkpoint through the Auto classes. The source model's own class would load it too, with only a warning, but would
leave out `kv_down_proj` and `kv_up_proj`.

A *group* is a key/value head with its query heads. A head's *plain* coordinates are those without RoPE.
"""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import conversion_mapping
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward


def coordinate_order(pairs: Any, head_size: int) -> Tensor:
    """The order of each group's head coordinates, as [groups, head size].

    The plain coordinates come first, then the first coordinate of each RoPE pair, then the second of each.
    """
    rotary = [[*own, *(pair + head_size // 2 for pair in own)] for own in pairs]
    return torch.tensor([[*sorted(set(range(head_size)) - set(own)), *own] for own in rotary], device="cpu")


def split_heads(heads: Tensor, order: Tensor, cos: Tensor, sin: Tensor, pairs: int) -> tuple[Tensor, Tensor]:
    """Split `heads` [..., groups, heads per group, size] into plain and rotary coordinates, and rotate the latter.

    `cos` and `sin` are the source model's, [..., at least size / 2]. Each group picks its own frequencies from them.
    """
    plain, x, y = heads.gather(-1, order[:, None].expand_as(heads)).split(
        [heads.shape[-1] - 2 * pairs, pairs, pairs], -1
    )
    cos, sin = (table[..., order[:, None, -2 * pairs : -pairs]] for table in (cos, sin))
    return plain, torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1).to(heads.dtype)


class LatentAttention(nn.Module):
    """The source model's projections and norms, then a low-rank bottleneck on the values and the plain keys.

    In the KV cache, the "key" holds the latent and the "value" holds the rotary keys.
    """

    def __init__(self, source: Any, pairs: list[list[int]], rank: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal = source.config, source.layer_idx, True
        self.head_dim, self.scaling = source.head_dim, source.scaling
        self.num_key_value_groups = source.num_key_value_groups
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (getattr(source, f"{x}_proj") for x in "qkvo")
        self.q_norm, self.k_norm = (getattr(source, f"{x}_norm", nn.Identity()) for x in "qk")
        self.groups, self.pairs, self.order = len(pairs), len(pairs[0]), coordinate_order(pairs, source.head_dim)
        self.sizes = [source.head_dim - 2 * self.pairs, source.head_dim]  # a group's plain key size and value size
        self.kv_down_proj = nn.Linear(self.groups * sum(self.sizes), rank, bias=False)
        self.kv_up_proj = nn.Linear(rank, self.groups * sum(self.sizes), bias=False)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        cache = kwargs.pop("cache", kwargs.pop("past_key_values", None))  # its name depends on transformers' version
        self.order = self.order.to(hidden_states.device)
        split = functools.partial(split_heads, order=self.order, cos=position_embeddings[0], sin=position_embeddings[1])
        shape = (*hidden_states.shape[:2], self.groups, -1, self.head_dim)
        q_plain, q_rotary = split(self.q_norm(self.q_proj(hidden_states).view(shape)), pairs=self.pairs)
        k_plain, k_rotary = split(self.k_norm(self.k_proj(hidden_states).view(shape)), pairs=self.pairs)
        latent = self.kv_down_proj(torch.cat([k_plain, self.v_proj(hidden_states).view(shape)], dim=-1).flatten(2))
        if cache is not None:
            kept = cache.update(latent[:, None], k_rotary.flatten(2)[:, None], self.layer_idx)
            latent, k_rotary = kept[0][:, 0], kept[1][:, 0].unflatten(2, (self.groups, 1, -1))

        has_plain_mask = self.config._attn_implementation in ("eager", "sdpa")  # another may keep keys of its own
        # The weight alone does not describe a layer that has an adapter or a quantizer, so it cannot be absorbed.
        is_bare = type(self.kv_up_proj) is nn.Linear and not hasattr(self.kv_up_proj, "quantization_scheme")
        if hidden_states.shape[1] == 1 and has_plain_mask and is_bare:
            out = self._absorbed(q_plain[:, 0], q_rotary[:, 0], latent, k_rotary[:, :, :, 0], attention_mask)
            return self.o_proj(out.flatten(1)[:, None]), None
        k_plain, value = self.kv_up_proj(latent).unflatten(2, (self.groups, 1, -1)).split(self.sizes, dim=-1)
        heads = torch.cat([q_plain, q_rotary], dim=-1), torch.cat([k_plain, k_rotary], dim=-1), value
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        out, weights = attend(
            self,
            *(each.flatten(2, 3).transpose(1, 2) for each in heads),
            attention_mask,
            scaling=self.scaling,
            **kwargs,
        )
        return self.o_proj(out.flatten(2)), weights

    def _absorbed(self, q_plain: Tensor, q_rotary: Tensor, latent: Tensor, k_rotary: Tensor, mask: Any) -> Tensor:
        """Decode one token directly on the cached latents, absorbing the up-projection into the query and output."""
        to_key, to_value = self.kv_up_proj.weight.unflatten(0, (self.groups, -1)).split(self.sizes, dim=1)
        scores = torch.einsum("bghr,btr->bght", torch.einsum("bghd,gdr->bghr", q_plain, to_key), latent).float()
        scores = (scores + torch.einsum("bghp,btgp->bght", q_rotary, k_rotary)) * self.scaling
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        return torch.einsum(
            "bghr,gdr->bghd", torch.einsum("bght,btr->bghr", scores.softmax(3).to(latent), latent), to_value
        )


class _WithLatents:
    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        text = config.get_text_config()
        for layer, pairs in zip(self.get_decoder().layers, text.mla_rope_pairs, strict=True):
            layer.self_attn = LatentAttention(layer.self_attn, pairs, text.kv_lora_rank)
        self.post_init()


def _derive(family: str, head: str) -> tuple[Any, Any]:
    """Create a family's MLA config and model classes, under a `model_type` of their own."""
    source, here = getattr(transformers, f"{family}Config"), {"__module__": __name__}
    config = type(f"{family}MLAConfig", (source,), here | {"model_type": f"{source.model_type}_mla"})
    # transformers looks up a family's stored names, and the layout of its experts, by its class or its model_type.
    find = conversion_mapping.get_checkpoint_conversion_mapping
    if conversions := find(f"{family}{head}") or find(source.model_type):
        conversion_mapping.register_checkpoint_conversion_mapping(
            f"{source.model_type}_mla", conversions, overwrite=True
        )
    bases = _WithLatents, getattr(transformers, f"{family}{head}")
    return config, type(f"{family}MLA{head}", bases, here | {"config_class": config})


LlamaMLAConfig, LlamaMLAForCausalLM = _derive("Llama", "ForCausalLM")
Qwen2MLAConfig, Qwen2MLAForCausalLM = _derive("Qwen2", "ForCausalLM")
Qwen3MLAConfig, Qwen3MLAForCausalLM = _derive("Qwen3", "ForCausalLM")
Qwen3MoeMLAConfig, Qwen3MoeMLAForCausalLM = _derive("Qwen3Moe", "ForCausalLM")
InternVLMLAConfig, InternVLMLAForConditionalGeneration = _derive("InternVL", "ForConditionalGeneration")
Qwen2_5_VLMLAConfig, Qwen2_5_VLMLAForConditionalGeneration = _derive("Qwen2_5_VL", "ForConditionalGeneration")
Qwen3VLMLAConfig, Qwen3VLMLAForConditionalGeneration = _derive("Qwen3VL", "ForConditionalGeneration")
Qwen3VLMoeMLAConfig, Qwen3VLMoeMLAForConditionalGeneration = _derive("Qwen3VLMoe", "ForConditionalGeneration")
