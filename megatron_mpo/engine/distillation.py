"""Distillation towards a teacher's distribution at each supervised token, from a frozen model or stored top-k."""

import torch
from torch import Tensor

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.batches import forward_only_pass
from megatron_mpo.engine.task import StepFunctions, Task, build_frozen, build_policy
from megatron_mpo.models.head import LastHiddenStates
from megatron_mpo.objectives.distillation import DistillationObjective
from megatron_mpo.parallel import context_parallel
from megatron_mpo.records import Comparison, LossOutput
from megatron_mpo.resolve.weights import RunWeights


class DistillationTask(Task[DistillationObjective]):
    def build(self, weights: RunWeights, upcoming: Upcoming) -> None:
        student, teacher = self.config.spec, self.config.teacher
        self.policy, self.teacher = build_policy(self.config, weights), None
        self._shared_vocab = student.arch.vocab  # the rows that the teacher has too
        if teacher and weights.teacher:
            self.teacher = build_frozen(teacher, weights.teacher)
            self._shared_vocab = min(self._shared_vocab, teacher.arch.vocab)
            if (last := self.teacher.stages[-1]).post_process:
                self._teacher_head = last.head.shard_as_of(student.arch.vocab)

    def prepare(self, batch: Batch, *, seed: int) -> StepFunctions:
        def read(states: LastHiddenStates) -> Tensor:
            # If the teacher has its own prompt, the same response tokens are on different context-parallel ranks.
            return states.all_hidden() if batch.teacher_micro_batches else states.hidden

        teacher_states = {}
        if self.teacher:
            inputs = [x.within_vocab(self._shared_vocab) for x in batch.teacher_micro_batches or batch.micro_batches]
            teacher_states = forward_only_pass(self.teacher, inputs, read)

        def terms(number: int, states: LastHiddenStates) -> LossOutput:
            if self.teacher:
                hidden = teacher_states.pop(number)
                comparison = self._compare_with_teacher(
                    states, hidden[states.local_span] if batch.teacher_micro_batches else hidden
                )
            else:
                comparison = self._compare_with_top_k(states)
            divergences, nll = states.by_response(torch.stack([comparison.divergence, comparison.nll]))
            total = context_parallel.sum_for_one_loss(comparison.total[None])[0]
            output = self.objective(total, divergences=divergences, nll=nll, lengths=states.micro_batch.lengths)
            is_whole = self._shared_vocab == states.head.vocab_size
            return self.with_mismatch_metrics(output, states, -nll if is_whole else None)

        tokens = sum(len(micro_batch.label_sources) for micro_batch in batch.micro_batches)
        return StepFunctions(batch.micro_batches.__getitem__, terms, self.sum_over_data_ranks(tokens))

    def _compare_with_teacher(self, states: LastHiddenStates, hidden: Tensor) -> Comparison:
        labels = states.micro_batch.labels[states.local_span].clamp(max=self._shared_vocab - 1)
        student, teacher = [(states.hidden, states.head())], [(hidden, self._teacher_head)]
        weights = torch.zeros_like(labels), states.micro_batch.label_uses()[states.local_span]
        return states.head.compare(
            student, teacher, labels, self.objective.divergence, *weights, vocab_size=self._shared_vocab
        )

    def _compare_with_top_k(self, states: LastHiddenStates) -> Comparison:
        assert states.micro_batch.rollouts is not None
        stored, local_span = states.micro_batch.rollouts, states.local_span
        logprobs, _ = states.head.score(
            states.hidden, torch.cat([states.micro_batch.labels[:, None], stored.top_token_ids], 1)[local_span]
        )
        divergences = self.objective.top_k_divergence(logprobs[:, 1:], stored.top_logprobs[local_span])
        total = (divergences * states.micro_batch.label_uses()[local_span]).sum()
        return Comparison(total, -logprobs[:, 0].detach(), divergences.detach())
