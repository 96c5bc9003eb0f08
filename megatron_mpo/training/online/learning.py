"""Notice an online run that cannot learn: say why within a few steps, and then stop it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.errors import StopBetweenSteps, UserError
from megatron_mpo.generation.rewards.weighted import READ_TRUTH
from megatron_mpo.records import ExampleKind
from megatron_mpo.training.online.examples import has_reward_signal
from megatron_mpo.training.online.groups import Group
from megatron_mpo.training.preflight import EXPORTS
from megatron_mpo.training.trainer import SKIPPED_STEP, Trainer
from megatron_mpo.training.weight_watch import WeightWatch, has_learning_rate

WARN_STEPS, STOP_STEPS = 3, 10
STOP_PROMPTS = 256  # if 1 prompt in 30 has a reward signal, this many in a row have none in 1 run of 6,000
STOP_INTERVALS = 20  # times the run's own mean number of prompts from one signal to the next. Chance gives e^-20
MOSTLY_CUT_OFF, FEWEST_RESPONSES = 0.9, 64


@dataclass(frozen=True)
class Tally:
    """Sums over some steps."""

    steps: int = 0
    prompts: int = 0
    with_signal: int = 0  # prompts whose responses give the loss something to learn
    responses: int = 0
    cut_off: int = 0
    rewarded: int = 0
    reward: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(value + getattr(other, name) for name, value in vars(self).items()))

    @property
    def cut_off_share(self) -> float:
        return self.cut_off / max(self.responses, 1)


class LearningWatch:
    """A step is *idle* if it has no reward signal, no gradient or no learning rate. All ranks have the same state.

    The count of idle steps is not saved, so a run that is resumed gets as many tries again.
    """

    def __init__(self, trainer: Trainer, state: Mapping[str, Any] | None) -> None:
        """`state` is None at a run's start, and in a checkpoint of a release that kept none."""
        self._context, self._cfg = trainer.context, trainer.context.config.cfg
        self._example_kind = self._context.config.objective.example_kind
        self._drops_cut_off = self._example_kind is ExampleKind.PAIRS or self._cfg.objective.mask_truncated
        state = state or {"tally": {}, "why_not": None if trainer.step else "it has taken no step"}
        self._why_not: str | None = state["why_not"]  # None once the run has learned anything
        self._weights = WeightWatch(trainer) if self._why_not else None
        self._before, self._idle = Tally(**state["tally"]), Tally()  # the idle steps are the latest, in a row
        self._best_idle_reward, self._has_warned = -math.inf, False
        self._has_paid: dict[str, bool] = {}  # in the idle steps, for each reward that reads a ground truth
        self._recent: Tally | None = Tally()  # None once it has warned of responses that are cut off
        self._cause = ""

    def state_dict(self) -> dict[str, Any]:
        return {"tally": dataclasses.asdict(self._before + self._idle), "why_not": self._why_not}

    def add(self, groups: Sequence[Group], metrics: Mapping[str, float], *, is_repeat: bool = False) -> None:
        """Take in a step, with the groups that were sampled for it. A further pass over them `is_repeat`."""
        if SKIPPED_STEP in metrics:
            return
        tally, has_rate = self._tally(groups), has_learning_rate(metrics)
        self._idle += Tally(steps=1) if is_repeat else tally
        if self._weights:
            self._weights.add(metrics)
        if tally.with_signal and has_rate and metrics.get("grad_norm"):
            self._before, self._idle = self._before + self._idle, Tally()
            self._best_idle_reward, self._has_warned, self._has_paid = -math.inf, False, {}
            if self._why_not and self._weights:
                self._why_not = self._weights.why_unchanged()
        else:
            self._note_idle_rewards([each for group in groups for each in self._trained_on(group)])
            if tally.with_signal:
                self._cause = self._why_no_update(has_rate=has_rate)
            else:
                self._cause = self._why_no_signal(self._idle if self._idle.responses else tally)
            self._why_not = self._why_not and self._cause
            self._warn_if_idle()
        if not is_repeat:
            self._warn_if_cut_off(tally)

    def check(self) -> None:
        """Stop the run if it has been idle for longer than chance explains, unless it has solved its prompts."""
        if self._idle.steps >= STOP_STEPS and self._idle.prompts >= self._patience and not self._has_improved:
            raise StopBetweenSteps(
                f"The run cannot learn, so it has stopped: {self._describe_idle()}. If that was chance, run the same "
                "command again to go on."
            )

    def check_result(self) -> None:
        """Fail a run that has ended without learning, unless it was a trial of a step or two with no export."""
        if not self._why_not:
            return
        if any(getattr(self._cfg.checkpoint, name) for name in EXPORTS):
            raise UserError(f"The run has learned nothing, so nothing is exported: {self._why_not}.")
        if self._context.steps >= WARN_STEPS:
            raise UserError(f"The run has learned nothing: {self._why_not}.")
        self._context.console.say(f"Warning: the run has learned nothing: {self._why_not}.")

    @property
    def _patience(self) -> int:
        """The prompts that idle steps must have sampled before the run stops."""
        before = self._before
        return max(STOP_PROMPTS, STOP_INTERVALS * before.prompts // before.with_signal if before.with_signal else 0)

    @property
    def _has_improved(self) -> bool:
        """Whether the idle steps have had a response that beats the run's earlier mean, as solved prompts do.

        A run that earns nothing from its ground truths has solved no prompt, whatever it has learned of a format.
        """
        earlier = self._before.reward / self._before.rewarded if self._before.rewarded else -math.inf
        return not self._why_not and self._best_idle_reward > earlier and all(self._has_paid.values())

    def _note_idle_rewards(self, rollouts: list[dict[str, Any]]) -> None:
        for rollout in rollouts:
            if rollout.get("reward") is not None:
                self._best_idle_reward = max(self._best_idle_reward, rollout["reward"])
            for name, value in rollout.get("rewards", {}).items():
                if name in READ_TRUTH:
                    self._has_paid[name] = self._has_paid.get(name, False) or bool(value)

    def _trained_on(self, group: Group) -> list[dict[str, Any]]:
        return [each for each in group.rollouts if not (self._drops_cut_off and each["finish_reason"] == "length")]

    def _tally(self, groups: Sequence[Group]) -> Tally:
        compares = self._example_kind in (ExampleKind.REWARDED, ExampleKind.PAIRS)
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        rewards = [each["reward"] for each in rollouts if each.get("reward") is not None]
        return Tally(
            steps=1,
            prompts=len(groups),
            with_signal=sum(
                bool(self._trained_on(group)) and (not compares or has_reward_signal(group, self._context))
                for group in groups
            ),
            responses=len(rollouts),
            cut_off=sum(each["finish_reason"] == "length" for each in rollouts),
            rewarded=len(rewards),
            reward=sum(rewards),
        )

    def _warn_if_idle(self) -> None:
        is_notable = self._why_not or self._idle.prompts >= self._patience / 2
        if self._idle.steps >= WARN_STEPS and is_notable and not self._has_warned:
            self._has_warned = True
            limit = f" The run will stop if that lasts for {STOP_STEPS} steps and {self._patience:,} prompts."
            self._context.console.say(f"Warning: {self._describe_idle()}.{'' if self._has_improved else limit}")

    def _warn_if_cut_off(self, tally: Tally) -> None:
        if self._recent is None or not self._drops_cut_off:
            return
        self._recent = recent = self._recent + tally
        if recent.steps >= WARN_STEPS and recent.responses >= FEWEST_RESPONSES:
            self._recent = Tally()
            if recent.cut_off_share >= MOSTLY_CUT_OFF and not self._has_warned:
                self._recent = None
                self._context.console.say(f"Warning: the run learns from little: {self._describe_cut_off(recent)}.")

    def _describe_idle(self) -> str:
        idle = self._idle
        return f"the last {idle.steps} steps, of {idle.prompts:,} prompts, have taught nothing, because {self._cause}"

    def _why_no_update(self, *, has_rate: bool) -> str:
        if not has_rate:
            return "the learning rate is 0. Raise --lr or, since a warm-up starts at 0, take more steps"
        if self._context.config.teacher:
            return "the gradient is 0. See that the teacher differs from the student"
        return "the gradient is 0. See --loss-weights, and which weights are frozen"

    def _why_no_signal(self, idle: Tally) -> str:
        if not idle.responses:
            return "no prompt could be sampled"
        if not idle.rewarded:
            return "every reward is None. See that the reward functions return their scores"
        if idle.cut_off_share >= MOSTLY_CUT_OFF:
            return self._describe_cut_off(idle)
        fault = (
            "no prompt gives a pair, since its whole" if self._example_kind is ExampleKind.PAIRS else "each prompt's"
        )
        unpaid = "".join(f"The {name} reward is 0 for all. " for name, paid in self._has_paid.items() if not paid)
        return (
            f"{fault} responses have equal rewards. Their mean is {idle.reward / idle.rewarded:.3g}, and "
            f"{idle.cut_off_share:.0%} are cut off. {unpaid}Check --rewards against the responses in the samples "
            "folder of --save. If the rewards are right, the prompts are too hard or too easy, or --temperature is "
            "too low"
        )

    def _describe_cut_off(self, tally: Tally) -> str:
        effect = (
            "those are in no pair" if self._example_kind is ExampleKind.PAIRS else "--mask-truncated leaves those out"
        )
        return (
            f"{tally.cut_off:,} of {tally.responses:,} responses are cut off at --max-new-tokens "
            f"{self._cfg.generation.max_new_tokens}, and "
            f"{effect if self._drops_cut_off else 'the responses to each prompt have equal rewards'}. Raise "
            f"--max-new-tokens{'' if self._drops_cut_off else ', or check --rewards'}"
        )
