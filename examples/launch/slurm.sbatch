#!/usr/bin/env bash
#SBATCH --job-name=mpo --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=04:00:00
#SBATCH --exclusive --mem=0 --signal=TERM@900 --requeue --open-mode=append
# MPO for the 30B on two nodes. It saves on a signal 15 minutes before its time is up, requeues itself and resumes.
# LAUNCHER=srun makes each rank a Slurm task, in place of a torchrun on each node. Further arguments go to the trainer.
# SRUN_FLAGS go to srun: Pyxis's --container-image and --container-mounts, or a prefix such as `apptainer exec --nv X.sif`.
# The nodes download nothing: run `hf download` and `check-data` first. CACHE is that command's --data-cache-path, if any.
# VALID names held-out pairs.
# If a node's host name is not its address on the cluster's network, export GLOO_SOCKET_IFNAME with NCCL_SOCKET_IFNAME.
set -euo pipefail
: "${MODEL:=Qwen/Qwen3-VL-30B-A3B-Instruct}" "${DATA:?must name the pairs}" "${OUT:?must name a folder that all nodes share}"
gpus=${GPUS:-8}
read -ra srun_flags <<< "${SRUN_FLAGS:-}"
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}

case ${LAUNCHER:-torchrun} in
srun)
    launch=(srun --ntasks=$((SLURM_NNODES * gpus)) --ntasks-per-node="$gpus" --kill-on-bad-exit "${srun_flags[@]}" python)
    ;;
torchrun)
    # By default torchrun kills its workers 30 seconds after the signal. Older ones always do, hence the time limit.
    export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840
    first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    launch=(srun --ntasks="$SLURM_NNODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" "${srun_flags[@]}"
        torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$gpus"
        --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${PORT:-29500}")
    ;;
*)
    echo "LAUNCHER must be torchrun or srun." >&2
    exit 2
    ;;
esac

saved_step() { cat "$OUT/run/latest_checkpointed_iteration.txt" 2> /dev/null || true; }
began_at=$(saved_step) status=0
"${launch[@]}" -m megatron_mpo train --recipe qwen3_vl_30b_a3b_mpo --pretrained-checkpoint "$MODEL" --data-path "$DATA" \
    ${CACHE:+--data-cache-path "$CACHE"} ${VALID:+--valid-data-path "$VALID"} --save "$OUT/run" --most-recent-k 2 \
    --exit-duration-in-mins 220 --export-hf "$OUT/export" "$@" || status=$?

# An attempt that ended in an error, or saved nothing new, would only fail again.
if [[ ! -d $OUT/export && ! -e $OUT/run/failure.txt && $(saved_step) != "$began_at" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
