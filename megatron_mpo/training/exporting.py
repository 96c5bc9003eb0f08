"""Write a run's exports, or check those that an earlier attempt finished, and say what serving them takes."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_mpo.checkpoint.card import benchmark_commands, scaling_advice
from megatron_mpo.checkpoint.export import export_on_ranks, is_export, other_weights
from megatron_mpo.checkpoint.model_files import EXPORT_NOTE, read_json
from megatron_mpo.checkpoint.peft import holds_adapter
from megatron_mpo.config.schema import MEDIA_OPTIONS, REQUEST_OPTIONS, DatasetConfig
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.chat.template import TEMPLATE_DATE
from megatron_mpo.models.families import ModelFiles
from megatron_mpo.models.lora.adapter import Adapter
from megatron_mpo.models.lora.applying import ADAPTER_FOLDER, describe_rounding
from megatron_mpo.models.opening import under_native_keys
from megatron_mpo.models.weights import VllmForm, Weights
from megatron_mpo.parallel.world import World
from megatron_mpo.resolve.resolved import ResolvedConfig
from megatron_mpo.rollout.vllm import adapter_flags

if TYPE_CHECKING:
    from megatron_mpo.engine.weights import EngineWeights

GENERATION_CONFIG = "generation_config.json"
_CONVERT = "Serve the copy that `megatron-mpo convert-checkpoint for-vllm` makes"


@dataclass(frozen=True)
class Exporter:
    config: ResolvedConfig
    weights: "EngineWeights"
    note: Mapping[str, Any]
    world: World

    def export_all(self) -> None:
        """Write each export that is asked for. The adapter's is quick, and so comes first."""
        world = self.world
        for name, given in sorted(self.config.cfg.checkpoint.exports.items()):
            path = Path(given)
            world.watchdog.note(f"the export to {path}")
            exists = world.broadcast(is_export(path))
            if name == "export_adapter":
                remark = self._adapter(path, exists=exists)
            else:
                remark = self._model(path, native=name == "export_megatron", exists=exists)
            world.console.say(f"{path} already holds this run's export" if exists else f"Exported {path}")
            if remark:
                world.console.say(remark)
            if name == "export_hf" and not (self.config.draft or self.config.spec.arch.is_reward_model):
                serve, ask = benchmark_commands(self.config.model.folder, given, self.note)
                world.console.say(f"To serve it: {serve}")
                world.console.say(f"To benchmark it: {ask}")
            if pixels := self.config.scales_images_to:
                world.console.say(scaling_advice(pixels))

    def _model(self, target: Path, *, native: bool, exists: bool) -> str | None:
        """Returns what to tell the user of it."""
        config, world, options = self.config, self.world, self.config.cfg.checkpoint
        model = self.weights.whole_model(note=self.note, in_fp32=config.cfg.peft.merge_in_fp32)
        export = under_native_keys(model.export, config.model, model.table) if native else model.export
        if model.merger:
            values = self.weights.adapter_values(receivers=[0])
            export = dataclasses.replace(
                export,
                write_beside=lambda folder: self.weights.write_adapter(folder / ADAPTER_FOLDER, values, self.note),
            )
        with world.sync_errors(f"Reading {target}"):  # releases 835be89 and de7c3b7 recorded no `run`
            is_released = exists and is_export(target) and "run" not in read_json(target / EXPORT_NOTE)
        rounded_to = config.spec.dtype if is_released else None
        with world.console.counting("Exporting", total=len(export.tensors), unit="tensors") as advance:
            export_on_ranks(
                export, target, world, fetch=model.fetch, only_compares=exists, advance=advance, rounded_to=rounded_to
            )
        if exists or not model.merger:
            return None
        base, squares = str(options.pretrained_checkpoint), world.all_gather(model.merger.squares)
        return describe_rounding(squares, target, base=base, hf_model=options.hf_model)

    def _adapter(self, target: Path, *, exists: bool) -> str | None:
        adapter = self.weights.stored.adapter
        assert adapter
        if not exists:
            self.weights.write(target, note=self.note)
        else:
            values = self.weights.adapter_values(receivers=[0])
            if not self.world.on_main(f"Reading {target}", lambda: holds_adapter(target, adapter.config, values)):
                raise other_weights(target)
        return adapter_advice(adapter)


def limits_in_files(model: ModelFiles, note: Mapping[str, Any]) -> dict[str, Any]:
    """The model's processor files that must change to hold the pixel limits in an export's `note`, by name."""
    limits = {name: value for name, value in note.items() if name in MEDIA_OPTIONS}
    return model.media_processor(DatasetConfig(**limits)).edited_files if limits else {}


def chat_files(preprocessor: Preprocessor, *, is_reward_model: bool) -> dict[str, Any]:
    """The model's files that training on chats changes, by name.

    A reward model's template holds the run's system prompt and arguments, since a server's client cannot know them.
    """
    media, chat = preprocessor.media, preprocessor.chat
    edited: dict[str, Any] = {}
    defaults = chat.setting(media.dataset.system_prompt, media.dataset.chat_template_kwargs) if is_reward_model else ""
    if media.dataset.chat_template or defaults:
        edited["chat_template.jinja"] = template = defaults + chat.tokenizer.get_chat_template()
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


def serving_advice(preprocessor: Preprocessor, options: DatasetConfig, edited: dict[str, Any]) -> list[str]:
    """What the owner of a model that was trained on chats should know. `edited` is the export's changed files."""
    chat, found = preprocessor.chat, []
    if options.chat_template:
        found.append("the export carries --chat-template")
    if GENERATION_CONFIG in edited:
        found.append(f"the export will stop at {chat.tokenizer.decode([chat.end_token])}, the template's end token")
    given = [name for name in REQUEST_OPTIONS if getattr(options, name)]
    if given and edited.get("chat_template.jinja", chat.tokenizer.chat_template) != chat.tokenizer.chat_template:
        found.append(f"the export's template holds the {' and '.join(given)}")
    elif given:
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


def adapter_advice(adapter: Adapter) -> str:
    """How to serve `adapter` so that none of it is dropped."""
    if obstacle := adapter.vllm_obstacle:
        return f"{obstacle}. Serve it merged, as --export-hf writes it."
    advice = f"Serve it with vLLM's {adapter_flags(adapter)}."
    if adapter.adapts_vision:
        advice += " Otherwise, and always in SGLang, its part on the vision encoder is dropped."
    return advice
