#!/usr/bin/env bash
# Online GRPO with vLLM on the trainer's own GPUs, on one node. It starts both, and ends both. Further arguments go to
# the trainer, and VLLM_FLAGS to vLLM. `megatron-mpo plan` gives SHARE, which is its --gpu-memory-utilization.
set -euo pipefail
: "${MODEL:?must name the model}" "${DATA:?must name the prompts}" "${OUT:?must name a folder}"
gpus=${GPUS:-8} port=${PORT:-8000}
read -ra flags <<< "${VLLM_FLAGS:-}"
if grep -qsE '"(num_experts|num_local_experts|n_routed_experts)"' "$MODEL/config.json"; then
    flags+=(--enable-return-routed-experts)
fi

# Each has a process group of its own, so that a signal reaches the trainer once, and vLLM only after the trainer.
set -m
VLLM_SERVER_DEV_MODE=1 MODEL=$MODEL bash "$(dirname "$0")/serve_vllm.sh" --port "$port" --enable-sleep-mode \
    --tensor-parallel-size "$gpus" --gpu-memory-utilization "${SHARE:-0.5}" "${flags[@]}" < /dev/null &
server=$!
trap 'kill -- "-$server" 2> /dev/null || true; wait "$server" || true' EXIT
trap 'exit 143' TERM INT

until (: < "/dev/tcp/127.0.0.1/$port") 2> /dev/null; do
    kill -0 "$server" 2> /dev/null || { echo "vLLM has ended before it came up." >&2; exit 1; }
    sleep 1
done

# By default torchrun kills its workers 30 seconds after a signal, which may not be enough to save.
TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840 torchrun --nproc-per-node "$gpus" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \
    --local-addr 127.0.0.1 -m megatron_mpo train --recipe grpo_online --pretrained-checkpoint "$MODEL" \
    --data-path "$DATA" --save "$OUT/run" --export-hf "$OUT/export" \
    --server "http://127.0.0.1:$port/v1" --server-sleep --concurrency 512 "$@" < /dev/null &
trainer=$!
trap 'kill "$trainer"' TERM INT
until wait "$trainer"; do  # a signal ends a wait, and the trainer still has to save
    status=$?
    kill -0 "$trainer" 2> /dev/null || exit "$status"
done
