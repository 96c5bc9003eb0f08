"""Groups of options that several commands treat alike."""

from megatron_mpo.config.schema import (
    SECTION_OF,
    DatasetConfig,
    ObjectiveConfig,
)

IMAGE_OPTIONS = ("min_pixels", "max_pixels")
VIDEO_OPTIONS = ("video_max_pixels", "video_fps", "video_max_frames")
MEDIA_OPTIONS = (*IMAGE_OPTIONS, *VIDEO_OPTIONS)
LAYOUT_OPTIONS = (
    *(name for name in SECTION_OF if name.endswith(("_parallel_size", "_pipeline_stage"))),
    *("sequence_parallel", "transformer_impl", "micro_batch_size", "prefetch_gb", "flash_attention_impl"),
    *("overlap_p2p_comm", "tp_comm_overlap", "moe_router_fusion", "moe_enable_deepep"),
)
"""The options for how a forward pass is divided and computed. They change its result only by rounding."""
CORRECTION_OPTIONS = ("vllm_importance_sampling_correction", "vllm_importance_sampling_clip_max")
DECODING_OPTIONS = ("temperature", "top_p", "concurrency")
EVAL_OPTIONS = frozenset(
    {
        *(*DatasetConfig.model_fields, *ObjectiveConfig.model_fields, *LAYOUT_OPTIONS, *DECODING_OPTIONS),
        *("pretrained_checkpoint", "hf_model", "reference_checkpoint", "teacher_checkpoint", "lora_adapter"),
        *("precision", "global_batch_size", "eval_iters", "seed", "distributed_timeout_minutes", "max_lost_fraction"),
        *("rewards", "answer_column", "format_pattern", "max_new_tokens", "on_policy", "quantize", "reward_timeout"),
    }
) - {"mock_data", "data_weights", "shuffle", "pairs_per_prompt", "loss_decay_gamma", *CORRECTION_OPTIONS}
"""The options that `eval` reads."""
PATH_OPTIONS = ("data_path", "valid_data_path", "media_root", "chat_template", "data_cache_path")
RECORDED_OPTIONS = (
    EVAL_OPTIONS.intersection({*DatasetConfig.model_fields, *ObjectiveConfig.model_fields})
    | {"seed", "global_batch_size", "quantize", "on_policy", "rewards", "answer_column", "format_pattern"}
    | {"max_new_tokens"}
) - {*PATH_OPTIONS, "reference", "num_workers", "allow_remote_media"}
"""The options that an export records, and that `eval` takes from a model's run. None may be a path or a key."""
ACCEPTING_OPTIONS = ("max_skipped_fraction", "literal_media_tags", "keep_plain_rows", "train_empty_think")
"""The options that let data pass a check, and change no token."""
READING_OPTIONS = ("rename_columns", "on_bad_row", "max_skipped_fraction", "literal_media_tags", "keep_plain_rows")
"""The recorded options that describe the run's own files, and no others."""
SPLIT_OPTIONS = ("valid_fraction", "valid_shares")
