"""Read a native Megatron checkpoint as if it held Hugging Face's tensors.

Only `.metadata` and the weights are read. The optimizer's state and the `_extra_state` pickles stay unopened.
"""

import itertools
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from megatron_mpo.checkpoint import dcp
from megatron_mpo.checkpoint.checksums import Checksums
from megatron_mpo.checkpoint.distributed import MODEL_FILES
from megatron_mpo.checkpoint.model_files import read_json
from megatron_mpo.checkpoint.native_keys import KeyMap, MegatronKey, Places
from megatron_mpo.checkpoint.rules import Chunk, TensorInfo
from megatron_mpo.checkpoint.store import WeightStore, refuse_tensors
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
    """The weights in the folder `path` of one iteration, checked against `places`.

    `copies` maps the name of a tied weight's second Hugging Face tensor to the first's. With `skips_prediction_layers`,
    multi-token prediction layers are left out, and not refused.
    """

    def __init__(
        self,
        path: Path,
        places: Places,
        *,
        model_files: Path,
        copies: Mapping[str, str],
        skips_prediction_layers: bool = False,
    ) -> None:
        self.path, self.model_files, self._copies = path, model_files, copies
        self._checksums, self._reader, self._is_verified = _open_checksums(path), open_reader(path), False
        self._stored = {key: info for key, info in self._reader.tensors.items() if not _NOT_WEIGHTS.match(key)}
        if skips_prediction_layers and (skipped := set(filter(_PREDICTION_LAYERS.match, self._stored))):
            self._stored = {key: info for key, info in self._stored.items() if key not in skipped}
            self.remarks = (f"The multi-token prediction layers of {path} are left out.",)
        found = self._check(places)
        self.vocabulary_rows = {each.key: self._stored[each.key].shape[0] for each in found if each.is_vocabulary}
        self._keys, self.weight_files = KeyMap(found), self._reader.files
        self.tensors = {
            source.name: TensorInfo(source.stored_shape, self._stored[place.key].dtype)
            for place in found
            for source in place.rule.sources
        }
        self.tensors |= {copy: self.tensors[name] for copy, name in copies.items()}

    def _check(self, places: Places) -> list[MegatronKey]:
        """The place that each parameter is read from."""
        stored, where = self._stored, f"{self.path} does not match {self.model_files / 'config.json'}"
        present = {name: [each for each in own if each.key in stored] for name, own in places.items()}
        every = [each for own in present.values() for each in own]

        def names(own: list[MegatronKey]) -> str:
            first, *others = dict.fromkeys(each.key for each in sorted(own, key=lambda each: not each.is_written))
            return f"{first} (also named {' or '.join(others)})" if others else first

        def fits(place: MegatronKey) -> bool:
            first = 1 if place.is_vocabulary else 0
            return stored[place.key].shape[first:] == place.shape[first:]

        refuse_tensors(where, (names(places[name]) for name, own in present.items() if not own), "is missing")
        refuse_tensors(where, stored.keys() - {each.key for each in every}, "has no place in the model")
        misshapen = {each.key: list(each.shape) for each in every if not fits(each)}
        for key in sorted(misshapen)[:1]:
            refuse_tensors(where, misshapen, f"has the wrong shape: {list(stored[key].shape)}, not {misshapen[key]}")
        quantized = (key for key, info in stored.items() if info.dtype not in _DTYPES)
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
            for piece in self._keys.chunks(chunk.renamed(self._copies.get(chunk.name, chunk.name)))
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
