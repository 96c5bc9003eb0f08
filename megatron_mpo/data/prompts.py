"""A prompt as the model reads it, with its media's placeholders expanded to one token for each feature."""

import itertools
from dataclasses import dataclass

import numpy as np

from megatron_mpo.data.media.processor import MediaProcessor
from megatron_mpo.records import EncodedSample


def prompt_tokens(sample: EncodedSample, processor: MediaProcessor) -> int:
    """How many tokens the prompt occupies in a micro-batch. Its last token starts each response, and counts there."""
    return len(sample.prompt) - len(sample.frame_indices) + sum(map(processor.feature_tokens, sample.grids)) - 1


@dataclass(frozen=True)
class ExpandedPrompt:
    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [3, tokens]
    is_image: np.ndarray  # [tokens]
    loss_mask: np.ndarray  # [tokens]


def expand_prompt(sample: EncodedSample, processor: MediaProcessor) -> ExpandedPrompt:
    frames, frame_advances = [], []
    for grid, time_step in itertools.zip_longest(sample.grids, sample.time_steps):
        own = [processor.frame_positions(grid)] * grid[0]
        if time_step:  # the frames start from one position, and differ only in time
            times = (np.arange(grid[0], dtype=np.float32) * np.float32(time_step)).astype(np.int64)
            own = [offsets + np.array([[time], [0], [0]]) for offsets, time in zip(own, times, strict=True)]
        past = own[-1].max() + 1  # text resumes past the largest position on any axis
        frames += own
        frame_advances += [0 if time_step else past] * (grid[0] - 1) + [past]
    widths, advances = np.ones((2, len(sample.prompt)), np.int64)
    widths[sample.frame_indices] = [offsets.shape[1] for offsets in frames]
    advances[sample.frame_indices] = frame_advances
    positions = np.tile(np.repeat(advances.cumsum() - advances, widths), (3, 1))
    for start, offsets in zip((widths.cumsum() - widths)[sample.frame_indices], frames, strict=True):
        positions[:, start : start + offsets.shape[1]] += offsets
    is_image, loss_mask = np.zeros((2, len(sample.prompt)), bool)
    is_image[sample.frame_indices] = loss_mask[sample.supervised_indices] = True
    return ExpandedPrompt(
        np.repeat(sample.prompt, widths), positions, np.repeat(is_image, widths), np.repeat(loss_mask, widths)
    )
