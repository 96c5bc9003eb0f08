"""Notice a run that does not learn, and say why. An online one is warned within a few steps, and then stopped."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.config import Config
from megatron_mpo.console import Console
from megatron_mpo.data.batch_source import Work
from megatron_mpo.errors import StopBetweenSteps, UserError
from megatron_mpo.parallel.world import World
from megatron_mpo.records import ExampleKind
from megatron_mpo.resolve.resolved import make_objective
from megatron_mpo.rollout.rewards.functions import READ_TRUTH
from megatron_mpo.rollout.rounds import Score, Summary
from megatron_mpo.rollout.source import RolloutWork
from megatron_mpo.training.guards import SKIPPED_STEP
from megatron_mpo.training.state import Hook, RunState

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


def has_learning_rate(metrics: Mapping[str, float]) -> bool:
    """Whether any group of weights has one in the step whose metrics those are."""
    return any(value > 0 for name, value in metrics.items() if name.partition("/")[0] == "lr")


class WeightWatch(Hook):
    """Warns if a run's steps have changed no weight. `checksums` gives a sum for each of this rank's parameters."""

    def __init__(self, cfg: Config, checksums: Callable[[], list[int]], world: World) -> None:
        self._cfg, self._checksums, self._world, self._before = cfg, checksums, world, checksums()
        self._had_rate = self._had_gradient = False

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        has_rate = has_learning_rate(metrics)
        self._had_rate |= has_rate
        self._had_gradient |= has_rate and metrics.get("grad_norm", 0) > 0

    def after_steps(self, last: Work | None) -> None:
        if last and (reason := self.why_unchanged()):
            self._world.console.say(f"Warning: no weight has changed, because {reason}.")

    def why_unchanged(self) -> str | None:
        """None if a weight has changed. Every rank must call it."""
        if any(self._world.all_gather(self._checksums() != self._before)):
            return None
        if not self._had_rate:
            advice = ". A warm-up starts at 0: take more steps, or pass --lr-warmup-iters 0"
            return "the learning rate was 0 at every step" + (advice if self._cfg.optimizer.lr else "")
        if not self._had_gradient:
            return "the gradient was 0 at every step with a learning rate"
        return f"the updates are too small for {self._cfg.model.precision}. Raise --lr"


class LearningWatch(Hook):
    """Stops an online run that cannot learn. A step is *idle* if it has no reward signal, gradient or learning rate.

    The count of idle steps is not saved, so a run that is resumed gets as many tries again.
    """

    def __init__(self, state: RunState, cfg: Config, weights: WeightWatch, console: Console) -> None:
        self._state, self._cfg, self._weights, self._console = state, cfg, weights, console
        objective = make_objective(cfg)
        self._example_kind, self._compares_rewards = objective.example_kind, objective.compares_rewards
        self._drops_cut_off = self._example_kind is ExampleKind.PAIRS or cfg.objective.mask_truncated
        self._why_not: str | None = "it has taken no step"  # None once the run has learned anything
        self._before, self._idle = Tally(), Tally()  # the idle steps are the latest, in a row
        self._best_idle_reward, self._has_warned = -math.inf, False
        self._has_paid: dict[str, bool] = {}  # in the idle steps, for each reward that reads a ground truth
        self._recent: Tally | None = Tally()  # None once it has warned of responses that are cut off
        self._cause = ""

    def state_dict(self) -> dict[str, Any]:
        return {"learning": {"tally": dataclasses.asdict(self._before + self._idle), "why_not": self._why_not}}

    def restore(self, checkpoint: DistributedStore) -> None:
        state = checkpoint.manifest.get("learning", {"tally": {}, "why_not": None})
        self._before, self._why_not = Tally(**state["tally"]), state["why_not"]

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        assert isinstance(work, RolloutWork)
        rollouts, place = work.rollouts, work.step - work.rollouts.first_step
        groups = [each.summary for each in rollouts.groups(work.step)] + ([] if place else rollouts.dropped)
        is_repeat = place >= len(rollouts.batches)  # a further pass over the groups
        if SKIPPED_STEP in metrics:
            return
        tally, has_rate = self._tally(groups), has_learning_rate(metrics)
        self._idle += Tally(steps=1) if is_repeat else tally
        if tally.with_signal and has_rate and metrics.get("grad_norm"):
            self._before, self._idle = self._before + self._idle, Tally()
            self._best_idle_reward, self._has_warned, self._has_paid = -math.inf, False, {}
            if self._why_not:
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

    def before_step(self) -> None:
        """Begin no round after more idle steps than chance explains, unless the run has solved its prompts."""
        if not self._state.is_due(self._cfg.online.round_steps):
            return
        if self._idle.steps >= STOP_STEPS and self._idle.prompts >= self._patience and not self._has_improved:
            raise StopBetweenSteps(
                f"The run cannot learn, so it has stopped: {self._describe_idle()}. If that was chance, run the same "
                "command again to go on."
            )

    def check_result(self) -> None:
        """Fail a run that has ended without learning, unless it was a trial of a step or two with no export."""
        if not self._why_not:
            return
        if self._cfg.checkpoint.exports:
            raise UserError(f"The run has learned nothing, so nothing is exported: {self._why_not}.")
        if self._state.steps >= WARN_STEPS:
            raise UserError(f"The run has learned nothing: {self._why_not}.")
        self._console.say(f"Warning: the run has learned nothing: {self._why_not}.")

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

    def _note_idle_rewards(self, rollouts: list[Score]) -> None:
        for rollout in rollouts:
            if rollout.reward is not None:
                self._best_idle_reward = max(self._best_idle_reward, rollout.reward)
            for name, value in (rollout.rewards or {}).items():
                if name in READ_TRUTH:
                    self._has_paid[name] = self._has_paid.get(name, False) or bool(value)

    def _trained_on(self, group: Summary) -> list[Score]:
        return [each for each in group.scores if not (self._drops_cut_off and each.truncated)]

    def _tally(self, groups: Sequence[Summary]) -> Tally:
        rollouts = [rollout for group in groups for rollout in group.scores]
        rewards = [each.reward for each in rollouts if each.reward is not None]
        return Tally(
            steps=1,
            prompts=len(groups),
            with_signal=sum(
                bool(self._trained_on(group)) and (not self._compares_rewards or group.has_signal) for group in groups
            ),
            responses=len(rollouts),
            cut_off=sum(each.truncated for each in rollouts),
            rewarded=len(rewards),
            reward=sum(rewards),
        )

    def _warn_if_idle(self) -> None:
        is_notable = self._why_not or self._idle.prompts >= self._patience / 2
        if self._idle.steps >= WARN_STEPS and is_notable and not self._has_warned:
            self._has_warned = True
            limit = f" The run will stop if that lasts for {STOP_STEPS} steps and {self._patience:,} prompts."
            self._console.say(f"Warning: {self._describe_idle()}.{'' if self._has_improved else limit}")

    def _warn_if_cut_off(self, tally: Tally) -> None:
        if self._recent is None or not self._drops_cut_off:
            return
        self._recent = recent = self._recent + tally
        if recent.steps >= WARN_STEPS and recent.responses >= FEWEST_RESPONSES:
            self._recent = Tally()
            if recent.cut_off_share >= MOSTLY_CUT_OFF and not self._has_warned:
                self._recent = None
                self._console.say(f"Warning: the run learns from little: {self._describe_cut_off(recent)}.")

    def _describe_idle(self) -> str:
        idle = self._idle
        return f"the last {idle.steps} steps, of {idle.prompts:,} prompts, have taught nothing, because {self._cause}"

    def _why_no_update(self, *, has_rate: bool) -> str:
        if not has_rate:
            return "the learning rate is 0. Raise --lr or, since a warm-up starts at 0, take more steps"
        if self._cfg.checkpoint.teacher_checkpoint:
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
