#!/usr/bin/env bash
# Serve an export with vLLM, so that it reads prompts and images as training did. Further arguments go to vLLM.
# With ADAPTER, the folder of a LoRA adapter, MODEL is its base, and the adapter is served as the model "adapter".
set -euo pipefail
: "${MODEL:?must name the folder of an export}"

query() {  # a JSON file, and a Python expression of its content
    python3 -c 'import json, sys; content = json.load(sys.stdin); print(eval(sys.argv[1]))' "$2" < "$1"
}

served=$MODEL
if [ -n "${ADAPTER:-}" ]; then
    config=$ADAPTER/adapter_config.json
    if grep -q '\.kv_b_proj"' "$config"; then  # vLLM refuses the other layers that it cannot adapt
        echo "vLLM would drop the adapter's part on kv_b_proj. Serve it merged." >&2
        exit 1
    fi
    rank=$(query "$config" 'min(rank for rank in (16, 32, 64, 128, 256, 320, 512) if rank >= content["r"])')
    set -- --served-model-name "$MODEL" --enable-lora --max-lora-rank "$rank" --lora-modules "adapter=$ADAPTER" "$@"
    if grep -qE '"model\.(visual|vision_model|connector)\.' "$config"; then
        set -- --enable-tower-connector-lora "$@"
    fi
    # vLLM takes only weights from an adapter's folder. So it gets the base with the files that training changed.
    [ -f "$MODEL/config.json" ] || { echo "MODEL must name the folder of the adapter's base" >&2; exit 1; }
    served=$(mktemp -d)
    ln -s "$(realpath "$MODEL")"/* "$served"
    find "$(realpath "$ADAPTER")" -maxdepth 1 \( -name '*.json' -o -name '*.jinja' \) ! -name 'adapter_*' \
        -exec ln -sf {} "$served" \;
fi

# Exports and adapters of releases 835be89 and de7c3b7 have their pixel limits only in megatron_mpo.json.
if grep -qs '"min_pixels"' "$served/megatron_mpo.json"; then
    note=$served/megatron_mpo.json
    if ! grep -qsw "$(query "$note" 'content["max_pixels"]')" "$served"/{preprocessor,processor}_config.json; then
        set -- --mm-processor-kwargs "$(query "$note" 'json.dumps({x: content[x] for x in ("min_pixels", "max_pixels")})')" "$@"
    fi
fi
# vLLM guesses whether a template takes a turn's parts. Where it guesses that it does not, it moves the images first.
if grep -qs '"vision_config"' "$MODEL/config.json"; then
    set -- --chat-template-content-format openai "$@"
fi
exec vllm serve "$served" --host 127.0.0.1 "$@"
