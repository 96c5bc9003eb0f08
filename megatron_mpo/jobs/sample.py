"""The sample-rollouts command: generate responses to each prompt, reward them, and write a record for each prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_mpo.config import Config
from megatron_mpo.config.option_groups import MEDIA_OPTIONS
from megatron_mpo.errors import UserError
from megatron_mpo.generation.client import Client, Server
from megatron_mpo.generation.generator import Generator, Request, Sampling
from megatron_mpo.generation.hf_model import open_huggingface, response_logits
from megatron_mpo.generation.local import TransformersGenerator
from megatron_mpo.generation.prompts import Prompt
from megatron_mpo.generation.rewards.weighted import Rewards
from megatron_mpo.generation.server import ServerGenerator
from megatron_mpo.jobs.job_data import JobData
from megatron_mpo.jobs.journal import Journal, open_journal
from megatron_mpo.jobs.prompts import prompt_data, read_prompts, with_bad_example_policy
from megatron_mpo.resolve.teacher import check_teacher

TOP_LOGPROBS = 20


def sample_rollouts(cfg: Config, output: Path) -> None:
    options, rewards = cfg.generation, Rewards.of(cfg.generation)
    data = prompt_data("sample-rollouts", cfg, output)
    if rewards.reads_truth:
        for prompt in read_prompts(data):
            rewards.check(prompt.for_rewards, prompt.origin)
    model, start_generator = choose_generator(data)
    teacher = None
    if name := cfg.checkpoint.teacher_checkpoint:
        teacher = Teacher(data, name, options.top_logprobs or TOP_LOGPROBS)
    # An output that was started with other settings is refused. These keys are part of format version 1.
    settings = {"model": model, **vars(Sampling.of(options)), "num_rollouts": options.num_generations}
    settings |= {"seed": cfg.train.seed, "rewards": options.rewards, "teacher": teacher and teacher.description}
    settings |= {"answer_column": options.answer_column, "format_pattern": options.format_pattern}
    settings |= data.cfg.dataset.model_dump(include={*MEDIA_OPTIONS, "template_plain_rows", "rename_columns"})
    chat_options = data.cfg.dataset.model_dump(include={"system_prompt", "chat_template_kwargs"}, exclude_none=True)
    settings |= chat_options | ({"chat_template": data.preprocessor.key[:16]} if cfg.dataset.chat_template else {})
    settings |= data.preprocessor.media.sampling_settings
    generator = start_generator() if (server := Server.of(data.cfg)) else None  # it is checked before a file is begun
    served = generator.model.root if isinstance(generator, ServerGenerator) else None
    with open_journal(output, "sampling", settings, served_weights=served) as journal:
        if server and journal.done and not (served and "served_weights" in journal.settings):
            data.console.say("Only the model's name shows that the server has the weights that it had before.")
        job = RolloutJob(data, generator or start_generator(), rewards, teacher, output.parent)
        data.console.facts(job.run(journal) | {"Wrote": str(output)})


def choose_generator(data: JobData) -> tuple[str, Callable[[], Generator]]:
    """A name that identifies the generating model, and a function that starts its generator."""
    sampling = Sampling.of(data.cfg.generation)
    if server := Server.of(data.cfg):
        return server.model, lambda: ServerGenerator(
            server, Client(server).served_model(), data.preprocessor, sampling, say=data.console.say
        )
    store = data.open_weights()
    return store.fingerprint[:16], lambda: TransformersGenerator(data.load_model(store), data.preprocessor, sampling)


class Teacher:
    """Adds a teacher's top-k log-probs to rollouts, so that distillation need not hold the teacher in memory."""

    def __init__(self, data: JobData, name: str, count: int) -> None:
        check_teacher(name, student=data.model)
        store, self._preprocessor = open_huggingface(name).store, data.preprocessor
        self._count, self._model = min(count, data.model.arch.vocab), data.load_model(store)
        self.description = [store.fingerprint[:16], self._count]

    @torch.no_grad()
    def annotate(self, prompt: Prompt, rollouts: list[dict[str, Any]]) -> None:
        own_prompt = prompt.reader.teachers_prompt(prompt.columns)
        encoded = self._preprocessor(own_prompt) if own_prompt else prompt.encoded
        for rollout in rollouts:
            if "token_ids" not in rollout:
                raise UserError("--teacher-checkpoint needs the sampled token ids, and the server gives none.")
            logits = response_logits(self._model, encoded, self._preprocessor, np.array(rollout["token_ids"]))
            top = logits.log_softmax(1).topk(self._count)
            rollout["top_token_ids"] = top.indices.tolist()
            rollout["top_logprobs"] = top.values.double().round(decimals=6).tolist()


@dataclass(frozen=True)
class RolloutJob:
    data: JobData
    generator: Generator
    rewards: Rewards
    teacher: Teacher | None
    folder: Path  # of the output

    def run(self, journal: Journal) -> dict[str, str]:
        """Sample for each prompt that `journal` lacks. Returns the lines of the report."""
        resumed = len(journal.done)
        seen: list[tuple[float, bool]] = []

        def record(prompt: Prompt) -> list[dict[str, Any]]:
            rollouts = self._rollouts(prompt)
            seen.extend((each.get("reward", np.nan), each["finish_reason"] == "length") for each in rollouts)
            return [prompt.record(rollouts, self.folder, self.data.cfg.dataset)]

        total = len(np.unique(self.data.selection.train.indices))
        with self.data.console.counting("Sampling", total=max(0, total - resumed)) as advance:
            work = with_bad_example_policy(self.data, record)
            journal.fill(read_prompts(self.data), work, threads=self.generator.concurrency, advance=advance)
        report = {"Prompts": f"{journal.lines - resumed:,} sampled, and {resumed:,} found done"}
        if seen:
            reward, truncated = np.mean(seen, axis=0)
            report["Rollouts"] = f"{len(seen):,}, of which {truncated:.1%} hit --max-new-tokens"
            if self.rewards.named:
                report["Mean reward"] = f"{reward:.3f}"
        return report

    def _rollouts(self, prompt: Prompt) -> list[dict[str, Any]]:
        cfg = self.data.cfg
        request = Request(prompt.sample, prompt.encoded, cfg.generation.num_generations, prompt.seed(cfg.train.seed))
        rollouts = prompt.scored(self.generator.generate([request])[0], self.rewards, cfg.generation.temperature)
        if self.teacher:
            self.teacher.annotate(prompt, rollouts)
        return rollouts
