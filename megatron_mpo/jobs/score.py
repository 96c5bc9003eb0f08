"""The score-rollouts command: copy a rollouts file, with new rewards in place of any that it has."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from megatron_mpo.config import Config
from megatron_mpo.data.cache.indexer import renames_of
from megatron_mpo.data.formats.rollouts import read_rollouts
from megatron_mpo.data.readers.containers import column_name
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.job_data import JobData, prompt_data, read_prompts, with_bad_example_policy
from megatron_mpo.jobs.journal import Records, open_journal
from megatron_mpo.jobs.opening import prompts_of
from megatron_mpo.jobs.sample import (
    check_rewards,
    code_settings,
    prompt_settings,
    reward_facts,
    reward_settings,
    unusable_prompts,
)
from megatron_mpo.records import ExampleKind, Trajectory
from megatron_mpo.rollout.groups import TrajectoryGroup
from megatron_mpo.rollout.prompts import Prompts, RolloutPrompt
from megatron_mpo.rollout.trl_forms import group_of


def score_rollouts(cfg: Config, output: Path) -> None:
    if not cfg.generation.rewards:
        raise UserError("Give the rewards to compute with --rewards.")
    check_rewards(cfg)
    data = prompt_data("score-rollouts", cfg, output)
    with contextlib.closing(prompts_of(data.cfg, data.selection, data.preprocessor)) as prompts:
        for name in (name for name, each in prompts.rewards.named.items() if each.reads_environments):
            raise UserError(f"The reward {name} reads environments, which stored episodes no longer have.")
        _score_into(output, data, prompts)


def _score_into(output: Path, data: JobData, prompts: Prompts) -> None:
    cfg, rewards, skipped = data.cfg, list[float | None](), unusable_prompts(data, prompts)
    settings = reward_settings(cfg) | code_settings(cfg, prompts.rewards) | prompt_settings(data)
    renames = renames_of(cfg.dataset)

    def start(prompt: RolloutPrompt) -> list[Trajectory]:
        stored = read_rollouts(prompt.columns, ExampleKind.RESPONSES)
        own = [prompts.encoded_again(prompt, dataclasses.replace(each, text=text)) for text, each in stored]
        return prompts.rewards.start(group_of(prompts, prompt, own, step=0))()

    def record(prompt: RolloutPrompt, started: list[Trajectory]) -> Records:
        if not started:
            return []
        scored = prompts.rewards.complete(group_of(prompts, prompt, started, step=0))
        rewards.extend(each.reward for each in scored)
        column = next(name for name in prompt.original if renames.get(each := column_name(name), each) == "rollouts")
        rollouts = [
            fields | {"reward": each.reward, "rewards": each.rewards} | ({"extra": each.extra} if each.extra else {})
            for fields, each in zip(prompt.original[column], scored, strict=True)
        ]
        return [TrajectoryGroup(prompt, scored, seed=0).columns_in(output.parent, cfg.dataset) | {column: rollouts}]

    with open_journal(output, "scoring", settings) as journal:
        if journal.done and (stale := journal.done - {each.key for each in read_prompts(data)}):
            raise UserError(
                f"{output} holds {len(stale):,} prompts whose rollouts are not in --data-path, or have changed. Name "
                "another --output."
            )
        resumed, total = len(journal.done), len(np.unique(data.selection.train.indices)) - len(skipped)
        usable = (each for each in read_prompts(data) if each.index not in skipped)
        with data.console.counting("Scoring", total=max(0, total - resumed)) as advance:
            work, threads = with_bad_example_policy(data, start), cfg.generation.concurrency
            journal.fill(usable, work, finish=record, threads=threads, advance=advance)
        facts = {"Prompts": f"{journal.lines - resumed:,} scored, and {resumed:,} found done"}
        data.console.facts(facts | reward_facts(rewards) | {"Wrote": str(output)})
