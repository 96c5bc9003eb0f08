"""The verify command: compare stored tensors, and our model's log-probs with those of transformers' model.

Both models score one fixed sample in float32, holding about one layer in memory at a time.
"""

import dataclasses
import inspect
import io
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from megatron_mpo.checkpoint.identity import Fingerprint
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.checkpoint.weight_mapping import Shard
from megatron_mpo.compat import CPU, prepare_megatron
from megatron_mpo.compat.huggingface import auto_class, read_config
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batching.packing import collate
from megatron_mpo.data.batching.prefix_tree import items_of
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.formats.turns import turn
from megatron_mpo.data.media.processor import MediaProcessor
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.convert import open_checkpoint
from megatron_mpo.models.families import read_model
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.weights import WeightTable
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import EncodedSample, Media, MediaShare, PackedBatch, Sample
from megatron_mpo.rollout.hf_model import open_huggingface

TOLERANCE = 1e-3  # nats per token; float32 rounding stays well below it, and a misplaced tensor far above
_QUESTION = "Describe what you have been given, in two sentences."
_RESPONSE = " It is a small field of coloured noise, wider than it is tall. Nothing in it looks like an object."
_MAX_PIXELS = 2**20  # limits a tiled model to a few tiles
_RESIDENT_BYTES = 10**9  # transformers reads the rest of its weights from disk as it needs them


def verify_model(name: str, path: Path | None, hf_model: str | None = None) -> str:
    """Compare the Hugging Face model `name` with the checkpoint at `path`, or with itself. Returns the report.

    A native checkpoint has the config of `hf_model`, by default that of `name`.
    """
    weights = open_huggingface(name)
    read_model(weights.store.model_files).arch.refuse_if_reward_model(name)
    ours = theirs = weights.store
    report = ""
    with join_world(CPU) as world:
        if path:
            ours = open_checkpoint(path, world, hf_model or str(theirs.path))
            if differing := _differing_tensors(
                ours, theirs, unused=theirs.tensors.keys() - weights.table.tensors.keys()
            ):
                raise UserError(
                    f"They are not the same model: {len(differing)} tensors differ, such as {differing[0]}."
                )
            report = " ".join([*ours.remarks, f"All {len(ours.tensors)} tensors are equal. "])
        preprocessor = read_model(ours.model_files).preprocessor(DatasetConfig(max_pixels=_MAX_PIXELS))
        sample, media = _fixed_sample(preprocessor), preprocessor.media
        micro_batch = collate(items_of([(sample,)], media, completions=1), media, completions=1)
        actual = our_logprobs(ours, _with_pixels(micro_batch, sample, media))
        expected = their_logprobs(theirs.path, micro_batch, media.model_inputs(sample.media, sample.grids))
    gap = float((actual - expected).abs().max())
    report += f"Over {len(micro_batch.labels)} tokens, log-probs differ from those of transformers by at most {gap:.1e}"
    if not gap <= TOLERANCE:
        raise UserError(f"{report}, which is above {TOLERANCE:.0e}.")
    if Fingerprint.of("", ours.model_files).difference(Fingerprint.of("", theirs.model_files)):
        raise UserError(f"They are not the same model: {ours.model_files} has another config or tokenizer. {report}.")
    return f"{report}."


def _differing_tensors(one: WeightStore, other: WeightStore, *, unused: set[str]) -> list[str]:
    """`unused` are no part of the model, so `one` may lack them, as a native checkpoint does."""

    def is_same(name: str) -> bool:
        return name in one.tensors and name in other.tensors and torch.equal(one.read(name), other.read(name))

    return [name for name in sorted(one.tensors.keys() | (other.tensors.keys() - unused)) if not is_same(name)]


def _fixed_sample(preprocessor: Preprocessor) -> EncodedSample:
    """A question and its response, with an image if the model takes images."""
    if not preprocessor.media.feature_ids:
        return preprocessor(Sample(_QUESTION, (_RESPONSE,), (), {}, supervise_history=False))
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 160, 3), np.uint8)).save(file, "PNG")
    prompt, image = turn("user", _QUESTION), Media("image", (file.getvalue(),))
    prompt["content"].insert(0, {"type": "image"})
    return preprocessor(Sample((prompt,), ((turn("assistant", _RESPONSE),),), (image,), {}, supervise_history=False))


def _with_pixels(micro_batch: PackedBatch, sample: EncodedSample, media: MediaProcessor) -> PackedBatch:
    if not sample.media:
        return micro_batch
    pixels, tokens = tuple(map(media.pixels, sample.media, sample.grids)), len(micro_batch.image_indices)
    return dataclasses.replace(micro_batch, media=MediaShare(sample.grids, pixels, tokens, torch.arange(tokens)))


@torch.no_grad()
def our_logprobs(store: WeightStore, micro_batch: PackedBatch) -> Tensor:
    prepare_megatron(CPU)
    from megatron_mpo.models.head import LMHead
    from megatron_mpo.models.model import Model
    from megatron_mpo.parallel.groups import model_parallel

    spec = ModelSpec.on_one_rank(read_model(store.model_files).arch, CPU, "fp32")
    with model_parallel(spec.layout, seed=0, timeout=timedelta(minutes=30)):
        model = Model(spec, WeightTable.of(spec.arch, store), trains=lambda _: False)  # its memory is untouched so far
        (stage,) = model.stages
        shards = {shard.parameter: shard for shard in model.shards.values()}
        for module in stage.modules():
            own = [shards[parameter] for parameter in module.parameters(recurse=False)]
            # The output layer's weight is used after its forward returns, and it is the last module anyway.
            _load_while_running(module, own, store, release=not isinstance(module, LMHead))
        return stage.eval()(micro_batch).scores().logprobs.flatten()


def _load_while_running(module: nn.Module, shards: list[Shard], store: WeightStore, *, release: bool) -> None:
    def load(*_: object) -> None:
        for shard in shards:
            shard.parameter.data = torch.empty(shard.parameter.shape)
            store.fill(shard.chunks())

    def unload(*_: object) -> None:
        for shard in shards:
            if shard.parameter.ndim > 1:  # Megatron adds a bias after its module has returned
                shard.parameter.data = torch.zeros(()).expand(shard.parameter.shape)

    module.register_forward_pre_hook(load)
    if release:
        module.register_forward_hook(unload)


@torch.no_grad()
def their_logprobs(folder: Path, micro_batch: PackedBatch, media: dict[str, Tensor]) -> Tensor:
    """The labels' log-probs under transformers' model. It gets the tokens and pixels, and computes the positions."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        placement = {"device_map": "auto", "max_memory": {"cpu": _RESIDENT_BYTES}, "offload_folder": scratch}
        model = auto_class(read_config(folder)).from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=False, **placement
        )
        inputs = {"input_ids": micro_batch.tokens[None], **media}
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            is_image = torch.zeros_like(micro_batch.tokens).index_fill(0, micro_batch.image_indices, 1)
            inputs["mm_token_type_ids"] = is_image[None]
        logits = model(**inputs, use_cache=False).logits[0, micro_batch.label_indices]
    return logits.log_softmax(1).gather(1, micro_batch.labels[:, None])[:, 0]
