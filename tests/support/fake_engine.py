"""An engine with no model, for testing the driver and its hooks in this process."""

import math
import time
import types

from megatron_mpo.checkpoint.weight_mapping import Chunk
from megatron_mpo.compat import CPU
from megatron_mpo.data.batching.balancing import BatchStats
from megatron_mpo.engine import Engine
from megatron_mpo.jobs.train import open_run, train_and_export
from megatron_mpo.records import BatchOutput, MetricSums
from megatron_mpo.resolve.resolved import make_objective


class FakeEngine(Engine):
    """Its one weight is the list of steps that have updated it.

    `script` maps a call, such as ("forward_backward", 3), to a function to run in it, whose result is the loss or
    the gradient's norm. ("forward", n) is a pass without gradients after n updates.
    """

    def __init__(self, context, script):
        self.objective, self._script, self.updated = make_objective(context.config.cfg), script, []
        store = context.weights.initial.store
        chunks = [Chunk(name, (0,) * len(info.shape), store.read(name)) for name, info in store.tensors.items()]
        self.weights = types.SimpleNamespace(
            stored=context.weights,
            checksums=lambda: [len(self.updated)],
            for_checkpoint=lambda with_optimizer: (chunks, store.tensors),
        )

    def load(self, steps, on_skip):
        for examples in steps:
            yield types.SimpleNamespace(examples=examples, num_examples=len(examples), tokens=1, load=BatchStats.of([]))

    def forward_backward(self, batch, *, step):
        loss = self._scripted("forward_backward", step)
        origins = [] if math.isfinite(loss) else [batch.examples[0].origin]
        return BatchOutput({"loss": loss, "line": batch.examples[0].line}, batch.num_examples, origins)

    def optim_step(self, step, output):
        self.can_save = False
        norm = self._scripted("optim_step", step)
        self.can_save = True
        if not math.isfinite(norm):
            return None
        self.updated.append(step)
        return norm

    def learning_rates(self, step):
        return {"lr": 0.1}

    def forward(self, batch):
        return [MetricSums({"loss": self._scripted("forward", len(self.updated))}, {})] * batch.num_examples

    def logprobs(self, batch):
        raise NotImplementedError

    def state_dict(self):
        return {"updated": self.updated, "objective": self.objective.state_dict()}

    def restore(self, checkpoint):
        self.updated = checkpoint.manifest["updated"]

    def _scripted(self, *call):
        value = self._script.get(call, lambda: None)()
        return 1.0 if value is None else value


def train_on_fake_engine(cfg, script=None, callbacks=()):
    with open_run(cfg, CPU) as context:
        return train_and_export(context, FakeEngine(context, script or {}), None, callbacks, started=time.monotonic())
