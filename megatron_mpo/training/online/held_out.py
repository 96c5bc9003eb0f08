"""Generate a response to each held-out prompt, and reward it."""

from collections.abc import Collection, Sequence

from megatron_mpo.generation.generator import RolloutFields, Sampling
from megatron_mpo.records import Generated
from megatron_mpo.training.batches import OnSkip
from megatron_mpo.training.context import TrainContext
from megatron_mpo.training.online.groups import GroupSampler, known_means, reward_metrics
from megatron_mpo.training.online.sampler import Sampler


def generate_held_out(
    context: TrainContext, sampler: Sampler, sampling: Sampling, indices: Sequence[int], on_skip: OnSkip
) -> dict[int, Generated]:
    """A response to the prompt of each of the catalog's examples `indices`. Its seed follows from the prompt alone."""
    keys, seed = context.data.catalog.summaries["prompt_key"], context.config.cfg.train.seed
    seeds = [hash((seed, int(keys[index]))) % 2**31 for index in indices]
    groups = GroupSampler(context, sampler, sampling, group_size=1).submit(indices, seeds, on_skip)()
    return {group.prompt.index: _generated(group.rollouts[0]) for group in groups}


def generated_metrics(responses: Collection[Generated]) -> dict[str, float]:
    """The means over some responses. `generated/accuracy` is that of the `answer` reward."""
    return known_means(response.metrics for response in responses)


def _generated(response: RolloutFields) -> Generated:
    values = {
        **({"accuracy": response["rewards"]["answer"]} if "answer" in response["rewards"] else {}),
        **reward_metrics(response),
        "mean_length": len(response["token_ids"]),
        "clipped_ratio": response["finish_reason"] == "length",
    }
    return Generated(response["text"], {f"generated/{name}": float(value) for name, value in values.items()})
