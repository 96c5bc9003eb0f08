"""Check and settle the options of a run that generates responses."""

from collections.abc import Iterator

from megatron_mpo.config import Config
from megatron_mpo.config.complaints import ConfigErrors
from megatron_mpo.objectives.objective import Objective
from megatron_mpo.records import ExampleKind


def resolve_generation(cfg: Config, objective: Objective) -> None:
    if not (cfg.online.on_policy or cfg.generation.rewards):
        return
    complaints = ConfigErrors(_against_generating(cfg, objective))
    if cfg.online.on_policy:
        for message in _against_training_online(cfg, objective):
            complaints.add(message)
    complaints.raise_if_any()


def _against_generating(cfg: Config, objective: Objective) -> Iterator[str]:
    sync = cfg.weight_sync
    if "draft" in objective.uses:
        yield "A draft does not generate by itself, so it has no --rewards. `megatron-mpo eval-draft` measures it."
    if cfg.model.quantize:
        yield "--quantize cannot be used in a run that generates, because the sampler's weights would not be quantized."
    if cfg.dataset.mock_data:
        yield "--mock-data has no prompts to generate from. Time the layout with the recipe grpo, mpo or distill."
    if cfg.generation.server_api != "vllm":
        yield "A training run's --server must be vLLM, which takes new weights. Remove --server-api."
    if cfg.generation.server and sync.weight_sync_mode != "nccl" and not (sync.weight_sync_dir or cfg.checkpoint.save):
        yield "The weights reach --server through a folder. Give --save, or --weight-sync-dir."


def _against_training_online(cfg: Config, objective: Objective) -> Iterator[str]:
    options, compares = cfg.generation, objective.example_kind in (ExampleKind.REWARDED, ExampleKind.PAIRS)
    if objective.example_kind is ExampleKind.TEACHER_TOP_K:
        yield "Online distillation needs a --teacher-checkpoint."
    elif not compares and "gkd" not in objective.weights:
        yield f"The loss ({objective}) cannot train online. That takes GRPO, a loss on pairs, or gkd."
    if compares and not options.rewards:
        yield f"The loss ({objective}) compares responses by their rewards. Give --rewards."
    elif not options.rewards and (cfg.dataset.valid_data_path or cfg.dataset.valid_fraction):
        yield "An online run evaluates by rewarding its responses to the held-out prompts. Give --rewards."
    if compares and options.num_generations < 2:
        yield f"The loss ({objective}) compares the responses to a prompt, so --num-generations must be at least 2."
    if not options.temperature:
        yield "An online run must sample, so --temperature must be above 0."
    if options.server and options.temperature != 1 and options.top_p < 1:
        yield (
            "Training needs log-probs from after the temperature and before top-p, and vLLM applies both or neither. "
            "With --server, set --temperature or --top-p to 1."
        )
    if cfg.objective.reference == "cache":
        yield "--reference cache scores the examples in advance, and an online run has yet to sample them. Remove it."
    if cfg.peft.lora_dropout:
        yield "--lora-dropout would make the policy that trains differ from the one that sampled. Remove it."
