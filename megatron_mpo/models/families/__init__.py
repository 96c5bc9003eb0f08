"""The model families, one in each module, and the reader of a model's folder."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from megatron_mpo.checkpoint.distributed import MANIFEST, MODEL_FILES, DistributedStore
from megatron_mpo.checkpoint.huggingface import INDEX, HuggingFaceStore, has_weights
from megatron_mpo.checkpoint.model_files import ADAPTER_CONFIG, read_json, read_valid_config
from megatron_mpo.compat.huggingface import MLA_SUFFIX, has_generative_class
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.media.generic import OwnProcessor
from megatron_mpo.data.media.processor import MediaProcessor, TextOnly
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import Architecture
from megatron_mpo.models.families.family import Family, converted
from megatron_mpo.models.generic import describe
from megatron_mpo.models.weights import HEAD


@functools.cache
def families() -> dict[str, Family]:
    """All supported families, by `model_type`."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    found = [module.FAMILY for module in modules if hasattr(module, "FAMILY")]
    found += [converted(family) for family in found if family.converts_to_mla]
    return {model_type: family for family in found for model_type in family.model_types}


@dataclass(frozen=True)
class ModelFiles:
    """A model as its config, tokenizer and processor files describe it. Its weights are not read."""

    folder: Path
    family: Family
    config: Any  # transformers' config
    arch: Architecture
    language_model: Architecture | None = None  # what the files describe, if the job makes a reward model of it

    def as_reward_model(self) -> "ModelFiles":
        if self.arch.is_reward_model:
            return self
        self.arch.refuse_if_generic("A reward model")
        if self.config.model_type.endswith(MLA_SUFFIX):
            raise UserError(f"{self.folder} was converted to MLA. Train the reward model from its source.")
        return dataclasses.replace(self, arch=_scoring(self.arch), language_model=self.arch)

    @property
    def engine(self) -> str:
        return "transformers" if self.arch.generic else "megatron"

    @property
    def has_tokenizer(self) -> bool:
        """False for a bare config, which is enough to plan a run."""
        return any(self.folder.glob("tokenizer*")) or (self.folder / "vocab.json").is_file()

    def media_processor(self, options: DatasetConfig) -> MediaProcessor:
        return self.family.media_processor(self.folder, self.config, options)

    def preprocessor(self, options: DatasetConfig) -> Preprocessor:
        return Preprocessor(self.media_processor(options))


def read_model(folder: Path, engine: str = "auto") -> ModelFiles:
    """Read config.json, as transformers 4.57 or 5 writes it, and refuse a model that `engine` cannot train."""
    path = folder / "config.json"
    if (folder / ADAPTER_CONFIG).is_file() and not path.exists():
        raise UserError(
            f"{folder} holds an adapter. Give it as --lora-adapter, and its base as --pretrained-checkpoint."
        )
    raw = read_json(path)
    if (model_type := raw.get("model_type")) not in list(families()):
        for family in families().values():
            if advice := family.other_forms.get(str(model_type)):
                raise UserError(f"{path}: {advice(raw)}")
        ours = f"{path}: the architecture {model_type} is not supported on Megatron, which has {', '.join(families())}"
        if not has_generative_class(model_type):
            raise UserError(f"{ours}. transformers {transformers.__version__} has no language model for it either.")
        if engine == "megatron":
            raise UserError(f"{ours}. Remove --engine.")
    if "block_size" in raw and "markov_rank" in raw:
        raise UserError(f"{path} describes a draft model. Give its target model instead.")
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "?") if isinstance(quantization, dict) else quantization
        raise UserError(
            f"{path}: weights quantized to {method} cannot be trained. Start from a bf16 copy of the model."
        )
    config = read_valid_config(folder)
    generic = Family((), describe, OwnProcessor if hasattr(config, "vision_config") else TextOnly)
    family = generic if engine == "transformers" else families().get(str(model_type), generic)
    try:
        arch = family.describe(config)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if any(str(each).endswith("ForSequenceClassification") for each in raw.get("architectures") or ()):
        arch.refuse_if_generic("A reward model")
        if config.num_labels != 1:
            raise UserError(f"{path} describes a classifier of {config.num_labels} labels. A reward model has one.")
        arch = _scoring(arch)
    if arch.tied and family.ties_unless_stored:
        stored = arch.stored_names(_tensor_names(folder))
        arch = dataclasses.replace(arch, tied=bool(stored) and HEAD not in stored)
    return ModelFiles(folder, family, config, arch)


def _scoring(arch: Architecture) -> Architecture:
    return dataclasses.replace(arch, tied=False, is_reward_model=True)


def _tensor_names(folder: Path) -> Collection[str]:
    """The names of the tensors that go with a config. A bare config has none."""
    if folder.name == MODEL_FILES and (folder.parent / MANIFEST).is_file():
        return DistributedStore(folder.parent).tensors
    if (folder / INDEX).is_file() and not (folder / "model.safetensors").is_file():  # it comes before the weights do
        return read_json(folder / INDEX).get("weight_map") or ()
    return HuggingFaceStore(folder).tensors if has_weights(folder) else ()
