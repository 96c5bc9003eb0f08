"""The state of a run once its ranks have joined and its data is checked, before any model is built."""

import contextlib
import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from megatron_mpo.checkpoint import huggingface, locate
from megatron_mpo.checkpoint.export import is_export
from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.checks import check_config, check_evaluation, check_warmup
from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.console import Console
from megatron_mpo.data.batch_source import FileBatchSource
from megatron_mpo.data.cache.traits import ExampleFlags
from megatron_mpo.data.dataset import Selection
from megatron_mpo.data.mock import with_mock_examples
from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.data.selecting import Sources, select_examples
from megatron_mpo.errors import UserError
from megatron_mpo.models.lora.adapter import check_base
from megatron_mpo.parallel.layout import world_size
from megatron_mpo.parallel.world import World, join_world
from megatron_mpo.resolve.resolved import ResolvedConfig, kind_in_files, reserved_tokens, resolve
from megatron_mpo.resolve.sources import MODELS, config_source
from megatron_mpo.resolve.teacher import check_reference, check_teacher
from megatron_mpo.training import preflight, resume, run_folder
from megatron_mpo.training.best import has_stopped_early
from megatron_mpo.training.logging.summary import run_summary
from megatron_mpo.training.run_weights import RunWeights, open_run_weights
from megatron_mpo.training.selection import DataSnapshot, selection_of_run
from megatron_mpo.training.serving import chat_files


@dataclass(frozen=True)
class TrainContext:
    config: ResolvedConfig
    weights: RunWeights
    world: World
    console: Console
    preprocessor: Preprocessor
    data: Selection  # the training and the held-out examples, and those that were left out
    start: DataSnapshot  # the examples that the run began with, for its checkpoints
    batch_source: FileBatchSource  # of each step's examples, or of the prompts of an online run
    steps: int  # in the whole run; 0 for `eval`
    user_code: dict[str, str]  # the checksum of each reward and loss of the user's, as the run began
    is_save_temporary: bool  # the user gave only exports, so the run's folder goes once they are whole

    @property
    def timeout(self) -> timedelta:
        return _timeout(self.config.cfg)


@contextlib.contextmanager
def open_context(cfg: Config, platform: Platform, *, is_training: bool = True) -> Iterator[TrainContext]:
    """Resolve `cfg`, join the ranks and check the data. The quick checks come first, and no output is written."""
    (check_config if is_training else check_evaluation)(cfg)
    _agree_on_commits(cfg, platform)
    sources = Sources.find(cfg.editable_copy().dataset)
    resolved = functools.partial(resolve, cfg, platform, world_size=world_size(), is_training=is_training)
    config = resolved()
    if is_training:
        preflight.check_can_finish(run_folder.with_run_folder(config).cfg)
    else:
        preflight.check_has_reference(config)
    _check_models(config)
    if config.model.family.ties_unless_stored:  # its tensors decide, and they may only just have been downloaded
        config = resolved()
    as_given, config = config, run_folder.with_run_folder(config)
    cfg, is_save_temporary = config.cfg, config is not as_given
    preprocessor = config.model.preprocessor(cfg.dataset)

    with join_world(platform, _timeout(cfg)) as world, _holding_outputs(cfg.checkpoint, world):
        console = Console(shown=world.is_main)
        with world.sync_errors("Opening the weights"):
            weights = open_run_weights(config)
            user_code = resume.user_code_of(cfg)
        _check_weights(weights, cfg, world, console, user_code)
        data, start = _check_data(config, weights, sources, preprocessor, world, console)
        if data.train.count(ExampleFlags.CHAT) and not config.draft:
            store = weights.pretrained.store
            store.edited_files = {**store.edited_files, **chat_files(preprocessor)}
        seed = cfg.train.seed if cfg.dataset.shuffle else None
        batch_source = FileBatchSource(
            data.train, batch_size=cfg.train.global_batch_size, seed=seed, pairs_per_prompt=cfg.dataset.pairs_per_prompt
        )
        if weights.resume_from and not data.change_note:
            resume.check_same_data(weights.resume_from, batch_source, cfg)
        steps = run_length(cfg, batch_source) if is_training else 0
        if is_training:
            check_warmup(cfg, steps)
            with world.sync_errors("Reading the exports"):
                is_over = has_stopped_early(cfg, step=weights.steps_done)
                preflight.check_existing_exports(
                    cfg.checkpoint, steps_left=0 if is_over else steps - weights.steps_done
                )
            console.facts(run_summary(as_given, weights, preprocessor, data, steps))
        if is_save_temporary:
            console.say(f"The run keeps its checkpoints in {cfg.checkpoint.save} until the export is whole.")
        world.watchdog.note("the loading of the weights")
        for store in filter(None, (*weights.read_only.values(), weights.resume_from)):
            store.verify(world)
        yield TrainContext(
            config,
            weights,
            world,
            console,
            preprocessor,
            data,
            start,
            batch_source,
            steps,
            user_code,
            is_save_temporary,
        )


@contextlib.contextmanager
def _holding_outputs(options: CheckpointConfig, world: World) -> Iterator[None]:
    """Lock the run's folder, and the exports from the start, so that a second job is refused before it trains."""
    with contextlib.ExitStack() as locks:
        if options.save:
            locks.enter_context(world.locking(options.save))
            preflight.check_shared(Path(options.save), world)
            world.watchdog.folder = Path(options.save)
        for export in filter(None, (getattr(options, name) for name in preflight.EXPORTS)):
            locks.enter_context(world.locking(None if is_export(Path(export)) else export, in_place=False))
        yield


def run_length(cfg: Config, source: FileBatchSource) -> int:
    steps_per_epoch = source.steps_per_epoch * cfg.online.num_iterations
    return cfg.train.train_iters or max(1, math.ceil(round((cfg.train.epochs or 0) * steps_per_epoch, 9)))


def _timeout(cfg: Config) -> timedelta:
    return timedelta(minutes=cfg.train.distributed_timeout_minutes)


def _agree_on_commits(cfg: Config, platform: Platform) -> None:
    """The Hub limits requests, so only the first rank asks it for each model's commit. A cached commit needs none."""
    names = [name for option in (*MODELS, "hf_model") if (name := getattr(cfg.checkpoint, option))]
    if world_size() == 1 or all(Path(name).is_absolute() for name in names):
        return
    with join_world(platform, _timeout(cfg)) as world:
        with world.sync_errors("Asking the Hub"):
            for name in names:
                if world.is_main and not Path(name).exists():
                    locate.model_files(name)
        huggingface.COMMITS.update(world.broadcast(huggingface.COMMITS))


def _check_models(config: ResolvedConfig) -> None:
    options = config.cfg.checkpoint
    if teacher := options.teacher_checkpoint:
        check_teacher(teacher, student=config.model, source=config_source(options, "teacher_checkpoint"))
    if reference := options.reference_checkpoint:
        check_reference(reference, policy=config.model, source=config_source(options, "reference_checkpoint"))
    for name in (getattr(options, option) for option in MODELS):
        if name and not locate.native_checkpoint(name):
            locate.open_weights(name)  # so that no rank waits for another's download


def _check_weights(weights: RunWeights, cfg: Config, world: World, console: Console, user_code: dict[str, str]) -> None:
    for store in weights.read_only.values():
        store.share_fingerprint(world)
        for remark in store.remarks:
            console.say(remark)
    if weights.resume_from:
        with world.sync_errors("Reading the checkpoint"):
            resume.check_same_run(weights.resume_from, cfg, frozen=weights.read_only, start=weights.initial.table)
            resume.check_same_code(weights.resume_from, user_code, accepted=cfg.checkpoint.accept_code)
    elif adapter := weights.read_only.get("lora_adapter"):
        check_base(adapter, weights.pretrained.store, world)


def _check_data(
    config: ResolvedConfig,
    weights: RunWeights,
    sources: Sources,
    preprocessor: Preprocessor,
    world: World,
    console: Console,
) -> tuple[Selection, DataSnapshot]:
    options, example_kind, seed = config.cfg.dataset, kind_in_files(config.cfg), config.cfg.train.seed
    whole_groups = resume.keeps_groups_whole(weights.resume_from)
    world.watchdog.note("the check of the data")
    if options.mock_data:
        batch = config.cfg.train.global_batch_size
        sources = with_mock_examples(sources, preprocessor, options, world, example_kind=example_kind, batch=batch)
    with console.counting("Checking the data") as advance:
        data = select_examples(
            sources,
            preprocessor,
            options,
            world,
            example_kind=example_kind,
            seed=seed,
            keep_originals=config.generates,
            whole_groups=whole_groups,
            reserved=reserved_tokens(config.cfg),
            advance=advance,
        )
    with world.sync_errors("Reading the checkpoint"):
        data, start = selection_of_run(data, config.cfg, weights.resume_from, has_date=preprocessor.chat.writes_date)
    if len(set(world.all_gather((data.train.fingerprint, data.valid.fingerprint, zlib.crc32(data.bad.tobytes()))))) > 1:
        raise UserError(
            "The ranks do not all see the same examples. Check that every node has the same data and media."
        )
    return data, start
