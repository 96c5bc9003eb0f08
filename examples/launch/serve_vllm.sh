#!/usr/bin/env bash
# Serve an export with vLLM, so that it reads prompts and images as training did. Further arguments go to vLLM.
set -euo pipefail
: "${MODEL:?must name the folder of an export}"

if [ -f "$MODEL/megatron_mpo.json" ]; then
    pixels=$(python3 -c '
import json, sys
note = json.load(sys.stdin)
print(json.dumps({name: note[name] for name in ("min_pixels", "max_pixels") if name in note}))' < "$MODEL/megatron_mpo.json")
    [ "$pixels" = "{}" ] || set -- --mm-processor-kwargs "$pixels" "$@"  # a text model has none
fi
# vLLM guesses whether a template takes a turn's parts. Where it guesses that it does not, it moves the images first.
if grep -qs '"vision_config"' "$MODEL/config.json"; then
    set -- --chat-template-content-format openai "$@"
fi
exec vllm serve "$MODEL" --host 127.0.0.1 "$@"
