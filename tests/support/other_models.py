"""Tiny random models of families that only the transformers engine takes, each with its own processor."""

import functools
from pathlib import Path

import torch
import transformers
import trl

from examples import random_models
from tests.support import rows

TEXT = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "head_dim": 24, "vocab_size": 331, "initializer_range": 0.1}
VISION = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = VISION | {"image_size": 32, "patch_size": 8}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {}


def chatml(image):
    return random_models.CHAT_TEMPLATE.replace("'<|vision_start|><|' + part.type + '_pad|><|vision_end|>'", repr(image))


def released(name):
    return (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()


def tokenizer_with(*markers, end="<|im_end|>", **named):
    markers = list(dict.fromkeys(["<pad>", "<bos>", "<|im_start|>", "<|im_end|>", end, *markers, *named.values()]))
    plain = random_models.make_tokenizer([" ".join(rows.WORDS)] * 4, 320, markers)
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": end, "extra_special_tokens": named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain.backend_tokenizer, **special)


def family(make):
    FAMILIES[make.__name__] = make
    return make


def _text(tokenizer, **more):
    return TEXT | {name: getattr(tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")} | more


@family
def gemma3():
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = tokenizer_with("<start_of_turn>", end="<end_of_turn>", **named)
    ids = {f"{name}_index": getattr(tokenizer, f"{name}_id") for name in named}
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer, **WINDOWS), vision_config=SIGLIP, mm_tokens_per_image=4, **ids
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer, released("gemma3"), image_seq_length=4)


@family
def gemma4():
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
    named |= {"boa_token": "<|audio>"}
    tokenizer = tokenizer_with("<|turn>", "<|video|>", end="<turn|>", eoa_token="<audio|>", **named)
    own = {"final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 331, "hidden_size_per_layer_input": 8}
    own |= {"use_bidirectional_attention": "vision", "global_head_dim": 24}
    vision = VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in named}
    ids["video_token_id"] = tokenizer.convert_tokens_to_ids("<|video|>")
    vision |= {"use_clipped_linears": True}
    config = transformers.Gemma4Config(text_config=_text(tokenizer, **WINDOWS | own), vision_config=vision, **ids)
    images = transformers.Gemma4ImageProcessor(max_soft_tokens=70)
    parts = transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, transformers.Gemma4VideoProcessor()
    return config, transformers.Gemma4Processor(*parts, released("gemma4"))


@family
def llava_onevision():
    tokenizer, grids = tokenizer_with(image_token="<image>", video_token="<video>"), [[32, 32], [32, 64], [64, 64]]
    ids = {"image_token_index": tokenizer.image_token_id, "video_token_index": tokenizer.video_token_id}
    vision = SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False}
    config = transformers.LlavaOnevisionConfig(
        text_config=_text(tokenizer, model_type="qwen2"), vision_config=vision, image_grid_pinpoints=grids, **ids
    )
    images = transformers.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, image_grid_pinpoints=grids)
    parts = images, tokenizer, transformers.LlavaOnevisionVideoProcessor()
    return config, transformers.LlavaOnevisionProcessor(*parts, 16, "full", chatml("<image>"))


@family
def glm4v():
    ends = {
        f"{kind}_{end}_token_id": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }
    tokenizer = tokenizer_with(*ends.values(), image_token="<|image|>", video_token="<|video|>")
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in ends.items()}
    ids |= {"image_token_id": tokenizer.image_token_id, "video_token_id": tokenizer.video_token_id}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
    vision = {
        "depth": 2,
        "hidden_size": 32,
        "num_heads": 2,
        "out_hidden_size": 48,
        "intermediate_size": 40,
        "image_size": 56,
    }
    config = transformers.Glm4vConfig(text_config=_text(tokenizer, rope_parameters=rope), vision_config=vision, **ids)
    images = transformers.Glm4vImageProcessor(size={"shortest_edge": 28 * 28, "longest_edge": 112 * 112})
    template = chatml("<|begin_of_image|><|image|><|end_of_image|>")
    return config, transformers.Glm4vProcessor(images, tokenizer, transformers.Glm4vVideoProcessor(), template)


def causal(kind, **options):
    (tokenizer := tokenizer_with()).chat_template = chatml("")
    return kind(**_text(tokenizer, **options)), tokenizer


FAMILIES["mixtral"] = functools.partial(causal, transformers.MixtralConfig, router_aux_loss_coef=0.0)  # unstacked
FAMILIES["granite"] = functools.partial(causal, transformers.GraniteConfig, logits_scaling=0.3)
FAMILIES["phi"] = functools.partial(causal, transformers.PhiConfig)  # its output layer has a bias


# The families below came after the engine, to see what it does with those that it was not built on.
FAMILIES["olmo2"] = functools.partial(causal, transformers.Olmo2Config)
FAMILIES["cohere"] = functools.partial(causal, transformers.CohereConfig, logit_scale=0.5)
FAMILIES["lfm2"] = functools.partial(causal, transformers.Lfm2Config, layer_types=["conv", "full_attention"])


@family
def llava():
    tokenizer, vision = tokenizer_with(image_token="<image>"), SIGLIP | {"model_type": "clip_vision_model"}
    text, ids = _text(tokenizer, model_type="llama"), {"image_token_index": tokenizer.image_token_id}
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=chatml("<image>"), **options)
    return transformers.LlavaConfig(text_config=text, vision_config=vision, **ids), processor


@family
def mistral3():
    tokenizer = tokenizer_with("[IMG_BREAK]", "[IMG_END]", image_token="[IMG]")
    text, vision = _text(tokenizer, model_type="mistral"), SIGLIP | {"model_type": "pixtral", "image_size": 64}
    config = transformers.Mistral3Config(
        text_config=text, vision_config=vision, image_token_index=tokenizer.image_token_id
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=8)
    options = {"patch_size": 8, "spatial_merge_size": 2, "chat_template": chatml("[IMG]")}
    return config, transformers.PixtralProcessor(images, tokenizer, **options)


def save(folder, name, *, drift=0.0):
    config, processor = FAMILIES[name]()
    model = random_models.make_model(config)
    with torch.no_grad():
        for parameter in model.parameters():  # some start as zeros, which would hide what lies before them
            parameter += 0.02 * torch.randn_like(parameter)
        for parameter in model.parameters() if drift else ():
            parameter += drift * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
