"""Put files through the data layer alone, in this process."""

import dataclasses

import numpy as np
import torch

from megatron_mpo.compat import CPU
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.batching.packing import collate
from megatron_mpo.data.batching.prefix_tree import items_of
from megatron_mpo.data.selecting import Sources, select_examples
from megatron_mpo.models.families import read_model
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import ExampleKind


class Reading:
    def __init__(self, checkpoint, *paths, example_kind=ExampleKind.PAIRS, seed=0, preprocessor=None, **options):
        self.options = DatasetConfig(data_path=list(paths), **{"num_workers": 1} | options)
        self.preprocessor = preprocessor or read_model(checkpoint).preprocessor(self.options)
        with join_world(CPU) as world:
            sources = Sources.find(self.options)
            self.selection = select_examples(
                sources, self.preprocessor, self.options, world, example_kind=example_kind, seed=seed
            )

    @property
    def items(self):
        assert self.problems == []
        return [self.selection.train.load(row) for row in self.selection.train.indices]

    @property
    def problems(self):
        return [str(problem) for problem in self.selection.problems(self.selection.bad)]

    def lines(self, part="train"):
        return self.selection.catalog.summaries["line"][getattr(self.selection, part).indices].tolist()

    def sequences(self):
        """For each response of each row, what a model is given and is to predict."""
        found = []
        for sample in (sample for item in self.items for sample in item):
            for n, response in enumerate(sample.responses):
                own = {"responses": (response,), "context_indices": sample.context_indices[n : n + 1]}
                alone = type(sample)(**vars(sample) | own | {"rollouts": (), "continues": ()})
                micro_batch = collate(
                    items_of([(alone,)], self.preprocessor.media, completions=1), self.preprocessor.media, completions=1
                )
                pixels = [
                    self.preprocessor.media.pixels(*pair) for pair in zip(sample.media, sample.grids, strict=True)
                ]
                found.append(
                    {
                        "input_ids": torch.cat([micro_batch.tokens, micro_batch.labels[-1:]]),
                        "labels": micro_batch.labels,
                        "positions": micro_batch.positions,
                        "pixels": torch.cat(pixels) if pixels else torch.zeros(0),
                    }
                )
        return found

    def turns(self):
        """For each run of supervised tokens, the tokens before it and its own."""
        found = []
        for example in self.items:
            for item in items_of([example], self.preprocessor.media, completions=1, share=False):
                for branch in item.branches:
                    alone = dataclasses.replace(item, completions=((branch,),))
                    micro_batch = collate([alone], self.preprocessor.media, completions=1)
                    ids = [*micro_batch.tokens.tolist(), int(micro_batch.labels[-1])]
                    places = (micro_batch.label_indices + 1).numpy()
                    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                        found.append((ids[: run[0]], ids[run[0] : run[-1] + 1]))
        return found

    def supervised(self):
        """The text of each run of supervised tokens."""
        return [self.preprocessor.chat.tokenizer.decode(own) for _, own in self.turns()]

    def texts(self):
        """For each response, the whole sequence and its supervised part."""
        decode = self.preprocessor.chat.tokenizer.decode
        return [(decode(each["input_ids"]), decode(each["labels"])) for each in self.sequences()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
