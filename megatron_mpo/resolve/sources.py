"""Find the config, tokenizer and processor of each checkpoint that a run names."""

from megatron_mpo.checkpoint import locate, native
from megatron_mpo.config.schema import CheckpointConfig

MODELS = ("pretrained_checkpoint", "reference_checkpoint", "teacher_checkpoint")


def has_native_checkpoint(options: CheckpointConfig) -> bool:
    return any(locate.native_checkpoint(name) for option in MODELS if (name := getattr(options, option)))


def config_source(options: CheckpointConfig, option: str) -> str:
    """The folder or Hub name with the config of the checkpoint that `option` names.

    --hf-model serves every native checkpoint, with two exceptions. A teacher is another model than its student, so if
    both are native it keeps the model that it names. A reference that names none has the starting model's.
    """
    name, hf_model = str(getattr(options, option)), options.hf_model
    if option != "pretrained_checkpoint" and (iteration := locate.native_checkpoint(name)):
        named = native.named_model(iteration)
        if option == "reference_checkpoint":
            hf_model = hf_model or named or config_source(options, "pretrained_checkpoint")
        elif named and locate.native_checkpoint(str(options.pretrained_checkpoint)):
            hf_model = named
    return locate.config_source(name, hf_model)
