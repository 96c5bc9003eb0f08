#!/usr/bin/env bash
# Serve an export with vLLM, at the image size that it was trained with. Further arguments go to vLLM.
# It has run only with a stand-in for vLLM, which needs a GPU.
set -euo pipefail
: "${MODEL:?must name the folder of an export}"

pixels=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["max_pixels"])' < "$MODEL/megatron_mpo.json")
vllm serve "$MODEL" --host 127.0.0.1 --mm-processor-kwargs "{\"max_pixels\": $pixels}" "$@"
