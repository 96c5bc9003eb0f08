"""Sample a group for each request, and start its concurrent rewards while the others are still being sampled."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from megatron_mpo.data.limits import BadExample
from megatron_mpo.rollout.episodes import Episodes
from megatron_mpo.rollout.prompts import PromptRequest, Prompts
from megatron_mpo.rollout.sampler import Outcome, Play, Request, ResponseGenerator
from megatron_mpo.rollout.trl_forms import group_of


def play_of(prompts: Prompts) -> Play:
    episodes, start = Episodes(prompts) if prompts.toolbox else None, functools.partial(_start_rewards, prompts)

    def play(generator: ResponseGenerator, requests: Sequence[Request]) -> list[Outcome]:
        own = cast(Sequence[PromptRequest], requests)
        if episodes:
            waits = episodes(generator, own, then=start)
        else:
            with prompts.timeline.doing("sampling"):
                waits = [start(*pair) for pair in zip(own, generator.outcomes(own), strict=True)]
        with prompts.timeline.doing("rewards"):
            return [wait() for wait in waits]

    return play


def _start_rewards(prompts: Prompts, request: PromptRequest, outcome: Outcome) -> Callable[[], Outcome]:
    if isinstance(outcome, BadExample):
        return lambda: outcome
    return prompts.rewards.start(group_of(prompts, request.prompt, outcome, request.step))
