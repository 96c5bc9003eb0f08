"""What an export needs in order to be served as it was trained."""

from collections.abc import Mapping
from typing import Any

from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.config.option_groups import MEDIA_OPTIONS
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.chat import TEMPLATE_DATE
from megatron_mpo.data.preprocessor import Preprocessor
from megatron_mpo.models.families import ModelFiles
from megatron_mpo.models.lora.adapter import VLLM_RANKS, Adapter
from megatron_mpo.models.weights import VllmForm, Weights
from megatron_mpo.resolve.resolved import ResolvedConfig

GENERATION_CONFIG = "generation_config.json"
REQUEST_OPTIONS = ("system_prompt", "chat_template_kwargs")
"""No file of a model can hold these, so each request to a server must."""
_CONVERT = "Serve the copy that `megatron-mpo convert-checkpoint for-vllm` makes"


def limits_in_files(model: ModelFiles, note: Mapping[str, Any]) -> dict[str, Any]:
    """The model's processor files that must change to hold the pixel limits in an export's `note`, by name."""
    limits = {name: value for name, value in note.items() if name in MEDIA_OPTIONS}
    return model.media_processor(DatasetConfig(**limits)).edited_files if limits else {}


def chat_files(preprocessor: Preprocessor) -> dict[str, Any]:
    """The model's files that training on chats changes, by name."""
    media, chat = preprocessor.media, preprocessor.chat
    edited: dict[str, Any] = {}
    if media.dataset.chat_template:
        edited["chat_template.jinja"] = template = chat.tokenizer.chat_template
        for name in ("chat_template.json", "tokenizer_config.json", "processor_config.json"):
            path = media.folder / name
            if path.is_file() and "chat_template" in (content := media.edited_files.get(name) or read_json(path)):
                edited[name] = content | {"chat_template": template}

    if (path := media.folder / GENERATION_CONFIG).is_file():
        generation = read_json(path)
    else:
        text_config = media.config.get_text_config()
        generation = {"eos_token_id": getattr(text_config, "eos_token_id", None) or chat.tokenizer.eos_token_id}
    listed = generation.get("eos_token_id")
    stops = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if chat.end_token is not None and chat.end_token not in stops:
        # transformers discards a file that is marked as derived from config.json.
        kept = {name: value for name, value in generation.items() if name != "_from_model_config"}
        edited[GENERATION_CONFIG] = kept | {"eos_token_id": [chat.end_token, *stops]}
    return edited


def advice(preprocessor: Preprocessor, options: DatasetConfig, edited: dict[str, Any]) -> list[str]:
    """What the owner of a model that was trained on chats should know. `edited` is the export's changed files."""
    chat, found = preprocessor.chat, []
    if options.chat_template:
        found.append("the export carries --chat-template")
    if GENERATION_CONFIG in edited:
        found.append(f"the export will stop at {chat.tokenizer.decode([chat.end_token])}, the template's end token")
    if given := [name for name in REQUEST_OPTIONS if getattr(options, name)]:
        found.append(f"each request to a server needs the {' and '.join(given)} that megatron_mpo.json records")
    if chat.writes_date:
        found.append(f"the template's date is held at {TEMPLATE_DATE:%d %b %Y}")
    return found


def vllm_obstacle(config: ResolvedConfig, pretrained: Weights) -> str | None:
    """Why vLLM will not load the run's export as it is, if it will not."""
    if draft := config.draft:
        if draft.markov_type not in (None, "vanilla"):
            return f"cannot load a draft with --markov-head-type {draft.markov_type}, only vanilla"
        return None if draft.markov_rank else f"needs a Markov head, which this draft lacks. {_CONVERT}"
    form = VllmForm.of(config.spec.arch, pretrained.table)
    if form.differs_from(read_json(config.model.folder / "config.json")):
        return f"cannot load experts in the form of these weights, which an export keeps. {_CONVERT}"
    return None


def adapter_flags(adapter: Adapter) -> str:
    """The flags with which vLLM applies the whole of `adapter`."""
    flags, rank = ["--enable-lora"], adapter.settings.rank
    if adapter.adapts_vision:
        flags.append("--enable-tower-connector-lora")
    if rank > VLLM_RANKS[0]:
        flags.append(f"--max-lora-rank {next((each for each in VLLM_RANKS if each >= rank), rank)}")
    return " ".join(flags)


def adapter_advice(adapter: Adapter) -> str:
    """How to serve `adapter` so that none of it is dropped."""
    if obstacle := adapter.vllm_obstacle:
        return f"{obstacle}. Serve it merged, as --export-hf writes it."
    advice = f"Serve it with vLLM's {adapter_flags(adapter)}."
    if adapter.adapts_vision:
        advice += " Otherwise, and always in SGLang, its part on the vision encoder is dropped."
    return advice
