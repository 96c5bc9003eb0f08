"""Check a step of whole models against transformers in float32."""

import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import logsigmoid

from benchmarks import contenders, harness, workloads
from benchmarks.gpu_check.checks import Check, NotRun, Setting, table_of
from benchmarks.harness import DEVICE
from benchmarks.stepping import open_stepper
from benchmarks.workloads import GPU_SEQ_LENGTH, Lengths, Workload
from megatron_mpo.compat import Platform

PARTS = {"vision encoder": "model.visual", "decoder": "model.language_model"}
LAYERS = {
    "Megatron's layers": {"transformer_impl": "local"},
    "Transformer Engine": {"transformer_impl": "transformer_engine"},
    "FP8": {"precision": "fp8"},
}
FP8_LOGPROBS, FP8_GRADIENT = 1e-2, 0.4  # enough to tell a wrong scale. Unlike bf16's, they have no yardstick


def check(setting: Setting) -> Iterator[str]:
    for shape in ("2B, a quarter deep", "MoE"):
        groups = {layers: functools.partial(_model, setting, shape, layers) for layers in LAYERS}
        yield table_of(f"Checks of a step of the model {shape!r}", groups)


def _transformers_step(work: Workload, dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
    """The responses' log-probs and the gradient of the first MPO step, one sequence at a time."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(work.checkpoint, dtype=dtype).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.checkpoint)
    images = transformers.AutoImageProcessor.from_pretrained(work.checkpoint)

    def logprobs(example: dict[str, Any], side: str) -> Tensor:
        pixels = images(images=[Image.open(example["images"][0])], return_tensors="pt")
        pads = "<|image_pad|>" * (int(pixels["image_grid_thw"].prod()) // 4)
        prompt, whole = (
            tokenizer.encode(
                tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=ask).replace(
                    "<|image_pad|>", pads
                )
            )
            for turns, ask in ((example["prompt"], True), (example["prompt"] + example[side], False))
        )
        ids = torch.tensor([whole], device=DEVICE)
        is_image = (ids == model.config.image_token_id).int()
        logits = model(input_ids=ids, mm_token_type_ids=is_image, **pixels.to(DEVICE)).logits[0, len(prompt) - 1 : -1]
        return logits.float().log_softmax(1).gather(1, ids[0, len(prompt) :, None])

    sums = []
    for example in work.examples:
        chosen, rejected = logprobs(example, "chosen"), logprobs(example, "rejected")
        a, b = (0.1 * (each.sum() - each.sum().detach()) for each in (chosen, rejected))
        loss = -0.8 * logsigmoid(a - b) - 0.2 * (logsigmoid(a) + logsigmoid(-b)) - chosen.mean()
        (loss / work.batch_size).backward()
        sums.append([chosen.sum().item(), rejected.sum().item()])
    return torch.tensor(sums).mean(0), {name: each.grad.cpu() for name, each in model.named_parameters()}


def _our_step(work: Workload, options: dict[str, Any]) -> tuple[dict[str, float], dict[str, Tensor]]:
    cfg = contenders.config(work, clip_grad=0, seq_length=GPU_SEQ_LENGTH, **options)
    with contextlib.redirect_stdout(io.StringIO()), open_stepper(cfg) as trainer:
        tensors = trainer.context.weights.initial.table.tensors
        gradients = {name: torch.zeros(info.shape) for name, info in tensors.items()}
        values = trainer.train_step(next(trainer.batches()))
        for shard in trainer.policy.shards.values():
            for chunk in shard.chunks(shard.parameter.main_grad):
                gradients[chunk.name][chunk.box] = chunk.data
    return values, gradients


@dataclass(frozen=True)
class _Expected:
    work: Workload
    logprobs: Tensor
    gradients: dict[str, Tensor]

    def error(self, gradients: dict[str, Tensor], prefix: str) -> float:
        difference = size = 0.0
        for name in (name for name in self.gradients if name.startswith(prefix)):
            exact, found = self.gradients[name].to(DEVICE), gradients[name].to(DEVICE)
            found = found if found.shape == exact.shape else found.mT  # experts may be stored transposed
            difference, size = difference + float((found - exact).square().sum()), size + float(exact.square().sum())
        return (difference / size) ** 0.5


@functools.lru_cache(maxsize=1)
def _yardstick(setting: Setting, shape: str) -> tuple[_Expected, dict[str, float]]:
    """transformers' step in float32, and for each part the error of its own gradient in bf16."""
    sides = (64, 96) if setting.is_rehearsal else (512, 896)
    data = workloads.make_pairs(setting.scratch / "check.jsonl", 4, Lengths(sides))
    work = Workload(setting.checkpoint(shape), data, batch_size=4, steps=1, dtype=torch.bfloat16)
    expected = _Expected(work, *harness.isolated(_transformers_step, work, torch.float32))
    _, rounded = harness.isolated(_transformers_step, work, torch.bfloat16)
    return expected, {part: expected.error(rounded, prefix) for part, prefix in PARTS.items()}


def _model(setting: Setting, shape: str, layers: str) -> Iterator[Check]:
    """In bf16, our gradient's error may be 1.5 times that of transformers in bf16."""
    is_fp8, name = layers == "FP8", layers
    if LAYERS[layers].get("transformer_impl") != "local" and not Platform.detect().has_transformer_engine:
        raise NotRun("it needs Transformer Engine")
    if is_fp8 and torch.cuda.get_device_capability() < (8, 9):
        raise NotRun("this GPU has no FP8")
    expected, their_errors = _yardstick(setting, shape)
    values, gradients = harness.isolated(_our_step, expected.work, LAYERS[layers] | setting.options)
    logprobs = [values[metric] for metric in contenders.COMPARED["mpo"]]
    yield f"{name}: log-probs", harness.relative_error(logprobs, expected.logprobs), FP8_LOGPROBS if is_fp8 else 1e-3
    yield f"{name}: the policy against its identical reference", abs(values["rewards/margins"]), 0.0
    for part, prefix in PARTS.items():
        limit = FP8_GRADIENT if is_fp8 else 1.5 * their_errors[part]
        yield f"{name}: the {part}'s gradient", expected.error(gradients, prefix), limit
