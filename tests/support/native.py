"""Read and write native checkpoints whole, with torch's own functions, to make the folders that the peers would."""

import json
import warnings

import torch
import torch.distributed.checkpoint as dcp


def read_entries(iteration):
    """The tensors by key, and the keys of the other entries."""
    entries = dcp.FileSystemReader(iteration).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):  # that there is one process
        dcp.load(tensors, checkpoint_id=iteration, no_dist=True)
    return tensors, entries.keys() - tensors.keys()


def write_native(root, entries, iteration="iter_0000100", tracker="100"):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(entries, checkpoint_id=root / iteration, no_dist=True)
    (root / iteration / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (root / "latest_checkpointed_iteration.txt").write_text(tracker)
    return root
