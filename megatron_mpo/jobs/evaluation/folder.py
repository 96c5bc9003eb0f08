"""The folder of an `eval`: its journal of finished batches, which lets it resume, and its results."""

import contextlib
import dataclasses
import functools
import glob
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_mpo.checkpoint import folders, locate
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, read_yaml, to_yaml
from megatron_mpo.config.schema import ACCEPTING_OPTIONS, EVAL_OPTIONS, LAYOUT_OPTIONS, JudgeConfig
from megatron_mpo.config.section import flag
from megatron_mpo.config.user_code import has_source_checksum, source_checksum, users_functions
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.errors import UserError
from megatron_mpo.evaluation import HeldOutSet
from megatron_mpo.files import LOCK, write_atomically, write_json_lines
from megatron_mpo.jobs.journal import Identity, Journal, open_journal
from megatron_mpo.jobs.opening import JobContext, other_models
from megatron_mpo.objectives import objective
from megatron_mpo.records import Generated, MetricSums
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.sources import MODELS
from megatron_mpo.rollout.client import Client, Server
from megatron_mpo.rollout.rewards.functions import BUILT_IN, BUILT_IN_VERSION
from megatron_mpo.training.log import CONFIG, SKIPPED

JOURNAL, EXAMPLES, SUMMARY = "journal.jsonl", "examples.jsonl", "metrics.json"
MODEL, REFERENCE = "model", "reference"  # who has generated a response
_WEIGHTS = (*MODELS, "hf_model", "lora_adapter")
_DATA, _PATHS = ("data_path", "valid_data_path"), ("media_root", "chat_template", "data_cache_path")
_MAY_CHANGE = (
    *(*_WEIGHTS, *_DATA, *_PATHS, *LAYOUT_OPTIONS),  # what the paths hold is compared in their place
    *("reference", "concurrency", "num_workers", "distributed_timeout_minutes", "on_bad_row", "max_lost_fraction"),
    *("num_generations", "server", "server_api", "served_model_name"),  # they are settings only where they are used
    *("reward_timeout", "tool_timeout", "valid_shares", *ACCEPTING_OPTIONS),
    *("threaded_rewards", "timeout", "retries", "reward_model", *JudgeConfig.model_fields),  # they have identities
)
_SERVED = "the served model"


class EvalFolder:
    """What has been computed so far, by each example's index in the catalog.

    Every rank makes the same calls and holds the same results. Only the first has the `journal`, and writes.
    """

    def __init__(self, path: Path, context: JobContext, journal: Journal | None) -> None:
        self.path, self._context, self._journal = path, context, journal
        self.scores: dict[int, MetricSums] = {}
        self.responses: dict[str, dict[int, Generated]] = {MODEL: {}, REFERENCE: {}}
        self.lost: list[SkippedExample] = []  # examples whose media have gone bad since they were checked
        for record in context.world.broadcast(list(journal.records()) if journal else []):
            self.scores |= {int(index): MetricSums(**sums) for index, sums in record.get("scores", {}).items()}
            for who, responses in self.responses.items():
                responses |= {int(index): Generated(**fields) for index, fields in record.get(who, {}).items()}
        with context.world.sync_errors(f"Writing to {path}"):
            if journal:
                (path / SUMMARY).unlink(missing_ok=True)  # it says that the other files are complete
                write_atomically(path / CONFIG, _portable_yaml(context.config).encode())
        self.skip([])

    def add_scores(self, scores: Mapping[int, MetricSums]) -> None:
        self.scores |= scores
        self._record("scores", scores)

    def add_responses(self, who: str, responses: Mapping[int, Generated]) -> None:
        self.responses[who] |= responses
        self._record(who, responses)

    def skip(self, lost: list[SkippedExample]) -> None:
        """List these examples with those that the check of the data left out. A resumed job tries them again."""
        context = self._context
        self.lost = list({(each.file, each.line): each for each in (*lost, *self.lost)}.values())
        with context.world.sync_errors(f"Writing to {self.path}"):
            if self._journal:
                (self.path / SKIPPED).unlink(missing_ok=True)
                if problems := [*context.data.left_out(context.config.cfg.dataset), *self.lost]:
                    write_json_lines(self.path / SKIPPED, map(dataclasses.asdict, problems))
        for problem in lost:
            context.console.say(f"Skipped {problem}.")

    def finish(self, lines: Iterable[Mapping[str, Any]], summary: dict[str, Any]) -> None:
        """Write the results, and add any served model to `summary`. Only the first rank calls this."""
        assert self._journal
        if served := self._journal.settings.get(_SERVED):
            summary["served"] = served
        write_json_lines(self.path / EXAMPLES, lines)
        write_atomically(self.path / SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())

    def _record(self, kind: str, results: Mapping[int, MetricSums | Generated]) -> None:
        with self._context.world.sync_errors(f"Writing to {self.path}"):
            if self._journal:
                self._journal.add(str(self._journal.lines), [{kind: {n: vars(each) for n, each in results.items()}}])


def check_output(path: Path) -> None:
    folders.check_writable(path, "--output")
    if path.is_dir() and any(each.name != LOCK for each in path.iterdir()) and not (path / JOURNAL).is_file():
        raise UserError(f"--output {path} is not empty, and holds no evaluation to resume. Name a new folder.")


@contextlib.contextmanager
def open_folder(path: Path, context: JobContext, held_out: HeldOutSet) -> Iterator[EvalFolder]:
    """Open the folder, unless it was started with other settings or another job is writing to it."""
    with context.world.locking(path), contextlib.ExitStack() as stack:
        journal = None
        with context.world.sync_errors(f"Writing to {path}"):
            if context.world.is_main:
                settings, optional = _settings(context, held_out, path), _optional_settings(context)
                journal = stack.enter_context(open_journal(path / JOURNAL, "eval", settings, **optional))
        yield EvalFolder(path, context, journal)


def _options(cfg: Config) -> dict[str, Any]:
    return {name: cfg.value_of(name) for name in sorted(EVAL_OPTIONS.difference(_MAY_CHANGE))}


def _settings(context: JobContext, held_out: HeldOutSet, path: Path) -> dict[str, Any]:
    """All that the results depend on, apart from rounding. The keys are part of the journal's format version 1."""
    cfg, data = context.config.cfg, context.data
    examples = hashlib.sha256(data.valid.fingerprint.encode() + data.valid.indices.tobytes())
    # A reward may read any column, and a loss some.
    for index in (
        held_out.indices
        if context.config.objective.columns or cfg.objective.teacher_column
        else held_out.prompts
        if cfg.generates
        else ()
    ):
        examples.update(repr(data.catalog.original(index).text).encode())
    rewards = [each.partition("=")[0] for each in cfg.generation.rewards]
    weights = {name: _identity(cfg, name, store, path) for name, store in context.weights.read_only.items()}
    has_changed = "kto" in cfg.objective.loss_types or data.valid.count(ExampleFlags.NO_LOGPROBS)  # since version 1
    return {
        **{flag(name): value for name, value in _options(cfg).items()},
        **({"the loss of version": objective.VERSION} if has_changed else {}),
        **{f"the weights of {flag(name)}": identity for name, identity in weights.items()},
        **{
            f"the code of {name}": Identity(source_checksum(name), functools.partial(has_source_checksum, name))
            for name in users_functions(cfg)
        },
        **{f"the {name} reward of version": BUILT_IN_VERSION for name in rewards if name in BUILT_IN},
        **({"--num-generations": count} if (count := cfg.generation.num_generations) > 1 else {}),
        **({_SERVED: _served(context)} if cfg.generation.server else {}),
        **other_models(cfg, context.preprocessor),
        "the examples": examples.hexdigest()[:16],
    }


def _served(context: JobContext) -> str:
    cfg = context.config.cfg
    server, *_ = Server.replicas(cfg.generation, cfg.checkpoint.pretrained_checkpoint)
    return f"{server.model} from {Client(server).served_model().origin}, by --server-api {server.api}"


def _optional_settings(context: JobContext) -> dict[str, Any]:
    """What a journal of an earlier release may lack: the options at their defaults, and the model's other files."""
    cfg, folder = context.config.cfg, context.config.model.folder
    files = sorted(file for pattern in ("*processor*.json", "generation_config.json") for file in folder.glob(pattern))
    return {
        flag(name): value
        for name, value in _options(cfg).items()
        if value is not None and value == cfg.section_of(name).default(name)
    } | {"the weights' processor and generation configs": zlib.crc32(b"".join(map(Path.read_bytes, files)))}


def _identity(cfg: Config, option: str, store: WeightStore, path: Path) -> Identity:
    def accepts(recorded: str) -> bool:
        # Release de7c3b7 recorded 16 characters, from a sample of the weights. Unless the folder that it read has been
        # moved, that folder has to be the same too.
        before = read_yaml(path / CONFIG).get(option) if len(recorded) == 16 and (path / CONFIG).is_file() else None
        is_another = before and Path(before).is_dir() and before != locate.lasting_name(cfg.value_of(option))
        return not is_another and store.has_fingerprint(recorded)

    return Identity(store.fingerprint, accepts)


def _portable_yaml(config: ResolvedConfig) -> str:
    """The options, with paths that hold in any working directory."""
    cfg = config.cfg.editable_copy()
    teachers = cfg.checkpoint.teachers | {
        name: locate.lasting_name(x) for name, x in cfg.checkpoint.local_teachers.items()
    }
    if teachers:
        cfg.checkpoint.teacher_checkpoint = teachers.get("") or [f"{name}={each}" for name, each in teachers.items()]
    others = [name for name in _WEIGHTS if name != "teacher_checkpoint"]
    for names, portable in ((others, locate.lasting_name), (_PATHS, lambda path: Path(path).absolute())):
        override(cfg, {name: portable(value) for name in names if (value := cfg.value_of(name))})
    override(cfg, {name: list(map(_portable_location, getattr(cfg.dataset, name))) for name in _DATA})
    return to_yaml(cfg, omit=config.ignored)


def _portable_location(location: str) -> str:
    """A link is not followed, since media paths start from the folder that it is in. A Hub name stays as it is."""
    paths = [path for path in (location, location.rpartition("#")[0]) if path]
    if any(Path(path).exists() for path in paths):
        return str(Path(location).absolute())
    is_glob = any(match for path in paths for match in glob.iglob(path, recursive=True))  # noqa: PTH207
    return str(Path(glob.escape(str(Path.cwd())), location)) if is_glob else location
