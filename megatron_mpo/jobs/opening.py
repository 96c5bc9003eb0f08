"""The steps that open a job: resolve its options, open its weights, check its data, and build its engine."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_mpo.checkpoint import fetching, locate
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.config import Config
from megatron_mpo.console import Console
from megatron_mpo.data.batch_source import BatchOrder
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.dataset import Selection
from megatron_mpo.data.mock import with_mock_examples
from megatron_mpo.data.selecting import KnownSplit, Sources, select_examples
from megatron_mpo.engine import Engine, Upcoming
from megatron_mpo.errors import UserError
from megatron_mpo.evaluation import HeldOutSet
from megatron_mpo.models.lora.adapter import check_base
from megatron_mpo.parallel.layout import world_size
from megatron_mpo.parallel.world import World, join_world
from megatron_mpo.records import ExampleKind
from megatron_mpo.resolve.resolved import ResolvedConfig, kind_in_files, make_objective, reserved_tokens, resolve
from megatron_mpo.resolve.sources import check_reference, check_teacher, config_source
from megatron_mpo.resolve.weights import RunWeights, open_run_weights
from megatron_mpo.rollout.local import ModelCopy
from megatron_mpo.rollout.prompts import Prompts
from megatron_mpo.rollout.rewards.weighted import Rewards
from megatron_mpo.rollout.teacher import served_teachers
from megatron_mpo.rollout.tools import Toolbox
from megatron_mpo.versions import check_transformer_engine


@dataclass(frozen=True)
class JobContext:
    """A run or an `eval` once its ranks have joined and its data is checked, before any model is built."""

    config: ResolvedConfig
    weights: RunWeights
    world: World
    preprocessor: Preprocessor
    data: Selection  # the training and the held-out examples, and those that were left out

    @property
    def console(self) -> Console:
        return self.world.console

    @functools.cached_property
    def held_out(self) -> HeldOutSet:
        cfg = self.config.cfg
        return HeldOutSet(self.data.valid, size=cfg.train.global_batch_size, batches=cfg.validation.eval_iters)

    @functools.cached_property
    def prompts(self) -> Prompts:
        return prompts_of(self.config.cfg, self.data, self.preprocessor, self.world)

    @property
    def model_copy(self) -> ModelCopy:
        config, size = self.config, self.config.cfg.generation.concurrency
        return ModelCopy(
            config.model.folder, config.spec.dtype, self.preprocessor, self.world, size, bool(config.spec.arch.generic)
        )

    def verify_weights(self) -> None:
        self.world.watchdog.note("the loading of the weights")
        for store in filter(None, (*self.weights.read_only.values(), self.weights.resume_from)):
            store.verify(self.world)

    @contextlib.contextmanager
    def with_megatron(self) -> Iterator[None]:
        """Import Megatron, which is slow, and set up its process groups and the kernels."""
        config = self.config
        if config.spec.transformer_engine:
            check_transformer_engine()
        prepare_megatron(config.platform)
        from megatron_mpo.engine.self_tests import gpu_kernels
        from megatron_mpo.parallel.groups import model_parallel

        groups = model_parallel(config.spec.layout, seed=config.cfg.train.seed, timeout=self.world.timeout)
        # transformers' model has none of our kernels but the head, and a check of its own for that.
        with groups, contextlib.nullcontext() if config.spec.arch.generic else gpu_kernels(config, self.world):
            yield

    def build_engine(self, order: BatchOrder, steps: range) -> Engine:
        """Build the models, within `with_megatron`. `order` and `steps` are as `Upcoming` has them."""
        from megatron_mpo.engine.batches import RankLoader
        from megatron_mpo.engine.megatron import MegatronEngine

        loader = RankLoader(self.config, self.preprocessor, self.world)
        served = served_teachers(self.config.cfg, self.preprocessor)
        upcoming = Upcoming(self.data, order, steps, self.held_out.batches, served)
        return MegatronEngine(self.config, self.weights, loader, upcoming)


def resolve_job(
    cfg: Config, platform: Platform, *, is_training: bool, check: Callable[[ResolvedConfig], None]
) -> tuple[ResolvedConfig, Sources]:
    """Resolve `cfg` and find its data. The quick checks come first, and `check` before any weights are downloaded."""
    _agree_on_commits(cfg, platform)
    sources = Sources.find(cfg.editable_copy().dataset)
    resolved = functools.partial(resolve, cfg, platform, world_size=world_size(), is_training=is_training)
    check(config := resolved())
    _check_models(config)
    # Its tensors decide, and they may only just have been downloaded.
    return resolved() if config.model.family.ties_unless_stored else config, sources


def open_stored(config: ResolvedConfig, world: World, resume_from: DistributedStore | None = None) -> RunWeights:
    """Open the weights, and give every rank their fingerprints."""
    with world.sync_errors("Opening the weights"):
        weights = open_run_weights(config, resume_from)
    for store in weights.read_only.values():
        store.share_fingerprint(world)
        for remark in store.remarks:
            world.console.say(remark)
    if not resume_from and (adapter := weights.read_only.get("lora_adapter")):
        check_base(adapter, weights.pretrained.store, world)
    return weights


def select_data(
    cfg: Config, sources: Sources, preprocessor: Preprocessor, world: World, example_kind: ExampleKind, **options: Any
) -> Selection:
    """Check and tokenize the examples. `options` are those of `select_examples`."""
    world.watchdog.note("the check of the data")
    with world.console.counting("Checking the data") as advance:
        options |= {"example_kind": example_kind, "seed": cfg.train.seed, "advance": advance}
        return select_examples(sources, preprocessor, cfg.dataset, world, **options)


def select_for_loss(
    cfg: Config, sources: Sources, preprocessor: Preprocessor, world: World, *, whole_groups: bool = False
) -> Selection:
    """The examples as the loss reads them."""
    example_kind, batch = kind_in_files(cfg), cfg.train.global_batch_size
    if cfg.dataset.mock_data:
        sources = with_mock_examples(sources, preprocessor, cfg.dataset, world, example_kind=example_kind, batch=batch)
    samples_from_it = cfg.generates and not cfg.validation.eval_prompts_path
    options = {
        "keep_originals": bool(samples_from_it or make_objective(cfg).columns or cfg.objective.teacher_column),
        "whole_groups": whole_groups,
        "reserved": reserved_tokens(cfg),
    }
    return select_data(cfg, sources, preprocessor, world, example_kind, **options)


def check_same_on_ranks(data: Selection, world: World) -> None:
    if len(set(world.all_gather((data.train.fingerprint, data.valid.fingerprint, zlib.crc32(data.bad.tobytes()))))) > 1:
        raise UserError(
            "The ranks do not all see the same examples. Check that every node has the same data and media."
        )


def prompts_of(cfg: Config, data: Selection, preprocessor: Preprocessor, world: World | None = None) -> Prompts:
    """The caller closes it. All the ranks of `world` make this call."""
    has_teacher, rewards = cfg.online.on_policy and bool(cfg.checkpoint.teacher_checkpoint), Rewards.of(cfg, world)
    toolbox = Toolbox(cfg.episodes, preprocessor.media, world) if cfg.episodes.is_on else None
    copies = 1 if cfg.dataset.share_prompt else data.reserved // cfg.generation.max_new_tokens  # one for each response
    longest = (cfg.dataset.seq_length - data.reserved) // copies if cfg.online.on_policy and data.reserved else math.inf
    return Prompts(data.catalog, cfg.dataset, preprocessor, rewards, has_teacher, toolbox, longest)


def check_has_rewards(cfg: Config, prompts: Prompts) -> None:
    """The options took an environment for a reward, and only now is it known whether it has one."""
    is_needed = cfg.has_held_out or not cfg.checkpoint.teacher_checkpoint
    if is_needed and prompts.toolbox and not (prompts.toolbox.has_reward or prompts.rewards.named):
        raise UserError(
            f"Nothing rewards the episodes. Give --rewards, or give {cfg.episodes.environment} a get_reward."
        )


def _agree_on_commits(cfg: Config, platform: Platform) -> None:
    """The Hub limits requests, so only the first rank asks it for each commit. A cached commit needs none."""
    models, data = list(filter(None, (*cfg.checkpoint.models, cfg.checkpoint.hf_model))), cfg.editable_copy().dataset
    if world_size() == 1 or all(Path(name).is_absolute() for name in (*models, *data.data_path, *data.valid_data_path)):
        return
    with join_world(platform, cfg.train.ranks_timeout) as world:
        with world.sync_errors("Asking the Hub"):
            if world.is_main:
                Sources.find(data, download=False)
                for name in (name for name in models if not Path(name).exists()):
                    locate.model_files(name)
        fetching.COMMITS.update(world.broadcast(fetching.COMMITS))


def _check_models(config: ResolvedConfig) -> None:
    options = config.cfg.checkpoint
    for teacher in options.local_teachers.values():
        check_teacher(teacher, student=config.model, source=config_source(options, "teacher_checkpoint", teacher))
    if reference := options.reference_checkpoint:
        check_reference(reference, policy=config.model, source=config_source(options, "reference_checkpoint"))
    for name in options.models:
        if not locate.native_checkpoint(name):
            locate.open_weights(name)  # so that no rank waits for another's download


def other_models(cfg: Config, preprocessor: Preprocessor) -> dict[str, str]:
    """The identities of the judge, the reward model and the served teachers. It asks their servers, and checks them."""
    found = {f"the teacher {name}".strip(): each.identity for name, each in served_teachers(cfg, preprocessor).items()}
    if cfg.judge.judge_server or cfg.generation.reward_model:
        found |= {f"the {name} reward": identity for name, identity in Rewards.of(cfg).identities.items()}
    return found


def select_eval_prompts(cfg: Config, preprocessor: Preprocessor, world: World, *, trained: np.ndarray) -> Selection:
    """The examples of --eval-prompts-path, as held-out ones. `trained` has the training examples' content keys."""
    cfg = cfg.editable_copy()
    for name in ("data_path", "data_weights", "valid_fraction", "truncate_responses"):
        cfg.reset(name)
    cfg.dataset.valid_data_path = cfg.validation.eval_prompts_path
    cfg.dataset.model_fields_set.discard("rename_columns")  # they need not all apply to these files
    with world.sync_errors("Finding --eval-prompts-path"):
        sources = Sources.find(cfg.dataset)
    data = select_data(cfg, sources, preprocessor, world, ExampleKind.PROMPTS, keep_originals=True)
    with world.sync_errors("Checking --eval-prompts-path"):
        data = data.select_again(data.catalog, known=KnownSplit(None, trained))
        data.check(cfg.dataset)
    check_same_on_ranks(data, world)
    return data
