"""What each flag of another trainer means here. Of a flag's rows, the first that fits the command applies.

A flag that has our name and our meaning needs no row.
"""

from megatron_mpo.cli.porting import conversions as to
from megatron_mpo.cli.porting.rows import Alias, Derived, Harmless, Refused, Row

SWITCH = "true false"

_WEIGHTS = (
    Alias("--model", "--hf-model", when=to.WITH_MCORE_MODEL),
    Alias("--model --mcore_model --model_name_or_path", "--pretrained-checkpoint"),
    Harmless("--ref_model", "The reference has the starting model's config", when=to.WITH_MCORE_REFERENCE),
    Alias("--ref_model --mcore_ref_model", "--reference-checkpoint"),
    Alias("--teacher_model", "--teacher-checkpoint"),
    Alias("--output_dir", "--save", note="No versioned subfolder is made"),
    Harmless("--push_to_hub", "Nothing is uploaded", values="false"),
    Refused("--push_to_hub", "Name the repository, as --push-to-hub OWNER/NAME", values="true"),
    Refused("--hub_model_id", "Name the repository, as --push-to-hub OWNER/NAME"),
    Refused("--hub_token", "Log in with `hf auth login`, or set HF_TOKEN"),
    Alias("--save_steps", "--save-interval"),
    Alias("--save_total_limit", "--most-recent-k"),
    Alias("--save_only_model", "--no-save-optim"),
    Alias("--resume_from_checkpoint", "--load"),
    Refused(
        "--finetune --no_load_optim",
        "Here --load resumes a run, with its optimizer and its step. To start from a checkpoint's weights, give it "
        "as --pretrained-checkpoint",
        values="true",
        when=to.RESUMING,
    ),
    Harmless("--finetune", "That is what --load does", values="false", when=to.RESUMING),
    Refused("--finetune", "To resume a run, give its --save folder as --load", values="false"),
    Harmless("--finetune --no_load_optim", "Only weights are read from --pretrained-checkpoint", values=SWITCH),
    Harmless(
        "--no_save_rng --no_load_rng checkpoint.save_rng checkpoint.load_rng",
        "No result depends on a random generator's state",
        values=SWITCH,
    ),
    Harmless("--merge_lora", "A checkpoint holds the adapter alone", values="false"),
    Refused("--merge_lora", "Checkpoints hold the adapter alone. --export-hf DIR writes the merged model at the end"),
    Refused(
        "--adapters --mcore_adapter --ref_adapters --mcore_ref_adapter",
        "Write --lora-adapter DIR. The reference then includes that adapter",
    ),
    Harmless("--save_strategy --eval_strategy", "Intervals count steps", values="steps"),
    Refused("--save_strategy --eval_strategy", "Give --save-interval and --eval-interval in steps"),
    Harmless("--ckpt-format", "Checkpoints are distributed", values="torch_dist"),
    Refused("--ckpt-format", "Remove it. --export-hf and --export-megatron write the formats of other programs"),
    Refused("--max_shard_size", "Write --export-shard-gb X"),
    Harmless("--use_hf", "Names are looked up on the Hugging Face Hub", values="true"),
    Refused("--use_hf", "ModelScope is not read. Download from it first, and give the folders"),
    Harmless("--model_type", "The model's config.json names its type"),
    Harmless("--use-mcore-models --use-checkpoint-args", "The model is built as its config.json says", values=SWITCH),
    Refused(
        "--num-layers --hidden-size --ffn-hidden-size --num-attention-heads --group-query-attention --num-query-groups "
        "--kv-channels --qk-layernorm --max-position-embeddings --position-embedding-type --no-position-embedding "
        "--rotary-base --rotary-percent --rope_scaling --normalization --norm-epsilon --swiglu --disable-bias-linear "
        "--add-qkv-bias --untie-embeddings-and-output-weights --vocab-size --make-vocab-size-divisible-by "
        "--num-experts --moe-router-topk --moe-ffn-hidden-size --init-method-std",
        "The model is the one in --pretrained-checkpoint, as its config.json describes it. Remove the flag",
    ),
    Refused(
        "--tokenizer-type --tokenizer-model --vocab-file --merge-file --new_special_tokens",
        "The tokenizer is the one in the model's folder. Remove the flag, or change that folder",
    ),
)

_DATA = (
    Alias("--dataset", "--data-path", convert=to.subset_as_folder, note="`NAME:SUBSET` is read as ms-swift reads it"),
    Alias("--dataset_name", "--data-path"),
    Alias("--val_dataset", "--valid-data-path", convert=to.subset_as_folder),
    Alias("--split_dataset_ratio", "--valid-fraction", note="The examples of one prompt stay together"),
    Harmless("--dataloader_num_workers", "Data is always loaded in the background", values="0"),
    Alias("--dataloader_num_workers", "--num-workers"),
    Alias("--train_dataloader_shuffle", "--shuffle"),
    Refused("--system", "It is not read from a file here. Give the text itself", values="*.txt"),
    Alias("--system", "--system-prompt"),
    Refused(
        "--max_length",
        "It bounds each side of a pair, and --seq-length bounds the prompt with both sides. Write --seq-length, with "
        "up to twice the value",
        when=to.ON_PAIRS,
        instead=to.pair_length,
    ),
    Alias("--max_length", "--seq-length", note="With a loss on single responses"),
    Alias("model.seq_length", "--seq-length"),
    Harmless("--truncation_strategy", "An example that is too long is left out", values="delete"),
    Refused("--truncation_strategy", "Prompts are never cut. --truncate-responses cuts responses"),
    Alias("--loss_scale", "--loss-turns last", values="last_round"),
    Alias("--loss_scale", "--loss-turns last --loss-scale ignore_empty_think", values="last_round+ignore_empty_think"),
    Alias("--loss_scale", "--loss-scale ignore_empty_think", values="default+ignore_empty_think"),
    Harmless("--packing", "Batch sizes count examples", values="false"),
    Refused(
        "--packing",
        "Examples are always packed, but batch sizes count examples and not packed sequences. Remove it and "
        "--micro-batch-size, and multiply --global-batch-size by the examples that fit in one sequence",
    ),
    Refused("--packing_length", "Write --seq-length"),
    Harmless(
        "--padding_free --group_by_length dataset.enable_in_batch_packing",
        "Examples are packed, and ranks are balanced by length",
        values=SWITCH,
    ),
    Harmless(
        "--load_from_cache_file --lazy_tokenize",
        "Tokens are cached, under a hash of all that they depend on",
        values=SWITCH,
    ),
    Harmless("--dataset_num_proc --dataloader_prefetch_factor", "--num-workers sets the workers of every stage"),
    Harmless(
        "--dataloader_pin_memory --dataloader_persistent_workers dataset.persistent_workers",
        "The loader pins its memory, and keeps its threads",
        values=SWITCH,
    ),
    Harmless("--add_non_thinking_prefix", "The model's chat template writes any empty reasoning", values="true"),
    Refused(
        "--template --agent_template",
        "The model's own chat template is used. Remove the flag, or give --chat-template FILE",
    ),
    Refused(
        "--cached_dataset --cached_val_dataset",
        "Give the examples themselves as --data-path and --valid-data-path. They are cached unasked",
    ),
    Refused(
        "--model_name --model_author",
        "Placeholders in the data are not filled. Write the names into the examples, and remove the flag",
    ),
    Refused("--model_kwargs", "Give --max-pixels, --video-max-pixels, --video-fps or --video-max-frames"),
    Refused("--columns", "Write --rename-columns OLD=NEW"),
    Refused("--split", "Write --valid-fraction X, or give --valid-data-path"),
    Refused(
        "--train-data-path dataset.path dataset.source.dataset_name dataset.source.split",
        "Give the files, or the data set on the Hub as OWNER/NAME:SPLIT, as --data-path",
    ),
    Refused(
        "dataset.validation_source.dataset_name dataset.validation_source.split",
        "Give the files, or the data set on the Hub as OWNER/NAME:SPLIT, as --valid-data-path",
    ),
)

_LOSS = (
    Alias("--rlhf_type", "--recipe dpo", values="dpo"),
    Alias("--rlhf_type", "--recipe kto", values="kto"),
    Refused("--rlhf_type", "Write --recipe dpo --loss-types simpo", values="simpo"),
    Refused("--rlhf_type", "Write --recipe dpo --loss-types sft orpo --loss-weights 1 BETA", values="orpo"),
    Refused("--rlhf_type", "It is not built in. Name a function of your own, and sft, in --loss-types", values="cpo"),
    Refused("--rlhf_type", "Write --recipe grpo_online, and name the rewards in --rewards", values="grpo"),
    Refused("--rlhf_type", "Write --recipe distill_online, or --recipe distill for stored responses", values="gkd"),
    Refused("--rlhf_type", "Write --recipe reward_model", values="rm"),
    Refused("--rlhf_type", "No value model is trained here. `megatron-mpo recipes` lists what is"),
    Refused(
        "--loss_type",
        "In TRL and ms-swift that is a mean over each rollout, and here grpo is a mean over all tokens. For theirs, "
        "write --loss-types grpo_per_sequence",
        values="grpo",
    ),
    Refused("--loss_type", "Its mean depends on the micro-batches. Write --loss-types dapo", values="bnpo"),
    Alias("--loss_type", "--loss-types"),
    Derived("--epsilon", "`--clip-low`, and also `--clip-high` unless that is given", derive=to.both_clips),
    Alias("--epsilon_high", "--clip-high"),
    Alias("--mask_truncated_completions --overlong_filter", "--mask-truncated"),
    Alias("--max_completion_length", "--max-new-tokens"),
    Alias("--environment_factory", "--environment"),
    Alias("--vllm_importance_sampling_cap", "--vllm-importance-sampling-clip-max"),
    Alias("--soft_cache_length", "--soft-punish-cache"),
    Refused(
        "--reward_funcs --reward_weights",
        "Write --rewards NAME=WEIGHT, with a built-in NAME or FILE.py:FUNCTION",
    ),
    Refused(
        "--use_vllm --vllm_mode --vllm_server_base_url --vllm_server_host --vllm_server_port",
        "Start vLLM yourself, and write --server http://HOST:PORT/v1. Without that the run samples by itself",
    ),
    Harmless("--rpo_alpha", "It adds no term", values="0"),
    Derived(
        "--rpo_alpha",
        "An `sft` term of that weight. ms-swift pools its tokens over a micro-batch; here each pair counts equally, "
        "unless `--calculate-per-token-loss` pools them over the step",
        derive=to.with_sft_term,
    ),
    Alias("model.calculate_per_token_loss", "--calculate-per-token-loss"),
    Alias("--precompute_ref_log_probs", "--reference cache", values="true"),
    Alias("--precompute_ref_log_probs", "--reference model", values="false"),
    Harmless("--task_type", "Only language modelling is trained", values="causal_lm"),
    Refused("--task_type --num_labels --problem_type", "No classification, embedding or ranking head is trained here"),
    Harmless("--step_func", "The loss and the model's family decide what a step does"),
    Harmless("--attention-dropout --hidden-dropout", "The model has no dropout", values="0"),
    Refused("--attention-dropout --hidden-dropout", "The model has no dropout. Remove the flag"),
    Harmless("--mtp_num_layers --moe_z_loss_coeff", "It is off", values="0"),
    Refused(
        "--mtp_num_layers",
        "Multi-token prediction layers are not trained. Remove the flag; --recipe dspark trains a draft model",
    ),
    Refused("--moe_z_loss_coeff", "The routers have no z-loss. Remove the flag"),
    Refused(
        "--moe_expert_capacity_factor --moe_pad_expert_input_to_capacity --moe_token_drop_policy",
        "No expert drops tokens here, which would make a result depend on the layout. Remove the flag",
    ),
    Harmless("--moe-router-load-balancing-type", "--moe-aux-loss-coeff weighs this loss", values="aux_loss"),
    Refused(
        "--moe-router-load-balancing-type",
        "The only balance loss is aux_loss, which --moe-aux-loss-coeff turns on. Remove the flag",
    ),
)

_TRAINED = (
    Alias("--freeze_vit", "--freeze-vision-model"),
    Alias("--freeze_aligner", "--freeze-vision-projection"),
    Alias("--freeze_llm --freeze-LM", "--freeze-language-model"),
    Refused(
        "--freeze_parameters --freeze_parameters_regex --freeze_parameters_ratio --trainable_parameters "
        "--trainable_parameters_regex",
        "Choose among --freeze-vision-model, --freeze-vision-projection and --freeze-language-model",
    ),
    Derived(
        "--tuner_type --train_type",
        "`--lora-rank 8 --lora-alpha 32`, unless those are set",
        values="lora",
        derive=to.lora_defaults,
    ),
    Refused(
        "--tuner_type --train_type",
        "Here --lora-rank turns LoRA on. Remove the LoRA options, or this flag",
        values="full",
        when=to.WITH_LORA,
    ),
    Harmless("--tuner_type --train_type", "Without --lora-rank the model's own weights train", values="full"),
    Refused(
        "--tuner_type --train_type --peft_scheme",
        "Train the weights themselves, or LoRA with --lora-rank. --modules-to-save trains some modules whole",
    ),
    Harmless("--use_peft", "--lora-rank turns LoRA on", values="true", when=to.WITH_LORA),
    Refused("--use_peft", "Here --lora-rank turns LoRA on"),
    Alias("--lora_r peft.dim", "--lora-rank"),
    Alias("peft.alpha", "--lora-alpha"),
    Alias("peft.dropout", "--lora-dropout"),
    Alias("--lora_modules_to_save", "--modules-to-save"),
    Alias("--target_modules", "--lora-targets", values="all-linear"),
    Refused(
        "--target_modules",
        "Routers and embeddings take no adapter. Name only linear layers, or all-linear alone",
        values="*all-*",
    ),
    Alias("--target_modules --lora_target_modules peft.target_modules", "--lora-targets"),
    Refused("--target_regex", "Name the layers in --lora-targets"),
    Harmless("--use_rslora --use_dora --lora_bias", "It is off", values="false none"),
    Refused("--use_rslora", "Remove it, and multiply --lora-alpha by the square root of the rank"),
    Refused("--use_dora --lora_bias", "Only plain LoRA is trained. Remove the flag"),
)

_OPTIMIZER = (
    Alias("--num_train_epochs", "--epochs"),
    Harmless("--max_steps", "--epochs gives the length", values="-1"),
    Alias("--max_steps", "--train-iters"),
    Refused(
        "--train-samples --lr-decay-samples --lr-warmup-samples",
        "Divide by --global-batch-size, and give --train-iters, --lr-decay-iters or --lr-warmup-iters",
    ),
    Refused(
        "--per_device_train_batch_size --gradient_accumulation_steps",
        "Give the examples in a step as --global-batch-size: the batch of a device, times the accumulation steps, "
        "times the data-parallel ranks",
        instead=to.global_batch,
    ),
    Harmless(
        "--per_device_eval_batch_size validation.eval_micro_batch_size",
        "Held-out examples are packed as those of training are",
    ),
    Alias("--learning_rate", "--lr"),
    Alias("--vit_lr", "--vision-lr"),
    Alias("--aligner_lr", "--projector-lr"),
    Alias("--warmup_ratio", "--lr-warmup-fraction"),
    Alias("--warmup_steps", "--lr-warmup-iters"),
    Alias("--lr_scheduler_type", "--lr-decay-style", values="cosine linear"),
    Alias("--lr_scheduler_type", "--lr-decay-style constant", values="constant_with_warmup"),
    Alias("--lr_scheduler_type", "--lr-decay-style constant --lr-warmup-iters 0", values="constant"),
    Refused("--lr_scheduler_type", "Choose a --lr-decay-style, and give its floor as --min-lr"),
    Harmless("--lr_warmup_init", "The warm-up starts at 0", values="0"),
    Refused("--lr_warmup_init", "The warm-up starts at 0. Remove the flag"),
    Alias("--max_grad_norm", "--clip-grad"),
    Alias("--adam_epsilon", "--adam-eps"),
    Harmless("--optimizer --optim", "The optimizer is AdamW", values="adam adamw_torch adamw_torch_fused"),
    Refused("--optimizer --optim", "The only optimizer is AdamW. Remove the flag"),
    Harmless("--main_grads_dtype --main_params_dtype --moe_router_dtype", "It is always fp32", values="fp32"),
    Refused(
        "--main_grads_dtype --main_params_dtype --moe_router_dtype --grad-reduce-in-bf16",
        "It is always fp32. Remove the flag",
    ),
    Harmless(
        "--accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 ddp.grad_reduce_in_fp32",
        "It is always fp32",
        values=SWITCH,
    ),
    Alias("rng.seed", "--seed"),
    Alias("--bf16", "--precision bf16", values="true"),
    Refused("--bf16", "Choose a --precision"),
    Alias("--torch_dtype", "--precision bf16", values="bfloat16"),
    Alias("--torch_dtype", "--precision fp32", values="float32"),
    Harmless("--fp16", "It is off", values="false"),
    Refused("--fp16 --torch_dtype", "There is no fp16, and no loss scaling. Write --precision bf16"),
    Refused(
        "--fp8_format --fp8_recipe --fp8_param_gather",
        "Write --precision fp8, which has one recipe and keeps the weights in bf16",
    ),
)

_SPEED = (
    Alias("--decoder_first_pipeline_num_layers", "--num-layers-in-first-pipeline-stage"),
    Alias("--decoder_last_pipeline_num_layers", "--num-layers-in-last-pipeline-stage"),
    Alias("--num-virtual-stages-per-pipeline-rank", "--virtual-pipeline-model-parallel-size"),
    Refused(
        "--num-layers-per-virtual-pipeline-stage --pipeline_model_parallel_layout",
        "Give --virtual-pipeline-model-parallel-size, --num-layers-in-first-pipeline-stage or "
        "--num-layers-in-last-pipeline-stage",
    ),
    Alias("--recompute-activations", "--recompute-granularity selective", values="true"),
    Alias("--gradient_checkpointing", "--recompute-granularity full", values="true"),
    Alias("--gradient_checkpointing", "--recompute-granularity none", values="false"),
    Harmless("--recompute_modules", "That is what selective recomputation covers", values="core_attn"),
    Refused("--recompute_modules", "Choose --recompute-granularity selective, for attention, or full"),
    Harmless("--vit_gradient_checkpointing", "The vision encoder follows --recompute-granularity", values=SWITCH),
    Alias("ddp.overlap_grad_reduce", "--overlap-grad-reduce"),
    Alias("ddp.overlap_param_gather", "--overlap-param-gather"),
    Alias("--no-overlap-p2p-communication", "--no-overlap-p2p-comm"),
    Alias("model.overlap_p2p_comm", "--overlap-p2p-comm"),
    Alias("model.gradient_accumulation_fusion", "--gradient-accumulation-fusion"),
    Alias("model.moe_router_fusion", "--moe-router-fusion"),
    Harmless("--use-distributed-optimizer", "The optimizer's state is always sharded", values=SWITCH),
    Harmless("--deepspeed", "The optimizer's state is always sharded", values="zero0 zero1 zero2"),
    Refused(
        "--deepspeed --fsdp --use_megatron_fsdp",
        "Data-parallel ranks each hold the weights. Remove the flag, and split the model with "
        "--tensor-model-parallel-size. `megatron-mpo plan` lists the layouts that fit",
    ),
    Harmless(
        "--attention_backend --attn_impl --vit_attn_impl --use-flash-attn",
        "The kernel is chosen for the device. The summary names it",
    ),
    Harmless(
        "--cross_entropy_loss_fusion --use_liger_kernel",
        "The output layer and the loss are always fused",
        values=SWITCH,
    ),
    Harmless("--cross_entropy_fusion_impl", "The output layer and the loss are always fused"),
    Harmless(
        "--masked_softmax_fusion --bias_dropout_fusion --bias_activation_fusion --apply_rope_fusion "
        "--moe_permute_fusion --moe_grouped_gemm --no-masked-softmax-fusion --no-bias-dropout-fusion "
        "--no-bias-gelu-fusion --no-bias-swiglu-fusion --no-rope-fusion",
        "Fused kernels are used wherever the device has them",
        values=SWITCH,
    ),
    Harmless(
        "--moe_shared_expert_overlap --manual_gc ddp.average_in_collective", "It changes only speed", values=SWITCH
    ),
    Harmless("--moe_token_dispatcher_type", "Tokens go to their experts by all-to-all", values="alltoall allgather"),
    Refused("--moe_token_dispatcher_type", "Write --moe-enable-deepep"),
    Refused("--ddp_timeout", "Write --distributed-timeout-minutes X"),
)

_REPORTS = (
    Alias("--logging_steps", "--log-interval"),
    Alias("--eval_steps train.eval_interval", "--eval-interval"),
    Alias("--eval_on_start", "--eval-at-start"),
    Alias("--early_stop_interval", "--early-stopping-patience", note="It counts evaluations"),
    Harmless("--eval_iters", "Every held-out example is evaluated", values="-1"),
    Refused(
        "--eval_iters",
        "To evaluate nothing, remove it with --valid-data-path and --valid-fraction",
        values="0",
        when=to.EVALUATING,
    ),
    Harmless("--eval_iters", "There is nothing to evaluate", values="0"),
    Alias("train.eval_iters", "--eval-iters"),
    Harmless("--report_to", "TensorBoard events are written under --save", values="tensorboard"),
    Alias("--report_to", "--tensorboard false", values="none"),
    Refused(
        "--report_to",
        "TensorBoard is on by default, and --wandb-project NAME turns on Weights & Biases. Remove the flag",
    ),
    Refused("--tensorboard_dir --logging_dir", "Events go to the folder tensorboard under --save. Remove the flag"),
    Harmless("--log-throughput", "Every step's throughput is logged", values=SWITCH),
)

ROWS: tuple[Row, ...] = (*_WEIGHTS, *_DATA, *_LOSS, *_TRAINED, *_OPTIMIZER, *_SPEED, *_REPORTS)

VARIABLES = {
    "MAX_PIXELS": "--max-pixels, with the same value",
    "MIN_PIXELS": "--min-pixels, with the same value",
    "IMAGE_MAX_TOKEN_NUM": "--max-pixels, with 1024 times the value for Qwen3-VL",
    "IMAGE_MIN_TOKEN_NUM": "--min-pixels, with 1024 times the value for Qwen3-VL",
    "VIDEO_MAX_PIXELS": "--video-max-pixels, which bounds all the frames together",
    "VIDEO_MAX_TOKEN_NUM": "--video-max-pixels, which bounds all the frames together",
    "FPS": "--video-fps",
    "FPS_MAX_FRAMES": "--video-max-frames",
}
"""The environment variables of ms-swift, which are not read here, and what to write for each."""
