"""Convert a model's grouped-query attention to multi-head latent attention, calibrated on the user's examples."""

import collections
import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.huggingface import write_safetensors
from megatron_mpo.checkpoint.model_files import left_out, read_json, write_json
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.compat import modeling_mla
from megatron_mpo.compat.huggingface import MLA_MODULE, MLA_SUFFIX, auto_class, read_config, register_mla
from megatron_mpo.compat.vllm_plugin import HEAD_SIZES, shared_head_size
from megatron_mpo.config import Config
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.job_data import JobData, usable_data
from megatron_mpo.jobs.mla_calibration import LayerStatistics
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families import ModelFiles, families, read_model
from megatron_mpo.models.mixers.gqa import Bottleneck, GroupedQuery
from megatron_mpo.models.mixers.mla import Latent
from megatron_mpo.records import EncodedSample, ExampleKind
from megatron_mpo.rollout.hf_model import model_inputs, response_logits

MOST_MEASURED = 64
_MODEL_CARD = """# {name}

A model with multi-head latent attention, converted by megatron_mpo. In transformers it caches {kept:,} numbers for each
token and layer, where its source cached {before:,}. Straight after conversion it needs recovery training.

Load it with `{auto}.from_pretrained(..., trust_remote_code=True)`, or after `megatron_mpo.register_mla()`.
Never use the source's own model class: it only warns, drops the bottleneck, and computes something else.
vLLM serves it once megatron_mpo is installed beside it, which `pip install --no-deps` will do. SGLang cannot.
"""


@dataclass(frozen=True)
class Sizes:
    pairs: int  # of coordinates in each key/value head that keep RoPE
    rank: int  # of the KV latent
    balance: bool  # whether to scale keys to the magnitude of values before compressing both

    @classmethod
    def of(cls, model: ModelFiles, *, pairs: int | None, rank: int | None, balance: bool | None) -> "Sizes":
        """Check the sizes against the model, and fill in the defaults, which halve the KV cache."""
        arch, mixer = model.arch, model.arch.mixers[0]
        if isinstance(mixer, Bottleneck | Latent):
            raise UserError(f"{arch.name} has latent attention already.")
        if not model.family.converts_to_mla or not isinstance(mixer, GroupedQuery):
            supported = ", ".join(name for name, family in families().items() if family.converts_to_mla)
            raise UserError(f"to-mla does not support {arch.name}. It converts {supported}.")
        pairs = pairs or min(8, max(1, arch.head_size // 8))
        if pairs > arch.head_size // 2:
            raise UserError(f"--rope-pairs {pairs} is more than a head's {arch.head_size // 2} pairs of coordinates.")
        rank, most = rank or arch.kv_heads * (arch.head_size - 2 * pairs), 2 * arch.kv_heads * (arch.head_size - pairs)
        if not 0 < rank <= most:
            raise UserError(f"With --rope-pairs {pairs}, give a --kv-lora-rank from 1 to {most}.")
        return cls(pairs, rank, mixer.qk_norm if balance is None else balance)

    def cached(self, arch: Architecture) -> int:
        """The numbers that a token takes in a layer's cache: the latent, and the keys that keep RoPE."""
        return self.rank + 2 * self.pairs * arch.kv_heads

    def savings(self, arch: Architecture) -> dict[str, str]:
        """Lines on the cache that transformers and vLLM save, with the largest sizes that vLLM gains from."""
        key, kept = arch.kv_heads * arch.head_size, self.cached(arch)

        def saving(numbers: int) -> str:
            return f"{numbers:,} numbers for each token and layer, from {2 * key:,}: {1 - numbers / key / 2:.1%} saved"

        shared = shared_head_size(kept, key=key)
        in_vllm = f"{saving(2 * (shared or key))}, on one GPU"
        widest = max((size for size in HEAD_SIZES if size < key), default=0)
        if not shared and (rank := widest - kept + self.rank) > 0:
            in_vllm += f". --kv-lora-rank {rank} would save {1 - widest / key:.1%}, at a further cost in quality"
        return {"Cache in transformers": saving(kept), "Cache in vLLM": in_vllm}


def to_mla(
    cfg: Config, target: Path, *, samples: int, pairs: int | None, rank: int | None, balance: bool | None
) -> None:
    """The to-mla command."""
    folders.check_vacant(target, "--output")
    source = read_model(locate.model_files(str(cfg.checkpoint.pretrained_checkpoint)))
    sizes = Sizes.of(source, pairs=pairs, rank=rank, balance=balance)
    data = usable_data("to-mla", cfg, ExampleKind.CHOSEN)
    data.console.facts(sizes.savings(source.arch))
    data.console.facts(_convert(data, target, sizes, samples=samples))
    for remark in left_out(source.folder):
        data.console.say(remark)


def _convert(data: JobData, target: Path, sizes: Sizes, *, samples: int) -> dict[str, str]:
    """Calibrate, write the converted model, and measure it against the source. Returns the lines of the report."""
    arch, store = data.model.arch, data.open_weights().store
    model = data.load_model(store)
    remaining = (sample for example in data.examples(data.selection.train) for sample in example)
    calibration = list(itertools.islice(remaining, samples))
    with data.console.counting("Calibrating") as advance:
        statistics = observe(model, data, calibration, advance)
    pairs = [layer.best_pairs(sizes.pairs) for layer in statistics]
    tensors, converted, names = {}, [], arch.stored_names(store.tensors)
    for number, (layer, layer_pairs, observed) in enumerate(
        zip(model.get_decoder().layers, pairs, statistics, strict=True)
    ):
        converted.append(modeling_mla.LatentAttention(layer.self_attn, layer_pairs, sizes.rank))
        output = names[f"{arch.prefix}.layers.{number}.self_attn.o_proj.weight"]
        dtype = store.tensors[output].dtype
        for name, matrix in zip(
            ("down", "up"), observed.fit(layer_pairs, sizes.rank, balance=sizes.balance), strict=True
        ):
            tensors[output.replace("o_proj", f"kv_{name}_proj")] = matrix.to("cpu", dtype)
            getattr(converted[-1], f"kv_{name}_proj").weight.data = matrix.to(dtype).to(model.dtype)

    before, kept = 2 * arch.kv_heads * arch.head_size, sizes.cached(arch)
    _write(target, store, tensors, {"kv_lora_rank": sizes.rank, "mla_rope_pairs": pairs}, before=before, kept=kept)
    facts = {
        "Calibration": "{:,} samples, with {:,} text and {:,} image tokens".format(
            len(calibration), *statistics[0].tokens
        ),
    }
    if any(arch.rotary.axes):
        facts |= _describe_rope_axes(arch, pairs, saw_images=statistics[0].tokens[1] > 0)
    held_out = [sample for example in data.examples(data.selection.valid, MOST_MEASURED) for sample in example]
    others = held_out or list(itertools.islice(remaining, MOST_MEASURED))
    where = "samples not calibrated on" if others else "calibration samples, because there are no others"
    divergences = _divergences(model, converted, data, others or calibration[:MOST_MEASURED])
    for kind in ("image", "text") if arch.vision else ("text",):
        found = divergences.get(kind)
        text = (
            f"{torch.cat(found).mean():.4f} nats per token, on {len(found)} {where}"
            if found
            else "no such sample was measured"
        )
        facts[f"KL, {kind} prompts"] = text
    return facts | {"Wrote": f"{target}. Recover its quality with --recipe distill --train-only-attention"}


@torch.no_grad()
def observe(
    model: Any, data: JobData, samples: Iterable[EncodedSample], advance: Callable[[int], None]
) -> list[LayerStatistics]:
    """Run the samples through the source model, and collect each attention layer's statistics."""
    statistics = {layer.self_attn: LayerStatistics() for layer in model.get_decoder().layers}
    image_ids = torch.tensor(data.preprocessor.media.feature_ids, dtype=torch.long)

    def hook(attention: Any, _: Any, kwargs: dict[str, Any]) -> None:
        cos, sin = (table[0] for table in kwargs["position_embeddings"])
        is_image = torch.isin(inputs["input_ids"][0], image_ids)
        statistics[attention].observe(attention, kwargs["hidden_states"][0], cos, sin, is_image)

    with contextlib.ExitStack() as hooks:
        for attention in statistics:
            hooks.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
        for sample in samples:
            inputs = model_inputs(sample, data.preprocessor, sample.responses[0].tolist())
            model(**{name: each.to(model.device) for name, each in inputs.items()}, use_cache=False, logits_to_keep=1)
            advance(1)
    return list(statistics.values())


def _describe_rope_axes(arch: Architecture, pairs: list[list[list[int]]], *, saw_images: bool) -> dict[str, str]:
    """Report how the kept pairs divide among M-RoPE's three axes, and warn if a layer loses a spatial axis."""
    counts = [collections.Counter(arch.rotary.axes[pair] for group in layer for pair in group) for layer in pairs]
    totals = (sum(layer[axis] for layer in counts) for axis in range(3))
    facts = {"RoPE pairs": "{:,} rotate with time, {:,} with height and {:,} with width".format(*totals)}
    warnings = [] if saw_images else ["no calibration example has an image"]
    if lacking := [str(number) for number, layer in enumerate(counts) if not (layer[1] and layer[2])]:
        warnings.append(f"layers {', '.join(lacking)} keep no pair for height, or none for width; raise --rope-pairs")
    return facts | ({"Warning": "; ".join(warnings)} if warnings else {})


@torch.no_grad()
def _divergences(
    model: Any, converted: list[Any], data: JobData, samples: list[EncodedSample]
) -> dict[str, list[Tensor]]:
    """KL(source || converted) at each response token, by kind of prompt. The two models differ only in attention."""
    found = collections.defaultdict(list)
    for sample in samples:
        log_p = response_logits(model, sample, data.preprocessor, sample.responses[0]).log_softmax(1)
        with _attending_with(model, converted):
            log_q = response_logits(model, sample, data.preprocessor, sample.responses[0]).log_softmax(1)
        found["image" if sample.media else "text"].append((log_p.exp() * (log_p - log_q)).sum(1))
    return found


@contextlib.contextmanager
def _attending_with(model: Any, attentions: list[Any]) -> Iterator[None]:
    """Temporarily replace each decoder layer's attention module."""
    layers = model.get_decoder().layers
    before = [layer.self_attn for layer in layers]
    for layer, attention in zip(layers, attentions, strict=True):
        layer.self_attn = attention
    yield
    for layer, attention in zip(layers, before, strict=True):
        layer.self_attn = attention


def _write(
    target: Path, source: WeightStore, added: dict[str, Tensor], settings: dict[str, Any], *, before: int, kept: int
) -> None:
    config = read_json(source.model_files / "config.json")
    if "vision_config" in config and "text_config" not in config:  # an old, flat config has no place for `settings`
        config = read_config(source.model_files).to_diff_dict()
    config["model_type"] += MLA_SUFFIX
    model = register_mla()[config["model_type"]]
    auto = auto_class(model.config_class()).__name__
    config["architectures"] = [model.__name__]
    config["auto_map"] = {
        "AutoConfig": f"{MLA_MODULE}.{model.config_class.__name__}",
        auto: f"{MLA_MODULE}.{model.__name__}",
    }
    config.get("text_config", config).update(settings)
    with folders.staged(target) as staging:
        source.copy_model_files(staging)
        write_json(staging / "config.json", config)
        shutil.copyfile(modeling_mla.__file__, staging / f"{MLA_MODULE}.py")
        (staging / "README.md").write_text(_MODEL_CARD.format(name=model.__name__, before=before, kept=kept, auto=auto))
        write_safetensors(staging, source, added)
