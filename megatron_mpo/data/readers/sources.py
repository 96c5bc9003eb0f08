"""Find the data files behind a --data-path: a file, a folder, a glob, an MMPR meta file or a Hub dataset."""

import dataclasses
import glob
import json
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from megatron_mpo.config.overrides import repeated_key
from megatron_mpo.config.schema import DatasetConfig
from megatron_mpo.data.readers.containers import SUFFIXES, is_data_file
from megatron_mpo.data.readers.hub import HubDataset, download_folder, hub_files
from megatron_mpo.errors import ConfigErrors, UserError, did_you_mean

IN_MEMORY = "memory-v1"  # the cache's folder for examples that were given as Python objects, with its format version
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?![a-z])")
_META_BYTES = 2**22
_META_KEYS = ("annotation", "root", "repeat_time", "max_dynamic_patch", "length", "data_augment")


@dataclass(frozen=True)
class DataSource:
    """Files that are sampled and reported as one."""

    name: str
    files: tuple[Path, ...]
    media_root: Path | None = None  # by default each file's own folder
    repeat: float = 1.0
    # N, if it was found by PATH#N: the examples to take from all of PATH's sources together
    location_size: int | None = dataclasses.field(default=None, compare=False)
    max_tiles: int | None = None  # of an image: a meta file's max_dynamic_patch
    meta: Path | None = dataclasses.field(default=None, compare=False)  # the meta file that names it

    def media_bounds(self, file: Path, media_root: str | None) -> tuple[Path, ...]:
        """The folders that the media of `file` must lie in. There are none unless it came from the Hub."""
        if not (folder := download_folder(file) or (self.meta and download_folder(self.meta))):
            return ()
        return tuple(Path(each).absolute() for each in (folder, media_root) if each)


def find_sources(location: str, *, media_root: str | None, held_out: bool, download: bool) -> list[DataSource]:
    """The sources that `location` names: one, or one for each entry of a meta file.

    `held_out` makes the default split validation or test. Without `download`, a Hub dataset's files are only named.
    """
    location, size = _without_size(location)
    found = _sources(location, media_root=media_root, held_out=held_out, download=download)
    return [dataclasses.replace(source, location_size=size) for source in found]


def _without_size(location: str) -> tuple[str, int | None]:
    """Split PATH#N, unless that is a file's own name."""
    if not (sized := re.fullmatch(r"(.+)#([0-9]+)", location)) or Path(location).exists():
        return location, None
    if not int(sized[2]):
        raise UserError(f"The data {location} asks for no example. Give a number above 0, or remove it.")
    return sized[1], int(sized[2])


def _sources(location: str, *, media_root: str | None, held_out: bool, download: bool) -> list[DataSource]:
    root = Path(media_root) if media_root else None
    if root and not root.is_dir():
        raise UserError(f"--media-root {root} is not a folder. Name the folder that media paths start from.")
    path = Path(location)
    if path.is_file() and path.parent.parent.name == IN_MEMORY:
        return [DataSource(path.stem, (path,), root or Path.cwd())]
    if path.is_file():
        meta = _read_meta(path)
        if meta is None:
            return [DataSource(location, (path,), root)]
        return [_meta_source(path, name, entry, root) for name, entry in meta.items()]
    if path.is_dir():
        return [DataSource(location, _without_meta(location, _folder_files(path, held_out=held_out)), root)]
    if matches := sorted(match for match in map(Path, glob.glob(str(path), recursive=True)) if match.is_file()):  # noqa: PTH207
        return [DataSource(location, _without_meta(location, tuple(matches)), root)]
    files = hub_files(_hub_dataset(location), _default_splits(held_out=held_out), download=download)
    return [DataSource(location, files, root)]


def check_locations(options: DatasetConfig) -> None:
    """Refuse a mistyped path at once. This needs neither torch nor the network."""
    _refuse_inline_weights(list(map(str, options.data_path)))
    complaints = ConfigErrors()
    for given in map(str, (*options.data_path, *options.valid_data_path)):
        with complaints.collecting():
            location, _ = _without_size(given)
            if not Path(location).exists() and not any(glob.iglob(location, recursive=True)):  # noqa: PTH207
                _hub_dataset(location)
    complaints.raise_if_any()


def _refuse_inline_weights(words: list[str]) -> None:
    """Megatron-LM's --data-path has a weight before each path."""
    weights, paths = words[::2], words[1::2]
    if paths and all(re.fullmatch(r"[\d.]+(e-?\d+)?", each) and not Path(each).exists() for each in weights):
        raise UserError(
            f"--data-path takes only paths. Write --data-path {' '.join(paths)} --data-weights {' '.join(weights)}."
        )


def _hub_dataset(location: str) -> HubDataset:
    path, dataset = Path(location), HubDataset.parse(location)
    if dataset and not is_data_file(path) and not Path(path.parts[0]).exists():  # or else it is a mistyped path
        return dataset
    raise UserError(f"The data {location} does not exist. Name a file, a folder, a glob or a Hub dataset.")


def portable(path: str) -> Path:
    """Convert a path that may have been written on Windows, with backslashes."""
    return Path(PureWindowsPath(path).as_posix() if "\\" in path else path)


def _without_meta(location: str, files: tuple[Path, ...]) -> tuple[Path, ...]:
    if meta := next((file for file in files if _read_meta(file) is not None), None):
        raise UserError(f"{location} includes the MMPR meta file {meta}. Name that file itself, or only data files.")
    return files


def _folder_files(folder: Path, *, held_out: bool) -> tuple[Path, ...]:
    if (folder / "dataset_dict.json").is_file():
        return _saved_split_files(folder, held_out=held_out)
    files = sorted(path for path in folder.iterdir() if path.is_file() and is_data_file(path))
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(SUFFIXES)}). For subfolders, use a glob.")
    if len(splits := _split_words(file.name for file in files)) > 1:
        raise UserError(f"{folder} holds several splits ({', '.join(sorted(splits))}). Name the files, or use a glob.")
    return tuple(files)


def _saved_split_files(folder: Path, *, held_out: bool) -> tuple[Path, ...]:
    """The files of the default split in a folder from `DatasetDict.save_to_disk`, which has a folder for each split."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.glob("*/*.arrow") if is_data_file(path))
    splits = _default_splits(held_out=held_out)
    chosen = _named_after(splits, names) if held_out or _split_words(names) else names
    if not chosen:
        saved = ", ".join(sorted({name.partition("/")[0] for name in names})) or "there are none"
        raise UserError(f"{folder} has no {' or '.join(splits)} split. Name the folder of one of its splits: {saved}.")
    return tuple(folder / name for name in chosen)


def _default_splits(*, held_out: bool) -> list[str]:
    """The splits to look for when the user names none, in order of preference."""
    return ["validation", "test"] if held_out else ["train"]


def _split_words(names: Iterable[str]) -> set[str]:
    """The usual names of splits that appear in these file names."""
    return {word for name in names for word in _SPLIT_WORD.findall(name.lower())}


def _named_after(splits: Sequence[str], names: Sequence[str]) -> list[str]:
    """The files named after the first of `splits` that has any, as `train.jsonl`, `train-0.csv` and `train/a.csv` are.

    There are none if they lie in several folders, which may be different subsets.
    """
    for split in splits:
        if found := [name for name in names if re.search(rf"(^|/){re.escape(split)}[/.-]", name)]:
            folders = {name.rpartition("/")[0] for name in found}
            return sorted(found) if len(folders) == 1 else []
    return []


def _read_meta(path: Path) -> dict[str, dict[str, Any]] | None:
    """Read the entries of an MMPR meta file, or return None for any other file."""
    if path.suffix.lower() != ".json" or path.stat().st_size > _META_BYTES:
        return None
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    if not re.match(r'\s*\{\s*"[^"]*"\s*:\s*\{[^{}]*"annotation"\s*:', text):
        return None
    text = text.replace("\t", " ")
    try:
        meta = yaml.safe_load(text)  # unlike json, it accepts the trailing commas that some meta files have
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"The meta file {path} cannot be read. Fix its JSON: {error}") from None
    if name := repeated_key(text):
        warnings.warn(f"The meta file {path} has {name} twice. As in InternVL, the later one is used.", stacklevel=2)
    return meta


def _meta_source(meta: Path, name: str, entry: Any, media_root: Path | None) -> DataSource:
    if not isinstance(entry, dict) or not isinstance(entry.get("annotation"), str):
        raise UserError(f'{meta}: the entry {name} names no data file. Add "annotation": "PATH" to it.')
    if unknown := sorted(map(str, entry.keys() - _META_KEYS)):
        hint = did_you_mean(unknown[0], _META_KEYS) or " Remove it."
        raise UserError(f"{meta}: the entry {name} has {unknown[0]}, which nothing reads.{hint}")
    if entry.get("data_augment"):
        raise UserError(f"{meta}: the entry {name} asks for data_augment, and no image is augmented. Set it to false.")
    try:
        repeat = float(entry.get("repeat_time", 1))
    except (TypeError, ValueError):
        repeat = math.nan
    if not 0 <= repeat < math.inf:
        raise UserError(f"{meta}: the repeat_time of {name} must be a number, 0 or more, not {entry['repeat_time']!r}.")

    if (max_tiles := entry.get("max_dynamic_patch")) is not None and (type(max_tiles) is not int or max_tiles < 1):
        raise UserError(f"{meta}: the max_dynamic_patch of {name} must be a whole number above 0, not {max_tiles!r}.")

    # Released meta files give paths from whichever folder their authors worked in.
    bases = [meta.parent, meta.absolute().parent.parent, Path()]
    annotation, root = portable(entry["annotation"]), portable(str(entry.get("root") or ""))
    base = next((base for base in bases if (base / annotation).is_file()), None)
    if base is None:
        raise UserError(
            f"{meta}: the annotation file {annotation} of {name} is not under the meta file's folder, that folder's "
            "parent, or the working directory. Fix the path."
        )
    roots = [media_root / root] if media_root else [each / root for each in (base, *bases)]
    root = next(filter(Path.is_dir, roots), roots[0])
    return DataSource(name, (base / annotation,), root, repeat, max_tiles=max_tiles, meta=meta)
