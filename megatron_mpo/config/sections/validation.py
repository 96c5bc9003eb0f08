"""The options for evaluating on held-out examples."""

from pydantic import PositiveInt

from megatron_mpo.config.section import Section


class ValidationConfig(Section):
    """When to evaluate on held-out examples. There is always an evaluation after the last step."""

    eval_interval: PositiveInt | None = None
    """Evaluate on the held-out examples every this many steps."""
    eval_at_start: bool = False
    """Evaluate on the held-out examples before the first step."""
    eval_iters: PositiveInt | None = None
    """Evaluate on only the first this many global batches of the held-out examples. By default on all of them."""
