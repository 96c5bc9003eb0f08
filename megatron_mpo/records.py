"""One frozen record for each stage that data passes through.

    example in a file -> Sample -> EncodedSample -> LossItem -> PackedBatch -> TokenLogprobs -> LossOutput

An *example* is what a step counts: a pair, a chat, or a prompt with its rollouts. A *sample* is one prompt with its
responses. An example is one sample, or one for each response where its responses do not share their prompt.
An *item* is a pair or a single response, as branches of the step's prefix trees: see `data/batching/prefix_tree.py`.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from megatron_mpo.errors import UserError
from megatron_mpo.replay import RouterReplay
from megatron_mpo.segments import Segments

Message = dict[str, Any]
"""A chat turn whose `content` is a list of {"type": "text", "text": ...}, {"type": "image"} and {"type": "video"}."""

Grid = tuple[int, int, int]
"""The size of an image or a video in patches: frames (or tiles), height, width. Attention stays within a frame."""


class ExampleKind(enum.Enum):
    """Which parts of each example a job reads."""

    PROMPTS = enum.auto()  # only the prompt
    CHOSEN = enum.auto()  # one response: a chat's, or a pair's chosen completion
    PAIRS = enum.auto()  # both completions of a pair
    UNPAIRED = enum.auto()  # one response, and whether it is desirable
    REWARDED = enum.auto()  # rollouts, each with its reward
    TEACHER_TOP_K = enum.auto()  # rollouts, each with a teacher's top-k log-probs
    RESPONSES = enum.auto()  # the rollouts if there are any, or else one response; also the teacher's prompt

    @property
    def is_rollouts(self) -> bool:
        """Whether every example must be a prompt with rollouts."""
        return self in (ExampleKind.REWARDED, ExampleKind.TEACHER_TOP_K)

    @property
    def completions(self) -> int:
        """How many responses an example must have."""
        return {ExampleKind.PROMPTS: 0, ExampleKind.PAIRS: 2}.get(self, 1)


def _moved(record: Any, device: torch.device, *names: str) -> Any:
    values = {name: value for name in names if (value := getattr(record, name)) is not None}
    return dataclasses.replace(record, **{name: value.to(device, non_blocking=True) for name, value in values.items()})


@dataclass(frozen=True)
class Media:
    """An image, a video file, or a video as a list of frames."""

    kind: Literal["image", "video", "frames"]
    files: tuple[str | bytes, ...]  # paths or contents; more than one only for frames
    fps: float | None = None  # frame rate of a list of frames
    clip: tuple[float, float] | None = None  # start and end, in seconds, of the part of a video to use
    min_pixels: int | None = None  # an image's own limits
    max_pixels: int | None = None
    checksum: int | None = dataclasses.field(default=None, compare=False, repr=False)  # of its files, when checked


@dataclass(frozen=True)
class Episode:
    """The turns of a trajectory that may call tools."""

    # What follows the prompt, in TRL's form. An image is a data URI, and a sampled turn has its `token_ids`.
    messages: tuple[dict[str, Any], ...]
    observation: list[dict[str, Any]] | None = None  # the parts that an environment's `reset` added to the prompt
    limit: str | None = None  # that ended it
    calls: int = 0  # also those whose results were taken back
    failures: int = 0
    sequences: "EncodedExample" = ()  # as it is trained on


@dataclass(frozen=True, eq=False)
class Nuclei:
    """For each of some sampled tokens, the tokens that top-p left it to be drawn from."""

    ids: np.ndarray  # int32, end to end
    sizes: np.ndarray  # [tokens] int32

    def __getitem__(self, span: slice) -> "Nuclei":
        start, sizes = self.sizes[: span.start].sum() if span.start else 0, self.sizes[span]
        return Nuclei(self.ids[start : start + sizes.sum()], sizes)

    @staticmethod
    def joined(parts: Sequence["Nuclei | None"]) -> "Nuclei | None":
        """None unless all the parts are known."""
        if not parts or len(known := [each for each in parts if each]) < len(parts):
            return None
        return Nuclei(np.concatenate([each.ids for each in known]), np.concatenate([each.sizes for each in known]))


@dataclass(frozen=True)
class Trajectory:
    """One sampled response or episode, from the sampler to the loss or to a rollouts file. What is not known is None.

    The tokens of an episode are those that were sampled, turn after turn, and its text is that of its last turn.
    A sampler gives the text, the tokens and their log-probs, and `TrajectoryGroup.rewarded` adds the rewards. In the
    data cache a sample's `responses` hold the tokens, and only what a loss reads is kept.
    """

    reward: float | None = None
    truncated: bool = False  # whether it was cut off at the limit on its length
    temperature: float | None = None
    prompt_checksum: int | None = None  # of the prompt that the log-probs are conditioned on; dropped once checked
    token_ids: np.ndarray | None = None  # [tokens] int32; encoding moves them into the sample's `responses`
    logprobs: np.ndarray | None = None  # [tokens] the old policy's, for GRPO's ratio: a file's, or the trainer's own
    sampler_logprobs: np.ndarray | None = None  # [tokens] as the sampler gave them
    top_token_ids: np.ndarray | None = None  # [tokens, k] int32
    top_logprobs: np.ndarray | None = None  # [tokens, k] under a teacher
    text: str = ""
    rewards: dict[str, float | None] | None = None  # each reward function's own value; `reward` is their weighted sum
    weight_version: int | None = None  # the optimizer steps that the sampler's weights had taken, at its first token
    weight_versions: np.ndarray | None = None  # [tokens] at each token, if the weights were updated as it was sampled
    # For each of its sequences, every input's experts, image tokens included: [inputs, MoE layers, top k]
    routed_experts: tuple[np.ndarray, ...] = ()
    nuclei: Nuclei | None = None  # if its log-probs are normalised over those
    episode: Episode | None = None
    advantage: float | None = None  # if it depends on other groups than its own
    # What rewards in TRL's form have logged of it. They add to these in place.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    extra: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Sample:
    """A prompt and its responses (chosen first), independent of the file format.

    A prompt or response that is a plain string is not passed through the chat template.
    """

    prompt: tuple[Message, ...] | str
    responses: tuple[tuple[Message, ...] | str, ...]
    media: tuple[Media, ...]  # one for each image or video part, in order. Only a sample's sole response may have any
    template_options: dict[str, Any]  # arguments for the chat template, such as tools
    supervise_history: bool  # whether the prompt's own assistant turns are supervised too
    rollouts: tuple[Trajectory, ...] = ()  # one for each response, if the responses were sampled
    teacher: "Sample | None" = None  # the prompt that a teacher sees in place of this one
    is_desirable: bool | None = None  # the label of an unpaired response


@dataclass(frozen=True)
class EncodedSample:
    """A tokenized sample, as stored in the cache. The prompt has one placeholder token for each frame of its media."""

    prompt: np.ndarray  # [tokens] int32
    supervised_indices: np.ndarray  # [supervised] indices of the prompt's supervised tokens
    frame_indices: np.ndarray  # [frames] indices of the prompt's placeholder tokens
    responses: tuple[np.ndarray, ...]  # each [tokens] int32
    media: tuple[Media, ...]
    grids: tuple[Grid, ...]  # one for each entry of `media`
    rollouts: tuple[Trajectory, ...] = ()
    teacher: "EncodedSample | None" = None  # the teacher's prompt; it has no responses of its own
    is_desirable: bool | None = None
    # A completion of several turns may be several responses, with tokens that are only context. Else these are empty.
    context_indices: tuple[np.ndarray, ...] = ()  # for each response, the indices of its tokens that are not supervised
    continues: tuple[bool, ...] = ()  # for each response, whether it is of the same completion as the one before
    # For each entry of `media`, how far RoPE's time advances from frame to frame, if its frames are one run of tokens.
    # It is 0 if they follow each other as text does, and empty if all do.
    time_steps: tuple[float, ...] = ()


EncodedExample = tuple[EncodedSample, ...]


def completions_of(example: EncodedExample) -> list[list[tuple[EncodedSample, int]]]:
    """The chosen completion and the rejected, or each rollout. Each lists its responses, by sample and index."""
    completions: list[list[tuple[EncodedSample, int]]] = []
    for sample in example:
        for number in range(len(sample.responses)):
            if not (sample.continues and sample.continues[number]):
                completions.append([])
            completions[-1].append((sample, number))
    return completions


@dataclass(frozen=True, slots=True)
class Example:
    """A handle to one example of a step. `load` reads its tokens from the cache."""

    file: str
    line: int
    prompt_key: int  # equal for equal prompts and media, wherever their files are
    checksum: int  # covers everything in the example that affects training
    load: Callable[[], EncodedExample]
    # Its columns as its file has them, if the job keeps those.
    row: Callable[[], dict[str, Any]] = dataclasses.field(default=dict, compare=False)
    source: str = ""  # the name of its data source
    holder: int | None = None  # the rank that has sampled it, and alone can load it

    @property
    def origin(self) -> str:
        return f"{self.file}:{self.line}"

    def numbers(self, columns: Mapping[str, float | None]) -> list[float]:
        """The values of some columns, each given with its default if it has one."""
        row, found = self.row(), []
        for name, default in columns.items():
            value = default if row.get(name) in (None, "") else row[name]
            try:
                found.append(number := float(value))  # type: ignore[arg-type]
            except (TypeError, ValueError):
                number = math.nan
            if not math.isfinite(number):
                raise UserError(
                    f"{self.origin}: the loss needs a number in the column {name}, which has {value!r:.40}."
                )
        return found


@dataclass(frozen=True)
class PackedRollouts:
    """The recorded values of a micro-batch's rollouts. NaN marks a value that was not recorded."""

    rewards: Tensor  # [items] float64
    advantages: Tensor  # [items] float64
    group_rewards: Tensor  # [items, largest group] of all the example's rollouts, also those in other micro-batches
    group_lengths: Tensor  # [items, largest group]
    places: Tensor  # [items] its index in its group
    truncated: Tensor  # [items] bool
    logprobs: Tensor  # [items, completions, longest]
    sampler_logprobs: Tensor  # [items, completions, longest]
    temperatures: Tensor  # [supervised]
    top_token_ids: Tensor  # [supervised, k]
    top_logprobs: Tensor  # [supervised, k]
    teacher_logprobs: Tensor | None = None  # [items, completions, longest] added on the last pipeline stage
    nuclei: Nuclei | None = None  # of the supervised tokens, on the host

    def to(self, device: torch.device) -> Self:
        return _moved(self, device, *vars(self).keys() - {"nuclei"})


@dataclass(frozen=True, eq=False)
class MediaShare:
    """The media of a micro-batch that one rank encodes, and where the features of all ranks belong.

    The tensor- and context-parallel ranks each pad their features to `padded_tokens`, and gather them in rank order.
    """

    grids: tuple[Grid, ...]
    pixels: tuple[Tensor, ...]  # for each grid, as the family's `MediaProcessor` gives them; on the host or the device
    padded_tokens: int
    feature_indices: Tensor  # [image tokens] each image token's index into the gathered features


@dataclass(frozen=True)
class PackedBatch:
    """One micro-batch: the prefix trees of its items, packed end to end.

    A supervised token is computed once, and may be a *response token* of several items. A micro-batch with no items
    only keeps its rank in step with the others.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [3, tokens]
    segments: Segments
    used_tokens: int  # the rest is padding
    image_indices: Tensor  # [image tokens] indices into `tokens`, ascending
    media: MediaShare | None  # None without media, and on the pipeline stages after the first
    label_indices: Tensor  # [supervised] indices into `tokens`, ascending
    labels: Tensor  # [supervised]
    lengths: Tensor  # [items, completions] number of response tokens
    ties: Tensor  # [items] whether the two completions are identical
    is_desirable: Tensor  # [items] the labels of unpaired responses
    label_sources: Tensor  # [response tokens] indices into the supervised tokens
    response_indices: Tensor  # [response tokens] indices into a flattened [items, completions, longest]
    longest: int  # the largest of `lengths`
    rollouts: PackedRollouts | None = None  # None unless the job reads rollouts
    columns: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # [items] those that the loss reads
    replay: RouterReplay | None = None  # only in a pass of the policy

    def to(self, device: torch.device) -> Self:
        """Move the micro-batch to `device`, except for its pixels and token indices.

        `image_indices` and `label_indices` stay on the host, so that a rank can find its share of them without
        synchronizing with the GPU.
        """
        of_tokens = "tokens", "positions", "labels", "label_sources", "response_indices"
        moved = _moved(self, device, *of_tokens, "lengths", "ties", "is_desirable")
        return dataclasses.replace(
            moved, segments=self.segments.to(device), rollouts=self.rollouts and self.rollouts.to(device)
        )

    def within_vocab(self, size: int) -> Self:
        """A student can sample a row of padding that its teacher lacks. The teacher then takes its own last row."""
        return dataclasses.replace(self, tokens=self.tokens.clamp(max=size - 1), labels=self.labels.clamp(max=size - 1))

    def by_response(self, values: Tensor) -> Tensor:
        """Arrange `values` [..., supervised] as [..., items, completions, longest], with 0 past each response's end."""
        return self.tabulate(values.index_select(-1, self.label_sources))

    def tabulate(self, values: Tensor) -> Tensor:
        """Like `by_response`, for `values` [..., response tokens]."""
        table = values.new_zeros(*values.shape[:-1], self.lengths.numel() * self.longest)
        return table.index_copy(-1, self.response_indices, values).unflatten(-1, (*self.lengths.shape, self.longest))

    def label_uses(self) -> Tensor:
        """[supervised] how many response tokens each supervised token stands for."""
        return torch.zeros_like(self.labels).index_add_(0, self.label_sources, torch.ones_like(self.label_sources))


@dataclass(frozen=True)
class TokenLogprobs:
    """A model's per-token log-probs for a micro-batch's responses. Entries past a response's length are 0."""

    logprobs: Tensor  # [items, completions, longest] float32
    log_sum_p2: Tensor  # [items, completions, longest] log(sum of p^2 over the vocabulary), for WPO; no gradient
    lengths: Tensor  # [items, completions]


@dataclass(frozen=True)
class PolicyScores:
    """What the policy makes of one example, on the host."""

    logprobs: np.ndarray  # of its responses, end to end
    experts: Sequence[tuple[np.ndarray, ...]] = ()  # if they were recorded, each rollout's `routed_experts`


@dataclass(frozen=True)
class TeacherScores:
    """What a served teacher says of a micro-batch's supervised tokens."""

    logprobs: Tensor  # [supervised] of the labels
    top_token_ids: Tensor  # [supervised, k]
    top_logprobs: Tensor  # [supervised, k] NaN where it gave fewer

    def to(self, device: torch.device) -> Self:
        return _moved(self, device, *vars(self))


@dataclass(frozen=True)
class Comparison:
    """A student's per-token losses: against the labels, and against a teacher's distribution."""

    total: Tensor  # [] the weighted sum of the two below, and the only one with a gradient
    nll: Tensor  # [tokens] negative log-likelihood of the label
    divergence: Tensor  # [tokens]


@dataclass(frozen=True)
class Blocks:
    """A micro-batch's draft blocks, on the host and sorted by anchor.

    A block starts at its *anchor*, a token of the micro-batch, and has one *slot* for each draft token it predicts.
    """

    starts: Tensor  # [blocks] index of the first token of the block's prefix tree
    anchors: Tensor  # [blocks] token indices in the micro-batch
    example_indices: Tensor  # [blocks] index of the block's example in the micro-batch
    targets: Tensor  # [blocks, slots] which supervised token gives the slot's label and teacher logits
    eval_mask: Tensor  # [blocks, slots] whether the slot, and each before it, has a label
    keep_mask: Tensor  # [blocks] false for a placeholder block
    positions: Tensor  # [tokens] how many tokens lie before each on its path from the root
    subtree_ends: Tensor  # [tokens] a token is on the path of the later ones up to this index


@dataclass(frozen=True)
class LossOutput:
    """An objective's loss and metrics for one micro-batch.

    A step logs each entry of `sums` divided by its count, after adding up both over all items.
    """

    loss: Tensor  # [] the micro-batch's summed loss, not yet divided by the step's denominator
    sums: dict[str, Tensor]  # [items]
    counts: dict[str, Tensor]  # [items] denominators for the entries of `sums` that are not means over examples


@dataclass(frozen=True)
class MetricSums:
    """The `sums` and `counts` of `LossOutput`, added up over some items, on the host."""

    sums: dict[str, float]
    counts: dict[str, float]

    @classmethod
    def of(cls, parts: Iterable["MetricSums"]) -> "MetricSums":
        total = MetricSums({}, {})
        for part in parts:
            for totals, values in ((total.sums, part.sums), (total.counts, part.counts)):
                for name, value in values.items():
                    totals[name] = totals.get(name, 0.0) + value
        return total

    def means(self, examples: int) -> dict[str, float]:
        """The metrics, if the items are those of `examples` examples. A metric whose count is 0 is 0."""
        return {name: value / (self.counts.get(name, examples) or 1) for name, value in self.sums.items()}


@dataclass(frozen=True)
class BatchOutput:
    """What a pass over a whole batch has found. It is the same on all ranks."""

    metrics: dict[str, float]  # empty if the batch has no example
    num_examples: int
    non_finite_origins: list[str]  # the file and line of each example whose loss is not finite


@dataclass(frozen=True)
class Generated:
    """A response that an evaluation has generated, with its metrics under the keys `generated/...`."""

    text: str
    metrics: dict[str, float]
    episode: dict[str, Any] | None = None  # its `messages`, and any `observation` and `limit`
    samples: list[dict[str, Any]] | None = None  # of several, each one's text and reward. `text` is then the worst
