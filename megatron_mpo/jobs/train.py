"""The train command: open a run, wire its parts together, drive it, and export.

Megatron is slow to import, so whatever can be refused without it is refused first.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_mpo.checkpoint.card import open_repository, upload
from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.compat import Platform
from megatron_mpo.config import Config
from megatron_mpo.config.schema import CheckpointConfig
from megatron_mpo.data.batch_source import BatchOrder, BatchSource, FileSource, OnSkip
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.dataset import Selection
from megatron_mpo.engine import Engine
from megatron_mpo.errors import UserError
from megatron_mpo.evaluation import HeldOutSet, evaluate_policy
from megatron_mpo.events import Callback, Result
from megatron_mpo.jobs.loss_columns import check_columns
from megatron_mpo.jobs.opening import (
    JobContext,
    check_has_rewards,
    check_same_on_ranks,
    open_stored,
    other_models,
    prompts_of,
    resolve_job,
    select_eval_prompts,
    select_for_loss,
)
from megatron_mpo.parallel.rendezvous import adopt_slurm_variables
from megatron_mpo.parallel.signals import raise_for_signal
from megatron_mpo.parallel.watchdog import is_lost_connection
from megatron_mpo.parallel.world import join_world
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge
from megatron_mpo.rollout.group_sampler import GroupSampler
from megatron_mpo.rollout.local import LocalSampler
from megatron_mpo.rollout.prompts import Prompts, sampled_indices
from megatron_mpo.rollout.rounds import GroupsForLoss
from megatron_mpo.rollout.sampler import Sampler, Sampling
from megatron_mpo.rollout.server_sampler import ServerSampler, put_to_sleep
from megatron_mpo.rollout.source import RolloutSource
from megatron_mpo.rollout.vllm import ServerNeeds
from megatron_mpo.training import legacy, resume, run_folder
from megatron_mpo.training.callbacks import Callbacks
from megatron_mpo.training.diagnostics import Diagnostics
from megatron_mpo.training.driver import drive
from megatron_mpo.training.exporting import Exporter, chat_files
from megatron_mpo.training.guards import Guards
from megatron_mpo.training.learning import LearningWatch, WeightWatch
from megatron_mpo.training.log import FAILURE, RunLog
from megatron_mpo.training.measuring import Profiler, ProgressBar, StepMeter, TimeSplit
from megatron_mpo.training.run_record import RunDescription, with_metrics
from megatron_mpo.training.saving import LastPrune, Saver
from megatron_mpo.training.selection import DataSnapshot, selection_of_run
from megatron_mpo.training.state import RunState, StopPolicy
from megatron_mpo.training.summary import run_summary
from megatron_mpo.training.validation import BestCheckpoint, Validation, has_stopped_early


@dataclass(frozen=True)
class RunContext(JobContext):
    description: RunDescription
    order: BatchOrder  # of each step's examples, or of the prompts of an online run
    steps: int  # in the whole run
    is_save_temporary: bool  # the user gave only exports, so the run's folder goes once they are whole

    @property
    def sampled_data(self) -> Selection:
        """The examples whose prompts the run generates for."""
        return self.description.eval_prompts or self.data

    @functools.cached_property
    def held_out_prompts(self) -> HeldOutSet:
        if self.sampled_data is self.data:
            return self.held_out
        cfg = self.config.cfg
        return HeldOutSet(self.sampled_data.valid, size=cfg.train.global_batch_size, batches=cfg.validation.eval_iters)

    @functools.cached_property
    def prompts(self) -> Prompts:
        prompts = prompts_of(self.config.cfg, self.sampled_data, self.preprocessor, self.world)
        return dataclasses.replace(prompts, steps=self.steps)


def launch(cfg: Config, callbacks: Sequence[Callback] = ()) -> Result:
    started = time.monotonic()
    with open_engine(cfg) as (context, engine), open_sampler(context, engine) as sampler, _recording_failure(context):
        result = train_and_export(context, engine, sampler, callbacks, started=started)
    raise_for_signal(result.stopped_by)
    if context.is_save_temporary:
        result = _without_run(context, result)
    options = context.config.cfg.checkpoint
    if options.push_to_hub and result.export and context.world.is_main:  # the other ranks do not wait for it
        context.console.say(upload(result.export, options.push_to_hub, is_private=options.hub_private_repo))
    return result


def _without_run(context: RunContext, result: Result) -> Result:
    run = Path(str(context.config.cfg.checkpoint.save))
    try:
        if context.world.is_main:
            run_folder.remove_run(run)
    except OSError as error:
        context.console.say(f"The export is whole. {run} stays, and the run no longer needs it: {error.strerror}.")
    return dataclasses.replace(result, checkpoint=None, best_checkpoint=None)


def train_and_export(
    context: RunContext, engine: Engine, sampler: Sampler | None, callbacks: Sequence[Callback], *, started: float
) -> Result:
    config, cfg, world, console = context.config, context.config.cfg, context.world, context.console
    state, source = RunState(context.weights.steps_done, context.steps), build_source(context, engine, sampler)
    note = functools.partial(context.description.note, engine.objective)
    guards = Guards(cfg.train, cfg.online, sampler_causes=sampler.likely_causes if sampler else "")
    stops, listeners = StopPolicy(state, cfg.train, engine, world, started=started), Callbacks(state, callbacks, world)
    saver = Saver(state, cfg.checkpoint, engine, note, world, is_temporary=context.is_save_temporary)
    watch, learning = WeightWatch(cfg, engine.weights.checksums, world), None
    if isinstance(source, RolloutSource):
        learning = LearningWatch(state, cfg, watch, console)
    greedy = Sampling(cfg.generation.max_new_tokens, 0.0, 1.0)
    groups = GroupSampler(context.prompts, sampler, world, greedy) if sampler else None

    def evaluate(on_skip: OnSkip) -> dict[str, float] | None:
        seed, should_stop = cfg.train.seed, stops.heed_signal
        sizes = context.held_out.sizes(context.held_out.indices)
        sizes |= {"prompts": len(context.held_out_prompts.prompts)} if groups else {}
        values = evaluate_policy(
            context.held_out,
            context.held_out_prompts,
            engine,
            groups,
            on_skip,
            seed=seed,
            version=state.step,
            should_stop=should_stop,
        )
        return values and values | sizes

    checkpoint = context.weights.resume_from
    if checkpoint:  # before the log is opened and rewound, since these may find the checkpoint damaged
        engine.restore(checkpoint)
        source.restore(checkpoint)
    if context.is_save_temporary:
        world.on_main(f"Writing to {cfg.checkpoint.save}", Path(str(cfg.checkpoint.save), run_folder.MARK).touch)
    with contextlib.closing(RunLog(state, config, guards, world)) as log:
        selections = [context.data] if context.sampled_data is context.data else [context.data, context.sampled_data]
        log.list_skipped(example for each in selections for example in each.left_out(cfg.dataset))
        best = BestCheckpoint(cfg, world, step=state.step)
        saver.on_saved = [lambda *_: best.record(), lambda step, path: listeners.notify("save", step, checkpoint=path)]
        in_order = (
            StepMeter(config, world),
            TimeSplit(context.prompts.timeline, sampler, world) if sampler and learning else None,
            watch,
            learning,
            log,  # it writes the metrics that the hooks above have added
            Diagnostics(config, context.weights, console, examples=len(context.data.train)),
            listeners,
            Profiler(state, cfg.profiling, Path(str(cfg.checkpoint.save)), world) if cfg.profiling.profile else None,
            ProgressBar(state, console, interval=cfg.logger.log_interval),
            stops,
            saver,
            LastPrune(state, saver, engine, source, log.skip),
            Validation(
                state, cfg, evaluate, sum(len(each.valid) for each in selections), best, log, saver, listeners, world
            ),
        )
        hooks = [hook for hook in in_order if hook]
        saver.parts = [context.description, engine, source, guards, *hooks]
        if checkpoint:
            for part in (guards, *hooks):
                part.restore(checkpoint)
        # With nowhere to save, a signal may as well end the process at once.
        with world.signals.catching() if cfg.checkpoint.save else contextlib.nullcontext(), saver:
            drive(state, source, engine, guards, hooks, stops, saver.save_on_stop)
        for line in filter(None, (guards.summary(), None if context.is_save_temporary else best.describe())):
            console.say(line)
        listeners.raise_if_failed()
        export = _export(context, engine, state, best, learning)
        return Result(
            state.step, log.latest(), saver.checkpoint, best.path, export, state.stop.reason if state.stop else None
        )


def _export(
    context: RunContext, engine: Engine, state: RunState, best: BestCheckpoint, learning: LearningWatch | None
) -> Path | None:
    """Say how the run has ended and, unless it waits to be resumed, export it."""
    cfg, step = context.config.cfg, state.step
    if state.stop and not state.stop.exports:
        context.console.say(f"Stopped by {state.stop.reason}. {_how_to_resume(cfg.checkpoint)}.")
        return None
    if state.stop:
        context.console.say(f"Ended by {state.stop.reason}, after step {step} of {state.steps}.")
    if learning:
        learning.check_result()
    if not (paths := list(cfg.checkpoint.exports.values())):
        return None
    if cfg.validation.load_best_model_at_end:
        if not (best.path and best.step):
            raise UserError(
                f"No checkpoint in {cfg.checkpoint.save} has a finite held-out {cfg.validation.best_metric}, so none "
                "is the best. To export the last step, resume without --load-best-model-at-end."
            )
        if best.step != step:
            step, checkpoint = best.step, DistributedStore(best.path)
            engine.weights.rewind(checkpoint)
            engine.objective.load_state_dict(checkpoint.manifest["objective"])
    note, run = context.description.note(engine.objective, step), Path(str(cfg.checkpoint.save))
    note = context.world.on_main(f"Reading {run}", lambda: with_metrics(note, run))
    Exporter(context.config, engine.weights, note, context.world).export_all()
    return Path(paths[0])


def _how_to_resume(options: CheckpointConfig) -> str:
    if not options.save_optim:
        return "The weights are saved, but with --no-save-optim the run cannot resume"
    later = ", and the export waits for the last step" if options.exports else ""
    return f"The same command resumes the run in {options.save}{later}"


@contextlib.contextmanager
def _recording_failure(context: RunContext) -> Iterator[None]:
    """A rank that has only lost the others records nothing, since a signal or a crashed node may be the cause."""
    try:
        yield
    except Exception as error:
        if (run := context.config.cfg.checkpoint.save) and not is_lost_connection(error):
            with contextlib.suppress(OSError):  # the run's own error is the one to show
                Path(run, FAILURE).write_text(f"{error}\n", encoding="utf-8", errors="replace")
        raise


@contextlib.contextmanager
def open_run(cfg: Config, platform: Platform) -> Iterator[RunContext]:
    """Resolve `cfg`, join the ranks and check the data. No output is written."""
    as_given, sources = resolve_job(
        cfg,
        platform,
        is_training=True,
        check=lambda each: run_folder.check_can_finish(run_folder.with_run_folder(each).cfg),
    )
    config = run_folder.with_run_folder(as_given)
    cfg, preprocessor = config.cfg, config.model.preprocessor(config.cfg.dataset)
    with join_world(platform, cfg.train.ranks_timeout) as world, run_folder.holding_outputs(cfg.checkpoint, world):
        with world.sync_errors("Opening the weights"):
            checkpoint, user_code = resume.find_checkpoint(cfg.checkpoint), resume.user_code_of(cfg)
        user_code |= world.on_main("Asking the servers", lambda: other_models(cfg, preprocessor))
        weights = open_stored(config, world, checkpoint)
        with world.sync_errors("Reading the checkpoint"):
            if checkpoint:
                resume.check_same_run(checkpoint, cfg, frozen=weights.read_only, start=weights.initial.table)
        data = select_for_loss(cfg, sources, preprocessor, world, whole_groups=resume.keeps_groups_whole(checkpoint))
        with world.sync_errors("Reading the checkpoint"):
            data, snapshot = selection_of_run(data, cfg, checkpoint, has_date=preprocessor.chat.writes_date)
        check_same_on_ranks(data, world)
        if checkpoint and not data.change_note and checkpoint.manifest["data"] != data.train.fingerprint:
            raise resume.other_examples(checkpoint, resume.changed_data_options(checkpoint, cfg))
        user_code |= check_columns(config, data, world)
        if checkpoint:
            resume.check_same_code(checkpoint, user_code, accepted=cfg.checkpoint.accept_code)
        if data.train.count(ExampleFlags.CHAT) and not config.draft:
            store = weights.pretrained.store
            store.edited_files = {
                **store.edited_files,
                **chat_files(preprocessor, is_reward_model=config.spec.arch.is_reward_model),
            }
        seed, together = cfg.train.seed if cfg.dataset.shuffle else None, cfg.dataset.pairs_per_prompt
        order = BatchOrder(data.train, batch_size=cfg.train.global_batch_size, seed=seed, pairs_per_prompt=together)
        prompts = None
        if cfg.validation.eval_prompts_path:
            keys = snapshot.keys or DataSnapshot.of(data, is_by_prompt=False).keys  # format version 1 has none
            prompts = select_eval_prompts(cfg, preprocessor, world, trained=keys["trained"])
        description = RunDescription(config, weights, data, snapshot, user_code, prompts)
        steps = resume.run_length(cfg, order)
        context = RunContext(
            config, weights, world, preprocessor, data, description, order, steps, config is not as_given
        )
        _check_with_data(context)
        world.console.facts(run_summary(as_given, weights, preprocessor, data, steps))
        if (own := context.sampled_data) is not data:
            said = [f"{len(context.held_out_prompts.prompts):,} prompts to generate for", own.overlap.note]
            world.console.say(f"--eval-prompts-path has {'; '.join(filter(None, said))}.")
        if context.is_save_temporary:
            world.console.say(f"The run keeps its checkpoints in {cfg.checkpoint.save} until the export is whole.")
        if repository := cfg.checkpoint.push_to_hub:
            opening = functools.partial(open_repository, repository, is_private=cfg.checkpoint.hub_private_repo)
            world.on_main(f"Opening {repository}", opening)
        context.verify_weights()
        yield context


def _check_with_data(context: RunContext) -> None:
    """The checks that need the run's length or its held-out sources."""
    cfg, done = context.config.cfg, context.weights.steps_done
    sets = [each for each in (context.held_out, context.held_out_prompts) if len(each.sources) > 1]
    sources = {name: indices for each in sets for name, indices in each.by_source().items()}
    known = {"steps": context.steps, "sources": [name for name, indices in sources.items() if indices]}
    judge(OptionContext("train with data", cfg, known, objective=context.config.objective))
    with context.world.sync_errors("Reading the exports"):
        steps_left = 0 if has_stopped_early(cfg, step=done) else context.steps - done
        run_folder.check_existing_exports(cfg.checkpoint, steps_left=steps_left)


@contextlib.contextmanager
def open_engine(cfg: Config) -> Iterator[tuple[RunContext, Engine]]:
    """Open the run, and build its models and its optimizer."""
    adopt_slurm_variables()
    with open_run(cfg, Platform.detect()) as context, _with_room_on_gpus(context):
        from megatron_mpo.engine.optimizer import learning_rate

        cfg = context.config.cfg
        if checkpoint := context.weights.resume_from:
            legacy.check_same_loss(checkpoint, cfg, context.data, context.console)
            change = resume.change_of_rate(checkpoint, cfg, context.order, learning_rate)
            doubt = resume.doubt_about_best(checkpoint, cfg, held_out=context.description.held_out_fingerprint)
            for warning in filter(None, (change, doubt)):
                context.console.say(f"Warning: {warning}.")
        # A resumed run may try its checkpoint on the last step that it took.
        yield context, context.build_engine(context.order, range(max(1, context.weights.steps_done), context.steps + 1))


def _with_room_on_gpus(context: RunContext) -> contextlib.AbstractContextManager[None]:
    if context.config.cfg.weight_sync.server_sleep:
        put_to_sleep(context.config.cfg, context.world)
    return context.with_megatron()


@contextlib.contextmanager
def open_sampler(context: RunContext, engine: Engine) -> Iterator[Sampler | None]:
    """The sampler of a run that generates."""
    if not context.config.cfg.generates:
        yield None
        return
    with contextlib.closing(context.prompts), contextlib.closing(_sampler(context, engine)) as sampler:
        yield sampler


def _sampler(context: RunContext, engine: Engine) -> Sampler:
    cfg, data, is_online = context.config.cfg, context.sampled_data, context.config.cfg.online.on_policy
    check_has_rewards(cfg, context.prompts)
    context.prompts.check_on_ranks(indices := sampled_indices(data, is_online=is_online), context.world)
    if not cfg.generation.server:
        return LocalSampler(context.model_copy, engine.weights, context.prompts.timeline)
    longest = 1 + int(data.catalog.summaries["prompts"][indices, 0].max(initial=0))  # the count omits the last token
    sampling, arch = Sampling.of(cfg.generation), context.config.spec.arch
    needs = ServerNeeds(sampling, is_online, context.weights.adapter, arch, longest, cfg.online.router_replay)
    return ServerSampler(cfg, needs, engine.weights, context.prompts, context.world)


def build_source(context: RunContext, engine: Engine, sampler: Sampler | None) -> BatchSource:
    cfg = context.config.cfg
    if not (sampler and cfg.online.on_policy):
        return FileSource(context.order, engine.load)
    replay = _router_replay(context, sampler)
    sampling = dataclasses.replace(Sampling.of(cfg.generation), keeps_experts=replay == "sampler")
    return RolloutSource(
        order=context.order,
        groups=GroupSampler(context.prompts, sampler, context.world, sampling, cfg.generation.num_generations),
        for_loss=GroupsForLoss(engine.objective.example_kind, cfg.pairs.max_pairs),
        load=engine.load,
        score=functools.partial(engine.logprobs, records_experts=replay == "trainer"),
        cfg=cfg,
    )


def _router_replay(context: RunContext, sampler: Sampler) -> str:
    """Whose experts are replayed, if anyone's."""
    mode = context.config.cfg.online.router_replay if context.config.spec.arch.experts else "off"
    if mode == "auto" and not sampler.reports_experts:
        context.console.say(
            "Warning: the server does not report its experts, so the trainer may choose others than it did, which can "
            "make an MoE collapse. Start it with --enable-return-routed-experts."
        )
        return "trainer"
    return "sampler" if mode == "auto" else mode
