"""Write examples from memory to a JSON Lines file in the cache, from where they are read like any other."""

import contextlib
import copy
import datetime
import decimal
import hashlib
import io
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from megatron_mpo.data.cache import upkeep
from megatron_mpo.data.media.resolver import data_uri
from megatron_mpo.data.readers.sources import IN_MEMORY
from megatron_mpo.data.readers.tables import without_padding
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root
from megatron_mpo.parallel.world import World

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def store_examples(examples: Iterable[Any], name: str, *, cache: str | None, world: World) -> Path:
    """The file that holds `examples`, which is the same for the same examples. `name` is their argument's.

    Every rank must call it, with the same examples. The first of each node writes them.
    """
    root, writes = cache_root(cache) / IN_MEMORY, os.environ.get("LOCAL_RANK", "0") == "0"
    staged, digest = root / f".{uuid.uuid4().hex}" / f"{name}.jsonl", hashlib.sha256(name.encode())
    with contextlib.ExitStack() as stack:
        with world.sync_errors(f"Reading {name}"):
            with upkeep.writing(root):
                if writes:
                    staged.parent.mkdir(parents=True)
                    stack.callback(shutil.rmtree, staged.parent, ignore_errors=True)
                file = stack.enter_context((staged if writes else Path(os.devnull)).open("wb"))
            for line in _lines(examples, name):
                digest.update(line)
                world.watchdog.note(f"the reading of {name}")
                with upkeep.writing(root):
                    file.write(line)
        if len(set(world.all_gather(digest.hexdigest()))) > 1:
            raise UserError(
                f"The ranks were given different examples as {name}. Give each rank all of them, in the same order, "
                "and so a fixed seed to any shuffle or split. The run deals them out itself."
            )
        upkeep.hold(folder := root / digest.hexdigest()[:32])
        with world.sync_errors(f"Writing {name}"), upkeep.writing(root):
            file.close()
            try:
                if writes:
                    staged.parent.rename(folder)
            except OSError:  # a file that is there already stays, because its tokens are cached under its time stamp
                if not (folder / staged.name).is_file():
                    raise
    return folder / staged.name


def _lines(examples: Any, name: str) -> Iterator[bytes]:
    if isinstance(examples, Mapping | str | os.PathLike) or not isinstance(examples, Iterable):
        raise UserError(
            f"{name} is a {type(examples).__name__}. Give a list of examples, or one split as a datasets.Dataset. "
            "Files go in cfg.dataset."
        )
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(examples, datasets.Dataset):
        rows = examples if examples.format["type"] == "custom" else _stored_rows(examples)
        examples = (without_padding(row, row.keys()) for row in rows)
    number = -1
    for number, example in enumerate(examples):
        if not isinstance(example, Mapping):
            raise UserError(f"{name}[{number}] is a {type(example).__name__}. An example is a dict of named columns.")
        try:
            text = json.dumps(example, default=_as_json)
        except (TypeError, ValueError, OSError, RecursionError) as error:
            raise UserError(f"{name}[{number}] cannot be read: {error}. Fix or remove it.") from error
        yield f"{text}\n".encode()
    if number < 0:
        raise UserError(f"{name} has no examples.")


def _stored_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """The rows of a `Dataset`, with its media as the files that it stores. A JPEG would grow tenfold as a PNG."""
    from datasets import Audio, Features, Image, Video

    def undecoded(feature: Any) -> Any:
        if isinstance(feature, dict):
            return {name: undecoded(each) for name, each in feature.items()}
        feature = copy.copy(feature)
        if isinstance(feature, Image | Video | Audio):
            feature.decode = False
        elif hasattr(feature, "feature"):  # a list
            feature.feature = undecoded(feature.feature)
        return feature

    features = Features(undecoded(dataset.features))
    for batch in dataset.with_format("arrow").iter(64):
        yield from map(features.decode_example, batch.to_pylist())


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image):  # without loss, and with its orientation
        kind, exif = "PNG" if value.mode in _PNG_MODES else "TIFF", value.getexif()
        value.save(file := io.BytesIO(), kind, exif=exif, compress_level=1)
        return data_uri(file.getvalue())
    if isinstance(value, bytes | bytearray):
        return data_uri(bytes(value))
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike | datetime.date | datetime.time | decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}, which is not text, a number, bytes or a PIL image")
