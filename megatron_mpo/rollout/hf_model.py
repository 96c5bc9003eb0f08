"""Load and run a transformers model on this package's tokens and pixels."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.locate import open_weights
from megatron_mpo.compat import Platform
from megatron_mpo.compat.huggingface import auto_class, read_config, without_reserving_memory
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.media.processor import expand_prompt
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import read_model
from megatron_mpo.models.weights import Weights
from megatron_mpo.records import EncodedSample


def open_huggingface(name: str) -> Weights:
    """Open a Hugging Face model's weights, and check them against the weight table.

    transformers itself would only warn about a missing or unexpected tensor.
    """
    store = open_weights(name)
    if isinstance(store, DistributedStore):
        raise UserError(
            f"{name} is a Megatron checkpoint. Convert it first, with `megatron-mpo convert-checkpoint export`."
        )
    return Weights.of(read_model(store.model_files).arch, store)


def load_model(folder: Path, platform: Platform, precision: str | None = None, *, on_all_gpus: bool = False) -> Any:
    """Load a transformers model, by default in the platform's precision. `on_all_gpus` shards it over the node."""
    if precision == "fp8":
        raise UserError("--precision fp8 is for training. Choose bf16 or fp32.")
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[precision or platform.default_precision]
    transformers.logging.disable_progress_bar()
    placement = "auto" if on_all_gpus and platform.is_gpu and torch.cuda.device_count() > 1 else platform.device
    return (
        auto_class(read_config(folder))
        .from_pretrained(folder, dtype=dtype, device_map=placement, trust_remote_code=False)
        .eval()
    )


def model_of_tensors(files: Path, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> Any:
    """A transformers model with the configs in the folder `files`, and `tensors` under their checkpoint's names."""
    transformers.logging.disable_progress_bar()
    config = read_config(files)
    kind, options = auto_class(config)._model_mapping[type(config)], {"dtype": dtype, "device_map": device}
    with without_reserving_memory():
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, output_loading_info=True, **options
        )
    if missing := report["missing_keys"]:  # transformers would only warn, and sample with random weights
        raise UserError(f"transformers finds no {min(missing)} among the weights of {files}, so it cannot sample.")
    if (files / transformers.utils.GENERATION_CONFIG_NAME).is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(files)
    if device.type == "cpu" and dtype == torch.float32:
        _store_by_column(model)
    return model.eval()


def _store_by_column(model: torch.nn.Module) -> None:
    """Decoding multiplies a few rows by each weight, which MKL does about twice as fast in this layout."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = module.weight.data.T.contiguous().T


def stop_tokens(model: Any, preprocessor: Preprocessor) -> frozenset[int]:
    listed = np.atleast_1d(model.generation_config.eos_token_id).tolist()
    tokens = (
        *listed,
        preprocessor.chat.tokenizer.eos_token_id,
        preprocessor.chat.end_token,
        *preprocessor.media.stop_ids,
    )
    return frozenset(token for token in tokens if token is not None)


def model_inputs(sample: EncodedSample, preprocessor: Preprocessor, following: Sequence[int] = ()) -> dict[str, Tensor]:
    """The model's inputs for a batch of one: the sample's prompt, then the tokens in `following`."""
    prompt = expand_prompt(sample, preprocessor.media)
    tokens = torch.tensor([[*prompt.tokens.tolist(), *following]])
    if preprocessor.media.takes_whole_images:  # the model finds its own positions
        media = preprocessor.media
        return {"input_ids": tokens, **media.token_inputs(tokens), **media.model_inputs(sample.media, sample.grids)}
    following_positions = prompt.positions[:, -1:] + 1 + np.arange(len(following))
    positions = torch.from_numpy(np.concatenate([prompt.positions, following_positions], axis=1))[:, None]
    inputs = {"input_ids": tokens, "position_ids": positions if preprocessor.media.position_axes > 1 else positions[0]}
    return inputs | preprocessor.media.model_inputs(sample.media, sample.grids)


def response_logits(model: Any, sample: EncodedSample, preprocessor: Preprocessor, response: np.ndarray) -> Tensor:
    """The float32 logits [tokens, vocabulary] that predict each token of a response to the sample's prompt."""
    if sample.media and np.isin(response[:-1], preprocessor.media.feature_ids).any():
        # transformers would look for features to put in the place of a sampled image token, if it saw them together.
        continuation = Continuation(model, model_inputs(sample, preprocessor))
        later, _ = continuation.append(torch.tensor(response[None, :-1]).long())
        return torch.cat([continuation.first_logits[None], later[0]])
    inputs = {
        name: each.to(model.device) for name, each in model_inputs(sample, preprocessor, response[:-1].tolist()).items()
    }
    return model(**inputs, use_cache=False, logits_to_keep=len(response)).logits[0].float()


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """Its name depends on the version of transformers."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


class Continuation:
    """Incremental decoding with a KV cache. The constructor prefills the prompt.

    `aux_layers` are the layers whose outputs to return as auxiliary hidden states.
    """

    def __init__(self, model: Any, inputs: dict[str, Tensor], *, aux_layers: Sequence[int] = ()) -> None:
        self._model, self._aux_layers = model, aux_layers
        self.cache = transformers.DynamicCache(config=model.config)
        self._next_position = inputs["position_ids"][..., -1:].to(model.device) + 1
        self.length = inputs["input_ids"].shape[1]
        logits, self.prompt_aux_states = self._run(inputs, logits_to_keep=1)
        self.first_logits = logits[0, 0]

    def append(self, tokens: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Append [batch, n] tokens to the cache.

        Returns float32 logits [batch, n, vocabulary], and auxiliary hidden states that are each [batch, n, hidden].
        """
        count = tokens.shape[1]
        positions = self._next_position + torch.arange(count, device=self._next_position.device)
        positions = positions.expand(*positions.shape[:-2], len(tokens), count)
        self._next_position, self.length = self._next_position + count, self.length + count
        return self._run({"input_ids": tokens, "position_ids": positions}, logits_to_keep=count)

    def rewind(self, count: int) -> None:
        """Drop the last `count` tokens from the cache."""
        if count:
            self.cache.crop(-count)
            self._next_position, self.length = self._next_position - count, self.length - count

    @torch.no_grad()
    def _run(self, inputs: dict[str, Tensor], *, logits_to_keep: int) -> tuple[Tensor, list[Tensor]]:
        moved = {name: each.to(self._model.device) for name, each in inputs.items()}
        with self._recording_aux_states() as aux_states:
            out = self._model(**moved, **cache_argument(self._model, self.cache), logits_to_keep=logits_to_keep)
        return out.logits.float(), aux_states

    @contextlib.contextmanager
    def _recording_aux_states(self) -> Iterator[list[Tensor]]:
        """Record each auxiliary hidden state as the next layer's input.

        transformers' own `hidden_states` lack the features that DeepStack adds.
        """
        aux_states: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for layer in (self._model.get_decoder().layers[number + 1] for number in self._aux_layers):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: aux_states.append(inputs[0])))
            yield aux_states
