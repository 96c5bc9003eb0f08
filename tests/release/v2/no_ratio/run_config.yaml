format_version: 1
model:
  precision: fp32
  quantize: null
  transformer_impl: local
  freeze_vision_model: false
  freeze_vision_projection: false
  freeze_language_model: false
  train_only_attention: false
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  recompute_granularity: null
performance:
  gradient_accumulation_fusion: true
  tp_comm_overlap: false
  prefetch_gb: 4.0
train:
  global_batch_size: 3
  micro_batch_size: null
  train_iters: 4
  epochs: null
  exit_interval: 2
  exit_duration_in_mins: null
  seed: 1234
  distributed_timeout_minutes: 30.0
  max_skipped_steps: 0
  loss_spike_factor: null
optimizer:
  lr: 0.002
  vision_lr: null
  projector_lr: null
  weight_decay: 0.0
  clip_grad: 1.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_eps: 0.0001
  overlap_grad_reduce: false
  overlap_param_gather: false
scheduler:
  lr_decay_style: constant
  lr_warmup_iters: 0
  lr_warmup_fraction: null
dataset:
  data_path:
  - no_logprobs.jsonl
  mock_data: false
  data_weights: null
  valid_data_path: []
  valid_fraction: 0.0
  rename_columns: []
  template_plain_rows: false
  chat_template: null
  chat_template_kwargs: null
  system_prompt: null
  media_root: null
  allow_remote_media: false
  shuffle: true
  pairs_per_prompt: 1
  seq_length: 16384
  share_prompt: true
  min_pixels: 1024
  max_pixels: 1310720
  video_max_pixels: 8388608
  video_fps: null
  video_max_frames: null
  on_bad_row: error
  data_cache_path: null
  num_workers: 1
objective:
  loss_types:
  - grpo
  loss_weights: null
  beta: 0.04
  reference: model
  clip_low: 0.2
  clip_high: 0.2
  mask_truncated: false
  scale_rewards: group
  importance_sampling_level: token
  use_bias_correction_kl: false
  sampling_temperature: 1.0
peft:
  lora_rank: 1
  lora_alpha: 2.0
  lora_targets:
  - q_proj
  - down_proj
  lora_dropout: 0.0
  modules_to_save: null
  lora_adapter: null
online:
  on_policy: false
checkpoint:
  pretrained_checkpoint: model
  reference_checkpoint: null
  save: no_ratio
  save_interval: null
  most_recent_k: 1
  async_save: false
  save_optim: true
  save_safetensors: false
  load: null
  export_hf: null
  export_megatron: null
  export_adapter: null
logger:
  log_interval: 1
  tensorboard: false
  wandb_project: null
profiling:
  profile: false
