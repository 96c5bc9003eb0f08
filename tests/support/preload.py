"""Imported once by the process that every rank is forked from, because imports take far longer than a test."""

import torch.distributed.checkpoint
import torch.utils.tensorboard  # noqa: F401
from transformers import AutoImageProcessor, AutoTokenizer, Qwen2Tokenizer, Qwen2VLImageProcessor  # noqa: F401

from megatron_mpo.compat import prepare_megatron

prepare_megatron()

import megatron_mpo.training.run  # noqa: E402, F401
