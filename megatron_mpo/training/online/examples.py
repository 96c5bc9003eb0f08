"""Turn a sampled group into the examples that a loss takes: the group whole, or pairs of its responses."""

import dataclasses
import random
from collections.abc import Sequence

import numpy as np

from megatron_mpo.generation.generator import RolloutFields
from megatron_mpo.generation.pairs import ranked_pairs
from megatron_mpo.records import Example, ExampleKind, Rollout
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.groups import Group

OLD_LOGPROBS = "old_logprobs"  # a rollout's field: the trainer's own log-probs at the start of the round


def examples_of(group: Group, context: TrainContext) -> list[Example]:
    """The examples of a group. They share one prompt and their common responses in the step's prefix tree."""
    example_kind, prompt = context.config.objective.example_kind, group.prompt.encoded
    (handle,) = context.data.train.examples(np.array([group.prompt.index]))

    def example(rollouts: Sequence[RolloutFields]) -> Example:
        responses = tuple(np.array(rollout["token_ids"], np.int32) for rollout in rollouts)
        sample = dataclasses.replace(prompt, responses=responses, rollouts=tuple(map(_recorded, rollouts)))
        return dataclasses.replace(handle, load=lambda: (sample,))

    if example_kind is ExampleKind.PAIRS:
        return [example(pair) for pair in _pairs(group, context)]
    return [example(group.rollouts)]


def has_reward_signal(group: Group, context: TrainContext) -> bool:
    """Whether the loss has a better and a worse response of the group to compare."""
    if context.config.objective.example_kind is ExampleKind.PAIRS:
        return bool(_pairs(group, context))
    return len(set(group.rewards)) > 1


def _pairs(group: Group, context: TrainContext) -> list[tuple[RolloutFields, RolloutFields]]:
    """A response that was cut off is in no pair, as in build-pairs: a pair also trains where a response ends."""
    whole = {
        each["text"]: each for each in group.rollouts if each["text"].strip() and each["finish_reason"] != "length"
    }
    rewards = {text: rollout["reward"] for text, rollout in whole.items()}
    pairs = ranked_pairs(rewards, context.config.cfg.pairs.max_pairs, random.Random(group.seed))
    return [(whole[chosen], whole[rejected]) for chosen, rejected in pairs]


def _recorded(rollout: RolloutFields) -> Rollout:
    return Rollout(
        reward=rollout.get("reward"),
        truncated=rollout["finish_reason"] == "length",
        temperature=rollout["temperature"],
        logprobs=np.array(rollout[OLD_LOGPROBS], np.float32) if OLD_LOGPROBS in rollout else None,
        sampler_logprobs=np.array(rollout["logprobs"], np.float32),
    )
