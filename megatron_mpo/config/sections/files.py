"""The options for a run's weights, checkpoints and reports."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from megatron_mpo.config.section import Location, Section, as_list, is_url


def _one_or_several(value: Any) -> Any:
    if isinstance(value, dict):
        value = [f"{name}={location}" for name, location in value.items()]
    if not isinstance(value, list):
        return value
    if len(value) > 1 and len({name for name, _ in map(_named, map(str, value))} - {""}) < len(value):
        raise ValueError("give each of several teachers a name of its own, as NAME=DIR")
    return value if len(value) > 1 else next(iter(value), None)


def _named(teacher: str) -> tuple[str, str]:
    name, _, location = teacher.partition("=")
    is_named = location and "://" not in name and not Path(teacher).exists()  # a folder may be named lr=1e-5
    return (name, os.path.expanduser(location)) if is_named else ("", teacher)  # noqa: PTH111


class CheckpointConfig(Section):
    """Where weights come from and go to."""

    pretrained_checkpoint: Location | None = None
    """The starting model: a Hugging Face folder or Hub name, a run's checkpoint, or a native Megatron checkpoint."""
    hf_model: Location | None = None
    """The config, tokenizer and processor for a native Megatron checkpoint: a Hugging Face folder or Hub name. By
    default it is the model that the checkpoint names."""
    reference_checkpoint: Location | None = None
    """The reference model, if it is not the starting model. It must have the same architecture and tokenizer."""
    teacher_checkpoint: Annotated[Location | list[Location], BeforeValidator(_one_or_several)] | None = None
    """The frozen teacher for distillation: a model, or the URL of a vLLM that serves it. Give several as NAME=DIR or
    NAME=URL. Without one, the gkd loss needs rollouts with a teacher's log-probs."""
    save: Location | None = None
    """The run's folder, for checkpoints, metrics and TensorBoard events. If it holds this run, the run resumes."""
    save_interval: PositiveInt | None = None
    """Save a checkpoint every this many steps. The last step is always saved."""
    save_interval_in_mins: PositiveFloat = 30
    """Also save when this many minutes have passed since the last save. A later checkpoint replaces such a one."""
    most_recent_k: PositiveInt | None = None
    """Keep only this many of the latest checkpoints. By default all are kept, but for the timed ones."""
    async_save: bool = False
    """Write checkpoints in the background. Training waits only for a copy of each rank's state to CPU memory."""
    save_optim: bool = True
    """Save the optimizer's state. A checkpoint without it holds only weights, and cannot resume the run."""
    save_safetensors: bool = False
    """With each checkpoint, also write the model in Hugging Face format, or the adapter of a LoRA run."""
    load: Location | None = None
    """Resume from the latest checkpoint in this run folder, or from this one checkpoint. Unlike --save alone, it lets
    options such as --lr change."""
    accept_code: NonNegativeInt | None = None
    """Resume although the code of your reward or loss has changed. The refusal gives the number for the new code."""
    export_hf: Location | None = None
    """New or empty folder for the trained model in Hugging Face format. A LoRA adapter is merged in."""
    export_shard_gb: PositiveFloat = 2
    """Largest size of a safetensors file of --export-hf, or of the weights for --server. A rank holds one at a time
    in CPU memory."""
    export_megatron: Location | None = None
    """New or empty folder for the trained model as a native Megatron checkpoint. A LoRA adapter is merged in."""
    export_adapter: Location | None = None
    """New or empty folder for the LoRA adapter alone, in PEFT's format."""
    push_to_hub: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")] | None = None
    """Upload --export-hf, or else --export-adapter, to this repository of the Hugging Face Hub, as OWNER/NAME."""
    hub_private_repo: bool = True
    """The repository of --push-to-hub is made private, and one that is public is refused."""

    @property
    def teachers(self) -> dict[str, str]:
        """Each teacher's folder, Hub name or URL, by its name. A sole teacher's name may be empty."""
        return dict(map(_named, as_list(self.teacher_checkpoint or [])))

    @property
    def local_teachers(self) -> dict[str, str]:
        return {name: location for name, location in self.teachers.items() if not is_url(location)}

    @property
    def models(self) -> list[str]:
        """The names of all the whole models that a job reads."""
        return list(
            filter(None, (self.pretrained_checkpoint, self.reference_checkpoint, *self.local_teachers.values()))
        )

    @property
    def exports(self) -> dict[str, str]:
        """The folder of each export that is asked for, by its option. The first is the run's main result."""
        return {
            name: path for name in ("export_hf", "export_adapter", "export_megatron") if (path := getattr(self, name))
        }


class LoggerConfig(Section):
    """What the run reports. metrics.jsonl always has every step."""

    log_interval: PositiveInt = 1
    """Steps between progress lines, where the output is not a terminal."""
    tensorboard: bool = True
    """Write TensorBoard events under --save."""
    wandb_project: Annotated[str, Field(min_length=1)] | None = None
    """Also log to this Weights & Biases project. It needs the wandb extra."""
    wandb_exp_name: Annotated[str, Field(min_length=1)] | None = None
    """The run's name in Weights & Biases."""


class ProfilingConfig(Section):
    """torch's profiler. It writes a Chrome trace for each profiled rank under --save."""

    profile: bool = False
    """Profile the steps after --profile-step-start, up to and including --profile-step-end."""
    profile_step_start: NonNegativeInt = 10
    """Steps to take before profiling starts."""
    profile_step_end: PositiveInt = 12
    """The last step to profile."""
    profile_ranks: Annotated[list[NonNegativeInt], Field(min_length=1), BeforeValidator(as_list)] = [0]  # noqa: RUF012
    """The global ranks to profile."""
