"""Quantize a trained model with ModelOpt, measure the effect on the user's pairs, and export it for vLLM."""

import copy
import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders
from megatron_mpo.checkpoint.export import write_note
from megatron_mpo.checkpoint.huggingface import write_safetensors
from megatron_mpo.checkpoint.model_files import left_out, read_json, read_note, write_json
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.compat.modelopt import SCHEMES, Scheme, quantization, quietly, require_modelopt
from megatron_mpo.config import Config
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.job_data import JobData, usable_data
from megatron_mpo.models.architecture import NOT_QUANTIZED
from megatron_mpo.records import EncodedExample, EncodedSample, ExampleKind, completions_of
from megatron_mpo.rollout.hf_model import response_logits

# An inference server fuses each of these groups into one GEMM, so a group must share its per-tensor scale.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))


def quantize(cfg: Config, target: Path, name: str, *, samples: int, measured: int) -> None:
    """The quantize command. `name` is the format, a key of `SCHEMES`."""
    require_modelopt()
    folders.check_vacant(target, "--output")
    data = usable_data("quantize", cfg, ExampleKind.PAIRS)
    data.model.arch.refuse_if_generic("quantize")
    data.model.arch.refuse_if_recurrent("quantize", NOT_QUANTIZED)
    if data.model.arch.experts and name != "fp8":
        raise UserError(f"--format {name} has no export for a model with experts. Use fp8.")
    data.console.facts(_quantize(data, target, name, samples=samples, measured=measured))
    for remark in left_out(data.model.folder):
        data.console.say(remark)


def _quantize(data: JobData, target: Path, name: str, *, samples: int, measured: int) -> dict[str, str]:
    """Calibrate, measure and export. Returns the lines of the report."""
    store, vision = data.open_weights().store, data.model.arch.vision
    model, unquantized = data.load_model(store), {vision.backbone_prefix, vision.projector_prefix} if vision else set()
    remaining = data.examples(data.selection.train)
    calibration = list(itertools.islice(remaining, samples))
    held_out = list(data.examples(data.selection.valid, measured)) or list(itertools.islice(remaining, measured))
    pairs = held_out or calibration[:measured]

    def score(what: str, examples: Sequence[EncodedExample]) -> list[list[Tensor]]:
        with data.console.counting(what) as advance:
            return [_logprobs(model, data, example, advance) for example in examples]

    before = score("Scoring", pairs)
    count = insert_quantizers(model, SCHEMES[name], lambda _: score("Calibrating", calibration), leaving=unquantized)
    after = score("Scoring again", pairs)
    with folders.staged(target) as staging:
        if SCHEMES[name].is_float:
            _export_fp8(model, store, staging)
        else:
            names = data.model.arch.stored_names(store.tensors)
            _export_int8(model, store, staging, SCHEMES[name], vision_modules=unquantized, names=names)

    drift = torch.cat([new - old for pair in zip(after, before, strict=True) for new, old in zip(*pair, strict=True)])
    old, new = (
        torch.tensor([chosen.sum() > rejected.sum() for chosen, rejected in each]).float() for each in (before, after)
    )
    error = drift.abs()
    drops_layers = SCHEMES[name].is_float and any(
        key.startswith(data.model.arch.unused_prefixes) for key in store.tensors
    )
    where = "not calibrated on" if held_out else "that were calibrated on, because there are no others"
    return {
        "Quantized": f"{count:,} weights of the decoder to {name}, with {len(calibration):,} pairs for calibration",
        "Measured on": f"{len(pairs):,} pairs {where}",
        "Log-prob drift": f"{error.mean():.4f} nats per token; at most {error.max():.3f}; mean {drift.mean():+.4f}",
        "Chosen likelier": f"{old.mean():.1%} before, {new.mean():.1%} after; {int((old != new).sum())} changed",
        "Wrote": f"{target}, without the multi-token prediction layers" if drops_layers else str(target),
    }


@torch.no_grad()
def _logprobs(model: Any, data: JobData, example: EncodedExample, advance: Callable[[int], None]) -> list[Tensor]:
    """The log-probs of the supervised response tokens of each of an example's sides."""

    def of_response(sample: EncodedSample, number: int) -> np.ndarray:
        response = sample.responses[number]
        logits = response_logits(model, sample, data.preprocessor, response)
        logprobs = logits.log_softmax(1).cpu().numpy()[np.arange(len(response)), response]
        return np.delete(logprobs, sample.context_indices[number] if sample.continues else [])

    logprobs = [
        torch.from_numpy(np.concatenate([of_response(*each) for each in side])) for side in completions_of(example)
    ]
    advance(1)
    return logprobs


def insert_quantizers(
    model: Any, scheme: Scheme, calibrate: Callable[[Any], object], *, leaving: Collection[str] = ()
) -> int:
    """Insert and calibrate fake quantizers in all modules but those in `leaving`. Returns how many weights got one.

    ModelOpt itself leaves out the routers, the embedding and the output layer.
    """
    mtq = quantization()
    config = copy.deepcopy(mtq.FP8_DEFAULT_CFG if scheme.is_float else mtq.INT8_DEFAULT_CFG)
    for entry in config["quant_cfg"]:
        if scheme.per_token and entry["quantizer_name"] == "*input_quantizer":
            entry["cfg"] = {"num_bits": 8, "type": "dynamic", "block_sizes": {-1: None}}
    config["quant_cfg"] += [{"quantizer_name": f"{module}.*", "enable": False} for module in sorted(leaving)]
    no_quantizer = UserError("ModelOpt inserted no quantizer into this model, so nothing would be quantized.")
    try:
        with quietly():
            mtq.quantize(model, config, calibrate)
    except RuntimeError as error:
        raise (no_quantizer if "no weight quantizer" in str(error) else error) from None
    modules = dict(model.named_modules())
    weights = [
        name for name, each in modules.items() if "weight_quantizer" in name and getattr(each, "is_enabled", False)
    ]
    if not weights:
        raise no_quantizer
    if scheme.per_channel:
        return len(weights)
    for module, group in itertools.product(modules.values(), _FUSED):
        quantizers = [getattr(getattr(module, name, None), "weight_quantizer", None) for name in group]
        if all(getattr(each, "is_enabled", False) for each in quantizers):
            largest = torch.stack([each.amax for each in quantizers if each]).amax()
            for each in filter(None, quantizers):
                each.amax = largest.clone()
    return len(weights)


def _export_fp8(model: Any, source: WeightStore, folder: Path) -> None:
    """Export in ModelOpt's own format, with the source model's other files."""
    from modelopt.torch.export import export_hf_checkpoint

    with quietly():
        export_hf_checkpoint(model, export_dir=folder)
    _add_model_files(source, folder, read_json(folder / "config.json")["quantization_config"])


def _export_int8(
    model: Any,
    source: WeightStore,
    folder: Path,
    scheme: Scheme,
    *,
    vision_modules: Collection[str],
    names: dict[str, str],
) -> None:
    """Export in the compressed-tensors format, because vLLM does not read ModelOpt's format for INT8.

    `names` has each tensor's name in `source`, by its name in `model`.
    """
    quantized: dict[str, Tensor] = {}
    layers: dict[str, Any] = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    unquantized = [
        name
        for name, each in layers.items()
        if not getattr(getattr(each, "weight_quantizer", None), "is_enabled", False)
    ]
    for name in layers.keys() - unquantized:
        layer, stored = layers[name], names[f"{name}.weight"].removesuffix(".weight")
        scale = layer.weight_quantizer.amax.float().view(-1, 1).clamp(min=1e-30) / 127
        quantized[f"{stored}.weight"] = (
            (layer.weight.detach().float() / scale).round().clamp(-128, 127).to("cpu", torch.int8)
        )
        quantized[f"{stored}.weight_scale"] = scale.cpu()
        if not scheme.per_token:
            quantized[f"{stored}.input_scale"] = layer.input_quantizer.amax.float().view(1).cpu() / 127
    write_safetensors(folder, source, quantized)
    common = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": common | {"strategy": "channel", "dynamic": False},
        "input_activations": common
        | {"strategy": "token" if scheme.per_token else "tensor", "dynamic": scheme.per_token},
    }
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "quantization_status": "compressed"}
    # A server has other names for the layers inside the vision modules, so one pattern stands for each module.
    ignored = [name for name in unquantized if not name.startswith(tuple(f"{module}." for module in vision_modules))]
    ignored = sorted([*ignored, *(f"re:.*{module.rpartition('.')[2]}.*" for module in vision_modules)])
    _add_model_files(source, folder, settings | {"config_groups": {"group_0": group}, "ignore": ignored})


def _add_model_files(source: WeightStore, folder: Path, settings: dict[str, Any]) -> None:
    source.copy_model_files(folder)
    note = read_note(source.path) or {}
    note.get("card", {}).pop("metrics", None)  # they are those of the weights before they were quantized
    write_note(folder, note)
    write_json(folder / "config.json", read_json(folder / "config.json") | {"quantization_config": settings})
