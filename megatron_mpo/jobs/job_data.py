"""Read the user's examples for a command that does not train, just as a run would."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.compat import CPU, Platform
from megatron_mpo.config import Config
from megatron_mpo.config.checks import check_config
from megatron_mpo.config.ignored import OptionContext, reject_or_reset_ignored
from megatron_mpo.console import Console
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.dataset import Dataset, Selection
from megatron_mpo.data.selecting import Sources, select_examples
from megatron_mpo.generation.hf_model import load_model, open_huggingface
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import EncodedExample, ExampleKind
from megatron_mpo.resolve.sources import config_source, has_native_checkpoint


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

    def open_weights(self) -> WeightStore:
        """The tensors of --pretrained-checkpoint, which must be a Hugging Face folder."""
        return open_huggingface(str(self.cfg.checkpoint.pretrained_checkpoint)).store

    def load_model(self, store: WeightStore, *, on_all_gpus: bool = True) -> Any:
        """Load `store` as a transformers model."""
        return load_model(store.path, self.platform, self.cfg.model.precision, on_all_gpus=on_all_gpus)


def read_data(
    command: str, cfg: Config, example_kind: ExampleKind, *, keep_originals: bool = False, reserved: int = 0
) -> JobData:
    """Check and tokenize the examples. Bad ones are left for the caller to report, or to refuse."""
    cfg = cfg.editable_copy()
    check_config(cfg)
    sources = Sources.find(cfg.dataset)
    model = read_model(model_files(config_source(cfg.checkpoint, "pretrained_checkpoint")))
    media_options, is_native = model.family.media_processor.options, has_native_checkpoint(cfg.checkpoint)
    reject_or_reset_ignored(
        OptionContext(command, cfg, model=model.arch.name, media_options=media_options, has_native_checkpoint=is_native)
    )
    preprocessor = model.preprocessor(cfg.freeze().dataset)
    selection, console = check_examples(
        sources, preprocessor, cfg, example_kind, keep_originals=keep_originals, reserved=reserved
    )
    return JobData(cfg, Platform.detect(), model, preprocessor, selection, console)


def check_examples(
    sources: Sources,
    preprocessor: Preprocessor,
    cfg: Config,
    example_kind: ExampleKind,
    *,
    keep_originals: bool = False,
    reserved: int = 0,
) -> tuple[Selection, Console]:
    """Select the examples on the CPU, and return them with the console that showed the progress."""
    with join_world(CPU) as world:
        console = Console(shown=world.is_main)
        with console.counting("Checking the data") as advance:
            selection = select_examples(
                sources,
                preprocessor,
                cfg.dataset,
                world,
                example_kind=example_kind,
                seed=cfg.train.seed,
                keep_originals=keep_originals,
                reserved=reserved,
                advance=advance,
            )
    return selection, console


def usable_data(command: str, cfg: Config, example_kind: ExampleKind, *, keep_originals: bool = False) -> JobData:
    """Like `read_data`, but apply --on-bad-row and print how many examples are left out."""
    data = read_data(command, cfg, example_kind, keep_originals=keep_originals)
    data.selection.check_usable(data.cfg.dataset)
    if left_out := len(data.selection.bad) + len(data.selection.too_long):
        first = next(data.selection.left_out(cfg.dataset))
        data.console.say(f"Left out {left_out:,} examples that are bad or too long, such as {first}.")
    return data
