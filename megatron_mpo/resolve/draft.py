"""Resolve a draft model's options against its target, and refuse the layouts that it cannot train under."""

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override
from megatron_mpo.errors import UserError
from megatron_mpo.models.architecture import NO_ROLLBACK
from megatron_mpo.models.draft.shape import DraftShape, fit_to_target, with_target_defaults
from megatron_mpo.models.families import ModelFiles
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.objectives.draft import DraftObjective
from megatron_mpo.objectives.objective import Objective


def resolve_draft(cfg: Config, objective: Objective, target: ModelFiles, spec: ModelSpec) -> DraftShape | None:
    """Fill in the draft options that depend on the target model, which is built as `spec`."""
    if not isinstance(objective, DraftObjective):
        return None
    target.arch.refuse_if_recurrent("A draft", NO_ROLLBACK)
    _check_layout(spec)
    override(cfg, with_target_defaults(cfg.draft, target.arch))
    if target.has_tokenizer:
        cfg.draft.mask_token_id = _mask_token(cfg, target)
    dtype, text = str(spec.dtype).removeprefix("torch."), target.config.get_text_config()
    shape = fit_to_target(cfg.draft, target.arch, text, has_confidence=objective.has_confidence, dtype=dtype)
    shape.arch.check_divides(spec.layout)
    return shape


def _mask_token(cfg: Config, target: ModelFiles) -> int:
    given, unused = (
        cfg.draft.mask_token_id,
        list(target.preprocessor(cfg.dataset).chat.unused_tokens(target.arch.vocab)),
    )
    if not unused:
        raise UserError("A draft needs a mask token that the tokenizer never produces, and this vocabulary has none.")
    if given is not None and given not in unused:
        raise UserError(
            f"--mask-token-id {given} is outside the vocabulary, or a token that examples can hold. "
            f"{unused[0]} is free."
        )
    return unused[0] if given is None else given


def _check_layout(target: ModelSpec) -> None:
    layout, instead = target.layout, "Shard the target with tensor or expert parallelism."
    if layout.pipeline > 1:
        raise UserError(
            "A draft cannot train with --pipeline-model-parallel-size: it reads layers from the whole depth of its "
            f"target, its embedding and its head, and a pipeline keeps those on different ranks. {instead}"
        )
    if layout.context > 1:
        raise UserError(
            f"A draft cannot train with --context-parallel-size: each block reads its sample's whole context. {instead}"
        )
    if target.arch.kv_heads % layout.tensor:
        raise UserError(
            f"--tensor-model-parallel-size {layout.tensor} does not divide the draft's {target.arch.kv_heads} "
            "key/value heads."
        )
    if target.precision == "fp8":
        raise UserError("A draft trains in bf16 or fp32. --precision fp8 would apply only to its frozen target.")
