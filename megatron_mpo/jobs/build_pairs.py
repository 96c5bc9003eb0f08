"""Build preference pairs in MMPR's format from rollouts: by their rewards, or as MPO does (arXiv:2411.10442)."""

import collections
import dataclasses
import functools
import hashlib
import io
import json
import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from megatron_mpo.checkpoint.model_files import write_json
from megatron_mpo.config import Config
from megatron_mpo.data.formats.rollouts import read_rollouts
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.resolver import PIXEL_LIMITS
from megatron_mpo.errors import UserError
from megatron_mpo.files import write_atomically
from megatron_mpo.jobs.job_data import JobData, prompt_data, read_prompts, with_bad_example_policy
from megatron_mpo.jobs.journal import Identity, Records, open_journal
from megatron_mpo.jobs.sample import SamplingModel, choose_model, prompt_settings
from megatron_mpo.records import ExampleKind, Media, Message, Sample, Trajectory
from megatron_mpo.rollout.groups import completion_of, ranked_pairs, whole_responses
from megatron_mpo.rollout.prompts import RolloutPrompt
from megatron_mpo.rollout.rewards.answers import answer_reward
from megatron_mpo.rollout.rewards.functions import BUILT_IN_VERSION, checked_truth
from megatron_mpo.rollout.sampler import Request, ResponseGenerator, Sampling
from megatron_mpo.rollout.trl_forms import observation_of


def build_pairs(cfg: Config, output: Path) -> None:
    """The build-pairs command. It also writes an MMPR meta file beside `output`."""
    data = prompt_data("build-pairs", cfg, output)
    builder, server, column = PairBuilder(data, output), cfg.generation.server, cfg.generation.answer_column
    methods = {prompt.key: builder.method_of(prompt) for prompt in read_prompts(data)}
    if column and not any(prompt.truth(column) is not None for prompt in read_prompts(data)):
        raise UserError(f"No example has the --answer-column {column}.")
    settings, optional = _settings(builder, generates="dropout" in methods.values())
    with open_journal(output, "pairing", settings, **optional) as journal:
        if stale := journal.done - methods.keys():
            raise UserError(
                f"{output} holds pairs of {len(stale):,} prompts whose rollouts are not in --data-path, or have "
                "changed. Name another --output."
            )
        builder.follow(journal.settings)
        with data.console.counting("Pairing") as advance:
            work = with_bad_example_policy(data, builder)
            journal.fill(
                read_prompts(data), work, threads=cfg.generation.concurrency * len(server) or 1, advance=advance
            )
        data.console.say("; ".join(f"{count:,} {what}" for what, count in sorted(builder.counts.items())))
        if not journal.lines:
            raise UserError(
                "No prompt gave a pair. Each needs two finished responses with different rewards, a right and a wrong "
                "one, or, with neither rewards nor a ground truth, an image."
            )
        entry = {"root": ".", "annotation": output.name, "repeat_time": 1, "length": journal.lines}
        write_json(meta := output.with_suffix(".meta.json"), {output.stem: entry})
    data.console.say(f"Wrote {journal.lines:,} pairs to {output}, and their meta file {meta}")


def _settings(builder: "PairBuilder", *, generates: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the pairs depend on. The first keys are part of format version 1, and earlier releases lack the second."""
    cfg, options = builder.data.cfg, builder.options
    name = Path(str(cfg.checkpoint.pretrained_checkpoint)).name
    settings = {"method": options.method, "answer_column": builder.answer_column, "max_pairs": options.max_pairs}
    settings |= {"kept_share": options.kept_fraction, **Sampling.of(cfg.generation).recorded, "seed": cfg.train.seed}
    settings |= {"model": name}
    optional: dict[str, Any] = {"seeded_by": "texts", "auto_prefers": builder.auto_prefers}
    optional |= {"the code of answer": BUILT_IN_VERSION, "prompts": prompt_settings(builder.data)}
    if generates:  # no other method reads the weights, which need not be on this machine
        model = builder.model.identity
        settings["model"] = Identity(model.value, lambda recorded: recorded == name or model.accepts(recorded))
        optional |= builder.model.server
    return settings, optional


class PairBuilder:
    """Makes the pairs of one prompt. A truncated response is never used, because a pair trains its end token too."""

    def __init__(self, data: JobData, output: Path) -> None:
        self.data, self.output, self.options = data, output, data.cfg.pairs
        self.answer_column = data.cfg.generation.answer_column or "answer"
        self.auto_prefers: str | None = "correctness" if data.cfg.generation.answer_column else "reward"
        self.counts: collections.Counter[str] = collections.Counter()
        self._seeds_by_texts = True

    def follow(self, settings: Mapping[str, Any]) -> None:
        """Go on as the output was begun, so that it never holds pairs of two rules."""
        self._seeds_by_texts = "seeded_by" in settings  # 835be89 took the whole record, with its rounded log-probs
        self.auto_prefers = settings.get("auto_prefers")
        if not self.auto_prefers:
            ignores = ", and its --method auto does not read stored rewards" if self.options.method == "auto" else ""
            self.data.console.say(
                f"An earlier release began {self.output}. It recorded only the name of the model{ignores}. "
                "To pair by today's rules, name another --output."
            )

    @functools.cached_property
    def model(self) -> SamplingModel:
        return choose_model(self.data)

    @functools.cached_property
    def _generator(self) -> ResponseGenerator:
        """The generator, which is started only when the dropout method first needs it."""
        return self.model.start()

    def method_of(self, prompt: RolloutPrompt) -> str:
        if self.options.method != "auto":
            return self.options.method
        has_truth = prompt.truth(self.answer_column) is not None
        if has_truth and self.auto_prefers == "correctness":
            return "correctness"
        if self.auto_prefers and any(each.get("reward") is not None for each in _stored_rollouts(prompt)):
            return "reward"
        if has_truth:
            return "correctness"
        was_rewarded = self.auto_prefers and any(each.get("rewards") for each in _stored_rollouts(prompt))
        return "reward" if was_rewarded else "dropout"

    def __call__(self, prompt: RolloutPrompt) -> Records:
        rollouts, method = read_rollouts(prompt.columns, ExampleKind.RESPONSES), self.method_of(prompt)
        whole = whole_responses(dataclasses.replace(each, text=text) for text, each in rollouts)
        seed = self.data.cfg.train.seed
        by_texts = json.dumps([seed, prompt.encoded.prompt.tolist(), [text for text, _ in rollouts]])
        rng = random.Random(by_texts if self._seeds_by_texts else prompt.seed(seed))
        if method == "dropout" and any(each.episode for each in whole):
            raise BadExample(
                "unsupported", "episodes are paired by their rewards or by a ground truth, and have neither"
            )
        if method == "dropout":
            texts = self._dropout_pairs(prompt, [each.text for each in whole], rng)
            pairs = [tuple(Trajectory(text=text) for text in pair) for pair in texts]
        elif method == "correctness":
            pairs = ranked_pairs(self._by_correctness(prompt, whole), self.options.max_pairs, rng)
        elif any(each.get("reward") is None and not each.get("rewards") for each in _stored_rollouts(prompt)):
            raise BadExample("missing field", "a rollout has no reward")
        else:
            pairs = ranked_pairs(whole, self.options.max_pairs, rng)
        self.counts.update([f"pairs by {method}"] * len(pairs) or ["prompts that gave no pair"])
        return [self._line(prompt, *pair) for pair in pairs]

    def _line(self, prompt: RolloutPrompt, chosen: Trajectory, rejected: Trajectory) -> dict[str, Any]:
        sample = prompt.reader.with_observation(prompt.columns, prompt.sample, observation_of(chosen))
        return self._prompt_columns(sample) | {"chosen": completion_of(chosen), "rejected": completion_of(rejected)}

    def _by_correctness(self, prompt: RolloutPrompt, trajectories: list[Trajectory]) -> list[Trajectory]:
        if prompt.truth(self.answer_column) is None:
            raise BadExample(
                "missing field", f"the example has no column {self.answer_column} to check its rollouts against"
            )
        truth = checked_truth("answer", prompt.for_rewards, self.answer_column)
        return [
            dataclasses.replace(each, reward=answer_reward(prompt.opening + each.text, truth)) for each in trajectories
        ]

    def _dropout_pairs(self, prompt: RolloutPrompt, texts: list[str], rng: random.Random) -> list[tuple[str, str]]:
        chosen = rng.sample(texts, min(len(texts), self.options.max_pairs))
        pairs = ((text, self._complete_without_media(prompt, text, rng.randrange(2**31))) for text in chosen)
        return [(text, other) for text, other in pairs if other and other != text]

    def _complete_without_media(self, prompt: RolloutPrompt, text: str, seed: int) -> str | None:
        """The dropout method: keep the start of a response, and generate the rest without the prompt's media."""
        sample, chat = prompt.sample, self.data.preprocessor.chat
        if not sample.media or isinstance(sample.prompt, str):
            return None
        turns = tuple(
            turn | {"content": [part for part in turn["content"] if part["type"] == "text"]} for turn in sample.prompt
        )
        text_only = dataclasses.replace(sample, prompt=turns, media=())
        tokens = chat.encode(*chat.guard(text))
        prefill = tokens[: max(1, int(len(tokens) * self.options.kept_fraction))]
        while len(prefill) > 1 and not text.startswith(self._generator.decode(prefill)):  # cut inside a character
            prefill = prefill[:-1]
        ((rest,),) = self._generator.generate([Request(text_only, self.data.preprocessor(text_only), 1, seed, prefill)])
        return self._generator.decode(prefill) + rest.text if not rest.truncated else None

    def _prompt_columns(self, sample: Sample) -> dict[str, Any]:
        """The sample's prompt and media, as MMPR's columns.

        MMPR has one question and an optional system prompt. A longer chat is kept as a list of turns.
        """
        if isinstance(sample.prompt, str):
            return {"prompt": sample.prompt}
        turns = [turn | {"content": _with_tags(turn)} for turn in sample.prompt]
        columns = {"system_prompt": turns.pop(0)["content"]} if len(turns) > 1 and turns[0]["role"] == "system" else {}
        columns["question"] = turns[0]["content"] if [turn["role"] for turn in turns] == ["user"] else turns
        for kind in ("image", "video"):
            if found := [self._paths(each) for each in sample.media if (each.kind == "image") == (kind == "image")]:
                columns[kind] = found[0] if len(found) == 1 and isinstance(found[0], str) else found
        for media in sample.media:
            columns |= {name: value for name in ("fps", "clip", *PIXEL_LIMITS) if (value := getattr(media, name))}
        if len({(each.min_pixels, each.max_pixels) for each in sample.media}) > 1:
            raise BadExample("unsupported", "the images have different pixel limits, which MMPR's format cannot hold")
        options = dict(sample.template_options)
        columns |= {"tools": options.pop("tools")} if "tools" in options else {}
        return columns | ({"chat_template_kwargs": options} if options else {})

    def _paths(self, media: Media) -> str | list[str]:
        """The media's paths, relative to the output's folder. Embedded media are written to files beside the output."""
        paths = [self._write_media(file, media.kind) if isinstance(file, bytes) else Path(file) for file in media.files]
        names = [os.path.relpath(path.resolve(), self.output.parent.resolve()) for path in paths]
        return names if media.kind == "frames" else names[0]

    def _write_media(self, content: bytes, kind: str) -> Path:
        suffix = "mp4" if kind == "video" else str(Image.open(io.BytesIO(content)).format).lower()
        path = self.output.with_suffix(".media") / f"{hashlib.sha256(content).hexdigest()[:24]}.{suffix}"
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            write_atomically(path, content)
        return path


def _stored_rollouts(prompt: RolloutPrompt) -> Records:
    """As the file has them. `read_rollouts` refuses a column of another shape."""
    listed = prompt.columns.get("rollouts")
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _with_tags(turn: Message) -> str:
    """A turn's text with <image> and <video> tags. Each gets a newline, since reading a tag consumes one."""
    return "".join(part["text"] if part["type"] == "text" else f"<{part['type']}>\n" for part in turn["content"])
