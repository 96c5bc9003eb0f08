"""Resume a run that began with version 1 of the losses, so that its loss does not change unannounced."""

from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.errors import UserError
from megatron_mpo.objectives.objective import VERSION, version_of
from megatron_mpo.training import resume
from megatron_mpo.training.context import TrainContext


def is_released_run(context: TrainContext) -> bool:
    checkpoint = context.weights.resume_from
    return checkpoint is not None and version_of(checkpoint.manifest["objective"]) < VERSION


def lacks_logprobs(context: TrainContext) -> bool:
    return any(dataset.count(ExampleFlags.NO_LOGPROBS) for dataset in (context.data.train, context.data.valid))


def check_released_run(context: TrainContext) -> None:
    if not ((checkpoint := context.weights.resume_from) and is_released_run(context)):
        return
    cfg, began = context.config.cfg, f"{checkpoint.path} is from a run of an earlier release"
    is_first_resume = "version" not in checkpoint.manifest["objective"]
    if is_first_resume and "kto" in {*cfg.objective.loss_types} & {*resume.saved_options(checkpoint)["loss_types"]}:
        names = " ".join("apo_zero_unpaired" if name == "kto" else name for name in cfg.objective.loss_types)
        raise UserError(f"{began}, whose kto had no KL term. To resume with the same loss, pass --loss-types {names}.")
    if lacks_logprobs(context):
        context.console.say(
            f"Warning: {began}, and keeps its loss: a rollout without log-probs has no ratio, and is never clipped. "
            "A new run scores such rollouts with its starting weights."
        )
    if is_first_resume and cfg.peft.lora_dropout:
        context.console.say(f"Warning: {began}, which drew one dropout mask a step. Each token now has its own.")
