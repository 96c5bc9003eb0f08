"""Fetch the text and pictures of evaluated examples, from data that may have changed since.

An example is shown only if its line still gives the checksum that eval recorded, which covers its tokens and the
content of its media. What is shown is decoded from those tokens.
"""

import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from megatron_mpo.checkpoint.locate import model_files
from megatron_mpo.compat import CPU
from megatron_mpo.config import Config
from megatron_mpo.config.overrides import override, read_yaml
from megatron_mpo.console import Console
from megatron_mpo.data.cache.catalog import Catalog
from megatron_mpo.data.cache.indexer import Indexer
from megatron_mpo.data.chat.preprocessor import Preprocessor
from megatron_mpo.data.limits import BadExample
from megatron_mpo.data.media.decoding import decode_image, decode_video
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.data.readers.sources import find_sources
from megatron_mpo.errors import UserError
from megatron_mpo.jobs.report.results import Ranked
from megatron_mpo.models.families import read_model
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import EncodedSample, Media, completions_of
from megatron_mpo.resolve.resolved import kind_in_files
from megatron_mpo.resolve.sources import config_source
from megatron_mpo.rollout.prompts import read_prompt
from megatron_mpo.rollout.rewards.functions import READ_TRUTH
from megatron_mpo.training.log import CONFIG

MEDIA_SHOWN, FRAMES_SHOWN, PICTURE_SIDE = 4, 3, 1400
TOKENS_SHOWN = 2048  # of a prompt or a response
Text = list[tuple[bool, str]]  # its spans, each with whether it is made of special tokens


@dataclass(frozen=True)
class ShownPrompt:
    text: Text
    pictures: list[tuple[str, str]]  # each as its name and a data URI
    media_left_out: int


@dataclass(frozen=True)
class Content:
    prompts: list[ShownPrompt]  # two if the rejected side has its own
    sides: list[tuple[str, Text]]  # each with its title
    file: str  # where it is now
    expected: Any  # its ground truth, if any


def find_contents(folder: Path, examples: Sequence[Ranked]) -> tuple[list[Content | None], list[str]]:
    """The content of each example, or None where it cannot be vouched for, and the reasons for any such."""
    contents: list[Content | None] = [None] * len(examples)
    if not all("checksum" in each.fields for each in examples):
        return contents, ["examples.jsonl has no checksums to recognize them by."]
    try:
        override(cfg := Config(), read_yaml(folder / CONFIG))
        model = read_model(model_files(config_source(cfg.checkpoint, "pretrained_checkpoint")), cfg.model.engine)
        preprocessor = model.preprocessor(cfg.dataset)
    except UserError as error:
        return contents, [f"The evaluation's options or tokenizer cannot be read. {error}"]
    reasons, options = [], cfg.dataset
    locations = [(each, True) for each in options.valid_data_path]
    locations += [(each, False) for each in options.data_path if options.valid_fraction]
    for location, held_out in locations:
        try:
            catalog = _catalog(location, cfg, preprocessor, held_out=held_out)
            lines, checksums, is_bad = (catalog.summaries[name] for name in ("line", "checksum", "bad"))
            for number, each in enumerate(examples):
                same = (lines == each.line) & (checksums == each.fields["checksum"]) & ~is_bad
                if same.any() and not contents[number]:
                    contents[number] = _content(catalog, int(same.argmax()), cfg, preprocessor)
        except (UserError, BadExample, OSError) as error:
            reasons.append(str(error))
    if None not in contents:
        return contents, []
    return contents, ["The data or its media have moved or changed since the evaluation.", *reasons]


def _catalog(location: str, cfg: Config, preprocessor: Preprocessor, *, held_out: bool) -> Catalog:
    """Index a location as eval did, so that the data cache has it unless it has changed."""
    sources = find_sources(location, media_root=cfg.dataset.media_root, held_out=held_out, download=True)
    example_kind, generates = kind_in_files(cfg), cfg.has_rewards
    with join_world(CPU) as world, Console(shown=True).counting("Checking the data") as advance:
        indexer = Indexer(
            preprocessor, cfg.dataset, world, example_kind=example_kind, keep_originals=generates, advance=advance
        )
        return Catalog([source for source in sources if source.repeat], indexer)


def _content(catalog: Catalog, index: int, cfg: Config, preprocessor: Preprocessor) -> Content:
    example, expected = catalog.load(index), None
    if set(READ_TRUTH).intersection(each.partition("=")[0] for each in cfg.generation.rewards):
        expected = read_prompt(catalog, index, cfg.dataset, preprocessor).truth(
            cfg.generation.answer_column or "answer"
        )
    sides = [np.concatenate([sample.responses[n] for sample, n in side]) for side in completions_of(example)]
    if example[0].rollouts:
        titles = [f"Rollout {number}" for number in range(1, len(sides) + 1)]
    elif len(sides) == 2:
        titles = ["Chosen", "Rejected"]
    else:
        titles = [{None: "Response", True: "Desirable", False: "Undesirable"}[example[0].is_desirable]]
    texts = [(title, _text(side, preprocessor)) for title, side in zip(titles, sides, strict=False)]
    return Content([_prompt(sample, preprocessor) for sample in example], texts, str(catalog.file_of(index)), expected)


def _prompt(sample: EncodedSample, preprocessor: Preprocessor) -> ShownPrompt:
    pictures = pictures_of(sample.media[:MEDIA_SHOWN])
    return ShownPrompt(_text(sample.prompt, preprocessor), pictures, len(sample.media[MEDIA_SHOWN:]))


def pictures_of(media: Sequence[Media]) -> list[tuple[str, str]]:
    """Each image, and some frames of each video, as its path and the data URI of a copy that can be read."""
    return [
        (each.files[0] if isinstance(each.files[0], str) else "embedded in the example", _jpeg(image))
        for each in media
        for image in _images(each)
    ]


def _images(media: Media) -> list[Image.Image]:
    if media.kind == "image":
        return [decode_image(media.files[0])]
    frames = decode_video(
        media, lambda count, _: np.unique(np.linspace(0, count - 1, FRAMES_SHOWN, dtype=int)).tolist(), default_fps=1
    )
    return list(map(Image.fromarray, frames.pixels))


def _jpeg(image: Image.Image) -> str:
    image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=85, subsampling=0, comment=b"")
    return data_uri(file.getvalue(), "image/jpeg")


def _text(ids: np.ndarray, preprocessor: Preprocessor) -> Text:
    if (extra := len(ids) - TOKENS_SHOWN) > 0:
        start, end = (_text(part, preprocessor) for part in (ids[: TOKENS_SHOWN // 2], ids[-TOKENS_SHOWN // 2 :]))
        return [*start, (False, f"\n\n[{extra:,} tokens are not shown]\n\n"), *end]
    tokenizer = preprocessor.chat.tokenizer
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    spans = itertools.groupby(ids.tolist(), special.__contains__)
    return [(is_special, tokenizer.decode(list(span))) for is_special, span in spans]
