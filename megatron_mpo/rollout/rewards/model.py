"""The model reward: a scalar reward model scores each response, in this process or on a vLLM server."""

import collections
import dataclasses
import functools
from typing import Annotated, Any

import torch
import transformers
from pydantic import Field

from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.compat import Platform
from megatron_mpo.compat.huggingface import classifier_class
from megatron_mpo.config import Config
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.config.section import is_url
from megatron_mpo.data.chat.spans import joined, text_span
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import read_model
from megatron_mpo.records import Sample
from megatron_mpo.rollout.client import Client, Reply, Server
from megatron_mpo.rollout.hf_model import model_inputs, open_huggingface
from megatron_mpo.rollout.rewards.inputs import Response
from megatron_mpo.rollout.server import as_messages, image_url

KEY_VARIABLE = "MEGATRON_MPO_REWARD_API_KEY"


def reward_model_of(cfg: Config, timeout: float) -> "LocalRewardModel | ServedRewardModel":
    return ServedRewardModel(cfg, timeout) if is_url(cfg.generation.reward_model) else LocalRewardModel(cfg)


class LocalRewardModel:
    """It reads a response through its own chat template and processor. Its weights are loaded by `load`."""

    is_concurrent = False

    def __init__(self, cfg: Config) -> None:
        self._name, self._cfg = str(cfg.generation.reward_model), cfg
        self._files = read_model(model_files(self._name))
        if not self._files.arch.is_reward_model:
            raise UserError(f"--reward-model {self._name} is a language model. Train one with --recipe reward_model.")
        self._preprocessor = self._files.preprocessor(DatasetConfig())
        self._model: Any = None
        self._latest = collections.deque[tuple[Sample, float]](maxlen=cfg.generation.num_generations)

    @functools.cached_property
    def identity(self) -> str:
        store = open_huggingface(self._name).store
        store.cache = self._cfg.dataset.data_cache_path
        return store.fingerprint

    def load(self) -> None:
        if self._model is not None:
            return
        platform, config = Platform.detect(), self._files.config
        dtype = torch.float32 if (self._cfg.model.precision or platform.default_precision) == "fp32" else torch.bfloat16
        transformers.logging.disable_progress_bar()
        folder, options = open_huggingface(self._name).store.path, {"dtype": dtype, "device_map": platform.device}
        model, report = classifier_class(config).from_pretrained(folder, output_loading_info=True, **options)
        if missing := report["missing_keys"]:  # transformers would only warn, and score with random weights
            raise UserError(f"transformers finds no {min(missing)} among the weights of {folder}.")
        self._model = model.eval()

    def __call__(self, response: Response) -> float:
        """A group's responses come one after another, and those that are equal are scored once."""
        sample = response.whole()
        score = next((score for other, score in self._latest if other == sample), None)
        if score is None:
            self._latest.append((sample, score := self._score(sample)))
        return score

    @torch.no_grad()
    def _score(self, sample: Sample) -> float:
        """Of an episode whose history the template rewrites, the last sequence is the one with all its turns."""
        encoded = self._preprocessor.encode(sample)[-1].sample
        whole = joined(dataclasses.replace(encoded, responses=()), text_span(encoded.responses[-1]))
        inputs = {name: each.to(self._model.device) for name, each in model_inputs(whole, self._preprocessor).items()}
        hidden = self._model.model(**inputs, use_cache=False).last_hidden_state[0, -1]
        return float(hidden.float() @ self._model.score.weight[0].float())

    def close(self) -> None:
        self._model = None


class _Classified(Reply):
    probs: Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(min_length=1, max_length=1)]


class _Scores(Reply):
    data: Annotated[list[_Classified], Field(min_length=1, max_length=1)]


class ServedRewardModel:
    is_concurrent = True

    def __init__(self, cfg: Config, timeout: float) -> None:
        options, self._timeout = cfg.generation, timeout
        url = str(options.reward_model)
        self._client = Client(Server.of_other_model(url, options, option="--reward-model", key_variable=KEY_VARIABLE))
        self._image_url = functools.lru_cache(2 * options.concurrency)(image_url)

    @property
    def identity(self) -> str:
        return self._client.sole_model.origin

    def load(self) -> None:
        _ = self._client.sole_model

    def __call__(self, response: Response) -> float:
        sample = response.whole()
        body = {"model": self._client.sole_model.id, "use_activation": False} | self._input(sample)
        retries = self._client.server.retries
        return (
            self._client.call("/classify", body, read=_Scores.read, retries=retries, within=self._timeout)
            .data[0]
            .probs[0]
        )

    def _input(self, sample: Sample) -> dict[str, Any]:
        (answer,) = sample.responses
        if isinstance(sample.prompt, str) or isinstance(answer, str):
            raise UserError("a served reward model takes chats, and the prompt is plain. Give --reward-model a folder")
        if any(each.kind != "image" for each in sample.media):
            raise UserError("a server would sample other video frames than training did. Give --reward-model a folder")
        images = ({"type": "image_url", "image_url": {"url": self._image_url(each.files[0])}} for each in sample.media)
        options = {"chat_template_kwargs": sample.template_options} if sample.template_options else {}
        return {"messages": as_messages((*sample.prompt, *answer), images), "add_generation_prompt": False, **options}

    def close(self) -> None:
        self._client.close()
