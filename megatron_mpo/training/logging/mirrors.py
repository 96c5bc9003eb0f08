"""Copies of a run's metrics in TensorBoard and in Weights & Biases."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from megatron_mpo.config import Config
from megatron_mpo.files import write_atomically

WANDB_ID = "wandb_id.txt"


class Mirror(Protocol):
    name: str

    def write(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Logs to TensorBoard. Its events for the steps after `step`, where the run starts, are dropped."""

    name = "TensorBoard"

    def __init__(self, folder: Path, *, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._events = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._events.close()


class Wandb:
    """Logs to Weights & Biases. A run that resumes in its own folder continues the same W&B run."""

    name = "Weights & Biases"

    def __init__(self, cfg: Config, folder: Path | None) -> None:
        import wandb

        path = folder / WANDB_ID if folder else None
        run_id = path.read_text().strip() if path and path.is_file() else uuid.uuid4().hex
        if path:
            write_atomically(path, run_id.encode())
        options = {"project": cfg.logger.wandb_project, "name": cfg.logger.wandb_exp_name, "config": cfg.model_dump()}
        self._run = wandb.init(**options, id=run_id, resume="allow", dir=folder)
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot rewind to a checkpoint

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()
