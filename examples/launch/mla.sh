#!/usr/bin/env bash
# Convert to latent attention at half the KV cache, and recover by distillation from the source.
# Further arguments go to the trainer.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${DATA:?must name examples both with and without images}" "${OUT:=runs/mla}"

megatron-mpo convert-checkpoint to-mla --hf-path "$MODEL" --data-path "$DATA" --output "$OUT/converted"
torchrun --nproc-per-node "${GPUS:-8}" -m megatron_mpo train --recipe qwen3_vl_8b_mla_distill \
    --pretrained-checkpoint "$OUT/converted" --teacher-checkpoint "$MODEL" --data-path "$DATA" \
    --save "$OUT/run" --export-hf "$OUT/export" "$@"
