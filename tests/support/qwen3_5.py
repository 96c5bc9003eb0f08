"""Tiny Qwen3.5 checkpoints, with the released chat templates, a slow decay and multi-token prediction tensors."""

import copy

import torch

from examples import random_models
from tests.support import models

# Four key heads serve twelve value heads, and no two sizes of head are equal. A quarter of a head is three pairs.
TEXT = models.TEXT | {"num_hidden_layers": 4, "head_dim": 24, "linear_num_key_heads": 4, "linear_num_value_heads": 12}
TEXT |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "full_attention_interval": 3}
# A head's output can be near 0 before its norm, where an epsilon of 1e-6 would magnify float32's rounding errors.
TEXT |= {"rms_norm_eps": 1e-3}
VISION = {key: value for key, value in models.VISION.items() if "deepstack" not in key} | {"depth": 1}
MOE = models.MOE | {"shared_expert_intermediate_size": 20}
IN_FLOAT32 = ("A_log", "linear_attn.norm.weight")  # in the released files, whatever the others are


def tokenizer(template):
    made = copy.deepcopy(models.tokenizer())
    made.add_tokens(["<think>", "</think>"])
    made.chat_template = models.template_path(template).read_text(encoding="utf-8")
    return made


def save(folder, name, *, drift=0.0, dtype=torch.float32, template="qwen3_5_nothink"):
    """`name` is `dense` or `moe`, then any of `tied`, `text` and `separate`. `drift` is as in `models.random_model`."""
    text = {key: value for key, value in (TEXT | MOE).items() if key != "intermediate_size"} if "moe" in name else TEXT
    made, vision = tokenizer(template), None if "text" in name else VISION
    model = random_models.make_model(random_models.qwen3_5_config(made, text=text, vision=vision, tied="tied" in name))
    tensors = {key: parameter.data for key, parameter in model.named_parameters()}
    for key, tensor in tensors.items():
        fan_in = tensor.shape[-1] if ".experts" in key else tensor[0].numel()
        tensor.normal_(std=0.2 if tensor.ndim == 1 else fan_in**-0.5)
        tensor += "norm" in key and key.endswith("weight") and ("visual" in key or "linear_attn" in key)
        tensor -= 4 * key.endswith("A_log")  # or the state would be forgotten before a fault could show
    mtp = {"mtp.fc.weight": torch.randn(40, 80), "mtp.norm.weight": torch.randn(40)}
    mtp["mtp.layers.0.mlp.experts.down_proj"] = torch.randn(4, 40, 24)
    for tensor in tensors.values():
        tensor += drift * tensor.std() * torch.randn_like(tensor)
    random_models.save_checkpoint(folder, model, made)
    stored = models.stored_form(name, tensors) | mtp
    if "text" in name and "moe" in name:  # as when it is saved from the vision-language model
        stored = {key.replace("model.", "model.language_model."): tensor for key, tensor in stored.items()}
    models.write_tensors(folder, {key: x if key.endswith(IN_FLOAT32) else x.to(dtype) for key, x in stored.items()})
    return folder
