"""Find the config of each checkpoint that a job names, and check that a teacher or a reference suits the policy."""

import dataclasses

from megatron_mpo.checkpoint import locate, native
from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.config.schema import CheckpointConfig, DatasetConfig
from megatron_mpo.errors import UserError
from megatron_mpo.models.cache_key import architecture_key
from megatron_mpo.models.families import ModelFiles, read_model

MODELS = ("pretrained_checkpoint", "reference_checkpoint", "teacher_checkpoint")


def has_native_checkpoint(options: CheckpointConfig) -> bool:
    return any(map(locate.native_checkpoint, options.models))


def config_source(options: CheckpointConfig, option: str, name: str | None = None) -> str:
    """The folder or Hub name with the config of the checkpoint that `option` names, or of its teacher `name`.

    --hf-model serves every native checkpoint, with two exceptions. A teacher is another model than its student, so if
    both are native it keeps the model that it names. A reference that names none has the starting model's.
    """
    name, hf_model = name or str(getattr(options, option)), options.hf_model
    if option != "pretrained_checkpoint" and (iteration := locate.native_checkpoint(name)):
        named = native.named_model(iteration)
        if option == "reference_checkpoint":
            hf_model = hf_model or named or config_source(options, "pretrained_checkpoint")
        elif named and locate.native_checkpoint(str(options.pretrained_checkpoint)):
            hf_model = named
    return locate.config_source(name, hf_model)


def check_teacher(name: str, *, student: ModelFiles, source: str | None = None) -> int:
    """Returns how many rows of their vocabularies the two share. `source` has the teacher's config, or else `name`."""
    teacher = read_model(model_files(source or name), student.engine)
    _check_inputs(f"--teacher-checkpoint {name}", teacher, student, "the student")
    return min(teacher.arch.vocab, student.arch.vocab)


def check_reference(name: str, *, policy: ModelFiles, source: str) -> None:
    """`source` has the reference's config. It is built as the policy is, so it must compute the same function."""
    which = f"--reference-checkpoint {name}"
    try:
        reference = read_model(model_files(source), policy.engine)
    except UserError as error:
        raise UserError(f"For {which}: {error}") from None
    ours = policy.arch
    theirs = dataclasses.replace(reference.arch, pad_token_id=ours.pad_token_id, unused_prefixes=ours.unused_prefixes)
    if architecture_key(theirs) != architecture_key(ours):
        differing = [
            each.name for each in dataclasses.fields(ours) if getattr(ours, each.name) != getattr(theirs, each.name)
        ]
        differing = differing or ["its settings" if ours.generic else "vision"]
        raise UserError(
            f"{which} has another architecture than --pretrained-checkpoint, in: {', '.join(differing)}. "
            "Name other weights of the same model."
        )
    _check_inputs(which, reference, policy, "--pretrained-checkpoint")


def _check_inputs(which: str, frozen: ModelFiles, trained: ModelFiles, trained_name: str) -> None:
    frozen.arch.refuse_if_reward_model(which)
    theirs, ours = (model.media_processor(DatasetConfig()) for model in (frozen, trained))
    if theirs.tokenizer.get_vocab() != (tokens := ours.tokenizer.get_vocab()):
        raise UserError(f"{which} has another vocabulary than {trained_name}. They must share a tokenizer.")
    sizes, needed = (frozen.arch.vocab, trained.arch.vocab), max(tokens.values()) + 1
    if sizes[0] != sizes[1] and min(sizes) < needed:
        raise UserError(
            f"{which} has a vocab_size of {sizes[0]}, and {trained_name} of {sizes[1]}. They may differ only in their "
            f"padding, which follows the tokenizer's {needed} tokens."
        )
    if ours.feature_ids and theirs.pixel_format != ours.pixel_format:
        raise UserError(f"{which} does not take images in the same form as {trained_name}.")
