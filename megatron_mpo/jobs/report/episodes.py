"""Show episodes turn by turn: those of an evaluation, and a run's latest from its samples folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, read_yaml
from megatron_mpo.data.cache.indexer import renames_of
from megatron_mpo.data.formats.reader import ExampleReader
from megatron_mpo.data.formats.turns import REASONING
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import MediaResolver
from megatron_mpo.data.readers.columns import to_columns, unpack
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.report.contents import pictures_of
from megatron_mpo.jobs.report.results import read_lines
from megatron_mpo.records import ExampleKind, Media, Message
from megatron_mpo.rollout.source import SAMPLES
from megatron_mpo.training.log import CONFIG

PROMPTS_SHOWN, EPISODES_SHOWN, CHARACTERS_SHOWN = 4, 4, 8000  # the last, of one turn


@dataclass(frozen=True)
class ShownTurn:
    title: str
    text: str
    pictures: list[tuple[str, str]]  # each as its name and a data URI


@dataclass(frozen=True)
class ShownGroup:
    prompt: list[ShownTurn]
    episodes: list[tuple[dict[str, Any], list[ShownTurn]]]  # each with its fields in the file
    left_out: int


def shown_episode(messages: Sequence[Any], observation: Any = None) -> list[ShownTurn]:
    """Its images are data URIs. A path is followed only within an empty folder, so a page holds no other file."""
    nowhere = Path("/dev/null")
    reader = _reader(Config(), MediaResolver(nowhere, allow_remote=False, bounds=(nowhere,)))
    opening = [{"role": "user", "content": observation}] if observation else []
    try:
        return _shown(*reader.later_turns({}, [*opening, *messages]))
    except BadExample as fault:
        return [ShownTurn("Not shown", f"The episode cannot be read: {fault}.", [])]


def latest_groups(run: Path) -> tuple[Path, list[ShownGroup]] | None:
    """The run's last file of samples with its first groups, if they are episodes."""
    if not (files := sorted((run / SAMPLES).glob("step_*.jsonl"))):
        return None
    groups = []
    for line, rollouts in list(read_lines(files[-1], lambda line: (line, list(line["rollouts"]))))[:PROMPTS_SHOWN]:
        if episodes := [each for each in rollouts if isinstance(each, dict) and "messages" in each]:
            shown = [
                (each, shown_episode(each["messages"], each.get("observation"))) for each in episodes[:EPISODES_SHOWN]
            ]
            groups.append(ShownGroup(_prompt(line, run), shown, len(episodes[EPISODES_SHOWN:])))
    return (files[-1], groups) if groups else None


def _prompt(line: dict[str, Any], run: Path) -> list[ShownTurn]:
    try:
        override(cfg := Config(), read_yaml(run / CONFIG))
        reader = _reader(cfg, MediaResolver((run / SAMPLES).absolute(), allow_remote=False))
        sample = reader.prompt_alone(unpack(to_columns(json.dumps(line), renames_of(cfg.dataset))))
        assert not isinstance(sample.prompt, str)
        return _shown(sample.prompt, sample.media)
    except (UserError, BadExample) as fault:
        return [ShownTurn("Not shown", f"The prompt cannot be read: {fault}", [])]


def _reader(cfg: Config, resolver: MediaResolver) -> ExampleReader:
    options = cfg.dataset
    return ExampleReader(ExampleKind.PROMPTS, resolver, True, options.system_prompt, {}, "all", None, None)


def _shown(turns: Sequence[Message], media: Sequence[Media]) -> list[ShownTurn]:
    shown, waiting = [], iter(media)
    for turn in turns:
        texts = [turn.get(REASONING, ""), *(part["text"] for part in turn["content"] if part["type"] == "text")]
        calls = (call["function"] for call in turn.get("tool_calls", ()))
        texts += [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
        if len(text := "\n".join(filter(None, texts))) > CHARACTERS_SHOWN:
            text = f"{text[:CHARACTERS_SHOWN]}\n[{len(text) - CHARACTERS_SHOWN:,} characters are not shown]"
        pictures = pictures_of([next(waiting) for part in turn["content"] if part["type"] != "text"])
        shown.append(ShownTurn(f"{turn['role'].title()} {turn.get('name', '')}".strip(), text, pictures))
    return shown
