"""Find out whether the steps of a run have changed any weight, and if not, why."""

from collections.abc import Mapping

from megatron_mpo.training.trainer import Trainer


def has_learning_rate(metrics: Mapping[str, float]) -> bool:
    """Whether any group of weights has one in the step whose metrics those are."""
    return any(value > 0 for name, value in metrics.items() if name.partition("/")[0] == "lr")


class WeightWatch:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._before = trainer, trainer.weight_checksums()
        self._had_rate = self._had_gradient = False

    def add(self, metrics: Mapping[str, float]) -> None:
        has_rate = has_learning_rate(metrics)
        self._had_rate |= has_rate
        self._had_gradient |= has_rate and metrics.get("grad_norm", 0) > 0

    def why_unchanged(self) -> str | None:
        """None if a weight has changed. Every rank must call it."""
        context = self._trainer.context
        if any(context.world.all_gather(self._trainer.weight_checksums() != self._before)):
            return None
        if not self._had_rate:
            advice = ". A warm-up starts at 0: take more steps, or pass --lr-warmup-iters 0"
            return "the learning rate was 0 at every step" + (advice if context.config.cfg.optimizer.lr else "")
        if not self._had_gradient:
            return "the gradient was 0 at every step with a learning rate"
        return f"the updates are too small for {context.config.spec.precision}. Raise --lr"
