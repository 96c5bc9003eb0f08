"""Open a model's weights in any format. A native Megatron checkpoint gets its family's keys, and is checked."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_mpo.checkpoint import huggingface, locate, native
from megatron_mpo.checkpoint.export import Export, NativeExport, recorded_shapes
from megatron_mpo.checkpoint.identity import loaded_config
from megatron_mpo.checkpoint.native import NativeStore
from megatron_mpo.checkpoint.weight_mapping import Shape, TensorInfo
from megatron_mpo.data.chat.template import load_tokenizer
from megatron_mpo.errors import UserError
from megatron_mpo.models.families import ModelFiles, read_model
from megatron_mpo.models.native_keys import NativeForm, megatron_keys
from megatron_mpo.models.reward_model import with_score_head
from megatron_mpo.models.weights import HEAD, Weights, WeightTable, stacked_experts, weight_rules

_PADDED_TO = 128  # Megatron's --make-vocab-size-divisible-by
_MAY_DIFFER = re.compile(  # settings with which the same weights compute the same
    r"(.*\.)?((bos|eos|pad)_token_id|vocab_size|max_position_embeddings|\w*dropout|\w*aux_loss\w*|output_\w+)"
)


def open_model(
    name: str, hf_model: str | None = None, *, model: ModelFiles | None = None, seed: int = 0, cache: str | None = None
) -> Weights:
    """Open the weights of a folder or Hub name, and check them against its config.

    `hf_model` has the config of a native checkpoint. `model` saves reading the config again. If it makes a reward
    model of a language model, `seed` draws the new head.
    """
    source = locate.config_source(name, hf_model)
    model = model or read_model(locate.model_files(source))
    if model.language_model:
        as_stored = dataclasses.replace(model, arch=model.language_model, language_model=None)
        return with_score_head(model, open_model(name, hf_model, model=as_stored, cache=cache), seed=seed)
    weights = _open(name, source, model)
    weights.store.cache = cache
    return weights


def _open(name: str, source: str, model: ModelFiles) -> Weights:
    if not (iteration := locate.native_checkpoint(name)):
        return Weights.of(model.arch, locate.open_weights(name))
    form = native_form(model, f"{name} cannot be read")
    shapes = _hugging_face_shapes(model, form, source, iteration)
    rules = weight_rules(model.arch, {key: TensorInfo(shape, torch.float32) for key, shape in shapes.items()})
    embedding = rules["embedding.weight"].sources[0].name
    store = NativeStore(
        iteration,
        megatron_keys(model.arch, form, rules),
        model_files=model.folder,
        copies={HEAD: embedding} if model.arch.tied and HEAD in shapes and embedding != HEAD else {},
        skips_prediction_layers=bool(model.arch.unused_prefixes),
    )
    _check_records(store, model)
    return Weights.of(model.arch, store)


def native_form(model: ModelFiles, refusal: str) -> NativeForm:
    """The model's native form. If it has none, the error begins with `refusal`."""
    if model.arch.is_reward_model:
        raise UserError(f"{refusal}: Megatron has no keys for a reward model. Use the Hugging Face format.")
    try:
        return model.family.native(model.arch)
    except UserError as error:
        raise UserError(f"{refusal}: {error}") from None


def under_native_keys(export: Export, model: ModelFiles, table: WeightTable) -> NativeExport:
    """The same export as a native checkpoint, without the carried tensors, which have no keys there."""
    tensors = {name: info for name, info in export.tensors.items() if name not in table.carried}
    export = dataclasses.replace(export, tensors=tensors)
    return NativeExport(
        **{each.name: getattr(export, each.name) for each in dataclasses.fields(export)},
        keys=megatron_keys(model.arch, model.family.native(model.arch), table.rules),
        copies={copy: name for name, copy in table.tied_weights.items()},
    )


def _hugging_face_shapes(model: ModelFiles, form: NativeForm, source: str, iteration: Path) -> Mapping[str, Shape]:
    """The tensors that decide between the forms which a config leaves open.

    Weights in the Hub's cache are not consulted: a run would change form when they came or went.
    """
    if Path(source).expanduser().is_dir() and huggingface.has_weights(model.folder):
        return {name: info.shape for name, info in huggingface.HuggingFaceStore(model.folder).tensors.items()}
    return recorded_shapes(iteration) or (stacked_experts(model.arch) if form.stacks_experts else {})


def _check_records(store: NativeStore, model: ModelFiles) -> None:
    """Refuse a `model` whose config or tokenizer contradicts what `store`'s folder records of the run that saved it.

    The tensors' shapes do not show a RoPE base, a norm's epsilon, a router's settings or an added token.
    """
    options, remarks = native.run_options(store.path)
    store.remarks += remarks
    if contradiction := next(_differences(store.path, options, model), None):
        record, difference = contradiction
        raise UserError(
            f"{store.path} was saved with another model than that of {model.folder}: {difference}, by {record}. "
            "Give the config and tokenizer that it was trained with as --hf-model. If that record is wrong, remove it."
        )
    _check_vocabulary(store, model)


def _differences(iteration: Path, options: native.RunOptions, model: ModelFiles) -> Iterator[tuple[Path, str]]:
    """Yield each record that contradicts `model`, with what it says."""
    ours, theirs = _in_megatrons_terms(model), options.values | {"RoPE scaling factor": _rope_factor(options.values)}
    compared = [name for name in ours if theirs.get(name) is not None]
    for name in compared:
        if not _is_equal(theirs[name], ours[name]):
            yield options.file, f"its {name} was {theirs[name]}, and not {ours[name]}"

    # A run's options override the config of the model that it names, so that config counts only in their absence.
    configs = native.own_configs(iteration) + ([] if compared else options.named_folders)
    for folder in (each for each in configs if not each.samefile(model.folder)):
        given, recorded = loaded_config(model.folder), loaded_config(folder)
        for name in sorted(given.keys() & recorded.keys()):
            if given[name] != recorded[name] and not _MAY_DIFFER.fullmatch(name):
                yield folder / "config.json", f"its {name} was {recorded[name]}, and not {given[name]}"

    folders = [each for each in native.tokenizers(iteration, options) if not each.samefile(model.folder)]
    added = options.values.get("new_special_tokens") or []  # ms-swift's
    vocabulary = load_tokenizer(model.folder).get_vocab() if folders or added else {}
    for token in added:
        if token not in vocabulary:
            yield options.file, f"its tokenizer had the added token {token!r}"
    for folder in folders:
        for token, number in sorted(load_tokenizer(folder).get_vocab().items()):
            if vocabulary.get(token) != number:
                yield folder, f"its token {number} was {token!r}"


def _in_megatrons_terms(model: ModelFiles) -> dict[str, Any]:
    arch, rope = model.arch, model.config.get_text_config().rope_parameters
    values = {
        "rotary_base": rope["rope_theta"],
        "RoPE scaling factor": rope.get("factor") or 1,
        "layernorm_epsilon": arch.norm_epsilon,
        "norm_epsilon": arch.norm_epsilon,
        "num_attention_heads": arch.heads,
    }
    if "mrope_section" in rope:
        values["mrope_section"] = list(rope["mrope_section"])
    if not (experts := arch.experts):
        return values
    values["moe_router_topk"] = experts.top_k
    if not experts.sigmoid:
        return values | {"moe_router_pre_softmax": not experts.renormalise}
    return values | {
        "moe_router_num_groups": experts.sigmoid.groups,
        "moe_router_group_topk": experts.sigmoid.chosen_groups,
        "moe_router_topk_scaling_factor": experts.sigmoid.gain,
    }


def _rope_factor(options: Mapping[str, Any]) -> Any:
    """By how much the run stretched RoPE, or None if it left that to the model's config."""
    switch = options.get("rope_scaling", options.get("use_rope_scaling"))
    if not isinstance(switch, bool):  # ms-swift has transformers' settings there
        return switch.get("factor") if isinstance(switch, dict) else None
    if switch:
        return options.get("rope_scaling_factor")
    others = ("yarn_rotary_scaling_factor", "rotary_scaling_factor", "seq_len_interpolation_factor", "scale_factor")
    return next(filter(None, map(options.get, others)), 1)


def _is_equal(recorded: Any, expected: Any) -> bool:
    try:
        return math.isclose(float(recorded), expected, rel_tol=1e-6)  # YAML reads 1e-06 as text
    except (TypeError, ValueError):
        return recorded == expected


def _check_vocabulary(store: NativeStore, model: ModelFiles) -> None:
    """Megatron pads the tokenizer's size, so it may store more rows than the config's `vocab_size`, or fewer."""
    vocab, (embedding, *others) = model.arch.vocab, store.vocabulary_rows
    rows, where = store.vocabulary_rows[embedding], f"{store.path} does not match {model.folder}"
    for key in others:
        if store.vocabulary_rows[key] != rows:
            raise UserError(f"{where}: {embedding} has {rows:,} rows, and {key} has {store.vocabulary_rows[key]:,}.")
    if rows == vocab:
        return
    tokens = max(load_tokenizer(model.folder).get_vocab().values()) + 1
    if rows < tokens:
        raise UserError(f"{where}: {embedding} has the wrong shape, with {rows:,} rows for {tokens:,} tokens.")
    if rows > vocab and (tokens > vocab or not _is_padding(store, embedding, start=vocab)):
        raise UserError(
            f"{where}: {embedding} has {rows:,} rows and the config's vocab_size is {vocab:,}, and the rest look like "
            f"added tokens. Give an --hf-model with the run's tokenizer, and with vocab_size {rows}."
        )
    fate = "the rest are dropped as padding" if rows > vocab else "the rows that no token uses are filled with zeros"
    store.remarks += (f"{store.path} has a vocabulary of {rows:,} and the config {vocab:,}, so {fate}.",)


def _is_padding(store: NativeStore, embedding: str, *, start: int) -> bool:
    """Padding is all zeros, or was all initialised alike. Rows that differ from the zeros after them have been used."""
    is_set = store.stored_rows(embedding, start).any(1)
    return not is_set.any() or (bool(is_set.all()) and store.vocabulary_rows[embedding] % _PADDED_TO == 0)
