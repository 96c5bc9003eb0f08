"""Cut and join encoded prompts with their media. A place counts the prompt's tokens, which has one for each frame."""

import dataclasses
import itertools
from collections.abc import Hashable, Mapping

import numpy as np

from megatron_mpo.records import EncodedSample

_NONE = np.zeros(0, np.int32)


def text_span(tokens: np.ndarray, *, is_supervised: bool = False) -> EncodedSample:
    """Tokens as a prompt without media. An image token among them is only text."""
    supervised = np.arange(len(tokens), dtype=np.int32) if is_supervised else _NONE
    return EncodedSample(tokens, supervised, _NONE, (), (), ())


def cut(sample: EncodedSample, start: int, stop: int) -> EncodedSample:
    """A part of the sample's prompt, as a prompt. It must not begin or end inside an image or a video."""

    def within(indices: np.ndarray) -> np.ndarray:
        return indices[(start <= indices) & (indices < stop)] - np.int32(start)

    first_frames = [0, *itertools.accumulate(grid[0] for grid in sample.grids)]
    own = slice(*(first_frames.index(count) for count in np.searchsorted(sample.frame_indices, [start, stop])))
    tokens = sample.prompt[start:stop], within(sample.supervised_indices), within(sample.frame_indices)
    return EncodedSample(*tokens, (), sample.media[own], sample.grids[own], time_steps=sample.time_steps[own])


def joined(first: EncodedSample, second: EncodedSample) -> EncodedSample:
    """`second`, with the prompt of `first` before its own."""
    offset = np.int32(len(first.prompt))
    time_steps = tuple(step for each in (first, second) for step in each.time_steps or (0.0,) * len(each.grids))
    return dataclasses.replace(
        second,
        prompt=np.concatenate([first.prompt, second.prompt]),
        supervised_indices=np.concatenate([first.supervised_indices, offset + second.supervised_indices]),
        frame_indices=np.concatenate([first.frame_indices, offset + second.frame_indices]),
        media=first.media + second.media,
        grids=first.grids + second.grids,
        time_steps=time_steps if any(time_steps) else (),
    )


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """For how many tokens the two are equal from their start."""
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


class MediaNumbers:
    """Gives each distinct image or video a number below 0, so that it can be compared as a token is.

    Files are equal if they have the same name, or the same entry in `digests`.
    """

    def __init__(self, digests: Mapping[str | bytes, Hashable] | None = None) -> None:
        self._digests = digests or {}
        self._numbers: dict[Hashable, int] = {}

    def symbols(self, sample: EncodedSample) -> np.ndarray:
        """The prompt's tokens, with its media's numbers in place of their placeholders."""
        numbers = []
        for media, grid in zip(sample.media, sample.grids, strict=True):
            files = tuple(self._digests.get(file, file) for file in media.files)
            identity = media.kind, files, media.fps, media.clip, grid
            numbers += [self._numbers.setdefault(identity, -1 - len(self._numbers))] * grid[0]
        symbols = sample.prompt.astype(np.int32)
        symbols[sample.frame_indices] = numbers
        return symbols
