#!/usr/bin/env bash
# MPO on MMPR, on one node. The same command resumes it.
# Further arguments go to the trainer. The last line needs the report extra.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-8B-Instruct}" "${DATA:?must name the meta.json of MMPR}" "${OUT:=runs/mpo}"

# Four pairs of a question meet in a step and share its image, unless the run began with another number.
pairs=4
if [[ " $* " == *" --no-shuffle "* ]]; then pairs=1; fi
for saved in "$OUT"/iter_*/run_config.yaml; do
    if [[ -f $saved ]]; then pairs=$(sed -n 's/^ *pairs_per_prompt: //p' "$saved"); fi
done

torchrun --nproc-per-node "${GPUS:-8}" -m megatron_mpo train --recipe qwen3_vl_8b_mpo \
    --pretrained-checkpoint "$MODEL" --data-path "$DATA" --valid-fraction 0.001 --pairs-per-prompt "${pairs:-1}" \
    --save "$OUT" --save-interval 500 --most-recent-k 2 --export-hf "$OUT/export" "$@"
megatron-mpo report "$OUT"
