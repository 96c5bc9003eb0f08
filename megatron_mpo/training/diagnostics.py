"""Watch a run's metrics for the known failures of preference training, and warn of each once."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from megatron_mpo.checkpoint.distributed import DistributedStore
from megatron_mpo.console import Console
from megatron_mpo.data.batch_source import Work
from megatron_mpo.objectives.losses import LOSSES, Pairs
from megatron_mpo.objectives.preference import CHOSEN_LONGER, LONGER_PREFERRED
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.training.state import Hook

FEWEST_STEPS, FEWEST_EXAMPLES = 10, 64  # that a trend is judged on
SIGMAS = 4  # the tests are repeated at every step, so chance gets many tries
FALL_NATS, FALL_SHARE = 1.0, 0.1  # of a response's log-prob. Most healthy DPO runs lose a little
UNBIASED, BIASED, WHOLLY_BIASED = 0.6, 0.7, 0.95  # the share of pairs that length alone ranks correctly
ROUNDING = {"fp32": 1e-3, "bf16": 2e-2}  # how far two computations of a log-prob may differ, as a share of it
_COMPLETIONS = ("chosen", "rejected")


class Diagnostics(Hook):
    """Warns once of each known failure of preference training. All ranks have the same state."""

    def __init__(self, config: ResolvedConfig, weights: RunWeights, console: Console, *, examples: int) -> None:
        self._cfg, self._objective, self._console = config.cfg, config.objective, console
        self._distinct_examples, self._starts_as_reference = examples, _starts_as_reference(config, weights)
        self._window = max(FEWEST_STEPS, math.ceil(FEWEST_EXAMPLES / self._cfg.train.global_batch_size))
        self._recent: collections.deque[tuple[int, Mapping[str, float]]] = collections.deque(maxlen=2 * self._window)
        self._level = "rewards" if {"reference", "beta"} <= self._objective.uses else "logps"
        self._first: list[list[float]] = []  # `_levels` of the run's first steps
        self._warned: list[str] = []
        self._seen, self._longer = 0, 0.0  # pairs since the start or the resume, and those with a longer chosen one

    def state_dict(self) -> dict[str, Any]:
        return {"diagnostics": {"warned": self._warned, f"first {self._level}": self._first}}

    def restore(self, checkpoint: DistributedStore) -> None:
        state = checkpoint.manifest.get("diagnostics", {})
        self._warned, self._first = state.get("warned", []), state.get(f"first {self._level}", [])

    def after_step(self, work: Work, metrics: dict[str, float]) -> None:
        for warning in self.warnings(work.step, metrics, work.batch.num_examples):
            self._console.say(f"Warning: {warning}.")

    def warnings(self, step: int, metrics: Mapping[str, float], examples: int) -> Iterator[str]:
        """Take in a step, and yield the warnings that are new."""
        if not {"rewards/chosen", "logps/chosen", "grad_norm"} <= metrics.keys():  # another loss, or no update
            return
        self._recent.append((examples, metrics))
        self._seen, self._longer = self._seen + examples, self._longer + examples * metrics.get(CHOSEN_LONGER, 0)
        if len(self._first) < self._window:
            self._first.append(self._levels(metrics))
        found = {
            "first loss": self._first_loss(metrics) if step == 1 else None,
            "falling": self._falling() if step >= self._window else None,
            "length": self._length() if CHOSEN_LONGER in metrics else None,
        }
        for name, text in found.items():
            if text and name not in self._warned:
                self._warned.append(name)
                yield text

    def _levels(self, metrics: Mapping[str, float]) -> list[float]:
        """Each completion's log-prob, less any reference's, which takes out most of a batch's noise."""
        scale = self._cfg.objective.beta if self._level == "rewards" else 1
        return [metrics[f"{self._level}/{completion}"] / scale for completion in _COMPLETIONS]

    def _first_loss(self, metrics: Mapping[str, float]) -> str | None:
        """Before any update the policy is its reference, so every log-ratio is 0 but for rounding."""
        if not self._starts_as_reference:
            return None
        size = max(abs(metrics[f"logps/{completion}"]) for completion in _COMPLETIONS)
        slack, faults = ROUNDING[str(self._cfg.model.precision)] * (size + 5), []
        ratios = torch.tensor(list(itertools.product((0.0, -slack, slack), repeat=2)), dtype=torch.float64)
        pairs = Pairs(ratios, ratios, 0 * ratios, torch.ones_like(ratios), None, 0.0, self._cfg.objective)
        # A user's loss, and WPO's weights, depend on more than the log-ratios. The rewards still tell.
        for name in () if self._cfg.objective.use_weighting else self._objective.weights:
            if name in LOSSES and "reference" in LOSSES[name].uses:
                allowed, value = LOSSES[name].formula(pairs), metrics[f"loss/{name}"]
                if not allowed.min() - 1e-5 * (1 + value) <= value <= allowed.max() + 1e-5 * (1 + value):
                    faults.append(f"loss/{name} is {value:.4g}, where the formula gives {allowed[0]:.4g}")
        for completion, level in zip(_COMPLETIONS, self._levels(metrics), strict=True):
            if abs(level) > slack:
                faults.append(
                    f"rewards/{completion} is {metrics[f'rewards/{completion}']:.3g}, where the formula gives 0"
                )
        if not faults:
            return None
        advice = "Check that both are loaded from the weights that you meant, and compare a run with --precision fp32"
        if self._cfg.objective.reference == "cache":
            advice = "The cached scores may be wrong: compare a run with --reference model, or a new --data-cache-path"
        return (
            f"at the first step {faults[0]}. The policy starts as its reference, so the two should give each response "
            f"the same log-prob, and they do not. {advice}"
        )

    def _falling(self) -> str | None:
        # Other prompts, or newly sampled responses, have other log-probs whatever the policy does.
        is_comparable = self._starts_as_reference or self._cfg.dataset.shuffle
        if self._cfg.online.on_policy or not is_comparable or len(self._recent) < self._window:
            return None
        latest = [metrics for _, metrics in self._recent][-self._window :]
        before = [[0.0, 0.0]] * 2 if self._starts_as_reference else self._first
        completions = zip(zip(*before, strict=True), zip(*map(self._levels, latest), strict=True), strict=True)
        chosen, rejected = (_fall(then, now) for then, now in completions)
        start = statistics.fmean(metrics["logps/chosen"] for metrics in latest) + chosen
        if chosen < max(FALL_NATS, FALL_SHARE * abs(start)) or not rejected:
            return None
        advice = "Lower --lr, raise --beta, or stop earlier" if "beta" in self._objective.uses else "Lower --lr"
        if CHOSEN_LONGER in latest[0]:
            advice += ". More weight on an sft term holds the chosen responses up, as in --recipe mpo"
        return (
            f"the chosen responses are becoming less likely, along with the rejected. Over the last {self._window} "
            f"steps their log-prob is {chosen:.3g} lower than at the start, and that of the rejected {rejected:.3g} "
            f"lower. The probability goes to text that is in neither, so generation can get worse while the loss "
            f"improves. {advice}"
        )

    def _length(self) -> str | None:
        """The labels are judged on all the steps so far, and the policy, which changes, on the latest."""
        which, overall = "longer" if self._longer > self._seen / 2 else "shorter", self._longer / self._seen
        seen = sum(examples for examples, _ in self._recent)
        labels, policy = (
            sum(examples * metrics[key] for examples, metrics in self._recent) / seen
            for key in (CHOSEN_LONGER, LONGER_PREFERRED)
        )
        if which == "shorter":
            overall, labels, policy = 1 - overall, 1 - labels, 1 - policy
        if overall >= WHOLLY_BIASED and self._is_above(overall, UNBIASED, self._seen):
            evidence = "so the policy need learn nothing else"
        # A policy that ranks by content follows length no more often than the labels do. Halfway from there to always,
        # it is wrong on most of the pairs in which length misleads.
        elif overall >= BIASED and policy >= (1 + labels) / 2 and self._is_above(policy, labels, seen):
            evidence = f"and of late the policy prefers the {which} one in {policy:.0%}, even where that is rejected"
        else:
            return None
        return (
            f"length alone explains the preference. The chosen response is the {which} one in {overall:.0%} of "
            f"{self._seen:,} pairs, {evidence}. Unless you want {which} responses, add pairs that go the other way, or "
            "try --ld-alpha 0.5 or the loss sigmoid_norm. `megatron-mpo check-data` reports on the lengths"
        )

    def _is_above(self, share: float, rate: float, pairs: int) -> bool:
        """Whether `share` of some pairs is too many for a true `rate` to have given by chance."""
        count = min(pairs, self._distinct_examples)  # a second epoch is no new evidence
        return share - rate > SIGMAS * math.sqrt(max(0.0, rate * (1 - rate)) / count)


def _starts_as_reference(config: ResolvedConfig, weights: RunWeights) -> bool:
    """Whether the policy and the reference compute the same function at the first step."""
    cfg, objective = config.cfg, config.objective
    if not {"reference", "beta"} <= objective.uses or cfg.model.quantize or cfg.model.precision not in ROUNDING:
        return False
    has_trained_adapter = bool(weights.adapter and weights.adapter.initial_weights)  # a new one adds 0, dropout or not
    if weights.reference:
        return weights.reference.store.has_fingerprint(weights.pretrained.store.fingerprint) and not has_trained_adapter
    return not (has_trained_adapter and cfg.peft.lora_dropout)


def _fall(before: Sequence[float], after: Sequence[float]) -> float:
    """How much lower the mean has become, or 0 if the steps' scatter can explain that."""
    fall = statistics.fmean(before) - statistics.fmean(after)
    error = math.sqrt(sum(statistics.variance(each) / len(each) for each in (before, after)))
    return fall if fall > SIGMAS * error else 0.0
