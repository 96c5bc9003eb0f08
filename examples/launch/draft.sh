#!/usr/bin/env bash
# Train a draft model for speculative decoding, and evaluate it on held-out prompts.
# Further arguments go to the trainer.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${DATA:?must name responses that the model generated}" "${OUT:=runs/draft}"
: "${PROMPTS:?must name held-out prompts}"

torchrun --nproc-per-node "${GPUS:-8}" -m megatron_mpo train --recipe qwen3_vl_8b_dspark \
    --pretrained-checkpoint "$MODEL" --data-path "$DATA" --save "$OUT" --export-hf "$OUT/export" "$@"
megatron-mpo eval-draft --pretrained-checkpoint "$MODEL" --draft "$OUT/export" --data-path "$PROMPTS" \
    --max-new-tokens "${TOKENS:-512}"
