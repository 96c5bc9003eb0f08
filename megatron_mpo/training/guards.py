"""Limit what a run may pass over: examples whose media go bad under it, and steps whose loss cannot be trusted."""

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.checkpoint.stateful import Stateful
from megatron_mpo.config.schema import OnlineConfig, TrainConfig
from megatron_mpo.data.batch_source import Work
from megatron_mpo.data.cache.catalog import SkippedExample
from megatron_mpo.data.dataset import BadExamples
from megatron_mpo.errors import StopBetweenSteps
from megatron_mpo.objectives.grpo import LOGPROB_DIFFERENCE
from megatron_mpo.records import BatchOutput
from megatron_mpo.rollout.rewards.functions import BAD_TRUTH

RECENT_EXAMPLES = 100
FEWEST_LOST = 3  # one or two bad files are no outage, however small the data is
RECENT_LOSSES, FEWEST_LOSSES = 100, 5
SKIPPED_STEP = "skipped"  # a metric that only a skipped step has


class Guards(Stateful):
    """Counts lost examples and skipped steps, and stops the run at their limits. All ranks have the same state."""

    def __init__(self, options: TrainConfig, online: OnlineConfig, *, sampler_causes: str = "") -> None:
        """`sampler_causes` says why an online run's sampler might differ from the trainer."""
        self._options, self._online, self._sampler_causes = options, online, sampler_causes
        self.lost_examples = self.skipped_steps = 0
        self.fault = ""  # of the latest step that was skipped
        self._losses: collections.deque[float] = collections.deque(maxlen=RECENT_LOSSES)
        self._recent: collections.deque[tuple[int, list[SkippedExample]]] = collections.deque()

    def state_dict(self) -> dict[str, Any]:
        counts = {"lost_examples": self.lost_examples, "skipped_steps": self.skipped_steps}
        return {"guard": counts | {"losses": list(self._losses)}}

    def restore(self, checkpoint: DistributedStore) -> None:
        state = checkpoint.manifest.get("guard", {})
        self.lost_examples, self.skipped_steps = state.get("lost_examples", 0), state.get("skipped_steps", 0)
        self._losses.extend(state.get("losses", ()))

    def admit(self, work: Work) -> None:
        """Raise `BadExamples` if, with the next step's, too many of the recent examples are lost."""
        lost = _gone_bad(work.lost)
        self._recent.append((work.kept + len(lost), lost))
        while sum(size for size, _ in self._recent) - self._recent[0][0] >= RECENT_EXAMPLES:
            self._recent.popleft()
        if lost:
            problems = [each for _, of_step in self._recent for each in of_step]
            check_lost(problems, sum(size for size, _ in self._recent), self._options, which="the latest")

    def judge(self, work: Work, output: BatchOutput) -> str | None:
        """What is wrong with a step's loss, if anything. A sampler that disagrees with the trainer stops the run."""
        # In a round's later steps the policy has moved on.
        if work.is_fresh and (difference := output.metrics.get(LOGPROB_DIFFERENCE, 0)) > self._online.max_logprob_gap:
            drift = " So can a policy that moves too far within --max-staleness." if self._online.max_staleness else ""
            raise StopBetweenSteps(
                f"At step {work.step} the sampler's log-probs differ from the trainer's by {difference:.3g} a token, "
                f"which is over --max-logprob-gap {self._online.max_logprob_gap:g}. The run has stopped, and that step "
                f"has changed no weight. {self._sampler_causes}{drift}"
            )
        if not math.isfinite(loss := output.metrics["loss"]):
            return describe_non_finite(loss, output.non_finite_origins)
        factor, highest = self._options.loss_spike_factor, max(self._losses, default=0.0)
        if factor and len(self._losses) >= FEWEST_LOSSES and abs(loss) > factor * highest > 0:
            return (
                f"the loss is {loss:.4g}, over --loss-spike-factor {factor:g} times the recent highest, {highest:.4g}"
            )
        return None

    def end_step(self, work: Work, metrics: Mapping[str, float]) -> None:
        self.lost_examples += len(_gone_bad(work.lost))
        if "grad_norm" in metrics:
            self._losses.append(abs(metrics["loss"]))

    def skip(self, step: int, fault: str) -> dict[str, float]:
        """Count a step as skipped and return the metric that says so, or stop the run if no more may be."""
        if self.skipped_steps >= (most := self._options.max_skipped_steps):
            used = f" It has already skipped {self.skipped_steps}, as --max-skipped-steps allows." if most else ""
            raise StopBetweenSteps(
                f"At step {step} {fault}. The run has stopped, and that step has changed no weight.{used} Check the "
                "starting weights and the examples, lower --lr or --beta, or raise --max-skipped-steps. If the step "
                "before has spoiled the weights, --load an earlier checkpoint."
            )
        self.skipped_steps, self.fault = self.skipped_steps + 1, fault
        return {SKIPPED_STEP: 1}

    def summary(self) -> str | None:
        counts = {"step{}": self.skipped_steps, "example{} with unreadable media": self.lost_examples}
        parts = [f"{count:,} {what.format('s' if count > 1 else '')}" for what, count in counts.items() if count]
        return f"The run skipped {' and '.join(parts)}." if parts else None


def describe_non_finite(loss: float, origins: Sequence[str]) -> str:
    return f"the loss is {loss}, in {len(origins)} examples such as {', '.join(origins[:3])}"


def _gone_bad(problems: Collection[SkippedExample]) -> list[SkippedExample]:
    """Without the unusable ground truths, which were held to --max-skipped-fraction before anything was sampled."""
    return [each for each in problems if each.cause != BAD_TRUTH]


def check_lost(lost: Collection[SkippedExample], total: int, options: TrainConfig, *, which: str) -> None:
    lost = _gone_bad(lost)
    if len(set(lost)) >= FEWEST_LOST and len(lost) > options.max_lost_fraction * total:
        raise BadExamples(
            f"{len(lost):,} of {which} {total:,} examples have gone bad since the run began, which is over "
            f"--max-lost-fraction {options.max_lost_fraction:g}. The first is {next(iter(lost))}. "
            "Restore the media, and run the same command again."
        )
