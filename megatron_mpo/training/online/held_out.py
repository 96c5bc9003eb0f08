"""Generate a greedy response to each held-out prompt, and reward it."""

import statistics
from collections.abc import Callable, Collection

import numpy as np

from megatron_mpo.generation.generator import RolloutFields, Sampling
from megatron_mpo.training.batches import OnSkip
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.groups import GroupSampler
from megatron_mpo.training.online.sampler import Sampler

PROMPTS_AT_ONCE = 1024  # a signal is heeded between two such parts


def generate_held_out(
    context: TrainContext, sampler: Sampler, on_skip: OnSkip, *, should_stop: Callable[[], object]
) -> dict[int, RolloutFields] | None:
    """The response to each distinct held-out prompt, by its example's index in the catalog. None if `should_stop`."""
    cfg, indices = context.config.cfg, context.data.valid.indices
    if batches := cfg.validation.eval_iters:
        indices = indices[: batches * cfg.train.global_batch_size]
    _, firsts = np.unique(context.data.catalog.summaries["prompt_key"][indices], return_index=True)
    distinct = indices[np.sort(firsts)].tolist()
    greedy = GroupSampler(context, sampler, Sampling(cfg.generation.max_new_tokens, 0.0, 1.0), group_size=1)
    responses: dict[int, RolloutFields] = {}
    for start in range(0, len(distinct), PROMPTS_AT_ONCE):
        if should_stop():
            return None
        part = distinct[start : start + PROMPTS_AT_ONCE]
        responses |= {each.prompt.index: each.rollouts[0] for each in greedy.submit(part, [0] * len(part), on_skip)()}
    return responses


def generated_metrics(responses: Collection[RolloutFields]) -> dict[str, float]:
    """The means over some responses. `generated/accuracy` is that of the `answer` reward."""
    values = [_metrics_of(response) for response in responses]
    return {f"generated/{name}": statistics.fmean(each[name] for each in values) for name in next(iter(values), ())}


def _metrics_of(response: RolloutFields) -> dict[str, float]:
    return {
        **({"accuracy": response["rewards"]["answer"]} if "answer" in response["rewards"] else {}),
        "reward": response["reward"],
        **{f"rewards/{name}/mean": value for name, value in response["rewards"].items()},
        "mean_length": len(response["token_ids"]),
        "clipped_ratio": response["finish_reason"] == "length",
    }
