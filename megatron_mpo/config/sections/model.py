"""The options for what is built and how it runs: precision, parallelism, kernels, LoRA and drafts."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from megatron_mpo.config.section import Fraction, Location, Section, as_list, as_none


class ModelConfig(Section):
    """Precision, which parts of the model train, and model parallelism."""

    engine: Literal["auto", "megatron", "transformers"] = "auto"
    """Whose model computes: ours on Megatron's layers, or transformers' own under FSDP2, which takes any family but has
    no prefix trees and no model parallelism. auto is megatron for the families that have it."""
    precision: Literal["fp32", "bf16", "fp8"] | None = None
    """Training precision. By default bf16 on a GPU and fp32 on a CPU. fp8 is bf16 with the decoder's GEMMs in FP8."""
    quantize: Literal["fp8", "int8", "int8-static"] | None = None
    """Quantization-aware training: fake-quantize the decoder's weights and inputs to this. It needs ModelOpt."""
    transformer_impl: Literal["local", "transformer_engine"] | None = None
    """Megatron's own layers (local), or Transformer Engine's: the default where it is installed, except in fp32."""
    freeze_vision_model: bool = False
    """Do not train the vision encoder."""
    freeze_vision_projection: bool = False
    """Do not train the projector between the vision encoder and the decoder."""
    freeze_language_model: bool = False
    """Do not train the decoder, its embedding or its output layer."""
    train_only_attention: bool = False
    """Train only the decoder's query, key and value projections and their norms, as after a conversion to MLA."""
    tensor_model_parallel_size: PositiveInt = 1
    """Tensor parallelism (TP): ranks that split each decoder layer's matrices, and divide the images among them."""
    sequence_parallel: bool = False
    """Also split the activations between layers over the tensor-parallel ranks, along the sequence."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Pipeline parallelism (PP): ranks that split the decoder's layers. The layers need not divide evenly."""
    virtual_pipeline_model_parallel_size: PositiveInt | None = None
    """Virtual pipeline stages (model chunks) on each pipeline rank, for the interleaved schedule."""
    num_layers_in_first_pipeline_stage: PositiveInt | None = None
    """Decoder layers in the first pipeline stage, which also holds the vision encoder and the embedding."""
    num_layers_in_last_pipeline_stage: PositiveInt | None = None
    """Decoder layers in the last pipeline stage, which also holds the output layer."""
    context_parallel_size: PositiveInt = 1
    """Context parallelism (CP): ranks that split each micro-batch's tokens, and divide its images among them."""
    expert_model_parallel_size: PositiveInt = 1
    """Expert parallelism (EP): ranks that split each MoE layer's experts."""
    expert_tensor_parallel_size: PositiveInt | None = None
    """Ranks that split each expert's matrices. By default 1 with expert parallelism, and otherwise the TP size."""
    moe_aux_loss_coeff: NonNegativeFloat = 0.0
    """Weight of each MoE router's load-balancing loss. It counts a shared prompt or response once in a micro-batch."""
    recompute_granularity: Annotated[Literal["selective", "full"] | None, BeforeValidator(as_none)] = None
    """Activation recomputation: of attention only (selective) or of whole layers (full). none turns it off."""
    recompute_method: Literal["uniform", "block"] = "uniform"
    """Which decoder layers full recomputation covers: all (uniform), or the first --recompute-num-layers of each
    pipeline stage (block)."""
    recompute_num_layers: PositiveInt | None = None
    """Decoder layers to recompute in each pipeline stage, under --recompute-method block."""


class PerformanceConfig(Section):
    """Kernels, and the overlap of communication with computation. They change a result only by rounding."""

    gradient_accumulation_fusion: bool = True
    """Have each linear layer's GEMM add its weight's gradient straight to the float32 buffer, without rounding it to
    bf16 first. It is tested at start-up."""
    flash_attention_impl: Literal["FA2", "FA3", "FA4"] | None = None
    """The version of flash attention on a GPU. By default the first of FA4, FA3 and torch's own FA2 that is installed
    and passes its test at start-up."""
    overlap_p2p_comm: bool = False
    """Overlap the transfers between pipeline stages with computation. It needs virtual pipeline stages."""
    tp_comm_overlap: bool = False
    """Overlap tensor-parallel collectives with GEMMs. It needs Transformer Engine and --sequence-parallel, and pads
    every micro-batch to --seq-length."""
    moe_router_fusion: bool = False
    """Choose each token's experts with Transformer Engine's fused kernel."""
    moe_enable_deepep: bool = False
    """Send tokens to their experts with DeepEP. It needs that package, Transformer Engine and expert parallelism."""
    prefetch_gb: PositiveFloat = 4
    """Most GiB of decoded images and videos that a rank holds for the next step while this one runs."""


class PeftConfig(Section):
    """LoRA. Only the adapter trains, and the reference is the same weights without it."""

    lora_rank: PositiveInt | None = None
    """Train a LoRA adapter of this rank, and freeze the model's own weights."""
    lora_alpha: PositiveFloat | None = None
    """LoRA's alpha: the adapter is scaled by alpha / rank. By default it is twice the rank."""
    lora_targets: Annotated[list[str], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """Layers to adapt: all-linear, decoder, experts, vision (also spelled tower), or module names as in PEFT, such as
    q_proj, or as in Megatron, such as linear_qkv. By default the decoder's layers on which vLLM applies an adapter."""
    lora_dropout: Fraction = 0.0
    """Probability of dropping each input of an adapter, drawn for each token as in PEFT."""
    modules_to_save: Annotated[list[str], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """Modules to train whole beside the adapter and to save with it, such as embed_tokens, lm_head or merger."""
    lora_adapter: Location | None = None
    """Start from this LoRA adapter: a PEFT folder, or a LoRA run's --save folder. The reference then includes it."""
    merge_in_fp32: bool = False
    """Export the merged model in float32. Rounding it to bf16 loses the adapter's smallest updates."""


class DraftConfig(Section):
    """The draft model for speculative decoding, which the dspark and dflash recipes train. It proposes a block of
    tokens at once, and --pretrained-checkpoint is its frozen target model."""

    draft_num_layers: PositiveInt = 5
    """Layers in the draft model. Its hidden size and attention heads are the target model's."""
    draft_ffn_hidden_size: PositiveInt | None = None
    """The draft's MLP size. By default the target's or, for an MoE target, that of the experts which one token uses."""
    block_size: PositiveInt = 7
    """Tokens that the draft proposes in one forward pass."""
    num_anchors: PositiveInt = 512
    """Maximum number of anchors to sample from an example on each pass. An anchor is a response token at which a
    training block starts."""
    target_layer_ids: Annotated[list[int], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """Target layers whose hidden states the draft reads. By default five, spread over the target's depth."""
    mask_token_id: NonNegativeInt | None = None
    """Token that fills the positions of a block after the first. By default one that the tokenizer never produces."""
    markov_rank: NonNegativeInt = 256
    """Rank of the Markov head, a bias on the draft's logits that depends on the previous token. 0 builds none."""
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    """What the Markov head reads: the previous token (vanilla), that gated by the hidden state (gated), or all the
    block's earlier tokens (rnn). vLLM supports only vanilla."""
    confidence_head_with_markov: bool = True
    """Feed the Markov head's token embedding to the confidence head, which predicts if a token will be accepted."""
