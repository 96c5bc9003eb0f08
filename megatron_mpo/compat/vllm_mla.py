"""vLLM's own model classes, with the attention of modeling_mla.py. Only vLLM imports this module.

It runs on vLLM's ordinary attention, which stores a key and a value for each token. If the latent and the rotary keys
are narrow enough, they are both the key and the value of one head that all queries share. Otherwise the latent is
expanded again before it is stored, and the cache is the size of the source's.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from vllm import ModelRegistry
from vllm.distributed import get_tensor_model_parallel_rank, tensor_model_parallel_all_reduce
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.model_executor.models.utils import extract_layer_index

from megatron_mpo.compat.vllm_plugin import FAMILIES, shared_head_size

_logger = init_logger("vllm.megatron_mpo")


class _Matrix(nn.Module):
    """This rank's part of a weight, split along `dim`. vLLM's linear layers may repack theirs, and ours are sliced."""

    def __init__(self, rows: int, columns: int, *, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns), requires_grad=False)
        self.weight.weight_loader = functools.partial(_load_part, dim=dim)  # type: ignore[attr-defined]


def _load_part(param: Tensor, loaded_weight: Tensor, *, dim: int) -> None:
    size = param.shape[dim]
    param.data.copy_(loaded_weight.narrow(dim, get_tensor_model_parallel_rank() * size, size))


class VllmLatentAttention(nn.Module):
    """A *group* is a key/value head with its query heads. A head's *plain* coordinates are those without RoPE."""

    def __init__(self, source: Any, vllm_config: Any) -> None:
        super().__init__()
        text, name = vllm_config.model_config.hf_text_config, source.attn.layer_name
        self.size, self.groups, self.rank = source.head_dim, source.num_kv_heads, text.kv_lora_rank
        ranks = vllm_config.parallel_config.tensor_parallel_size
        if text.num_key_value_heads % ranks:
            raise ValueError(f"--tensor-parallel-size must divide the {text.num_key_value_heads} key/value groups.")
        first = get_tensor_model_parallel_rank() * self.groups
        pairs = text.mla_rope_pairs[extract_layer_index(name)][first : first + self.groups]
        rotary = [[*own, *(pair + self.size // 2 for pair in own)] for own in pairs]
        plain = [sorted(set(range(self.size)) - set(own)) for own in rotary]
        # Each is [groups, 1, coordinates]. They are not buffers, which vLLM would expect a checkpoint to fill.
        self.rotary = torch.tensor(rotary)[:, None]
        self.plain = torch.tensor(plain, dtype=torch.long)[:, None]
        self.sizes = [self.plain.shape[2], self.size]  # of a group's plain key and of its value

        self.qkv_proj, self.o_proj, self.rotary_emb = source.qkv_proj, source.o_proj, source.rotary_emb
        self.q_norm, self.k_norm = (getattr(source, f"{x}_norm", nn.Identity()) for x in "qk")
        self.kv_down_proj = _Matrix(self.rank, self.groups * sum(self.sizes), dim=1)
        self.kv_up_proj = _Matrix(self.groups * sum(self.sizes), self.rank, dim=0)
        self.widths, self.is_split = [source.q_size, source.kv_size, source.kv_size], ranks > 1

        self.shared_size = shared_head_size(self.rank + self.rotary.numel(), key=source.kv_size)
        self.attn = source.attn
        if self.shared_size:
            del vllm_config.compilation_config.static_forward_context[name]
            caching = {"cache_config": vllm_config.cache_config, "quant_config": vllm_config.quant_config}
            self.attn = Attention(source.num_heads, self.shared_size, source.scaling, 1, prefix=name, **caching)
        _logger.info_once(
            "The MLA model caches %d numbers for each token, layer and rank. Its source cached %d.",
            2 * (self.shared_size or source.kv_size),
            2 * source.kv_size,
        )

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = (
            each.unflatten(1, (self.groups, -1, self.size))
            for each in self.qkv_proj(hidden_states)[0].split(self.widths, dim=1)
        )
        q, k = self.q_norm(q.contiguous()), self.k_norm(k.contiguous())
        rotated = self.rotary_emb(positions, q.flatten(1).clone(), k.flatten(1).clone())  # it may work in place
        q_rotary, k_rotary = _pick(rotated[0].view_as(q), self.rotary), _pick(rotated[1].view_as(k), self.rotary)
        latent = linear(torch.cat([_pick(k, self.plain), v], dim=3).flatten(1), self.kv_down_proj.weight)
        if self.is_split:
            latent = tensor_model_parallel_all_reduce(latent)
        attend = self._on_latents if self.shared_size else self._on_heads
        return self.o_proj(attend(_pick(q, self.plain), q_rotary, latent, k_rotary))[0]

    def _on_heads(self, q_plain: Tensor, q_rotary: Tensor, latent: Tensor, k_rotary: Tensor) -> Tensor:
        k_plain, value = linear(latent, self.kv_up_proj.weight).unflatten(1, (self.groups, 1, -1)).split(self.sizes, 3)
        query, key = torch.cat([q_plain, q_rotary], dim=3), torch.cat([k_plain, k_rotary], dim=3)
        return self.attn(query.flatten(1), key.flatten(1), value.flatten(1).contiguous())

    def _on_latents(self, q_plain: Tensor, q_rotary: Tensor, latent: Tensor, k_rotary: Tensor) -> Tensor:
        """The up-projection moves to the query and the output. A query's rotary part meets only its own group's key."""
        to_key, to_value = self.kv_up_proj.weight.unflatten(0, (self.groups, -1)).split(self.sizes, dim=1)
        own_group = torch.eye(self.groups, dtype=latent.dtype, device=latent.device)[:, None, :, None]
        query = torch.cat(
            [torch.einsum("tghd,gdr->tghr", q_plain, to_key), (q_rotary[:, :, :, None] * own_group).flatten(3)], dim=3
        )
        zeros = (0, (self.shared_size or 0) - query.shape[3])
        key = pad(torch.cat([latent, k_rotary.flatten(1)], dim=1), zeros)
        out = self.attn(pad(query, zeros).flatten(1), key, key).unflatten(1, (*query.shape[1:3], -1))
        return torch.einsum("tghr,gdr->tghd", out[..., : self.rank], to_value).flatten(1)


def _pick(heads: Tensor, coordinates: Tensor) -> Tensor:
    return heads.gather(3, coordinates.expand(*heads.shape[:3], -1))


@functools.cache
def __getattr__(name: str) -> Any:
    """The class for an architecture. It is made when it is asked for, so that only its own family is imported."""
    family, _, head = name.partition("MLA")
    if FAMILIES.get(family) != head:
        raise AttributeError(name)
    # For these two, the registry of vLLM 0.36 has a wrapper around transformers' layers.
    source = LlamaForCausalLM if family in ("Llama", "Qwen2") else ModelRegistry.models[family + head].load_model_cls()

    def __init__(self: Any, *, vllm_config: Any, prefix: str = "") -> None:
        source.__init__(self, vllm_config=vllm_config, prefix=prefix)
        decoder = self.get_language_model() if hasattr(self, "get_language_model") else self
        for layer in decoder.model.layers[decoder.model.start_layer : decoder.model.end_layer]:
            layer.self_attn = VllmLatentAttention(layer.self_attn, vllm_config)

    return type(name, (source,), {"__module__": __name__, "__init__": __init__})
