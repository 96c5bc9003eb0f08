"""Imported once by the process that every rank is forked from, because imports take far longer than a test."""

import gc
import importlib

import pyarrow
import torch
import transformers
from PIL import Image

from megatron_mpo.compat import CPU, prepare_megatron
from megatron_mpo.compat.huggingface import register_mla
from megatron_mpo.models.families import families

# CUDA does not work in a child of a process that has initialised it, and importing Megatron on a GPU may do that.
if not torch.cuda.is_available():
    prepare_megatron(CPU)
    importlib.import_module("megatron_mpo.engine.megatron")
register_mla()
for module in (
    "megatron_mpo.jobs.train",
    "tests.support.runs",
    "accelerate",
    "pytest",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
):
    importlib.import_module(module)
# These import more as they are first used.
for name in (
    "AutoImageProcessor",
    "AutoTokenizer",
    "Qwen2Tokenizer",
    "Qwen2VLImageProcessor",
    "Qwen3VLConfig",
    "Idefics3VisionTransformer",
    "GotOcr2ImageProcessor",
):
    getattr(transformers, name)
families()
pyarrow.array([0])
Image.init()
gc.freeze()  # a collection in a rank would walk, and so copy, all of this
