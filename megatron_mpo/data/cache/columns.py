"""An encoded sample as the Arrow columns of a cache file."""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa

from megatron_mpo.records import EncodedExample, EncodedSample, Media, Trajectory

_FILE = pa.struct([("path", pa.string()), ("content", pa.large_binary())])
_MEDIA = pa.struct(
    [
        ("kind", pa.string()),
        ("files", pa.list_(_FILE)),
        ("fps", pa.float64()),
        ("clip", pa.list_(pa.float64())),
        ("grid", pa.list_(pa.int32())),
        ("min_pixels", pa.int64()),
        ("max_pixels", pa.int64()),
        ("checksum", pa.uint32()),
    ]
)
_ARRAYS = {"prompt": "prompt", "learnt": "supervised_indices", "frame_places": "frame_indices"}  # column: field
_ROLLOUT_ARRAYS = {"logprobs": np.float32, "top_token_ids": np.int32, "top_logprobs": np.float32}
_ROLLOUT = pa.struct(
    [
        ("reward", pa.float64()),
        ("truncated", pa.bool_()),
        ("temperature", pa.float64()),
        *((name, pa.large_binary()) for name in _ROLLOUT_ARRAYS),
    ]
)
_SAMPLE_FIELDS = [
    *((name, pa.binary()) for name in _ARRAYS),
    ("responses", pa.list_(pa.binary())),
    ("media", pa.list_(_MEDIA)),
    ("rollouts", pa.list_(_ROLLOUT)),
    ("is_desirable", pa.bool_()),
    ("context_indices", pa.list_(pa.binary())),
    ("continues", pa.list_(pa.bool_())),
    ("time_steps", pa.list_(pa.float64())),
]
SAMPLE = pa.struct([*_SAMPLE_FIELDS, ("teacher", pa.struct(_SAMPLE_FIELDS))])


def token_checksum(example: EncodedExample) -> int:
    samples = [*example, *(each.teacher for each in example if each.teacher)]
    arrays = (
        array
        for each in samples
        for array in (each.prompt, each.supervised_indices, each.frame_indices, *each.responses)
    )
    checksum = zlib.crc32(
        b"|".join(array.tobytes() for array in arrays) + repr([each.grids for each in samples]).encode()
    )
    for value in (
        value for each in example for rollout in each.rollouts for value in _rollout_columns(rollout).values()
    ):
        checksum = zlib.crc32(value if isinstance(value, bytes) else repr(value).encode(), checksum)
    for each in example:  # an example without these keeps its checksum of version 1, and so its reference scores
        if each.continues or each.is_desirable is not None:
            extras = each.is_desirable, each.continues, [indices.tolist() for indices in each.context_indices]
            checksum = zlib.crc32(repr(extras).encode(), checksum)
    if any(time_steps := [each.time_steps for each in samples]):
        checksum = zlib.crc32(repr(time_steps).encode(), checksum)
    return checksum


def sample_columns(sample: EncodedSample) -> dict[str, Any]:
    def media_columns(media: Media) -> dict[str, Any]:
        return {**vars(media), "files": [{"path" if isinstance(f, str) else "content": f} for f in media.files]}

    return {
        **{column: getattr(sample, field).tobytes() for column, field in _ARRAYS.items()},
        "responses": [response.tobytes() for response in sample.responses],
        "media": [
            {**media_columns(media), "grid": grid} for media, grid in zip(sample.media, sample.grids, strict=True)
        ],
        "rollouts": list(map(_rollout_columns, sample.rollouts)),
        "is_desirable": sample.is_desirable,
        "context_indices": [indices.tobytes() for indices in sample.context_indices],
        "continues": sample.continues,
        "time_steps": sample.time_steps,
        **({"teacher": sample_columns(sample.teacher)} if sample.teacher else {}),
    }


def _rollout_columns(rollout: Trajectory) -> dict[str, Any]:
    values = {field.name: getattr(rollout, field.name) for field in _ROLLOUT}
    return {name: value.tobytes() if isinstance(value, np.ndarray) else value for name, value in values.items()}


def _read_rollout(columns: dict[str, Any], response: bytes) -> Trajectory:
    arrays = {name: np.frombuffer(columns[name], kind) for name, kind in _ROLLOUT_ARRAYS.items() if columns[name]}
    shaped = {name: each.reshape(len(response) // 4, -1) for name, each in arrays.items() if name.startswith("top_")}
    fields: dict[str, Any] = columns | arrays | shaped
    return Trajectory(**fields)


def read_sample(columns: dict[str, Any]) -> EncodedSample:
    def media(each: dict[str, Any]) -> Media:
        files = tuple(file["path"] or file["content"] for file in each["files"])
        clip = each["clip"] and tuple(each["clip"])
        return Media(each["kind"], files, each["fps"], clip, *map(each.get, ("min_pixels", "max_pixels", "checksum")))

    return EncodedSample(
        **{field: np.frombuffer(columns[column], np.int32) for column, field in _ARRAYS.items()},
        responses=tuple(np.frombuffer(response, np.int32) for response in columns["responses"]),
        media=tuple(map(media, columns["media"])),
        grids=tuple(tuple(each["grid"]) for each in columns["media"]),
        rollouts=tuple(map(_read_rollout, columns["rollouts"], columns["responses"])),
        teacher=read_sample(columns["teacher"]) if columns.get("teacher") else None,
        is_desirable=columns.get("is_desirable"),
        context_indices=tuple(np.frombuffer(each, np.int32) for each in columns.get("context_indices", ())),
        continues=tuple(columns.get("continues", ())),
        time_steps=tuple(columns.get("time_steps", ())),
    )
