"""An architecture as it enters the key of the cached reference scores."""

from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.mixers.gqa import Bottleneck, GroupedQuery


def architecture_key(arch: Architecture) -> str:
    """Text that differs for any two architectures that compute differently.

    It is part of format version 1, which hashed the repr of the record as it was then. A new field must be appended
    only where it differs from its default, or every user's cached scores become a miss.
    """
    if arch.generic:
        settings = arch.generic.config.to_dict().items()
        return repr([pair for pair in settings if pair[0] not in ("_name_or_path", "transformers_version", "dtype")])
    first = arch.mixers[0]
    gqa = first if isinstance(first, GroupedQuery) else GroupedQuery()
    sizes = ("name", "layers", "hidden", "ffn", "heads", "kv_heads", "head_size", "vocab", "norm_epsilon", "tied")
    fields = {name: repr(getattr(arch, name)) for name in (*sizes, "rotary", "pad_token_id", "prefix")}
    fields |= {"qk_norm": repr(gqa.qk_norm), "qkv_bias": repr(gqa.qkv_bias)}
    fields |= {"vision": arch.vision.cache_key if arch.vision else "None", "experts": repr(arch.experts)}
    passed_over = () if arch.is_recurrent else arch.unused_prefixes  # format version 1 lists none for Qwen3.5
    fields |= {"attention": _attention_key(arch), "passed_over": repr(passed_over)}
    later = {
        "zero_centered_norms": arch.zero_centered_norms,
        "gates_shared": arch.experts and arch.experts.gates_shared,
    }
    fields |= {name: repr(value) for name, value in later.items() if value}
    return f"Architecture({', '.join(f'{name}={text}' for name, text in fields.items())})"


def _attention_key(arch: Architecture) -> str:
    first = arch.mixers[0]
    if len(bottlenecks := [each for each in arch.mixers if isinstance(each, Bottleneck)]) == arch.layers:
        return f"Bottleneck(rank={bottlenecks[0].rank}, pairs={tuple(each.rope_pairs for each in bottlenecks)})"
    if len(set(arch.mixers)) > 1:
        return repr(arch.mixers)
    return "None" if type(first) is GroupedQuery else repr(first)
