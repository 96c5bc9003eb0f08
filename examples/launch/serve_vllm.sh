#!/usr/bin/env bash
# Serve an export with vLLM, at the image size that it was trained with. Further arguments go to vLLM.
# It has run only with a stand-in for vLLM, which needs a GPU.
set -euo pipefail
: "${MODEL:?must name the folder of an export}"

pixels=$(python3 -c '
import json, sys
note = json.load(sys.stdin)
print(json.dumps({name: note[name] for name in ("min_pixels", "max_pixels") if name in note}))' < "$MODEL/megatron_mpo.json")
[ "$pixels" = "{}" ] || set -- --mm-processor-kwargs "$pixels" "$@"  # a text model has none
vllm serve "$MODEL" --host 127.0.0.1 "$@"
