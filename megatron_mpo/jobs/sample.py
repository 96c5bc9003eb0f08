"""The sample-rollouts command: generate responses to each prompt, reward them, and write a record for each prompt."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_mpo.config import Config
from megatron_mpo.config.schema import EPISODE_OPTIONS, MEDIA_OPTIONS
from megatron_mpo.config.user_code import source_checksum, users_functions
from megatron_mpo.data.chat.spans import cut, joined
from megatron_mpo.data.chat.transcript import encode, turns_of
from megatron_mpo.data.readers.columns import COLUMNS
from megatron_mpo.data.readers.containers import column_name
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.job_data import JobData, prompt_data, read_prompts, with_bad_example_policy
from megatron_mpo.jobs.journal import Identity, Journal, Records, open_journal
from megatron_mpo.jobs.opening import prompts_of
from megatron_mpo.records import EncodedSample, Trajectory
from megatron_mpo.resolve import OptionContext, conflicts
from megatron_mpo.resolve.sources import check_teacher
from megatron_mpo.rollout.client import Server
from megatron_mpo.rollout.groups import TrajectoryGroup
from megatron_mpo.rollout.hf_model import response_logits
from megatron_mpo.rollout.local import PaddedGenerator, TransformersGenerator
from megatron_mpo.rollout.play import play_of
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt, announce_skipped
from megatron_mpo.rollout.replicas import Replicas, connect_replicas
from megatron_mpo.rollout.rewards.weighted import Rewards
from megatron_mpo.rollout.sampler import Play, ResponseGenerator, Sampling

TOP_LOGPROBS = 20


def sample_rollouts(cfg: Config, output: Path) -> None:
    check_rewards(cfg)
    data = prompt_data("sample-rollouts", cfg, output)
    with contextlib.closing(prompts_of(data.cfg, data.selection, data.preprocessor)) as prompts:
        _sample_into(output, data, prompts)


def check_rewards(cfg: Config) -> None:
    """Report a mistake in them before the data is read."""
    if faults := list(conflicts.rewards(OptionContext("sample-rollouts", cfg))):
        raise UserError(" ".join(faults))
    Rewards.of(cfg).close()


def reward_settings(cfg: Config) -> dict[str, Any]:
    """The options that shape the rewards, for an output's settings."""
    return cfg.generation.model_dump(include={"rewards", "answer_column", "format_pattern"})


def code_settings(cfg: Config, rewards: Rewards) -> dict[str, Any]:
    checksums = rewards.code | {name: source_checksum(name) for name in users_functions(cfg)}
    return {f"the code of {name}": checksum for name, checksum in checksums.items()}


def unusable_prompts(data: JobData, prompts: Prompts) -> set[int]:
    """Check each prompt now, and apply --on-bad-row."""
    verdicts = prompts.check(np.unique(data.selection.train.indices).tolist())
    announce_skipped([verdicts], data.cfg.dataset, data.console.say)
    return {index for index, problem in verdicts.items() if problem}


def reward_facts(rewards: Sequence[float | None]) -> dict[str, str]:
    """The lines of a report on some rollouts' rewards."""
    known = [each for each in rewards if each is not None]
    facts = {"Mean reward": f"{np.mean(known):.3f}"} if known else {}
    if lacking := len(rewards) - len(known):
        facts["No reward"] = f"{lacking:,} rollouts, for which every function returned None or the judge failed"
    return facts


def _sample_into(output: Path, data: JobData, prompts: Prompts) -> None:
    cfg, options = data.cfg, data.cfg.generation
    code, skipped = code_settings(cfg, prompts.rewards), unusable_prompts(data, prompts)
    model, teacher = choose_model(data), None
    if name := cfg.checkpoint.teachers.get(""):
        teacher = Teacher(data, name, options.top_logprobs or TOP_LOGPROBS)
    # An output that was started with other settings is refused. These keys are part of format version 1.
    settings = {"model": model.identity, **Sampling.of(options).recorded, "num_rollouts": options.num_generations}
    settings |= {"seed": cfg.train.seed, "teacher": teacher and teacher.identity} | reward_settings(cfg)
    settings |= cfg.episodes.model_dump(include=set(EPISODE_OPTIONS)) if cfg.episodes.is_on else {}
    with open_journal(output, "sampling", settings | prompt_settings(data), **model.server, **code) as journal:
        is_compared = model.server.get("served_weights") and "served_weights" in journal.settings
        if model.server and journal.done and not is_compared:
            data.console.say("Only the model's name shows that the server has the weights that it had before.")
        if code.keys() - journal.settings.keys():
            data.console.say(
                f"An earlier release began {output}, and did not record the code of its rewards. The rollouts that it "
                "holds keep their rewards."
            )
        job = RolloutJob(data, model.start(), prompts, play_of(prompts), teacher, output.parent)
        data.console.facts(job.run(journal, skipped) | {"Wrote": str(output)})


def prompt_settings(data: JobData) -> dict[str, Any]:
    """The options that shape the prompts, for an output's settings."""
    options = data.cfg.dataset
    settings = options.model_dump(include={*MEDIA_OPTIONS, "template_plain_rows"})
    renames = _read_renames(options.rename_columns)
    settings["rename_columns"] = Identity(renames, lambda recorded: _read_renames(recorded) == renames)
    settings |= options.model_dump(include={"system_prompt", "chat_template_kwargs"}, exclude_none=True)
    settings |= {"chat_template": data.preprocessor.key[:16]} if options.chat_template else {}
    settings |= {"the code of --preprocess": source_checksum(options.preprocess)} if options.preprocess else {}
    return settings | data.preprocessor.media.sampling_settings


def _read_renames(renames: Sequence[str]) -> list[str]:
    """Without those that drop a column which no format reads, since they change no token."""
    return [each for each in renames if not each.endswith("=") or column_name(each[:-1]) in COLUMNS]


@dataclass(frozen=True)
class SamplingModel:
    """The model that generates, in this process or on --server."""

    identity: Identity
    start: Callable[[], ResponseGenerator]
    server: dict[str, str | None]  # what an output records of the server, if there is one. None is not known.


def choose_model(data: JobData) -> SamplingModel:
    """A server is checked at once, before an output is begun. Weights are loaded only by `start`."""
    options, sampling = data.cfg.generation, Sampling.of(data.cfg.generation)
    if servers := Server.replicas(options, data.cfg.checkpoint.pretrained_checkpoint):
        served = connect_replicas(data.cfg, data.preprocessor, say=data.console.say)
        recorded = {"served_weights": served[0].model.root, "server_api": options.server_api}
        return SamplingModel(Identity(servers[0].model), lambda: Replicas(served), recorded)
    store = data.open_weights().store
    identity = Identity(store.fingerprint, store.has_fingerprint)
    kind = PaddedGenerator if data.model.arch.generic else TransformersGenerator
    return SamplingModel(identity, lambda: kind(data.load_model(store), data.preprocessor, sampling), {})


class Teacher:
    """Finds a teacher's top-k log-probs for rollouts, so that distillation need not hold the teacher in memory."""

    def __init__(self, data: JobData, name: str, count: int) -> None:
        self._vocab = check_teacher(name, student=data.model)
        store, self._preprocessor = data.open_weights(name).store, data.preprocessor
        self._count, self._model = min(count, self._vocab), data.load_model(store)
        self.identity = Identity(
            [store.fingerprint, self._count],
            lambda recorded: bool(recorded) and recorded[1] == self._count and store.has_fingerprint(recorded[0]),
        )

    @torch.no_grad()
    def with_top_logprobs(self, prompt: RolloutPrompt, trajectories: list[Trajectory]) -> list[Trajectory]:
        found = []
        for trajectory in trajectories:
            if trajectory.token_ids is None:
                raise UserError("--teacher-checkpoint needs the sampled token ids, and the server gives none.")
            # The teacher may lack a row of padding.
            turns = ((context, np.minimum(ids, self._vocab - 1)) for context, ids in self._turns(prompt, trajectory))
            logits = torch.cat(
                [response_logits(self._model, context, self._preprocessor, ids) for context, ids in turns]
            )
            logprobs, ids = logits[:, : self._vocab].log_softmax(1).topk(self._count)
            rounded = logprobs.double().round(decimals=6).cpu().numpy()
            found.append(dataclasses.replace(trajectory, top_token_ids=ids.cpu().numpy(), top_logprobs=rounded))
        return found

    def _turns(self, prompt: RolloutPrompt, trajectory: Trajectory) -> Iterator[tuple[EncodedSample, np.ndarray]]:
        """Each turn's tokens, with what the teacher reads before them."""
        if not trajectory.episode:
            own = prompt.teachers_sample
            yield self._preprocessor(own) if own else prompt.encoded, np.asarray(trajectory.token_ids)
            return
        sample = dataclasses.replace(prompt.sample, teacher=prompt.teachers_sample)
        for each in encode(self._preprocessor, prompt.reader.with_episode(prompt.columns, sample, trajectory)):
            turns, theirs = list(turns_of(each.sample)), each.sample.teacher
            for context, ids in turns:
                later = cut(context, len(turns[0][0].prompt), len(context.prompt))
                context = joined(theirs, later) if theirs else context
                yield dataclasses.replace(context, prompt=np.minimum(context.prompt, self._vocab - 1)), ids


@dataclass(frozen=True)
class RolloutJob:
    data: JobData
    generator: ResponseGenerator
    prompts: Prompts
    play: Play
    teacher: Teacher | None
    folder: Path  # of the output

    def run(self, journal: Journal, skipped: Set[int]) -> dict[str, str]:
        """Sample for each prompt that `journal` lacks, except the `skipped`. Returns the lines of the report."""
        resumed, cfg = len(journal.done), self.data.cfg
        seen: list[tuple[float | None, bool]] = []
        calls = collections.Counter[str]()

        def record(prompt: RolloutPrompt, sampled: list[Trajectory]) -> Records:
            """It runs in the main thread, the only one in which a reward can use signals or be interrupted."""
            group = TrajectoryGroup(prompt, sampled, prompt.seed(cfg.train.seed))
            group = group.rewarded(self.prompts, cfg.generation.temperature)
            seen.extend((each.reward, each.truncated) for each in group.trajectories)
            for episode in filter(None, (each.episode for each in sampled)):
                calls.update(made=episode.calls, failed=episode.failures)
            return [group.line(self.folder, cfg.dataset)] if sampled else []

        total = len(np.unique(self.data.selection.train.indices)) - len(skipped)
        prompts = (self.prompts.completed(each) for each in read_prompts(self.data) if each.index not in skipped)
        with self.data.console.counting("Sampling", total=max(0, total - resumed)) as advance:
            work, threads = with_bad_example_policy(self.data, self._sample), self.generator.concurrency
            if self.prompts.toolbox:  # --concurrency then bounds the episodes, each of which may hold an environment
                threads = max(1, threads // cfg.generation.num_generations)
            journal.fill(prompts, work, finish=record, threads=threads, advance=advance)
        report = {"Prompts": f"{journal.lines - resumed:,} sampled, and {resumed:,} found done"}
        if seen:
            truncated = np.mean([is_cut_off for _, is_cut_off in seen])
            report["Rollouts"] = f"{len(seen):,}, of which {truncated:.1%} hit --max-new-tokens"
        if self.prompts.toolbox and seen:
            report["Tool calls"] = f"{calls['made']:,}, of which {calls['failed']:,} failed"
        return report | (reward_facts([reward for reward, _ in seen]) if cfg.has_rewards else {})

    def _sample(self, prompt: RolloutPrompt) -> list[Trajectory]:
        cfg = self.data.cfg
        (sampled,) = self.generator.generate(
            [prompt.request(cfg.generation.num_generations, prompt.seed(cfg.train.seed))], self.play
        )
        return self.teacher.with_top_logprobs(prompt, sampled) if self.teacher else sampled
