"""Reference log-probs on disk. An example's key, its *identity*, changes with anything in it that a model sees."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from megatron_mpo.errors import UserError
from megatron_mpo.files import write_atomically
from megatron_mpo.records import Example

FORMAT_VERSION = 1  # it is part of the folder's name
_IDENTITY = np.dtype("S12")


class ScoreCache:
    """A folder of log-prob files. Each is written atomically, so many jobs may fill it, and stop at any time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.reopen()

    def reopen(self) -> None:
        self.damaged: list[Path] = []
        self._files: list[Path] = []
        identities = [np.zeros(0, _IDENTITY)]
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                with safe_open(path, "numpy") as file:
                    identities.append(np.frombuffer(file.get_tensor("identities").tobytes(), _IDENTITY))
                self._files.append(path)
            except (OSError, ValueError, SafetensorError):
                self.damaged.append(path)
        self._starts = np.cumsum([len(each) for each in identities])
        self._identities, self._indices = np.unique(np.concatenate(identities), return_index=True)

    def missing(self, summaries: np.ndarray) -> np.ndarray:
        """Whether each of these entries of `Catalog.summaries` still has to be scored."""
        return ~np.isin(_identities(summaries["prompt_key"], summaries["checksum"]), self._identities)

    def write(self, scored: Mapping[tuple[int, int], np.ndarray]) -> None:
        """Store log-probs, each example's under its `prompt_key` and `checksum`."""
        identities, logprobs = _identities(*zip(*scored, strict=True)), list(scored.values())
        tensors = {
            "identities": identities.view(np.uint8),
            "starts": np.cumsum([0, *map(len, logprobs)]),
            "checksums": np.array([_checksum(*pair) for pair in zip(identities, logprobs, strict=True)]),
            "logprobs": np.concatenate(logprobs),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        name = hashlib.sha256(identities.tobytes()).hexdigest()[:32]
        write_atomically(self.folder / f"{name}.safetensors", save(tensors))

    def read(self, example: Example) -> np.ndarray:
        """The log-probs of the example's supervised tokens, response after response."""
        (identity,) = _identities([example.prompt_key], [example.checksum])
        index = int(self._indices[np.searchsorted(self._identities, identity)])
        number = int(np.searchsorted(self._starts, index, side="right")) - 1
        index, path = index - int(self._starts[number]), self._files[number]
        try:
            with safe_open(path, "numpy") as file:
                start, stop = file.get_tensor("starts")[index : index + 2].tolist()
                logprobs = file.get_slice("logprobs")[start:stop]
                is_intact = _checksum(identity, logprobs) == file.get_tensor("checksums")[index]
        except (OSError, ValueError, SafetensorError):
            is_intact = False
        if not is_intact:
            raise UserError(f"{path} is damaged or missing. Remove it and restart, to score its examples again.")
        return logprobs


def _identities(prompt_keys: Sequence[int] | np.ndarray, checksums: Sequence[int] | np.ndarray) -> np.ndarray:
    keys = np.empty(len(checksums), [("prompt_key", "<u8"), ("checksum", "<u4")])
    keys["prompt_key"], keys["checksum"] = np.asarray(prompt_keys, np.uint64), checksums
    return keys.view(_IDENTITY)


def _checksum(identity: bytes, logprobs: np.ndarray) -> int:
    return zlib.crc32(logprobs.tobytes(), zlib.crc32(identity))
