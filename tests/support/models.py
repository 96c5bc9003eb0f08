"""Tiny checkpoints with the quirks of the released ones."""

import copy
import functools
import importlib.metadata
import json
import random
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.trace import model_files
from examples import random_models
from megatron_mpo.compat.huggingface import register_mla
from tests.support.rows import WORDS

# Heads x head size is not the hidden size, no matrix is square, and no number of ranks divides the vocabulary.
TEXT = {
    "vocab_size": 331,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
VISION = {
    "depth": 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 4,
    "num_position_embeddings": 36,
    "deepstack_visual_indexes": [0, 1, 2],
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "rms_norm_eps": 1e-2,  # the latents' norms do not follow it
    "max_position_embeddings": 128,
}
YARN_ROPE = {"factor": 4.0, "original_max_position_embeddings": 32}


# Tiles of 4 x 4 patches make 4 tokens each. No tensor-parallel size in the tests divides the heads or the MLP.
SIGLIP = {"num_hidden_layers": 2, "hidden_size": 30, "intermediate_size": 45, "num_attention_heads": 3}
SIGLIP |= {"image_size": 32, "patch_size": 8}
TILED = ("idefics3", "smolvlm")
TILE_MARKERS = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
TILE_NAMES = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))]
TEMPLATES = {
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3": "qwen3_instruct_2507",
    "qwen3_moe": "qwen3_instruct_2507",
    "qwen2": "qwen2_5",
    "llama": "smollm2",
    "deepseek_v3": "deepseekv3_v3",
    "idefics3": "idefics3",
    "smolvlm": "smolvlm",
    "qwen2_5_vl": "qwen2_5_vl",
}
# A window is 2 x 2 tokens of 28 pixels, so that most images have several, and smaller ones at their edges.
WINDOWED = {"depth": 3, "hidden_size": 48, "intermediate_size": 45, "num_heads": 3, "fullatt_block_indexes": [1]}
WINDOWED |= {"window_size": 56, "tokens_per_second": 2, "out_hidden_size": 64}
# The names under which transformers saves these families' modules, and the released files hold them.
SAVED_NAMES = {
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual."},
    "internvl": {"model.language_model.": "language_model.model.", "model.": "", "lm_head.": "language_model.lm_head."},
}


GROUNDING = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>"]


def template_path(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


def with_template(source, folder, name, *, special=GROUNDING):
    """A copy of a checkpoint under another of TRL's templates, with Qwen's tokens for boxes and for reasoning."""
    shutil.copytree(source, folder)
    made = transformers.AutoTokenizer.from_pretrained(folder)
    made.add_special_tokens({"extra_special_tokens": list(special)}, replace_extra_special_tokens=False)
    made.bos_token = "<|pad|>" if name.startswith(("llama", "deepseek")) else None
    made.add_tokens(["<think>", "</think>"])
    made.chat_template = template_path(name).read_text(encoding="utf-8")
    made.save_pretrained(folder)
    return folder


def sees_images(name):
    return name.startswith(("qwen3_vl", *TILED, *SAVED_NAMES))


@functools.cache
def tokenizer(family="qwen3_vl"):
    """With the family's released chat template, as TRL installs it."""
    texts = [" ".join(WORDS) + "\n\n"] * 3  # so that two newlines merge, as those between tiles do
    if family == "internvl":
        return model_files.internvl_tokenizer(texts, 325)
    if family in TILED:
        # As in Idefics3-8B, the names of the tiles are spelled out. SmolVLM has a token for each.
        made = random_models.make_tokenizer(texts, 325, TILE_MARKERS + TILE_NAMES * (family == "smolvlm"))
        made.eos_token = "<end_of_utterance>"
    else:
        made = random_models.make_tokenizer([" ".join(WORDS)] * 3, 325)
    made.chat_template = template_path(TEMPLATES[family]).read_text(encoding="utf-8")
    return made


def config_of(name):
    """`name` is a family, then words such as `tied`, or for MoE the form that experts are stored in."""
    family, *words = name.split("-")
    tied = "tied" in words
    if "mla" in words:
        return _with_latents(config_of(name.replace("-mla", "")))
    if family.startswith("qwen3_vl"):
        text = TEXT | (MOE if family.endswith("moe") else {})
        return random_models.qwen3_vl_config(tokenizer(), text=text, vision=VISION, tied=tied)
    rope = {"rope_type": "default", "rope_theta": 1e4}
    if family == "qwen2_5_vl":  # its attention takes no head_dim
        text = {key: value for key, value in TEXT.items() if key != "head_dim"} | {"hidden_size": 64}
        text |= {"rope_parameters": rope | {"mrope_section": [2, 3, 3]}, "bos_token_id": None, "eos_token_id": None}
        own = random_models.media_token_ids(tokenizer()) | {"tie_word_embeddings": tied}
        return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=dict(WINDOWED), **own)
    if family == "internvl":
        return _internvl_config(words)
    if family in TILED:
        text = TEXT | {"model_type": "llama", "rope_parameters": rope, "pad_token_id": tokenizer(family).pad_token_id}
        own = {"scale_factor": 2, "image_token_id": tokenizer(family).convert_tokens_to_ids("<image>")}
        own |= {"tie_word_embeddings": tied}
        return transformers.AutoConfig.for_model(family, text_config=text, vision_config=SIGLIP, **own)
    if family == "deepseek_v3":
        yarn = {**rope, "rope_type": "yarn", **YARN_ROPE, "mscale": 1.0, "mscale_all_dim": 0.7}
        own = {"q_lora_rank": 20, "n_group": 4, "topk_group": 2, "rope_parameters": yarn}
        if "plain" in words:  # no query rank and no groups, like Moonlight
            own = {
                "q_lora_rank": None,
                "n_group": 1,
                "topk_group": 1,
                "rope_interleave": False,
                "norm_topk_prob": False,
            }
        own |= {"first_k_dense_replace": 6} if "dense" in words else {}
        text = {key: value for key, value in TEXT.items() if key != "head_dim"}
        return transformers.DeepseekV3Config(**text | DEEPSEEK | own)
    extras = {
        # As in SmolLM2, the padding token is the one that ends each turn.
        "llama": {
            "rope_parameters": {**rope, "rope_type": "llama3", **LLAMA3_ROPE},
            "pad_token_id": tokenizer().eos_token_id,
        },
        "qwen2": {"rope_parameters": {**rope, "rope_type": "yarn", **YARN_ROPE}, "max_position_embeddings": 128},
        "qwen3": {},
        "qwen3_moe": {**MOE, "mlp_only_layers": [1], "norm_topk_prob": False},
    }
    return transformers.AutoConfig.for_model(family, **TEXT, **extras[family], tie_word_embeddings=tied)


def _internvl_config(words):
    """By default like InternVL3-8B. With `moe` it is like the largest of 3.5, which has the 6B encoder."""
    text = TEXT | {"model_type": "qwen2", "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    vision = SIGLIP | {"hidden_size": 48, "attention_bias": True}
    if "moe" in words:
        text = TEXT | MOE | {"model_type": "qwen3_moe", "norm_topk_prob": True}
        vision |= {"attention_bias": False, "norm_type": "rms_norm", "use_qk_norm": True}
    own = {"image_token_id": tokenizer("internvl").context_image_token_id, "tie_word_embeddings": "tied" in words}
    return transformers.InternVLConfig(text_config=text, vision_config=vision, image_seq_length=4, **own)


def _with_latents(source):
    """Each layer and group keeps other rotary pairs."""
    settings, rng = source.to_dict(), random.Random(0)
    pairs = [[sorted(rng.sample(range(8), 3)) for _ in range(2)] for _ in range(TEXT["num_hidden_layers"])]
    settings.get("text_config", settings).update(kv_lora_rank=22, mla_rope_pairs=pairs)
    return register_mla()[f"{settings.pop('model_type')}_mla"].config_class(**settings)


def random_model(name, *, drift=0.0):
    """With `drift`, a near neighbour: a policy that has moved away from its reference."""
    model = random_models.make_model(config_of(name))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            # Fresh norms of 1 and biases of 0 would hide a swapped tensor.
            fan_in = parameter[0].numel() if ".experts" not in key else parameter.shape[-1]
            parameter.normal_(std=0.2 if parameter.ndim == 1 else fan_in**-0.5)
            parameter += "norm" in key and key.endswith("weight")
        for bias in routing_biases(model).values():
            bias.normal_(std=0.2)
        for parameter in model.parameters():
            parameter += drift * parameter.std() * torch.randn_like(parameter)
    return model


def routing_biases(model):
    return {key: buffer for key, buffer in model.named_buffers() if key.endswith("e_score_correction_bias")}


def stored_form(name, tensors):
    """From the names and shapes that transformers' model holds to those in the checkpoint called `name`."""
    stored = {}
    prefixes = {} if "memory" in name else SAVED_NAMES.get(name.partition("-")[0], {})
    for key, tensor in tensors.items():
        key = next((key.replace(own, saved, 1) for own, saved in prefixes.items() if key.startswith(own)), key)
        stack = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", key)
        if stack and "separate" in name:
            kinds = stack[2].split("_")
            for expert, matrix in enumerate(tensor):
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    stored[f"{stack[1]}.{expert}.{kind}_proj.weight"] = part.clone()
        else:
            stored[key] = (tensor.transpose(1, 2) if stack and "released" in name else tensor).contiguous()
    return stored


def save(folder, name, *, drift=0.0, dtype=torch.float32, shards=1):
    model = random_model(name, drift=drift).to(dtype)
    family = name.partition("-")[0]
    random_models.save_checkpoint(folder, model, copy.deepcopy(tokenizer(family)))
    if family in TILED:
        _save_tiled_processor(folder, "SmolVLM" if family == "smolvlm" else "Idefics3")
    config = json.loads((folder / "config.json").read_text())
    if family in SAVED_NAMES:
        model_files.PROCESSORS[family](folder, config)
    if family == "internvl":  # the released files leave it out, and it defaults to true
        del config["tie_word_embeddings"]
    (folder / "model.safetensors").unlink()
    tensors = {key: value.data for key, value in model.named_parameters()} | routing_biases(model)
    write_tensors(folder, stored_form(name, tensors), shards)
    config = _as_in_4_57(config) if "old" in name or "flat" in name else config
    if "flat" in name:  # as the released Qwen2.5-VL
        config = config.pop("text_config") | config
        config["rope_scaling"] = {"type": "mrope", "mrope_section": config["rope_scaling"]["mrope_section"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _save_tiled_processor(folder, kind):
    """In the released files' form. An image becomes up to 3 x 3 tiles, and a thumbnail."""
    common = {"processor_class": f"{kind}Processor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 1}
    common |= {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    files = {
        "preprocessor_config.json": common | {"image_processor_type": f"{kind}ImageProcessor"},
        "processor_config.json": {"processor_class": f"{kind}Processor", "image_seq_len": 4},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def write_tensors(folder, tensors, shards=1):
    files = (
        [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    weight_map = {key: files[number % shards] for number, key in enumerate(tensors)}
    for file in files:
        save_file({key: tensors[key] for key in tensors if weight_map[key] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def read_tensors(folder):
    return {key: tensor for file in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(file).items()}


def _as_in_4_57(config):
    config = {key: _as_in_4_57(value) if key.endswith("_config") else value for key, value in config.items()}
    rope = config.pop("rope_parameters", None)
    if rope and rope["rope_type"] != "axial":
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    return config
