"""Read the user's examples or prompts for a command that does not train, just as a run would."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.compat import CPU, Platform
from megatron_mpo.config import Config
from megatron_mpo.console import Console
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.dataset import Dataset, Selection, skips_too_many
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.selecting import Sources
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.opening import select_data, select_for_loss
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.weights import Weights
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import EncodedExample, ExampleKind
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge
from megatron_mpo.resolve.sources import config_source, has_native_checkpoint
from megatron_mpo.rollout.hf_model import load_model, open_huggingface
from megatron_mpo.rollout.prompts import RolloutPrompt, read_prompt


@dataclass(frozen=True)
class JobData:
    """The checked examples of a command, with the model that they were tokenized for."""

    cfg: Config  # frozen
    platform: Platform
    model: ModelFiles
    preprocessor: Preprocessor
    selection: Selection
    console: Console

    def examples(self, dataset: Dataset, most: int | None = None) -> Iterator[EncodedExample]:
        """Up to `most` examples of `dataset`, in the order of a run's first epoch."""
        order = dataset.epoch_order(0, seed=self.cfg.train.seed if self.cfg.dataset.shuffle else None)
        return map(dataset.load, itertools.islice(order.tolist(), most))

    def open_weights(self, name: str | None = None) -> Weights:
        """The weights of a Hugging Face folder, by default --pretrained-checkpoint."""
        self.model.arch.refuse_if_reward_model(self.cfg.checkpoint.pretrained_checkpoint)
        weights = open_huggingface(name or str(self.cfg.checkpoint.pretrained_checkpoint))
        weights.store.cache = self.cfg.dataset.data_cache_path
        return weights

    def load_model(self, store: WeightStore, *, on_all_gpus: bool = True) -> Any:
        """Load `store` as a transformers model."""
        return load_model(store.path, self.platform, self.cfg.model.precision, on_all_gpus=on_all_gpus)


def read_data(
    command: str, cfg: Config, example_kind: ExampleKind | None = None, *, keep_originals: bool = False
) -> JobData:
    """Check and tokenize the examples, by default for the loss. The caller reports or refuses the bad ones."""
    cfg = cfg.editable_copy()
    judge(OptionContext("train at once", cfg))
    sources = Sources.find(cfg.dataset)
    model = read_model(model_files(config_source(cfg.checkpoint, "pretrained_checkpoint")), cfg.model.engine)
    judge(OptionContext(command, cfg, {"has_native_checkpoint": has_native_checkpoint(cfg.checkpoint)}, model=model))
    preprocessor = model.preprocessor(cfg.freeze().dataset)
    with join_world(CPU) as world:
        if example_kind:
            selection = select_data(cfg, sources, preprocessor, world, example_kind, keep_originals=keep_originals)
        else:
            selection = select_for_loss(cfg, sources, preprocessor, world)
        return JobData(cfg, Platform.detect(), model, preprocessor, selection, world.console)


def usable_data(command: str, cfg: Config, example_kind: ExampleKind, *, keep_originals: bool = False) -> JobData:
    """Like `read_data`, but apply --on-bad-row and print how many examples are left out."""
    data = read_data(command, cfg, example_kind, keep_originals=keep_originals)
    data.selection.check_usable(data.cfg.dataset)
    if left_out := len(data.selection.bad) + len(data.selection.too_long):
        first = next(data.selection.left_out(cfg.dataset))
        data.console.say(f"Left out {left_out:,} examples that are bad or too long, such as {first}.")
    return data


def prompt_data(command: str, cfg: Config, output: Path) -> JobData:
    """Check the examples, and cache them in the form that `read_prompts` needs."""
    if any(Path(path).resolve() == output.resolve() for path in cfg.dataset.data_path):
        raise UserError("--output must not be one of --data-path.")
    return usable_data(command, cfg, ExampleKind.PROMPTS, keep_originals=True)


def read_prompts(data: JobData) -> Iterator[RolloutPrompt]:
    """Each usable example once, in file order."""
    repeats = collections.Counter[str]()
    for index in np.unique(data.selection.train.indices).tolist():
        prompt = read_prompt(data.selection.catalog, index, data.cfg.dataset, data.preprocessor)
        repeats[prompt.digest] += 1
        yield dataclasses.replace(prompt, repeat=repeats[prompt.digest])


def with_bad_example_policy(
    data: JobData, work: Callable[[RolloutPrompt], list[Any]]
) -> Callable[[RolloutPrompt], list[Any]]:
    """Wrap `work`, so that --on-bad-row also applies to bad examples that are only found while it runs."""
    skipped, total = itertools.count(1), len(np.unique(data.selection.train.indices))

    def guarded(prompt: RolloutPrompt) -> list[Any]:
        try:
            return work(prompt)
        except BadExample as fault:
            if data.cfg.dataset.on_bad_row == "error":
                advice = "Fix the example, or pass --on-bad-row skip."
                raise UserError(f"{prompt.origin}: {fault.detail}. {advice}") from None
            if skips_too_many(count := next(skipped), count / total, data.cfg.dataset):
                raise UserError(
                    f"{prompt.origin}: {fault.detail}. That makes {count:,} of {total:,} examples skipped. Fix the "
                    "cause, or raise --max-skipped-fraction, and run the same command again."
                ) from None
            data.console.say(f"Skipped {prompt.origin}: {fault.detail}.")
            return []

    return guarded
