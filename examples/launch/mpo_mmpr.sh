#!/usr/bin/env bash
# MPO on MMPR, on one node. The same command resumes it.
# Further arguments go to the trainer. The last line needs the report extra.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${DATA:?must name the meta.json of MMPR}" "${OUT:=runs/mpo}"

torchrun --nproc-per-node "${GPUS:-8}" -m megatron_mpo train --recipe qwen3_vl_8b_mpo \
    --pretrained-checkpoint "$MODEL" --data-path "$DATA" --valid-fraction 0.001 \
    --save "$OUT" --save-interval 500 --most-recent-k 2 --export-hf "$OUT/export" "$@"
megatron-mpo report "$OUT"
