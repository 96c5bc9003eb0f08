#!/usr/bin/env bash
# MPO on video pairs, with the reference's log-probs cached. It needs the video extra.
# Further arguments go to the trainer.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${DATA:?must name a file of pairs with a video column}" "${OUT:=runs/video}"

torchrun --nproc-per-node "${GPUS:-8}" -m megatron_mpo train --recipe qwen3_vl_8b_mpo_video \
    --pretrained-checkpoint "$MODEL" --data-path "$DATA" --reference cache \
    --save "$OUT" --export-hf "$OUT/export" "$@"
