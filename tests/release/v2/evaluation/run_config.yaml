format_version: 1
model:
  precision: fp32
  transformer_impl: local
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
performance:
  tp_comm_overlap: false
  prefetch_gb: 4.0
train:
  global_batch_size: 128
  micro_batch_size: null
  seed: 1234
  distributed_timeout_minutes: 30.0
validation:
  eval_iters: null
dataset:
  valid_data_path:
  - /data/v2/pairs.jsonl
  valid_fraction: 0.0
  rename_columns: []
  template_plain_rows: false
  chat_template: null
  chat_template_kwargs: null
  system_prompt: null
  loss_turns: all
  loss_scale: default
  media_root: null
  allow_remote_media: false
  seq_length: 8192
  truncate_responses: false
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
  - sigmoid
  loss_weights: null
  beta: 0.1
  label_smoothing: 0.0
  use_weighting: false
  ld_alpha: null
  reference: model
peft:
  lora_rank: 1
  lora_alpha: 2.0
  lora_adapter: /data/v2/adapter
generation:
  max_new_tokens: 6
  temperature: 0.0
  rewards:
  - reward.py:letters
  concurrency: 32
online:
  on_policy: false
checkpoint:
  pretrained_checkpoint: /data/v2/model
  reference_checkpoint: null
