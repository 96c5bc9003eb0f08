"""The options for evaluating on held-out examples."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from megatron_mpo.config.section import Section


class ValidationConfig(Section):
    """When to evaluate on held-out examples. There is always an evaluation after the last step."""

    eval_interval: PositiveInt | None = None
    """Evaluate on the held-out examples every this many steps."""
    eval_at_start: bool = False
    """Evaluate on the held-out examples before the first step."""
    eval_iters: PositiveInt | None = None
    """Evaluate on only the first this many global batches of the held-out examples. By default on all of them."""
    metric_for_best_model: Annotated[str, Field(min_length=1)] | None = None
    """Save a checkpoint whenever this held-out metric is the best so far, and spare the best from --most-recent-k.
    It is a key of an evaluation, such as rewards/accuracies or generated/accuracy. Where another option needs one, the
    default is comparable between steps: loss/sigmoid under MPO, generated/reward online, and mostly loss."""
    greater_is_better: bool | None = None
    """Whether a higher --metric-for-best-model is better. By default it is, unless the metric is a loss, nll or kl."""
    load_best_model_at_end: bool = False
    """Export the best checkpoint's weights, and not the last step's."""
    early_stopping_patience: PositiveInt | None = None
    """End the run after this many evaluations in a row that do not improve on the best."""
    early_stopping_threshold: NonNegativeFloat = 0.0
    """By how much an evaluation must beat the best, to count as an improvement for --early-stopping-patience."""

    @property
    def best_metric(self) -> str | None:
        """The key that ranks the evaluations, without the prefix that logs and transformers give it.

        Where none is named, resolving the config puts the objective's comparable metric in the place of `loss`.
        """
        if name := self.metric_for_best_model:
            return name[len("eval/") :] if name.startswith(("eval/", "eval_")) else name
        return "loss" if self.load_best_model_at_end or self.early_stopping_patience else None

    @property
    def prefers_greater(self) -> bool:
        if self.greater_is_better is not None:
            return self.greater_is_better
        return not {"loss", "nll", "kl"}.intersection(str(self.best_metric).split("/"))
