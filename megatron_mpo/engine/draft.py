"""Train a draft model on a frozen target's hidden states, which are computed one micro-batch at a time.

A block starts at its *anchor*, a token of the micro-batch, and has one *slot* for each draft token it predicts.
"""

import functools
from typing import cast

import torch
from torch import Tensor

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.data.batching.packing import draw_blocks
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.task import StepFunctions, Task, build_frozen
from megatron_mpo.kernels.head_tiles import Divergence, DivergenceKind
from megatron_mpo.models.draft.model import DraftInputs, DraftModel, DraftOutputs
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.models.model import Model
from megatron_mpo.objectives.draft import DraftObjective, supervised
from megatron_mpo.records import Blocks, LossOutput, PackedBatch
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.uploads import upload


class DraftTask(Task[DraftObjective]):
    policy: DraftModel

    def build(self, weights: RunWeights, upcoming: Upcoming) -> None:
        assert self.config.draft is not None
        self.shape = self.config.draft
        target = cast(Model, build_frozen(self.config, self.config.spec, weights.pretrained))
        (self.target,) = target.stages
        self.policy = DraftModel(self.config.spec, self.shape, weights.initial.table, target)
        if not weights.resume_from:
            self.policy.load(weights.initial.store)

    def prepare(self, batch: Batch, *, seed: int) -> StepFunctions:
        high, low = divmod(self.config.cfg.train.seed, 2**32)
        blocks = [
            draw_blocks(
                micro_batch,
                items,
                [(low, high, batch.examples[item.example].checksum, seed) for item in items],
                max_blocks=self.shape.max_anchors,
                slots=self.shape.slots,
            )
            for micro_batch, items in zip(batch.micro_batches, batch.items, strict=True)
        ]
        states: dict[int, LastHiddenStates] = {}

        def inputs(number: int) -> DraftInputs:
            states[number], draft_inputs = self.features(batch.micro_batches[number], blocks[number])
            return draft_inputs

        def terms(number: int, proposals: DraftOutputs) -> LossOutput:
            return self._terms(proposals, states.pop(number), blocks[number])

        return StepFunctions(inputs, terms, self.sum_over_data_ranks(sum(map(self.objective.weight_of, blocks))))

    @torch.no_grad()
    def features(self, micro_batch: PackedBatch, blocks: Blocks) -> tuple[LastHiddenStates, DraftInputs]:
        """Run the target model, and return its final states and the draft's inputs."""
        states = self.target.eval()(micro_batch, aux_layers=self.shape.target_layer_ids)
        move = functools.partial(upload, device=micro_batch.tokens.device)
        token_indices = (blocks.anchors[:, None] + torch.arange(self.shape.slots)).clamp(
            max=len(micro_batch.tokens) - 1
        )
        previous = micro_batch.tokens[move(token_indices)]
        tokens = torch.full_like(previous, self.shape.mask_token)
        tokens[:, 0] = previous[:, 0]
        embedded = self.target.embedding(tokens.view(-1, 1))
        return states, DraftInputs(torch.cat(states.aux_hidden_states, dim=2), embedded, previous, blocks)

    def _terms(self, proposals: DraftOutputs, target: LastHiddenStates, blocks: Blocks) -> LossOutput:
        mask, device = supervised(blocks.eval_mask, blocks.keep_mask), proposals.hidden.device
        slots, target_indices = (
            upload(each, device) for each in (mask.flatten().nonzero()[:, 0], blocks.targets[mask])
        )

        def pick(values: Tensor) -> Tensor:
            return values.flatten(0, 1).index_select(0, slots)

        student = [(pick(proposals.hidden), target.head())]
        if (markov := self.policy.draft.markov) and proposals.markov is not None:
            student.append((pick(proposals.markov), markov.weight))
        teacher = [(target.hidden[target_indices], target.head())] if self.objective.needs_teacher else None
        head = functools.partial(
            target.head.compare,
            student,
            teacher,
            target.micro_batch.labels[target_indices],
            Divergence(DivergenceKind.L1),
        )
        confidence = None if proposals.confidence is None else pick(proposals.confidence)
        return self.objective(
            blocks, head, confidence, num_examples=len(target.micro_batch.lengths), like=proposals.hidden
        )
