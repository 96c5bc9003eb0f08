"""The form of a rule on ignored options, and the conditions that several rules have in common."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from megatron_mpo.config.section import flag, is_url
from megatron_mpo.resolve import OptionContext


@dataclass(frozen=True)
class OptionRule:
    """When a job ignores some options."""

    options: Collection[str]
    when: Callable[[OptionContext], object]
    because: str  # a format string, with the job's `cfg`, its `loss` and its `model`
    default_passes: bool = False  # whether the user may still give the option its default value
    harmless: bool = False  # whether the run is what the user asked for all the same, so that it only says so


def needs(options: Collection[str], *any_of: str, default_passes: bool = False) -> OptionRule:
    """The options are ignored unless one of `any_of` is set."""
    listed = " or ".join(filter(None, (", ".join(map(flag, any_of[:-1])), flag(any_of[-1]))))
    return OptionRule(
        options, lambda job: not any(job[name] for name in any_of), f"there is no {listed}", default_passes
    )


def has_served_teacher(job: OptionContext) -> bool:
    return any(map(is_url, job.cfg.checkpoint.teachers.values()))


def has_server(job: OptionContext) -> bool:
    return bool(job["server"] or job["judge_server"] or is_url(job["reward_model"]) or has_served_teacher(job))
