"""Distillation towards a teacher's distribution at each supervised token, from a frozen model or its top-k."""

from typing import cast

import torch
from torch import Tensor

from megatron_mpo.data.batching.loader import Batch
from megatron_mpo.engine import Upcoming
from megatron_mpo.engine.task import StepFunctions, Task, build_policy
from megatron_mpo.engine.teachers import Teachers
from megatron_mpo.models.head import LastHiddenStates, LMHead
from megatron_mpo.objectives.distillation import DistillationObjective
from megatron_mpo.parallel import context_parallel
from megatron_mpo.records import Comparison, LossOutput, PackedRollouts, TeacherScores
from megatron_mpo.resolve.weights import RunWeights


class DistillationTask(Task[DistillationObjective]):
    def build(self, weights: RunWeights, upcoming: Upcoming) -> None:
        self.policy = build_policy(self.config, weights)
        self.teachers = Teachers(self.config, weights, upcoming, self.world)
        last_stages = ((name, model.stages[-1]) for name, model in self.teachers.local.items())
        vocab = self.config.spec.arch.vocab
        heads = {name: cast(LMHead, stage.head) for name, stage in last_stages if stage.post_process}
        self._heads = {name: (head.shard_as_of(vocab), head.cap) for name, head in heads.items()}

    def prepare(self, batch: Batch, *, seed: int) -> StepFunctions:
        def read(states: LastHiddenStates) -> Tensor:
            # If the teacher has its own prompt, the same response tokens are on different context-parallel ranks.
            return states.all_hidden() if batch.teacher_micro_batches else states.hidden

        served = self.teachers.ask(batch, top_k=self.config.cfg.objective.teacher_top_k)
        teacher_states = self.teachers.run(batch, read)

        def terms(number: int, states: LastHiddenStates) -> LossOutput:
            if (name := batch.teachers[number]) in self._heads:
                hidden = teacher_states.pop(number)[states.local_span if batch.teacher_micro_batches else slice(None)]
                comparison = self._compare_with_teacher(states, hidden, name)
            else:
                comparison = self._compare_with_top_k(states, served.get(number) or states.micro_batch.rollouts)
            divergences, nll = states.by_response(torch.stack([comparison.divergence, comparison.nll]))
            total = context_parallel.sum_for_one_loss(comparison.total[None])[0]
            output = self.objective(total, divergences=divergences, nll=nll, lengths=states.micro_batch.lengths)
            output = self.teachers.with_own_metric(output, "loss/gkd", name)
            is_whole = self.teachers.vocab.get(name, states.head.vocab_size) == states.head.vocab_size
            return self.with_mismatch_metrics(output, states, -nll if is_whole else None)

        tokens = sum(len(micro_batch.label_sources) for micro_batch in batch.micro_batches)
        return StepFunctions(batch.micro_batches.__getitem__, terms, self.sum_over_data_ranks(tokens))

    def _compare_with_teacher(self, states: LastHiddenStates, hidden: Tensor, name: str) -> Comparison:
        vocab = self.teachers.vocab[name]
        labels = states.micro_batch.labels[states.local_span].clamp(max=vocab - 1)
        weight, cap = self._heads[name]
        student, teacher = [(states.hidden, states.head())], [(hidden, weight)]
        weights = torch.zeros_like(labels), states.micro_batch.label_uses()[states.local_span]
        return states.head.compare(student, teacher, labels, self.objective.divergence, *weights, vocab, cap)

    def _compare_with_top_k(self, states: LastHiddenStates, top: TeacherScores | PackedRollouts | None) -> Comparison:
        assert top is not None
        local_span = states.local_span
        logprobs, _ = states.head.score(
            states.hidden, torch.cat([states.micro_batch.labels[:, None], top.top_token_ids], 1)[local_span]
        )
        divergences = self.objective.top_k_divergence(logprobs[:, 1:], top.top_logprobs[local_span])
        total = (divergences * states.micro_batch.label_uses()[local_span]).sum()
        return Comparison(total, -logprobs[:, 0].detach(), divergences.detach())
