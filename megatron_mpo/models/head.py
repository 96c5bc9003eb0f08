"""The LM head, and the last hidden states that it is applied to."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from megatron_mpo.kernels.head import compare_tokens, score_tokens
from megatron_mpo.kernels.head_tiles import Divergence
from megatron_mpo.kernels.tiling import Cap, Factors
from megatron_mpo.parallel import context_parallel
from megatron_mpo.records import Comparison, PackedBatch, TokenLogprobs
from megatron_mpo.uploads import upload


class LMHead(nn.Module):
    """This rank's shard of the output layer's weight.

    It is a module because an overlapped parameter gather finishes only when the module that holds a weight is called.
    """

    def __init__(self, weight: Tensor, vocab_size: int, cap: float | None = None) -> None:
        super().__init__()
        self.weight, self.vocab_size, self.cap = weight, vocab_size, cap

    def forward(self) -> Tensor:
        return self.weight

    def shard_as_of(self, vocab_size: int) -> Tensor:
        """This frozen head's rows for the tokens that this rank holds of a vocabulary with other padding."""
        ranks = parallel_state.get_tensor_model_parallel_world_size()
        rows = math.ceil(vocab_size / ranks)
        if len(self.weight) == rows or ranks == 1:
            return self.weight[:rows]
        whole = tensor_parallel.gather_from_sequence_parallel_region(self.weight)
        return whole[rows * parallel_state.get_tensor_model_parallel_rank() :][:rows].clone()

    def score(
        self,
        hidden: Tensor,
        labels: Tensor,
        temperatures: Tensor | None = None,
        among: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        cap: Cap = self.cap
        if temperatures is not None:
            hidden, cap = (
                (hidden / temperatures[:, None]).to(hidden.dtype),
                self.cap and self.cap / temperatures[:, None],
            )
        group = parallel_state.get_tensor_model_parallel_group()
        return score_tokens(hidden, self(), labels, vocab_size=self.vocab_size, group=group, among=among, cap=cap)

    def compare(
        self,
        student: Factors,
        teacher: Factors | None,
        labels: Tensor,
        divergence: Divergence,
        nll_weights: Tensor,
        divergence_weights: Tensor,
        vocab_size: int | None = None,
        teachers_cap: float | None = None,
    ) -> Comparison:
        """A student's weighted losses against the labels and a teacher, by token, over the first `vocab_size` rows."""
        return compare_tokens(
            student,
            teacher,
            labels,
            nll_weights=nll_weights,
            divergence_weights=divergence_weights,
            divergence=divergence,
            vocab_size=vocab_size or self.vocab_size,
            caps=(self.cap, teachers_cap),
            group=parallel_state.get_tensor_model_parallel_group(),
        )


@dataclass(frozen=True)
class LastHiddenStates:
    """The last stage's output for a micro-batch. No logits have been computed yet."""

    micro_batch: PackedBatch
    local_span: slice  # this context-parallel rank's slice of the micro-batch's supervised tokens
    hidden: Tensor  # [tokens in that slice, hidden] after the final norm
    head: LMHead
    aux_hidden_states: list[Tensor]  # one [this context-parallel rank's tokens, 1, hidden] for each of `aux_layers`

    def scores(self, temperatures: Tensor | None = None) -> TokenLogprobs:
        """Compute the responses' log-probs. `temperatures` has an entry for each supervised token on any rank.

        With it they are the sampler's distribution, so they are also normalised over any nucleus that it drew from.
        """
        hidden, rollouts, among = self.hidden, self.micro_batch.rollouts, None
        if temperatures is not None:
            temperatures = temperatures[self.local_span]
            if rollouts and rollouts.nuclei:
                own = rollouts.nuclei[self.local_span]
                ids, sizes = np.minimum(own.ids, self.head.vocab_size - 1), own.sizes
                among = (
                    upload(torch.tensor(ids).long(), hidden.device),
                    upload(torch.tensor(sizes).long(), hidden.device),
                )
        by_token = self.head.score(hidden, self.micro_batch.labels[self.local_span], temperatures, among)
        logprobs, log_sum_p2 = self.by_response(torch.stack(by_token))
        return TokenLogprobs(logprobs, log_sum_p2.detach(), self.micro_batch.lengths)

    def final_scores(self) -> Tensor:
        """A reward model's float32 score [items, completions] at each response's last supervised position.

        Its head is whole on every tensor-parallel rank, so each has the whole gradient.
        """
        batch, count = self.micro_batch, len(self.hidden)
        ends = batch.label_sources[batch.lengths.flatten().cumsum(0) - 1] - self.local_span.start
        hidden = nn.functional.pad(self.hidden, (0, 0, 0, 1))[ends.where((ends >= 0) & (ends < count), count)]
        return context_parallel.sum_for_one_loss(hidden.float() @ self.head().float()[0]).view(batch.lengths.shape)

    def by_response(self, values: Tensor) -> Tensor:
        """Arrange per-token values by response, summed over the context-parallel ranks.

        Takes [kinds, this rank's supervised tokens], and returns [kinds, items, completions, longest].
        """
        return self.micro_batch.by_response(context_parallel.sum_for_one_loss(nn.functional.pad(values, self._others)))

    def all_hidden(self) -> Tensor:
        """The hidden states of all supervised tokens [supervised, hidden], from all context-parallel ranks."""
        return context_parallel.sum_for_local_use(nn.functional.pad(self.hidden, (0, 0, *self._others)))

    @property
    def _others(self) -> tuple[int, int]:
        """How many supervised tokens the other context-parallel ranks have: before this rank's, and after."""
        return self.local_span.start, len(self.micro_batch.labels) - self.local_span.stop
