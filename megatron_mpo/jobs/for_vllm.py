"""Copy a model or a draft into the form that vLLM loads. It computes the same."""

from pathlib import Path

import torch
from torch import Tensor

from megatron_mpo.checkpoint import folders
from megatron_mpo.checkpoint.export import is_export, write_note
from megatron_mpo.checkpoint.huggingface import write_safetensors
from megatron_mpo.checkpoint.locate import open_weights
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, left_out, read_json, write_json
from megatron_mpo.checkpoint.weight_mapping import TensorInfo
from megatron_mpo.errors import UserError
from megatron_mpo.generation.hf_model import open_huggingface
from megatron_mpo.models.draft.shape import ARCHITECTURE, MARKOV_MATRICES, DraftShape
from megatron_mpo.models.families import read_model
from megatron_mpo.models.weights import VllmForm

EMPTY_MARKOV_RANK = 8


def copy_for_vllm(name: str, target: Path) -> str:
    """Returns the lines to print."""
    folders.check_vacant(target, "--output")
    store = open_weights(name)
    stored = config = read_json(store.model_files / "config.json")
    form = VllmForm(frozenset(), {})
    added: dict[str, Tensor] = {}
    if stored.get("architectures") == [ARCHITECTURE]:
        shape = DraftShape.read(stored)
        if shape.markov_type not in (None, "vanilla"):
            raise UserError(f"vLLM has no {shape.markov_type} Markov head. Train with --markov-head-type vanilla.")
        if not shape.markov_rank:  # vLLM always builds the head. One of zeros adds nothing to the logits.
            dtype = store.tensors["lm_head.weight"].dtype
            added = {each: torch.zeros(shape.arch.vocab, EMPTY_MARKOV_RANK, dtype=dtype) for each in MARKOV_MATRICES}
            config = stored | {"markov_rank": EMPTY_MARKOV_RANK, "markov_head_type": "vanilla"}
    else:
        form = VllmForm.of(read_model(store.model_files).arch, open_huggingface(name).table)
        config = form.config(stored)
    if config == stored and not form.transposed:
        return f"vLLM needs no other form of {name}, so nothing was written."
    tensors = store.tensors | {key: TensorInfo(tuple(each.shape), each.dtype) for key, each in added.items()}
    with folders.staged(target) as staging:
        store.copy_model_files(staging)
        write_json(staging / "config.json", config)
        write_note(staging, read_json(store.path / EXPORT_NOTE) if is_export(store.path) else None)
        write_safetensors(
            staging, tensors, lambda key: added[key] if key in added else form.tensor(key, store.read(key))
        )
    return "\n".join([*left_out(store.model_files), f"Wrote {len(tensors)} tensors to {target}"])
