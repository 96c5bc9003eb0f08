"""Evaluate a draft model: how many of its tokens the target model accepts, and how much time that saves.

A *slot* is the position of a draft token within a proposed block.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from megatron_mpo.checkpoint.locate import open_weights, recorded_base
from megatron_mpo.checkpoint.model_files import read_json, write_json
from megatron_mpo.checkpoint.store import WeightStore
from megatron_mpo.compat import Platform, prepare_megatron
from megatron_mpo.config import Config
from megatron_mpo.errors import UserError
from megatron_mpo.files import locked
from megatron_mpo.jobs.job_data import JobData, usable_data
from megatron_mpo.models.architecture import NO_ROLLBACK, Architecture
from megatron_mpo.models.draft.shape import BORROWED, DraftShape, draft_rules
from megatron_mpo.models.spec import ModelSpec
from megatron_mpo.models.weights import Weights, WeightTable
from megatron_mpo.parallel.world import join_world
from megatron_mpo.records import ExampleKind
from megatron_mpo.rollout.hf_model import model_inputs, stop_tokens
from megatron_mpo.rollout.speculation import (
    GREEDY_BELOW,
    Decoding,
    Drafter,
    DraftStep,
    decode_without_draft,
    speculate,
)

FORMAT_VERSION = 1
T = TypeVar("T")


def open_draft(name: str, target: Architecture, *, threshold: float) -> tuple[DraftShape, Weights]:
    """Open a draft's export or checkpoint, and check that it suits the target model."""
    target.refuse_if_generic("A draft")
    target.refuse_if_recurrent("A draft", NO_ROLLBACK)
    store = open_weights(name)
    path = store.model_files / "config.json"
    config = read_json(path)
    try:
        shape = DraftShape.read(config)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if (shape.arch.hidden, shape.arch.vocab, config.get("num_target_layers")) != (
        target.hidden,
        target.vocab,
        target.layers,
    ):
        raise UserError(
            f"The draft {name} was made for a target model with a different hidden size, depth or vocabulary."
        )
    if threshold and not shape.confidence_inputs:
        raise UserError(f"--confidence-threshold needs a confidence head, and the draft {name} has none.")
    return shape, Weights(store, WeightTable.checked(draft_rules(shape), store))


def check_target(draft: WeightStore, target: Weights) -> None:
    """Refuse a target that the draft was not trained for, which would only make it look poor.

    A draft that records no target still holds frozen copies of its target's embedding and output layer.
    """
    if recorded := recorded_base(draft):
        difference = target.store.difference_from(recorded)
    else:
        own = {stored: target.table.rules[name].sources[0].name for name, stored in BORROWED.items()}
        is_same = all(torch.equal(draft.read(a).bfloat16(), target.store.read(b).bfloat16()) for a, b in own.items())
        difference = None if is_same else "another embedding or output layer"
    if difference:
        raise UserError(
            f"The draft {draft.path} was not trained for {target.store.path}, which has {difference}. "
            "Give its target as --pretrained-checkpoint."
        )


@contextlib.contextmanager
def loaded_drafter(shape: DraftShape, weights: Weights, model: Any, *, threshold: float) -> Iterator[Drafter]:
    """Build and load the draft, on the device and in the precision of the target `model`."""
    prepare_megatron(platform := Platform(model.device))
    from megatron_mpo.models.draft.model import DraftModel
    from megatron_mpo.parallel.groups import model_parallel

    spec = ModelSpec.on_one_rank(shape.arch, platform, "fp32" if model.dtype == torch.float32 else "bf16")
    with join_world(platform) as world, model_parallel(spec.layout, seed=0, timeout=world.timeout):
        weights.store.verify(world)
        draft_model = DraftModel(spec, shape, weights.table, target=None)
        draft_model.load(weights.store)
        embedding, head = (weights.store.read(name).to(model.device, model.dtype) for name in BORROWED.values())
        yield Drafter(draft_model.draft.eval(), embedding, head, threshold)


def eval_draft(cfg: Config, output: Path | None, measure: Callable[[JobData], dict[str, Any]]) -> None:
    """The eval-draft command. `measure` prints its findings, and returns them."""
    has_folder = output is not None and output.parent.is_dir()  # locking would create it
    with locked(output) if output else contextlib.nullcontext():
        if output and (output.exists() or not has_folder):
            raise UserError(f"--output {output} must be a new file in a folder that exists.")
        data = usable_data("eval-draft", cfg, ExampleKind.PROMPTS, keep_originals=bool(cfg.generation.server))
        report = {"format_version": FORMAT_VERSION, **measure(data)}
        if output:
            write_json(output, report)


def _describe(report: dict[str, Any]) -> dict[str, str]:
    lines = {
        "Accepted length": "{accepted_length:.2f}, over {rounds:,} rounds of {prompts} prompts".format(**report),
        "Acceptance by slot": " ".join("-" if rate is None else f"{rate:.0%}" for rate in report["acceptance_by_slot"]),
        "Plain": "{tokens:,} tokens in {seconds:.1f} s".format(**report["plain"]),
        "Speculative": "{tokens:,} tokens in {seconds:.1f} s".format(**report["speculative"]),
        "Speed-up": f"{report['speed_up']:.2f}",
    }
    if report["equal_answers"] is not None:
        lines["Equal responses"] = f"{report['equal_answers']} of {report['prompts']}"
    return lines


def on_this_machine(data: JobData, *, draft: str, prompts: int, threshold: float) -> dict[str, Any]:
    """Decode each prompt without the draft and with it, and return the report."""
    shape, weights = open_draft(draft, data.model.arch, threshold=threshold)
    target = data.open_weights()
    check_target(weights.store, target)
    model = data.load_model(target.store, on_all_gpus=False)
    max_tokens, temperature = data.cfg.generation.max_new_tokens, data.cfg.generation.temperature
    generator = torch.Generator(model.device).manual_seed(data.cfg.train.seed)
    decoding = Decoding(max_tokens, stop_tokens(model, data.preprocessor), generator, temperature)
    rounds: list[DraftStep] = []
    seconds, tokens, equal, count = [0.0, 0.0], [0, 0], 0, 0  # each list is [plain, speculative]

    def timed(kind: int, work: Callable[..., T], *arguments: Any) -> T:
        start = time.perf_counter()
        result = work(*arguments)  # it ends by reading a token, which synchronizes with the GPU
        seconds[kind] += time.perf_counter() - start
        return result

    with (
        loaded_drafter(shape, weights, model, threshold=threshold) as drafter,
        data.console.counting("Decoding") as advance,
    ):
        for count, (sample,) in enumerate(data.examples(data.selection.train, prompts), start=1):
            inputs = model_inputs(sample, data.preprocessor)
            if count == 1:  # warm-up
                speculate(model, drafter, inputs, Decoding(2, frozenset(), generator, temperature))
            plain = timed(0, decode_without_draft, model, inputs, decoding)
            speculative, new_rounds = timed(1, speculate, model, drafter, inputs, decoding)
            rounds, equal = rounds + new_rounds, equal + (plain == speculative)
            tokens = [tokens[0] + len(plain), tokens[1] + len(speculative)]
            advance(1)
    if not rounds:
        raise UserError("Every response ended at its first token, so the draft was never used. Raise --max-new-tokens.")
    submitted = [sum(each.submitted > slot for each in rounds) for slot in range(shape.slots)]
    report = {
        "prompts": count,
        "rounds": len(rounds),
        "accepted_length": sum(each.generated for each in rounds) / len(rounds),
        "acceptance_by_slot": [
            sum(each.accepted > slot for each in rounds) / times if times else None
            for slot, times in enumerate(submitted)
        ],
        "plain": {"tokens": tokens[0], "seconds": seconds[0]},
        "speculative": {"tokens": tokens[1], "seconds": seconds[1]},
        "speed_up": (tokens[1] / seconds[1]) / (tokens[0] / seconds[0]),
        "equal_answers": equal if temperature < GREEDY_BELOW else None,
    }
    data.console.facts(_describe(report))
    return report
