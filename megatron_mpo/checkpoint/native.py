"""Read a native Megatron checkpoint: its weights as if they were Hugging Face's tensors, and its record of the run.

Of the tensors, only `.metadata` and the weights are read. The optimizer's state and the `_extra_state` pickles stay
unopened. Each framework records the run's options, and the model that it started from, in a file of its own.
"""

import argparse
import collections
import itertools
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from megatron_mpo.checkpoint import dcp
from megatron_mpo.checkpoint.distributed import MODEL_FILES, Checksums
from megatron_mpo.checkpoint.model_files import has_tokenizer, read_json
from megatron_mpo.checkpoint.store import WeightStore, refuse_tensors
from megatron_mpo.checkpoint.weight_mapping import Chunk, Shape, StoredTensor, TensorInfo, WeightMapping
from megatron_mpo.errors import UserError
from megatron_mpo.parallel.world import World

CHECKSUMS, CHECKSUMS_VERSION = "checksums.json", 1
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\.|.*\._extra_state")
_PREDICTION_LAYERS = re.compile(r"(.*\.)?mtp\.")
_SAVE_AGAIN = "Load it in the framework that wrote it, and save it with --ckpt-format torch_dist."
_OTHER_KINDS = {
    r".*\.(lora_A|adapter\.linear_in)\.": "holds a LoRA adapter. Merge it in the framework that wrote it, or export it "
    "there in PEFT's format for --lora-adapter.",
    r"model\.(.*\.)?decoder\.": f"is in the fsdp_dtensor format. {_SAVE_AGAIN}",
    r".*\.weight_w$": "was saved with singleton_local_shards. Save it again with a current Megatron.",
}
_BRIDGE_KEYS = ("checkpoint.hf_source_path", "model.extra_checkpoint_metadata.hf_model_id", "model.hf_model_id")


@dataclass(frozen=True)
class MegatronKey:
    """The key under which a native checkpoint holds one parameter: that of `mapping`, as a single rank has it."""

    name: str
    mapping: WeightMapping
    index: Shape = ()  # along the leading axes on which Megatron stacks layers, and then experts
    stack: Shape = ()  # the lengths of those axes
    is_written: bool = True  # False for a name that is only read
    has_extra_state: bool = False  # whether a loader asks for its module's `_extra_state`
    is_vocabulary: bool = False  # whether its rows may be padded

    @property
    def shape(self) -> Shape:
        return (*self.stack, *self.mapping.local_shape(1))

    @property
    def extra_state_key(self) -> str:
        index, stack = (".".join(map(str, each)) for each in (self.index or (0,), self.stack or (1,)))
        return f"{self.name.rpartition('.')[0]}._extra_state/shard_{index}_{stack}"


MegatronKeys = dict[str, list[MegatronKey]]
"""Each parameter's keys in all of Megatron's specs and frameworks, by its name in the weight table."""


class KeyMap:
    """Maps slices of Hugging Face tensors to Megatron's keys, for reading and writing alike."""

    def __init__(self, keys: Iterable[MegatronKey]) -> None:
        self._blocks: dict[str, list[tuple[MegatronKey, StoredTensor, int, int, int]]] = collections.defaultdict(list)
        for key in keys:
            for block in key.mapping.blocks(key.mapping.dim or 0, 1):
                self._blocks[block[0].name].append((key, *block))

    def chunks(self, chunk: Chunk) -> Iterator[Chunk]:
        """Views of a Hugging Face tensor's `chunk`, each with its native key and its offsets there."""
        for key, source, source_start, start, length in self._blocks[chunk.name]:
            offsets, data, dim = chunk.offsets, chunk.data, key.mapping.dim or 0
            if source.expert:
                if not 0 <= (expert := source.expert[0] - offsets[0]) < len(data):
                    continue
                offsets, data = offsets[1:], data[expert]
            if source.transposed:
                offsets, data = offsets[::-1], data.T
            low, high = max(source_start, offsets[dim]), min(source_start + length, offsets[dim] + data.shape[dim])
            if low < high:
                part = data.narrow(dim, low - offsets[dim], high - low)[(None,) * len(key.index)]
                within = (*offsets[:dim], start + low - source_start, *offsets[dim + 1 :])
                yield Chunk(key.name, (*key.index, *within), part)


def open_reader(path: Path) -> dcp.Reader:
    """Open the folder of one iteration, and refuse by name each kind of checkpoint that cannot be read."""
    if any(path.glob("mp_rank_*")):
        raise UserError(
            f"{path} is a legacy checkpoint of mp_rank_* folders, whose pickles can run code. Convert it with "
            "Megatron-LM: load it with its training command, and add --ckpt-convert-format torch_dist "
            "--ckpt-convert-save DIR."
        )
    if (path / "metadata.json").is_file() and read_json(path / "metadata.json").get("sharded_backend") == "zarr":
        raise UserError(f"{path} is in the zarr format. {_SAVE_AGAIN}")
    if not (path / ".metadata").is_file():
        raise UserError(f"{path} holds no weights: it has no .metadata. Copy it again, with its hidden files.")
    try:
        reader = dcp.Reader(path)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path / '.metadata'} was not loaded, because {error}.") from None
    for pattern, fault in _OTHER_KINDS.items():
        if any(map(re.compile(pattern).match, reader.tensors)):
            raise UserError(f"{path} {fault}")
    if not any("decoder." in key for key in reader.tensors):
        raise UserError(
            f"The checkpoint {path} has neither Megatron's keys nor a manifest.json. If this package wrote it, it is "
            "damaged: restore it, or move it away and load an earlier checkpoint."
        )
    return reader


def _open_checksums(path: Path) -> Checksums | None:
    """None unless this package wrote the checkpoint. Its hf/ may be gone as a whole, since --hf-model replaces it."""
    if not (file := path / CHECKSUMS).is_file():
        return None
    if (content := read_json(file)).get("format_version") != CHECKSUMS_VERSION or "files" not in content:
        raise UserError(f"{file} is not of format version {CHECKSUMS_VERSION}. Read it with the release that wrote it.")
    has_model_files = (path / MODEL_FILES).is_dir()
    entries = {name: each for name, each in content["files"].items() if has_model_files or "/" not in name}
    advice = f"Copy it again. If another program has saved over it, remove {CHECKSUMS}."
    return Checksums(path, entries, lambda reason: UserError(f"The checkpoint {path} is damaged: {reason}. {advice}"))


class NativeStore(WeightStore):
    """The weights in the folder `path` of one iteration, checked against `keys`.

    `copies` maps the name of a tied weight's second Hugging Face tensor to the first's. With `skips_prediction_layers`,
    multi-token prediction layers are left out, and not refused.
    """

    def __init__(
        self,
        path: Path,
        keys: MegatronKeys,
        *,
        model_files: Path,
        copies: Mapping[str, str],
        skips_prediction_layers: bool = False,
    ) -> None:
        self.path, self.model_files, self._copies = path, model_files, copies
        self._checksums, self._reader, self._is_verified = _open_checksums(path), open_reader(path), False
        self._stored = {name: info for name, info in self._reader.tensors.items() if not _NOT_WEIGHTS.match(name)}
        if skips_prediction_layers and (skipped := set(filter(_PREDICTION_LAYERS.match, self._stored))):
            self._stored = {name: info for name, info in self._stored.items() if name not in skipped}
            self.remarks = (f"The multi-token prediction layers of {path} are left out.",)
        found = self._check(keys)
        self.vocabulary_rows = {each.name: self._stored[each.name].shape[0] for each in found if each.is_vocabulary}
        self._key_map, self.weight_files = KeyMap(found), self._reader.files
        self.tensors = {
            source.name: TensorInfo(source.stored_shape, self._stored[key.name].dtype)
            for key in found
            for source in key.mapping.sources
        }
        self.tensors |= {copy: self.tensors[name] for copy, name in copies.items()}

    def _check(self, keys: MegatronKeys) -> list[MegatronKey]:
        """The key that each parameter is read from."""
        stored, where = self._stored, f"{self.path} does not match {self.model_files / 'config.json'}"
        present = {name: [each for each in own if each.name in stored] for name, own in keys.items()}
        every = [each for own in present.values() for each in own]

        def names(own: list[MegatronKey]) -> str:
            first, *others = dict.fromkeys(each.name for each in sorted(own, key=lambda each: not each.is_written))
            return f"{first} (also named {' or '.join(others)})" if others else first

        def fits(key: MegatronKey) -> bool:
            first = 1 if key.is_vocabulary else 0
            return stored[key.name].shape[first:] == key.shape[first:]

        refuse_tensors(where, (names(keys[name]) for name, own in present.items() if not own), "is missing")
        refuse_tensors(where, stored.keys() - {each.name for each in every}, "has no place in the model")
        misshapen = {each.name: list(each.shape) for each in every if not fits(each)}
        if misshapen:
            name = min(misshapen)
            refuse_tensors(where, misshapen, f"has the wrong shape: {list(stored[name].shape)}, not {misshapen[name]}")
        quantized = (name for name, info in stored.items() if info.dtype not in _DTYPES)
        refuse_tensors(f"{self.path} cannot be trained", quantized, "is quantized. Start from the model in bf16")
        cut_off = self._reader.incomplete(stored)
        refuse_tensors(f"The checkpoint {self.path} is damaged", cut_off, "is not all there. Copy the folder again")
        return [own[0] for own in present.values()]

    def verify(self, world: World) -> None:
        if self._checksums:
            self._checksums.verify(world)
        elif not self._is_verified:
            with world.sync_errors(f"Reading {self.path}"):
                corrupt = self._reader.corrupt(self._stored, rank=world.rank, ranks=world.size)
                fault = "does not match its checksum. Copy the folder again"
                refuse_tensors(f"The checkpoint {self.path} is damaged", corrupt, fault)
            self._is_verified = True

    def stored_rows(self, key: str, start: int) -> torch.Tensor:
        """The rows of the matrix under Megatron's `key`, from `start` on."""
        rows, width = self._stored[key].shape
        self._reader.fill([Chunk(key, (start, 0), data := torch.empty(rows - start, width))])
        return data

    def fill(self, chunks: Iterable[Chunk]) -> None:
        pieces = (
            self._without_padding(piece)
            for chunk in chunks
            for piece in self._key_map.chunks(chunk.renamed(self._copies.get(chunk.name, chunk.name)))
        )
        for _, of_matrix in itertools.groupby(pieces, lambda piece: (piece.name, piece.offsets[:-2])):
            if len(group := list(of_matrix)) > 2:
                self._fill_at_once(group)
            else:
                self._reader.fill(group)

    def _without_padding(self, piece: Chunk) -> Chunk:
        """Zero the rows that lie beyond a stored vocabulary's end, and return the rest."""
        if piece.name not in self.vocabulary_rows:
            return piece
        count = max(0, self.vocabulary_rows[piece.name] - piece.offsets[0])
        piece.data[count:] = 0
        return Chunk(piece.name, piece.offsets, piece.data[:count])

    def _fill_at_once(self, pieces: list[Chunk]) -> None:
        """Read the box around `pieces`. torch would load a stored chunk anew for each head of an interleaved matrix."""
        key, axes = pieces[0].name, list(zip(*(piece.box for piece in pieces), strict=True))
        starts = tuple(min(each.start for each in axis) for axis in axes)
        shape = [max(each.stop for each in axis) - start for axis, start in zip(axes, starts, strict=True)]
        self._reader.fill([Chunk(key, starts, around := torch.empty(shape, dtype=self._stored[key].dtype))])
        for piece in pieces:
            within = tuple(offset - start for offset, start in zip(piece.offsets, starts, strict=True))
            piece.data.copy_(around[Chunk(key, within, piece.data).box])


@dataclass(frozen=True)
class RunOptions:
    """The options of the run that saved a checkpoint, as `file` records them."""

    file: Path
    values: dict[str, Any]  # under Megatron's names
    named: tuple[Any, ...] = ()  # what may be the folder or Hub name of its Hugging Face model

    @property
    def names(self) -> list[str]:
        return [name for name in self.named if name and isinstance(name, str)]

    @property
    def named_folders(self) -> list[Path]:
        return _first_with_config(map(Path, self.names))


def own_configs(iteration: Path) -> list[Path]:
    """The checkpoint's folder that holds a config.json, if one does."""
    iteration = iteration.absolute()
    return _first_with_config([iteration / MODEL_FILES, iteration, iteration.parent])


def _first_with_config(folders: Iterable[Path]) -> list[Path]:
    return [each for each in folders if (each / "config.json").is_file()][:1]


def named_model(iteration: Path) -> str | None:
    """A folder or Hub name. Of several, the first that is a folder on this machine, or else the last."""
    if configs := own_configs(iteration):
        return str(configs[0])
    names = options.names if (options := _framework_options(iteration)) else []
    return next((name for name in names if Path(name).is_dir()), names[-1] if names else None)


def tokenizers(iteration: Path, options: RunOptions) -> list[Path]:
    """The folders with the tokenizer of the run: beside its config, in Bridge's tokenizer/, or as Megatron-LM names."""
    folders = [*own_configs(iteration), iteration / "tokenizer"]
    if isinstance(named := options.values.get("tokenizer_model"), str):
        folders.append(Path(named))
    return [each for each in folders if has_tokenizer(each)]


def run_options(iteration: Path) -> tuple[RunOptions, tuple[str, ...]]:
    """The options that the folder records, and a remark for the user if nothing there describes the model."""
    options = _framework_options(iteration) or RunOptions(path := iteration / "common.pt", _megatron_args(path))
    if options.values or own_configs(iteration):
        return options, ()
    return options, (
        f"{iteration} has no readable record of its options, so only shapes are compared with the config.",
    )


def _framework_options(iteration: Path) -> RunOptions | None:
    if (path := iteration / "run_config.yaml").is_file():  # Megatron-Bridge and NeMo-RL
        try:
            config = yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(
                f"{path} is not plain YAML. Restore it, or remove it and give --hf-model: {error}"
            ) from None
        model = _lookup(config, "model")
        return RunOptions(
            path, model if isinstance(model, dict) else {}, tuple(_lookup(config, key) for key in _BRIDGE_KEYS)
        )
    if (path := iteration.absolute().parent / "args.json").is_file():  # ms-swift
        args = read_json(path)
        overrides = extra if isinstance(extra := args.get("megatron_extra_kwargs"), dict) else {}
        return RunOptions(path, args | overrides, (args.get("model_dir"), args.get("model")))
    return None


def _lookup(value: Any, key: str) -> Any:
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _megatron_args(path: Path) -> dict[str, Any]:
    """Megatron-LM's `args`, or nothing. A stand-in takes the place of each class and function, so no code runs."""
    try:
        unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - {"argparse.Namespace"}
        with torch.serialization.safe_globals([argparse.Namespace, *((dcp.Inert, name) for name in unknown)]):
            return vars(torch.load(path, map_location="cpu", weights_only=True)["args"])
    except (OSError, pickle.UnpicklingError, RuntimeError, ValueError, LookupError, TypeError):
        return {}  # `run_options` says so
