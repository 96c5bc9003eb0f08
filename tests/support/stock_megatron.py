"""A program that runs megatron-core's own GPTModel under TP2 and PP2, with none of this package's model code.

For each folder that it is given, it loads `ours/`, writes the logits of `tokens.pt` to `logits.pt`, and saves the model
to `theirs/`. It borrows only the layer that lets megatron-core run on a CPU.
"""

import argparse
import json
import queue
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron_mpo.compat import CPU, cpu, prepare_megatron

with cpu.importing():
    import megatron.core.dist_checkpointing.strategies.torch  # noqa: F401
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

RANKS, PADDED_VOCAB = 4, 512  # Megatron pads to a multiple of 128 x TP


class LatentCore(torch.nn.Module):
    """Megatron's local attention core cannot take MLA's head sizes. A core has no weights, and so no keys."""

    def __init__(self, *_, softmax_scale, **__):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale)
        return attended.permute(2, 0, 1, 3).flatten(2)


def attention_options(text):
    if "kv_lora_rank" not in text:
        return {
            "num_query_groups": text["num_key_value_heads"],
            "kv_channels": text["head_dim"],
            "qk_layernorm": text["model_type"].startswith("qwen3"),
            "add_qkv_bias": text["model_type"] == "qwen2",
        }
    return {
        "q_lora_rank": text["q_lora_rank"],
        "kv_lora_rank": text["kv_lora_rank"],
        "qk_head_dim": text["qk_nope_head_dim"],
        "qk_pos_emb_head_dim": text["qk_rope_head_dim"],
        "v_head_dim": text["v_head_dim"],
        "qk_layernorm": text["q_lora_rank"] is not None,
        "rope_type": "rope",
        "rotary_base": text["rope_parameters"]["rope_theta"],
        "rotary_scaling_factor": 1.0,
    }


def expert_options(text):
    if not (count := text.get("n_routed_experts") or text.get("num_experts") or text.get("num_local_experts")):
        return {}
    dense = text.get("mlp_only_layers") or range(text.get("first_k_dense_replace", 0))
    options = {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": text["moe_intermediate_size"],
        "moe_router_topk": text["num_experts_per_tok"],
        "moe_router_pre_softmax": not text.get("norm_topk_prob", True),
        "moe_layer_freq": [int(layer not in dense) for layer in range(text["num_hidden_layers"])] if dense else 1,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
    }
    if "n_routed_experts" in text:
        options |= {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_topk_scaling_factor": text["routed_scaling_factor"],
            "moe_shared_expert_intermediate_size": text["moe_intermediate_size"] * text["n_shared_experts"],
        }
    return options


def build(hf_config):
    text = hf_config.get("text_config", hf_config)
    config = (MLATransformerConfig if "kv_lora_rank" in text else TransformerConfig)(
        num_layers=text["num_hidden_layers"],
        hidden_size=text["hidden_size"],
        ffn_hidden_size=text["intermediate_size"],
        num_attention_heads=text["num_attention_heads"],
        normalization="RMSNorm",
        layernorm_epsilon=text["rms_norm_eps"],
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        transformer_impl="local",
        **attention_options(text),
        **expert_options(text),
    )
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    for layer in spec.layer_specs if config.multi_latent_attention else ():
        layer.submodules.self_attention.submodules.core_attention = LatentCore
    model = GPTModel(
        config,
        spec,
        vocab_size=PADDED_VOCAB,
        max_sequence_length=64,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=hf_config["tie_word_embeddings"],
        position_embedding_type="rope",
        rotary_base=text["rope_parameters"]["rope_theta"],
    )
    # Without a query rank, `qk_layernorm` in megatron-core 0.21 also puts a norm before the queries. DeepSeek has none.
    for layer in model.decoder.layers if config.multi_latent_attention and not config.qk_layernorm else ():
        layer.self_attention.kv_layernorm = torch.nn.RMSNorm(config.kv_lora_rank, config.layernorm_epsilon)
    return model.eval()


@torch.no_grad()
def write_logits(model, folder):
    tokens = torch.load(folder / "tokens.pt")
    length = tokens.shape[1]
    if not model.pre_process:
        hidden = torch.empty(length, 1, model.config.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    output = model(tokens, torch.arange(length)[None], torch.ones(1, 1, length, length, dtype=torch.bool).triu(1))
    if model.pre_process:
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    elif dist.get_rank() == RANKS - 1:
        torch.save(output, folder / "logits.pt")


def load_run_and_save(folder):
    hf_config = json.loads((folder / "hf/config.json").read_text())
    model = build(hf_config)

    def sharded():
        state = model.sharded_state_dict()
        add_prefix_for_sharding(state, "language_model." if "text_config" in hf_config else "")
        return {"model": state}

    iteration = int((folder / "ours/latest_checkpointed_iteration.txt").read_text())
    # This strictness refuses a key that the model asks for and the checkpoint lacks.
    loaded = dist_checkpointing.load(sharded(), str(folder / f"ours/iter_{iteration:07d}"), strict="raise_unexpected")
    model.load_state_dict(loaded["model"])
    write_logits(model, folder)

    (target := folder / "theirs/iter_0000100").mkdir(parents=True, exist_ok=True)
    dist.barrier()
    moment = dist_checkpointing.ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight", torch.ones(3), (0, dist.get_rank(), RANKS)
    )
    dist_checkpointing.save(sharded() | {"optimizer": moment, "args": argparse.Namespace(lr=1)}, str(target))
    (folder / "theirs/latest_checkpointed_iteration.txt").write_text("100")


def rank_main(rank, folders):
    torch.set_num_threads(1)
    # megatron-core 0.16 would start a process to keep this queue, which imports everything again.
    if writer := sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async"):
        writer._results_queue = queue.Queue()
    rendezvous = f"file://{folders[0] / 'rendezvous'}"
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=120), world_size=RANKS, rank=rank)
    parallel_state.initialize_model_parallel(2, 2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    for folder in folders:
        load_run_and_save(folder)
    assert not [name for name in sys.modules if name.startswith(("megatron_mpo.models", "megatron_mpo.checkpoint"))]
    dist.barrier()


if __name__ == "__main__":
    prepare_megatron(CPU)
    arguments = ([Path(each) for each in sys.argv[1:]],)
    torch.multiprocessing.start_processes(rank_main, arguments, RANKS, start_method="fork")
