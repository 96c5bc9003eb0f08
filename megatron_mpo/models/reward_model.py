"""A language model's stored weights as those of a new reward model, in the form that transformers and vLLM load."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from megatron_mpo.checkpoint.model_files import TOKENIZER_SETTINGS, read_json, write_json
from megatron_mpo.checkpoint.store import CopyFrom, FreshStore, RandomInit, WeightStore
from megatron_mpo.checkpoint.weight_mapping import Chunk, TensorInfo
from megatron_mpo.compat import modeling_reward
from megatron_mpo.compat.huggingface import classifier_class
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import ModelFiles
from megatron_mpo.models.weights import HEAD, SCORE, Weights
from megatron_mpo.parallel.world import World

CODE = "modeling_reward"


def with_score_head(model: ModelFiles, source: Weights, *, seed: int) -> Weights:
    """`model` is what `as_reward_model` has made of the language model whose weights are `source`."""
    return Weights.of(model.arch, _WithScoreHead(model, source, seed))


class _WithScoreHead(WeightStore):
    """It has its source's identity, so an adapter that is trained on it names the language model as its base."""

    def __init__(self, model: ModelFiles, source: Weights, seed: int) -> None:
        assert model.language_model
        self._model, self._source = model, (store := source.store)
        self.path, self.model_files, self.remarks, self.cache = (
            store.path,
            store.model_files,
            store.remarks,
            store.cache,
        )
        # transformers converts a family's older names only for its own classes, so the tensors get today's.
        stored = model.arch.stored_names(store.tensors)
        head = stored.pop(HEAD, None)
        if (
            head and head == source.table.rules["embedding.weight"].sources[0].name
        ):  # a tied pair, stored under that name
            stored[f"{model.arch.prefix}.embed_tokens.weight"] = head
        self.tensors = {name: store.tensors[own] for name, own in stored.items()}
        norm = store.tensors[source.table.rules["final_layernorm.weight"].sources[0].name]
        self.tensors[SCORE] = TensorInfo((1, model.arch.hidden), norm.dtype)
        spread = getattr(model.config.get_text_config(), "initializer_range", 0.02)  # as transformers draws it
        origins: dict[str, CopyFrom | RandomInit] = {SCORE: RandomInit(spread=spread)}
        self._head, self._stored = FreshStore({SCORE: self.tensors[SCORE]}, origins, {}, seed=seed), stored
        self._pad_token = _pad_token(model)

    def fill(self, chunks: Iterable[Chunk]) -> None:
        def of_source() -> Iterable[Chunk]:
            for chunk in chunks:
                if chunk.name == SCORE:
                    self._head.fill([chunk])
                else:
                    yield chunk.renamed(self._stored[chunk.name])

        self._source.fill(of_source())

    def verify(self, world: World) -> None:
        self._source.verify(world)

    @property
    def fingerprint(self) -> str:
        return self._source.fingerprint

    def difference_from(self, recorded: str) -> str | None:
        return self._source.difference_from(recorded)

    def share_fingerprint(self, world: World) -> None:
        self._source.share_fingerprint(world)
        with world.sync_errors(f"Reading {self.model_files}"):
            _ = self._model_file_contents  # the folder may be gone by the time that the run saves

    def copy_model_files(self, target: Path, *, dtype: torch.dtype | None = None) -> None:
        super().copy_model_files(target, dtype=dtype)
        (token, number), kind = self._pad_token, classifier_class(self._model.config)
        config = read_json(target / "config.json")
        config.get("text_config", config).update(pad_token_id=number, tie_word_embeddings=False)
        config |= {"architectures": [kind.__name__], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        # Without the problem type, vLLM would give the sigmoid of the score.
        config |= {"problem_type": "regression", "tie_word_embeddings": False}
        if kind.__module__ == modeling_reward.__name__:
            (target / f"{CODE}.py").write_text(inspect.getsource(modeling_reward), encoding="utf-8")
            config["auto_map"] = {"AutoModelForSequenceClassification": f"{CODE}.{kind.__name__}"}
        write_json(target / "config.json", config)
        for path in filter(Path.is_file, (target / name for name in TOKENIZER_SETTINGS[:2])):
            write_json(path, read_json(path) | {"pad_token": token})


def _pad_token(model: ModelFiles) -> tuple[str, int]:
    """One that never ends a sequence, since transformers scores the last token that is not padding."""
    chat = model.preprocessor(DatasetConfig()).chat
    tokenizer, ends = chat.tokenizer, {chat.tokenizer.eos_token_id, chat.end_token}
    spare = (
        each for each in tokenizer.get_added_vocab() if re.search(r"reserved|unused|endoftext|^\W*(fim_)?pad\W*$", each)
    )
    for token in filter(None, (tokenizer.pad_token, *sorted(spare), tokenizer.unk_token, tokenizer.bos_token)):
        if (number := tokenizer.convert_tokens_to_ids(token)) not in ends:
            return token, number
    raise UserError(f"A reward model needs a pad token that is not an end token. Set one in {model.folder}.")
