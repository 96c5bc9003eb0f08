"""A task joins a model, an optional frozen model and an objective, and turns a batch into sums and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from megatron_mpo.data.loader import Batch
from megatron_mpo.models.model import Model
from megatron_mpo.objectives.preference import PreferenceObjective
from megatron_mpo.records import Scores
from megatron_mpo.training.schedule import run_packs


@dataclass(frozen=True)
class Tally:
    """One rank's part of a batch's values. Over all ranks, each item counts once."""

    sums: dict[str, float]
    non_finite_rows: list[int]


class PreferenceTask:
    """`stages` are the policy's, as the optimizer wraps them."""

    def __init__(
        self, policy: Model, stages: Sequence[nn.Module], reference: Model | None, objective: PreferenceObjective
    ) -> None:
        self.policy, self.reference, self.objective = policy, reference, objective
        self._stages, self._layout = stages, policy.plan.layout

    def __call__(self, batch: Batch, *, train: bool) -> Tally:
        """With `train`, leave the gradient of the mean loss over all the batch's items, summed over the ranks."""
        frozen: dict[int, Scores] = {}
        if self.reference:
            run_packs(self.reference.stages, batch.packs, self._layout, frozen.__setitem__, train=False)
        values: dict[int, dict[str, Tensor]] = {}

        def loss_share(number: int, scores: Scores) -> Tensor:
            terms = self.objective(scores, frozen.pop(number, None))
            values[number] = {name: term.detach() for name, term in terms.items()}
            return terms["loss"].sum() / batch.items

        balancer = self.policy.balancer
        balancer.total, balancer.pack_weight = 0.0, len(batch.packs) * self._layout.data / batch.filled_packs
        run_packs(self._stages, batch.packs, self._layout, loss_share, train=train)

        tally = self._tally(batch, values)
        if train and (experts := self.policy.plan.arch.experts) and balancer.coefficient:
            mean = float(balancer.total) / batch.filled_packs / len(experts.layers)
            tally.sums["moe_aux_loss"] = mean * batch.items
        return tally

    @staticmethod
    def _tally(batch: Batch, values: dict[int, dict[str, Tensor]]) -> Tally:
        is_copy = parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank()
        if is_copy or not values:
            return Tally({}, [])
        names, rows = list(values[0]), [row for number in values for row in batch.pack_rows[number]]
        table = torch.stack([torch.cat([pack[name] for pack in values.values()]).double() for name in names]).cpu()
        finite = table[names.index("loss")].isfinite().tolist()
        sums = dict(zip(names, table.sum(1).tolist(), strict=True))
        return Tally(sums, [row for row, is_finite in zip(rows, finite, strict=True) if not is_finite])
