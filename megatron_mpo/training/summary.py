"""The summary that a run prints as it starts: a dozen lines, each with a title."""

import torch

from megatron_mpo.checkpoint.native import NativeStore
from megatron_mpo.config import Config
from megatron_mpo.data import statistics
from megatron_mpo.data.cache.checking import ExampleFlags
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.dataset import Selection
from megatron_mpo.kernels import delta_net
from megatron_mpo.kernels.block_attention import uses_flex
from megatron_mpo.kernels.flash import kernel_for
from megatron_mpo.kernels.tiling import tiles_for
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.resolve.weights import RunWeights
from megatron_mpo.training import resume
from megatron_mpo.training.exporting import adapter_advice, serving_advice, vllm_obstacle
from megatron_mpo.training.log import SKIPPED


def config_summary(config: ResolvedConfig) -> dict[str, str]:
    """The lines that follow from the resolved config alone. A dry run prints these."""
    cfg, spec = config.cfg, config.spec
    stages = f", layers {'+'.join(str(len(each)) for each in spec.stages)}" if len(spec.stages) > 1 else ""
    lines = {
        "Model": f"{spec.arch.name} from {cfg.checkpoint.pretrained_checkpoint}{_frozen_parts(config)}",
        "Ranks": f"{spec.layout}{stages}, {spec.precision}",
        "Loss": f"{config.objective}; reference: {_reference(config)}",
    }
    if spec.arch.generic:
        lines["Engine"] = "transformers, under FSDP2: no prefix trees, TP, PP, CP, EP, router replay or video"
    if cfg.objective.calculate_per_token_loss:
        lines["Loss"] += "; sft is a mean over tokens"
    if cfg.model.moe_aux_loss_coeff:
        counted = (
            "a shared prompt or response once in a micro-batch"
            if config.cfg.dataset.share_prompt
            else "a prompt for each response"
        )
        lines["Loss"] += f"; the MoE balance loss counts {counted}"
    if scheme := cfg.model.quantize:
        lines["Quantized"] = f"the policy's decoder is fake-quantized to {scheme}; the weights are saved unquantized"
    if config.cfg.generates:
        lines["Sampling"] = _sampling(cfg)
    for name, location in cfg.checkpoint.teachers.items():
        local = config.teachers.get(name)
        lines[f"Teacher {name}".strip()] = (
            f"{local.arch.name} from {location}, frozen" if local else f"served at {location}"
        )
    if draft := config.draft:
        mask = "to be chosen" if draft.mask_token is None else draft.mask_token
        lines["Draft"] = (
            f"{draft.arch.layers} layers, reading the target's layers {list(draft.target_layer_ids)}; blocks of "
            f"{draft.slots} tokens; mask token {mask}; Markov head: {draft.markov_type or 'none'}"
        )
    if cfg.validation.best_metric:
        lines["Best"] = _best(cfg)
    if harmless := cfg.command_line.harmless:
        lines["No effect"] = ", ".join(harmless)
    return lines


def run_summary(
    config: ResolvedConfig, weights: RunWeights, preprocessor: Preprocessor, data: Selection, steps: int
) -> dict[str, str]:
    cfg, lines, platform = config.cfg, config_summary(config), config.platform
    where = f"{torch.cuda.get_device_name(platform.device)} over NCCL" if platform.is_gpu else "CPU over gloo"
    lines |= {"Ranks": f"{config.spec.layout.world} x {where}, {lines['Ranks']}", "Kernels": _kernels(config)}
    lines["Model"] = f"{_abbreviated(weights.pretrained.table.parameter_count)} parameters, {lines['Model']}"
    if isinstance(store := weights.pretrained.store, NativeStore):
        lines["Model"] += f"; a native Megatron checkpoint, with the config of {store.model_files}"
    if carried := weights.pretrained.table.carried:
        lines["Model"] += f"; its {len(carried)} multi-token prediction tensors are not trained, and exported unchanged"
        if cfg.checkpoint.export_megatron:
            lines["Model"] += ", but left out of --export-megatron"
    if weights.adapter:
        parts = ", ".join(dict.fromkeys(site.part for site in weights.adapter.sites))
        origin = f"from {cfg.peft.lora_adapter}" if cfg.peft.lora_adapter else "newly initialised"
        lines["LoRA"] = (
            f"{_abbreviated(weights.initial.table.parameter_count)} parameters of rank {cfg.peft.lora_rank} and alpha "
            f"{cfg.peft.lora_alpha:g}, on {parts}; {origin}"
        )
        if cfg.peft.lora_dropout:
            lines["LoRA"] += f"; dropout {cfg.peft.lora_dropout:g}"
        if modules := weights.adapter.whole.modules:
            lines["LoRA"] += f"; modules that train whole: {len(modules)}"
        if config.is_training:
            lines["Adapter"] = adapter_advice(weights.adapter)
        if reason := weights.adapter.other_base(weights.pretrained.store):
            lines["Warning"] = f"--lora-adapter may not suit --pretrained-checkpoint: {reason}"
    lines["Data"] = statistics.counts(data)
    if cfg.checkpoint.save and len(data.bad) + len(data.too_long):
        lines["Data"] += f" (listed in {SKIPPED})"
    if not data.splits_groups and data.catalog.has_rollouts(data.too_long):
        lines["Data"] += "; as when this run began, a group of rollouts must fit in one micro-batch"
    if unread := statistics.unread_columns(data, cfg.dataset):
        lines["Data"] += f"; columns not read: {unread}"
    if preprocessor.media.feature_ids:
        lines["Images"] = preprocessor.media.describe()
    counted = "prompts" if cfg.online.on_policy else "examples"
    lines["Steps"] = (
        f"{steps:,} of {cfg.train.global_batch_size} {counted}, in micro-batches of up to {cfg.dataset.seq_length:,} "
        f"tokens; learning rate {_schedule(cfg)}"
    )
    if (together := cfg.dataset.pairs_per_prompt) > 1:
        lines["Steps"] += f"; up to {together} examples of a prompt together"
    if checkpoint := weights.resume_from:
        changes = [f"{name} {before} -> {now}" for name, before, now in resume.changed_options(checkpoint, cfg)]
        lines["Resume"] = f"from {checkpoint.path}" + (f"; changed: {', '.join(changes)}" if changes else "")
        if data.change_note:
            lines["Resume"] += f"; {data.change_note}. The run keeps its order, and skips any that are now unusable"
    elif cfg.checkpoint.load:
        lines["Resume"] = f"no checkpoint in {cfg.checkpoint.load}, so starting afresh"
    edited = dict(weights.pretrained.store.edited_files)
    if (
        data.train.count(ExampleFlags.CHAT)
        and not config.draft
        and (advice := serving_advice(preprocessor, cfg.dataset, edited))
    ):
        lines["Serving"] = "; ".join(advice)
    if obstacle := vllm_obstacle(config, weights.pretrained):
        lines["vLLM"] = obstacle
    return lines | {"Output": _outputs(config, weights, has_cap=bool(preprocessor.media.edited_files))}


def _frozen_parts(config: ResolvedConfig) -> str:
    if config.cfg.model.train_only_attention:
        return "; only the queries, keys and values of attention train"
    parts = {"vision encoder": "vision.backbone.", "projector": "vision.projector.", "decoder": "layers."}
    frozen = [part for part, prefix in parts.items() if not config.trains(prefix)]
    return f"; frozen: {', '.join(frozen)}" if frozen else ""


def _sampling(cfg: Config) -> str:
    options, online = cfg.generation, cfg.online
    what = "greedy responses to the held-out prompts"
    if online.on_policy:
        what = f"{options.num_generations} responses a prompt at temperature {options.temperature:g}"
    where = f"on {', '.join(options.server)}" if options.server else "on a copy of the policy on each rank"
    parts = [f"{what}, of up to {options.max_new_tokens:,} tokens, {where}"]
    if options.rewards:
        parts.append(f"rewards: {', '.join(options.rewards)}")
    if cfg.episodes.is_on:
        parts.append(f"episodes with {', '.join(filter(None, [*cfg.episodes.tools, cfg.episodes.environment]))}")
    if (steps := online.round_steps) > 1:
        parts.append(f"{steps} steps a round")
    if online.max_staleness:
        parts.append(f"{cfg.groups_in_flight} groups in flight, with a staleness of up to {online.max_staleness}")
    if cfg.weight_sync.server_sleep:
        parts.append("the server sleeps while the run trains")
    return "; ".join(parts)


def _schedule(cfg: Config) -> str:
    peaks = {"vision encoder": cfg.optimizer.vision_lr, "projector": cfg.optimizer.projector_lr}
    own = ", ".join(f"{part} {peak:g}" for part, peak in peaks.items() if peak is not None)
    length = f" over {cfg.scheduler.lr_decay_iters:,} steps" if cfg.scheduler.lr_decay_iters else ""
    return f"{cfg.optimizer.lr:g}{own and f' ({own})'}, {cfg.scheduler.lr_decay_style}{length}"


def _best(cfg: Config) -> str:
    options = cfg.validation
    said = f"the {'highest' if options.prefers_greater else 'lowest'} held-out {options.best_metric}"
    if cfg.checkpoint.save:
        said += "; its checkpoint is kept"
    if cfg.checkpoint.exports:
        said += f"; the export is of the {'best' if options.load_best_model_at_end else 'last'} step"
    if options.early_stopping_patience:
        said += f"; early stopping with a patience of {options.early_stopping_patience}"
    return said


def _reference(config: ResolvedConfig) -> str:
    if not config.objective.needs_reference:
        return "none needed"
    separate = config.cfg.checkpoint.reference_checkpoint
    if config.cfg.objective.reference == "cache":
        return f"cached log-probs of {separate or 'the starting weights'}"
    if config.cfg.peft.lora_rank and not separate:
        return "the same weights as they started"
    return f"frozen copy of {separate or 'the starting weights'}"


def _kernels(config: ResolvedConfig) -> str:
    spec, device = config.spec, config.platform.device
    if spec.arch.generic:
        return f"head: {tiles_for(device.type).name}; the rest is transformers' own"
    attention = kernel_for(device, spec.dtype, spec.arch.head_size).name
    if config.draft:
        attention += (
            f", the draft's by {'FlexAttention' if uses_flex(device, config.draft.arch.head_size) else 'masks'}"
        )
    if spec.arch.is_recurrent:
        attention += f"; delta net: {delta_net.kernel_name(device, spec.dtype)}"
    layers = "Transformer Engine's" if spec.transformer_engine else "Megatron's own"
    return f"head: {tiles_for(device.type).name}; attention: {attention}; layers: {layers}"


def _outputs(config: ResolvedConfig, weights: RunWeights, *, has_cap: bool) -> str:
    options = config.cfg.checkpoint
    outputs = {"run in": options.save, "export to": options.export_hf, "adapter to": options.export_adapter}
    outputs["native Megatron checkpoint to"] = options.export_megatron
    if not (named := ", ".join(f"{what} {path}" for what, path in outputs.items() if path)):
        return "none: without --save or --export-hf the trained weights are not kept"
    if options.save_safetensors:
        named += "; safetensors in each checkpoint"
    if not options.save_optim:
        named += "; checkpoints have no optimizer state, so the run cannot resume"
    exports_model = options.export_hf or options.export_megatron
    merges = weights.adapter and exports_model
    saved = weights.pretrained if merges else weights.initial
    computed_in = torch.float32 if merges and config.cfg.peft.merge_in_fp32 else config.spec.dtype
    if (dtype := saved.store.new_dtype(saved.table.trained_in(computed_in))) == torch.float32:
        named += "; weights in fp32, because the source's type would round the updates away"
    elif dtype:
        named += "; weights in bf16, as they are trained"
    if pixels := config.scales_images_to:
        named += f"; a server's client must scale images down to {pixels:,} pixels"
    elif has_cap and not config.draft and (exports_model or not weights.adapter):
        named += "; its processor gets the run's limits on images and video"
    return named


def _abbreviated(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
