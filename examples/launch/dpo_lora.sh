#!/usr/bin/env bash
# DPO with LoRA on one GPU. It writes the adapter, and the merged model.
# Further arguments go to the trainer.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${DATA:?must name a file of pairs}" "${OUT:=runs/dpo-lora}"

torchrun --nproc-per-node "${GPUS:-1}" -m megatron_mpo train --recipe qwen3_vl_8b_dpo_lora \
    --pretrained-checkpoint "$MODEL" --data-path "$DATA" \
    --save "$OUT" --export-adapter "$OUT/adapter" --export-hf "$OUT/export" "$@"
