"""Find and download the data files of one split of a dataset on the Hugging Face Hub.

`datasets` decides which files belong to a subset and a split. We read those files ourselves, because `load_dataset`
would lose their line numbers and the spelling of their numbers, and would stop at the first bad example.
"""

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from megatron_mpo.checkpoint.fetching import COMMITS, fetch_in_turn
from megatron_mpo.data.readers.containers import SUFFIXES, is_data_file
from megatron_mpo.errors import UserError

_CARD = "README.md"
_LOCATION = re.compile(r"(?P<repository>[\w-][\w.-]*/[\w.-]+)(/(?P<subset>[\w.+=-]+))?(:(?P<split>[\w.-]+))?")
_NAMES_SHOWN = 20


@dataclass(frozen=True)
class HubDataset:
    """A dataset as the user names it: `owner/name[/subset][:split]`."""

    repository: str
    subset: str | None
    split: str | None

    @classmethod
    def parse(cls, location: str) -> "HubDataset | None":
        """The dataset that `location` names, or None if it has another form."""
        match = _LOCATION.fullmatch(location)
        return cls(**match.groupdict()) if match else None

    def __str__(self) -> str:
        return f"{self.repository}/{self.subset}" if self.subset else self.repository


def hub_files(dataset: HubDataset, default_splits: Sequence[str], *, download: bool) -> tuple[Path, ...]:
    """The split's files in the Hub cache, sorted by name. Without `download`, only their names in the repository.

    If `dataset` names no split, it is the first of `default_splits` that exists.
    """
    try:
        key, options = f"datasets/{dataset.repository}", {"repo_id": dataset.repository, "repo_type": "dataset"}
        card = functools.partial(huggingface_hub.snapshot_download, allow_patterns=_CARD, **options)
        snapshot = fetch_in_turn(card, commit=COMMITS.get(key))
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            COMMITS[key] = snapshot.name
        splits = [dataset.split] if dataset.split else default_splits
        names = _files_of_split(dataset, snapshot, splits)
        if not download:
            return tuple(map(Path, names))
        # By commit, so that all files are of one version and cached ones need no connection.
        files = (functools.partial(huggingface_hub.hf_hub_download, filename=name, **options) for name in names)
        return tuple(fetch_in_turn(each, commit=snapshot.name) for each in files)
    except UserError:
        raise
    except Exception as error:  # the errors of the Hub, its HTTP client and `datasets` share no narrower base
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UserError(
            f"The data {dataset} does not exist here, and could not be read from the Hugging Face Hub or its cache: "
            f"{reason}. Check the name. A private dataset needs `hf auth login`, and an offline run needs an earlier "
            "download."
        ) from error


def download_folder(file: Path) -> Path | None:
    """The folder of the Hub dataset that `file` was downloaded from: in the cache, or by `hf download --local-dir`."""
    file = file.absolute()
    for folder in file.parents:
        is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("datasets--")
        if is_snapshot or (folder / ".cache/huggingface/download" / f"{file.relative_to(folder)}.metadata").is_file():
            return folder
    return None


def _data_files(dataset: HubDataset, snapshot: Path) -> list[str]:
    """The names of the repository's data files, from the listing that `snapshot_download` keeps in the cache."""
    try:
        tree = huggingface_hub.get_cached_repo_tree(dataset.repository, repo_type="dataset", revision=snapshot.name)
    except CachedRepoTreeNotFoundError:  # offline, and cached file by file, as `load_dataset` does it
        raise UserError(
            f"The Hugging Face Hub cannot be reached, and its cache has no list of {dataset.repository}'s files, so "
            f"some of those in {snapshot} may be missing. Run `megatron-mpo check-data` once online, or name the "
            "files themselves."
        ) from None
    names = sorted(file.path for file in tree if is_data_file(Path(file.path)))
    if not names:
        raise UserError(f"{dataset.repository} has no data files ({', '.join(SUFFIXES)}). Convert it to one of these.")
    return names


def _read_subsets(snapshot: Path) -> Any:
    """The subsets that the dataset card declares, as the `MetadataConfigs` of `datasets`. There may be none."""
    from datasets.utils.metadata import MetadataConfigs

    if not (snapshot / _CARD).is_file():
        return MetadataConfigs()
    return MetadataConfigs.from_dataset_card_data(huggingface_hub.DatasetCard.load(snapshot / _CARD).data)


def _choose_subset(dataset: HubDataset, subsets: Any, names: Sequence[str]) -> dict[str, Any]:
    """The subset's entry in the dataset card. Where the card declares none, each top-level folder is a subset."""
    subset = dataset.subset or subsets.get_default_config_name()
    if not subsets:
        folders = sorted({name.partition("/")[0] for name in names if "/" in name})
        subsets = {folder: {"data_dir": folder} for folder in folders} | {"default": {}}
        subset = subset or "default"
    if subset not in subsets:
        fault = f"has no subset {subset}" if subset else "has several subsets and no default"
        raise UserError(
            f"{dataset.repository} {fault}. Write {dataset.repository}/SUBSET with one of: {_listed(list(subsets))}."
        )
    return subsets[subset]


def _files_of_split(dataset: HubDataset, snapshot: Path, splits: Sequence[str]) -> list[str]:
    """The files that `datasets` assigns to the first of `splits` that the subset has."""
    from datasets.data_files import DataFilesList, get_data_patterns, sanitize_patterns

    names, subsets = _data_files(dataset, snapshot), _read_subsets(snapshot)
    entry = _choose_subset(dataset, subsets, names)
    # `datasets` lists a Hub repository only online. Empty files of the same names give the same answer offline too.
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        base = (root / (entry.get("data_dir") or "")).as_posix()
        try:
            _refuse_outside(dataset, [entry.get("data_dir") or ""])
            patterns = sanitize_patterns(entry["data_files"]) if "data_files" in entry else get_data_patterns(base)
            split = _choose_split(dataset, splits, available=list(map(str, patterns)), subsets=list(subsets))
            _refuse_outside(dataset, patterns[split])
            files = DataFilesList.from_patterns(patterns[split], base_path=base)
        except FileNotFoundError as error:
            reason = str(error).replace(root.as_posix(), dataset.repository)
            raise UserError(
                f"{dataset} lacks a data file that its dataset card names: {reason}. Name another split."
            ) from None
    if not files:
        raise UserError(
            f"The {split} split of {dataset} has no data files ({', '.join(SUFFIXES)}). Name another split."
        )
    return sorted({Path(file).relative_to(root).as_posix() for file in files})


def _refuse_outside(dataset: HubDataset, paths: Sequence[str]) -> None:
    for path in paths:
        if path.startswith(("/", "~")) or ":" in path or ".." in path.split("/"):
            raise UserError(f"The dataset card of {dataset} names {path}, which is outside its repository.")


def _choose_split(dataset: HubDataset, splits: Sequence[str], *, available: list[str], subsets: list[str]) -> str:
    for split in splits:
        if split in available:
            return split
    advice = f"Write {dataset}:SPLIT with one of: {_listed(available)}."
    if dataset.split in subsets:
        advice += f" For the subset {dataset.split}, write {dataset.repository}/{dataset.split}."
    raise UserError(f"{dataset} has no {' or '.join(splits)} split. {advice}")


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown
