"""An export's model card, and its upload to the Hugging Face Hub. Neither shows a path of the training machine."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import httpx2
import huggingface_hub as hub

from megatron_mpo.checkpoint.model_files import (
    ACCOMPANYING_FILES,
    ADAPTER_CONFIG,
    CARD,
    EXPORT_NOTE,
    LOADED_FILES,
    SYSTEM_PROMPT,
    TRACKER,
    read_json,
    read_note,
)
from megatron_mpo.errors import UserError

_OWN_PART = "<!-- megatron_mpo -->"  # what precedes it is kept: a model in MLA says there how to load it
_BASE = "base_model_name_or_path"
# A loader would take these of an earlier model for the new one's, so an upload removes them.
_OF_ONE_MODEL = (*LOADED_FILES, "*.safetensors", "*index.json", "*config.json", SYSTEM_PROMPT, EXPORT_NOTE)
# Any other file, such as an evaluation's, may hold paths or data.
_UPLOADED = (*_OF_ONE_MODEL, *ACCOMPANYING_FILES, CARD)


def public_name(location: str) -> str:
    """A name on the Hub, or else only the last part of a path."""
    path = Path(location.partition("#")[0]).expanduser()
    is_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.+=-]+){1,2}(:[\w.-]+)?", str(path)) and not Path(path.parts[0]).exists()
    return location if is_on_hub else path.resolve().name


def benchmark_commands(folder: Path, name: str, note: Mapping[str, Any]) -> list[str]:
    """To serve the export in `folder`, which they call `name`, and to ask it as it was trained.

    The server takes the pixel limits from the export's processor. lmms-eval's own loaders would set others, and add a
    system prompt.
    """
    sees = "vision_config" in read_json(path) if (path := folder / "config.json").is_file() else "max_pixels" in note
    serve = ["vllm", "serve", name, "--served-model-name", "model", "--host", "127.0.0.1"]
    serve += ["--chat-template-content-format", "openai"] * sees
    if arguments := note.get("chat_template_kwargs"):
        serve += ["--default-chat-template-kwargs", json.dumps(arguments)]
    client = "model=model,base_url=http://127.0.0.1:8000/v1,api_key=none"
    client += f",system_prompt={name}/{SYSTEM_PROMPT}" * ("system_prompt" in note)
    return [
        shlex.join(serve),
        shlex.join(["lmms-eval", "--model", "async_openai", "--model_args", client, "--tasks", "mmmu_val"]),
    ]


def scaling_advice(pixels: int) -> str:
    return f"Scale larger images down to {pixels:,} pixels, as training did. Neither vLLM nor lmms-eval does that."


def write_card(folder: Path, note: Mapping[str, Any]) -> None:
    """Once the folder has the model's other files."""
    facts, path, is_adapter = note.get("card", {}), folder / CARD, (folder / ADAPTER_CONFIG).is_file()
    card = hub.ModelCard(path.read_text(encoding="utf-8") if path.is_file() else "---\n{}\n---\n")
    base, library = facts.get("base", ""), "peft" if is_adapter else "transformers"
    card.data = hub.ModelCardData(base_model=base if "/" in base else None, library_name=library, tags=["megatron_mpo"])
    training = {"Base model": base, "Data": ", ".join(facts.get("data", ())), "Loss": note.get("loss")}
    training |= {"Steps": note.get("steps"), **facts.get("recipe", {})}
    parts = [card.text.partition(_OWN_PART)[0].strip(), _OWN_PART, "# Post-trained with megatron_mpo"]
    parts += ["## Training", _table("Setting", training)]
    if metrics := facts.get("metrics"):
        parts += ["## Held-out metrics", _table("Metric", {name: f"{x:.4g}" for name, x in metrics.items()})]
    parts += _usage(folder, note, base or "BASE", is_adapter=is_adapter)
    card.text = "\n\n".join(filter(None, parts)) + "\n"
    path.write_text(str(card), encoding="utf-8")
    if "system_prompt" in note:
        (folder / SYSTEM_PROMPT).write_text(note["system_prompt"], encoding="utf-8")


def _usage(folder: Path, note: Mapping[str, Any], base: str, *, is_adapter: bool) -> Iterator[str]:
    yield "## Serving and benchmarking"
    if is_adapter:
        yield "Merge the adapter first. `DIR` is a copy of this folder, and `MODEL` the merged model."
        yield _code(
            f"megatron-mpo convert-checkpoint merge --lora-adapter DIR --merge-into {shlex.quote(base)} --hf-path MODEL"
        )
    elif not (folder / "config.json").is_file():
        yield "This is a native Megatron checkpoint. `DIR` is a copy of it, and `MODEL` its conversion."
        yield _code("megatron-mpo convert-checkpoint export --megatron-path DIR --hf-path MODEL")
    elif (
        slots := (config := read_json(folder / "config.json")).get("block_size") if "base_fingerprint" in note else None
    ):
        draft = json.dumps({"method": "dspark", "model": "DIR", "num_speculative_tokens": slots})
        yield f"This is a draft of {config['num_hidden_layers']} layers, and `DIR` is a copy of it."
        yield _code(shlex.join(["vllm", "serve", base, "--speculative-config", draft]))
        return
    else:
        yield "`MODEL` is a copy of this folder."
    if is_reward_model(note):
        yield _code("vllm serve MODEL --runner pooling")
        return
    yield _code("\n".join(benchmark_commands(folder, "MODEL", note)))
    if "system_prompt" in note:
        yield f"Each request needs the system prompt in `{SYSTEM_PROMPT}`."
    if pixels := note.get("card", {}).get("scales_images_to"):
        yield scaling_advice(pixels)


def is_reward_model(note: Mapping[str, Any]) -> bool:
    return "bradley_terry" in note.get("loss", "")


def _code(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


def _inline(value: object) -> str:
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "\\|").split()) + "`"


def _table(title: str, values: Mapping[str, Any]) -> str:
    rows = (f"| {_inline(name)} | {_inline(value)} |" for name, value in values.items() if value not in (None, ""))
    return "\n".join([f"| {title} | Value |", "|---|---|", *rows])


@contextlib.contextmanager
def _talking_to(repository: str) -> Iterator[hub.HfApi]:
    try:
        yield hub.HfApi()
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise UserError(
            f"--push-to-hub {repository} failed: {str(error).strip().rstrip('.')}. `megatron-mpo convert-checkpoint "
            f"upload --hf-path DIR --push-to-hub {repository}` uploads a finished export, from any machine."
        ) from None


def open_repository(repository: str, *, is_private: bool) -> None:
    """Create the repository if it is new, which shows that the token may write to it."""
    with _talking_to(repository) as api:
        api.create_repo(repository, private=is_private, exist_ok=True)
        if is_private and not api.model_info(repository).private:
            raise UserError(f"{repository} is public. Name another, or publish the model with --no-hub-private-repo.")


def upload(folder: Path, repository: str, *, is_private: bool) -> str:
    """Make the export the repository's model, in one commit. Returns a line to print."""
    if (note := read_note(folder)) is None:
        raise UserError(f"{folder} is no export of this package.")
    if (folder / TRACKER).is_file():
        raise UserError(f"{folder} is a native Megatron checkpoint. Upload its `convert-checkpoint export`.")
    found = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    files: dict[str, Path | bytes] = {name: path for name, path in found.items() if _matches(name, _UPLOADED)}
    for name in [name for name in files if name.endswith(ADAPTER_CONFIG)]:
        config = read_json(folder / name)
        base = note.get("card", {}).get("base") or public_name(str(config.get(_BASE)))
        files[name] = json.dumps(config | {_BASE: base}, indent=2).encode()
    open_repository(repository, is_private=is_private)
    with _talking_to(repository) as api:
        earlier = (name for name in api.list_repo_files(repository) if _matches(name, _OF_ONE_MODEL))
        changes: list[Any] = [hub.CommitOperationDelete(name) for name in earlier if name not in files]
        changes += [hub.CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repository, changes, commit_message=f"Upload the model of step {note.get('steps')}")
    others = ", ".join(sorted({name.partition("/")[0] for name in found.keys() - files.keys()}))
    return f"Uploaded {folder} to {repository}" + (
        f", without what is no part of the model: {others}" if others else ""
    )


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a path in an export, or in its adapter's folder, is one of the patterns."""
    path = PurePosixPath("/", name.removeprefix("adapter/"))
    return not path.name.startswith(".") and any(path.match(f"/{pattern}") for pattern in patterns)
