"""The commands that run or convert a model in one process, and train nothing."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from megatron_mpo.cli.command import Command, ConfigCommand, File, Folder
from megatron_mpo.config import Config
from megatron_mpo.config.schema import DatasetConfig, EpisodeConfig, GenerationConfig, JudgeConfig, PairsConfig
from megatron_mpo.config.section import Location, flag
from megatron_mpo.errors import ConfigErrors, UserError

DATA_OPTIONS = frozenset({*DatasetConfig.model_fields, "pretrained_checkpoint", "seed"}) - {
    *("shuffle", "pairs_per_prompt", "share_prompt", "truncate_responses", "valid_data_path", "valid_fraction"),
    *("loss_turns", "loss_scale", "mock_data", "valid_shares", "train_empty_think", "min_reward"),
}
"""The options of every command that reads examples."""
CALIBRATION_OPTIONS = DATA_OPTIONS | {
    *("shuffle", "precision", "truncate_responses", "valid_data_path", "valid_fraction", "valid_shares", "min_reward"),
}
_SAMPLING = {*DATA_OPTIONS, *GenerationConfig.model_fields, "precision", "teacher_checkpoint"} - {"data_weights"}
_REWARDING = {
    "reward_model",
    "rewards",
    "reward_timeout",
    "threaded_rewards",
    "format_pattern",
    *JudgeConfig.model_fields,
}
_ONLY_FOR_ROLLOUTS = {*_REWARDING, "num_generations", "top_logprobs", "teacher_checkpoint"}


def _helps(model: str, **others: str) -> dict[str, str]:
    """`model` says which model the command runs."""
    return others | {
        "pretrained_checkpoint": f"{model}: a Hugging Face folder or Hub name.",
        "precision": "Precision to run the model in. By default bf16 on a GPU and fp32 on a CPU. fp8 is refused.",
    }


class _Inference(ConfigCommand):
    is_one_process = True


class SampleRollouts(_Inference):
    """Generate responses to each example's prompt, compute their rewards, and write one JSON line for each prompt."""

    name, options = "sample-rollouts", _SAMPLING | _REWARDING | EpisodeConfig.model_fields.keys()
    helps = _helps(
        "The model that generates",
        teacher_checkpoint="Store this model's top-k log-probs with each rollout, for offline distillation.",
    )

    output: File
    """The JSON Lines file to write. If it exists, the job resumes where that file ends."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.sample import sample_rollouts

        sample_rollouts(cfg, self.output)


class ScoreRollouts(_Inference):
    """Copy a file of rollouts, with the rewards of --rewards in place of any that it has."""

    name = "score-rollouts"
    options = {*DATA_OPTIONS, *_REWARDING, "answer_column", "concurrency", "timeout", "retries"} - {
        "data_weights",
        "seed",
    }
    helps = {  # noqa: RUF012
        "pretrained_checkpoint": "The model that wrote the rollouts, for its chat template. Its weights are not read.",
        "data_path": "The rollouts.",
        "concurrency": "Maximum number of calls of the judge and of async rewards to run at once.",
    }

    output: File
    """The JSON Lines file to write. If it exists, the job resumes where that file ends."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.score import score_rollouts

        score_rollouts(cfg, self.output)


class BuildPairs(_Inference):
    """Turn the rollouts that sample-rollouts wrote into preference pairs, in the format of the MMPR data set."""

    name, options = "build-pairs", (_SAMPLING - _ONLY_FOR_ROLLOUTS) | PairsConfig.model_fields.keys()
    helps = _helps(
        "The model that wrote the rollouts, and that the dropout method generates with",
        data_path="The rollouts that sample-rollouts wrote.",
    )

    output: File
    """The JSON Lines file to write. If it exists, the job resumes where that file ends."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.build_pairs import build_pairs

        build_pairs(cfg, self.output)


class EvalDraft(_Inference):
    """Decode prompts with speculative decoding and without, and report the draft's accepted length and the speed-up."""

    name = "eval-draft"
    options = DATA_OPTIONS | {"shuffle", "precision", "max_new_tokens", "temperature", "server", "served_model_name"}
    defaults = {"max_new_tokens": 2048}  # noqa: RUF012
    helps = _helps("The draft's target model", server="A vLLM server of the target with the draft, to measure on.")

    draft: Location | None = None
    """Without --server, the draft: its export or its run's folder. --pretrained-checkpoint is its target model."""
    baseline_server: str | None = None
    """With --server, one like it that has no draft."""
    concurrency_levels: list[PositiveInt] = Field(default=[1, 8, 32])
    """With --server, the numbers of requests to keep under way."""
    prompts: PositiveInt = 100
    """Maximum number of prompts to decode."""
    confidence_threshold: Annotated[float, Field(ge=0, le=1)] = 0.0
    """End each proposed block at the first token whose predicted chance of acceptance is below this."""
    output: File | None = None
    """Also write the report to this new file, as JSON."""

    def check(self, cfg: Config, words: Sequence[str], errors: ConfigErrors) -> None:
        super().check(cfg, words, errors)
        servers, given = cfg.generation.server, {name for name in vars(self) if self.given(name)}
        if len(servers) > 1 or bool(servers) == bool(self.draft) or bool(servers) != bool(self.baseline_server):
            errors.add("Give either --draft, or one --server with a --baseline-server.")
        given |= {name for name in ("precision", "served_model_name") if cfg.section_of(name).given(name)}
        unread = {"confidence_threshold", "precision"} if servers else {"concurrency_levels", "served_model_name"}
        errors.add(*(f"{flag(x)} has no effect {'with' if servers else 'without'} --server." for x in given & unread))

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs import eval_draft, served_draft

        if self.draft:
            measure = partial(eval_draft.on_this_machine, draft=self.draft, threshold=self.confidence_threshold)
        else:
            measure = partial(
                served_draft.on_servers, baseline=str(self.baseline_server), levels=self.concurrency_levels
            )
        eval_draft.eval_draft(cfg, self.output, partial(measure, prompts=self.prompts))


class Quantize(_Inference):
    """Quantize a Hugging Face model to FP8 or INT8 with ModelOpt, measure the effect on your pairs, and export it."""

    name, options, helps = "quantize", CALIBRATION_OPTIONS, _helps("The model to quantize")

    format: Literal["fp8", "int8", "int8-static"] = "fp8"
    """int8 scales activations dynamically for each token. fp8 and int8-static calibrate a static scale."""
    output: Folder
    """A new folder for the quantized model."""
    samples: PositiveInt = 256
    """Maximum number of pairs to calibrate on."""
    measured: PositiveInt = 256
    """Maximum number of pairs on which to compare the quantized model with the original."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.quantize import quantize

        quantize(cfg, self.output, self.format, samples=self.samples, measured=self.measured)


class ToMla(_Inference):
    """Convert a Hugging Face model to multi-head latent attention (MLA). Calibrate on examples like those it serves."""

    name, options, helps = "convert-checkpoint to-mla", CALIBRATION_OPTIONS, _helps("The model to convert")

    hf_path: Location | None = None
    """The model to convert. --pretrained-checkpoint is another name for it."""
    output: Folder
    """A new folder for the converted model."""
    kv_lora_rank: PositiveInt | None = None
    """Size of the KV latent. By default it halves transformers' KV cache. vLLM's shrinks only at lower ranks."""
    rope_pairs: PositiveInt | None = None
    """Pairs of coordinates in each key/value head that keep RoPE. By default 8."""
    samples: PositiveInt = 256
    """Maximum number of examples to calibrate on."""
    balance: bool | None = None
    """Scale keys to the magnitude of values before compressing both. By default on if the model has a QK norm."""

    def run(self, cfg: Config) -> None:
        if bool(self.hf_path) == bool(cfg.checkpoint.pretrained_checkpoint):
            raise UserError("Name the model to convert once, with --hf-path.")
        cfg.checkpoint.pretrained_checkpoint = self.hf_path or cfg.checkpoint.pretrained_checkpoint
        from megatron_mpo.jobs.to_mla import to_mla

        sizes = {"pairs": self.rope_pairs, "rank": self.kv_lora_rank, "balance": self.balance}
        to_mla(cfg, self.output, samples=self.samples, **sizes)  # type: ignore[arg-type]


class ForVllm(Command):
    """Copy into the form that vLLM loads: Qwen3-VL-MoE as transformers 5 saves it, or a draft with no Markov head."""

    name, is_one_process = "convert-checkpoint for-vllm", True

    hf_path: Location
    """A Hugging Face folder or Hub name, or a draft."""
    output: Folder
    """A new folder for the copy."""

    def run(self, cfg: Config) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from megatron_mpo.jobs.convert import copy_for_vllm

        print(copy_for_vllm(self.hf_path, self.output))


class Merge(Command):
    """Merge a LoRA adapter into its base model, and write that in Hugging Face's format."""

    name, is_one_process = "convert-checkpoint merge", True

    lora_adapter: Folder
    """A PEFT folder, or a LoRA run's folder or one of its checkpoints."""
    hf_path: Location
    """A new folder for the merged model."""
    merge_into: Location | None = None
    """The base model. By default the one that the adapter names."""
    merge_in_fp32: bool | None = None
    """Write the merged model in float32. Rounding it to bf16 loses the adapter's smallest updates."""

    def run(self, cfg: Config) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from megatron_mpo.jobs.convert import Conversion

        flags = self.model_dump(exclude={"lora_adapter"})
        print(Conversion(action="merge", megatron_path=self.lora_adapter, **flags).run())


class Upload(Command):
    """Upload an export to the Hugging Face Hub, as a run's --push-to-hub does."""

    name, options, is_one_process = "convert-checkpoint upload", ("push_to_hub", "hub_private_repo"), True
    helps = {"push_to_hub": "The repository, as OWNER/NAME."}  # noqa: RUF012

    hf_path: Folder
    """The export, of a model or an adapter."""

    def run(self, cfg: Config) -> None:
        if not (repository := cfg.checkpoint.push_to_hub):
            raise UserError("--push-to-hub is required.")
        from megatron_mpo.checkpoint.card import upload

        print(upload(self.hf_path, repository, is_private=cfg.checkpoint.hub_private_repo))


_ACTIONS: dict[str, type[Command]] = {"to-mla": ToMla, "for-vllm": ForVllm, "merge": Merge, "upload": Upload}


class ConvertCheckpoint(Command):
    """Convert between Hugging Face folders and Megatron checkpoints. It runs on the CPU, in about a shard's memory."""

    name, positional, is_one_process = "convert-checkpoint", "action", True

    action: Annotated[
        list[Literal["import", "export", "verify", "to-mla", "for-vllm", "merge", "upload"]],
        Field(min_length=1, max_length=1),
    ]
    """import: Hugging Face to Megatron. export: the reverse. verify: compare their tensors, and this package's
    log-probs with transformers'. to-mla: convert attention to MLA. for-vllm: copy into the form that vLLM loads. merge:
    an adapter into its base. upload: an export to the Hub. Those four have a --help of their own."""
    hf_path: Location | None = None
    """A Hugging Face folder. import and verify also take a Hub name."""
    hf_model: Location | None = None
    """The config, tokenizer and processor for a native Megatron checkpoint: a Hugging Face folder or Hub name. By
    default it is the model that the checkpoint names. For import, it is another name for --hf-path."""
    keys: Literal["hf", "megatron"] | None = None
    """The keys that import writes: by default Hugging Face's, as in a run's checkpoints, or Megatron's own, which
    Megatron-LM, Megatron-Bridge and ms-swift load."""
    megatron_path: Folder | None = None
    """A run's checkpoint or a native Megatron one, or a folder of them for its latest. Without it, verify loads
    --hf-path in both this package and transformers."""
    max_shard_gb: Annotated[float, Field(ge=1e-9, le=1e6)] | None = None
    """Largest file of tensors that export or import --keys megatron writes, in GB. By default 2."""
    merge_into: Location | None = None
    """The base model to merge an adapter into: a LoRA run's, or a PEFT folder given as --megatron-path. Without it,
    export writes a run's adapter alone."""
    merge_in_fp32: bool | None = None
    """With --merge-into, write the merged model in float32. Rounding it to bf16 loses the adapter's smallest
    updates."""

    @classmethod
    def main(cls, words: Sequence[str]) -> None:
        if words and (command := _ACTIONS.get(words[0].replace("_", "-"))):
            command.main(words[1:])
        else:
            super().main(words)

    def run(self, cfg: Config) -> None:
        (action,) = self.action
        if action in _ACTIONS:
            raise UserError(f"Put {action} before its options.")
        if action == "import" and self.hf_model:
            if self.hf_path:
                raise UserError("For import, --hf-model is another name for --hf-path. Give one of them.")
            self.hf_path, self.hf_model = self.hf_model, None
        if not self.hf_path:
            raise UserError(f"{action} needs --hf-path.")
        if action != "verify" and not self.megatron_path:
            raise UserError(f"{action} needs --megatron-path.")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        from megatron_mpo.jobs import convert, verify

        flags: dict[str, Any] = vars(self) | {"action": action}  # dict(self) would call the field `keys`
        conversion = convert.Conversion(**flags)
        if action == "verify":
            print(verify.verify_model(self.hf_path, self.megatron_path, self.hf_model))
        else:
            print(conversion.run())
