"""The commands around a run: train, plan, eval, check-data, report, recipes and cache."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

import megatron_mpo
from megatron_mpo.cli.command import RECIPES, TRAINING_OPTIONS, Command, ConfigCommand, File, Folder
from megatron_mpo.cli.porting.defaults import differing_defaults
from megatron_mpo.cli.porting.table import VARIABLES
from megatron_mpo.config import Config
from megatron_mpo.config.gpus import GPUS
from megatron_mpo.config.schema import EVAL_OPTIONS, LAYOUT_OPTIONS, SECTION_OF, DatasetConfig, JudgeConfig
from megatron_mpo.config.section import Location
from megatron_mpo.console import Console
from megatron_mpo.errors import ConfigErrors, UserError
from megatron_mpo.files import cache_root, locked, write_atomically
from megatron_mpo.resolve import OptionContext
from megatron_mpo.resolve.rules import judge

DEFAULT_GPU = "H100"


class _Estimating(ConfigCommand):
    options = TRAINING_OPTIONS

    gpus: PositiveInt | None = None
    """GPUs to estimate memory and time for. By default the number that the recipe was made for."""
    gpu_type: Literal[*GPUS] | None = None  # type: ignore[valid-type]
    """The GPU to rank layouts for, and to fit them on. By default an H100."""
    gpu_memory_gb: Annotated[float, Field(ge=1)] | None = None
    """Each GPU's memory in GiB. By default that of --gpu-type."""
    example_tokens: PositiveInt | None = None
    """Tokens in a typical example. By default `plan` reads them from --data-path, and otherwise takes 1500.
    Online it is the prompt's."""
    response_tokens: PositiveInt | None = None
    """Tokens in the mean response of an online run. By default --max-new-tokens, which gives an upper bound."""

    def assumptions(self) -> dict[str, Any]:
        gpu = GPUS[self.gpu_type or DEFAULT_GPU]
        lengths = {"example_tokens": self.example_tokens, "response_tokens": self.response_tokens}
        return {"gpu": gpu, "gpu_gib": self.gpu_memory_gb or gpu.memory_gib, **lengths}


class Train(_Estimating):
    """Train with MPO (Mixed Preference Optimization: DPO + BCO + SFT), DPO, another preference loss, SFT, GRPO or
    distillation, or train a draft model for speculative decoding. Launch it with torchrun to use several ranks."""

    name = "train"

    dry_run: bool = False
    """Print the resolved config and an estimate of GPU memory, and exit."""

    def check(self, cfg: Config, words: Sequence[str], errors: ConfigErrors) -> None:
        """Nothing here imports torch, which takes seconds."""
        for name, advice in VARIABLES.items():
            if name in os.environ:
                _on_first_rank(f"warning: the variable {name} is not read. Write {advice}.", sys.stderr)
        if text := differing_defaults(words, cfg):
            _on_first_rank(f"warning: {text}", sys.stderr)
        with errors.collecting():
            judge(OptionContext("launch", cfg.editable_copy(), dict(self)))
        if not cfg.checkpoint.pretrained_checkpoint:
            return
        super().check(cfg, words, errors)

    def run(self, cfg: Config) -> None:
        if self.dry_run:
            _on_first_rank(self._dry_run(cfg), sys.stdout)
            return
        ranks = int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1)
        if self.recipe_gpus not in (None, ranks) and not any(
            cfg.model.given(x) for x in LAYOUT_OPTIONS if "parallel" in x
        ):
            said = f"the recipe's layout is for {self.recipe_gpus} GPUs, and this run has {ranks}."
            _on_first_rank(f"warning: {said} `megatron-mpo plan --gpus {ranks}` finds the best for those.", sys.stderr)
        megatron_mpo.train(cfg)

    def _dry_run(self, cfg: Config) -> str:
        from megatron_mpo.jobs.plan.report import dry_run

        return dry_run(cfg, gpus=self.gpus, recipe_gpus=self.recipe_gpus, **self.assumptions())


def _on_first_rank(text: str, file: TextIO) -> None:
    if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        print(text, file=file)


class Plan(_Estimating):
    """Suggest parallel layouts for a recipe or a model on a number of GPUs. Every figure is an estimate.
    With --data-path, the examples' lengths are read from the data, which is checked and cached as for a run."""

    name = "plan"

    top: PositiveInt = 5
    """Layouts to list."""

    def check(self, cfg: Config, words: Sequence[str], errors: ConfigErrors) -> None:
        if not (self.gpus or self.recipe_gpus):
            errors.add("Give the number of GPUs with --gpus.")

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.plan.report import suggest_layouts

        if harmless := cfg.command_line.harmless:
            print(f"No effect: {', '.join(harmless)}")
        gpus = self.gpus or self.recipe_gpus or 1
        print(*suggest_layouts(cfg, gpus=gpus, top=self.top, **self.assumptions()), sep="\n")


_EVAL_HELPS = {
    "pretrained_checkpoint": "The model to evaluate, or the base of --lora-adapter: a Hugging Face folder or Hub name, "
    "a run's folder or one of its checkpoints, or a native Megatron checkpoint.",
    "reference_checkpoint": "The model to compare with, usually the one that training began with. For --lora-adapter "
    "it is by default the base. It must have the same architecture and tokenizer.",
    "lora_adapter": "Evaluate this LoRA adapter: a PEFT folder, or a LoRA run's folder or one of its checkpoints.",
    "valid_data_path": "The examples: files, folders, globs, data sets on the Hugging Face Hub, or meta files like "
    "MMPR's. PATH#N takes a random N of its examples. By default those that a checkpoint's run held out.",
    "data_path": "The training examples: to find those that the run held out with --valid-fraction, and to leave out "
    "those of --valid-data-path that overlap with them.",
    "quantize": "Score the model fake-quantized to this scheme, as a run with --quantize does.",
    "precision": "Precision to run the models in. By default bf16 on a GPU and fp32 on a CPU.",
    "global_batch_size": "Examples to score at once, over all ranks. A stopped job resumes after its last whole batch.",
    "on_policy": "Read only the prompts, and compute no loss. The online recipes turn it on.",
    "rewards": "Generate a response to each prompt, and reward it with the sum of these, each as NAME or NAME=WEIGHT. "
    "NAME is answer, which gives the accuracy, or iou, format, or your own MODULE:FUNCTION or FILE.py:FUNCTION.",
    "num_generations": "Responses to each prompt. A prompt's metrics are their means, and generated/pass says whether "
    "any is right.",
    "server": "Generate the model's responses on this OpenAI-compatible server, or on several replicas. A reference's "
    "are still generated on the ranks.",
    "concurrency": "Maximum number of responses that each rank generates at once.",
}


class Eval(ConfigCommand):
    """Score a checkpoint, an export or a LoRA adapter on held-out examples: overall, for each source, and for each
    example. Options for the loss and the data that you do not give are those of the run that trained the model.
    With --rewards it also generates a response to each prompt. Launch it with torchrun to use several ranks."""

    name, options, unlisted = "eval", EVAL_OPTIONS, SECTION_OF.keys() - EVAL_OPTIONS
    defaults, helps = {"temperature": 0, "num_generations": 1}, _EVAL_HELPS

    output: Folder
    """Folder for metrics.json and examples.jsonl. If the same job was stopped in it, it resumes."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.evaluation.evaluate import evaluate

        evaluate(cfg, self.output, has_recipe=self.given("recipe"))


class CheckData(ConfigCommand):
    """Check and tokenize the examples as a run would, and report on them. It needs no weights, and fills the cache."""

    name = "check-data"
    options = (
        *DatasetConfig.model_fields.keys() - {"shuffle"},
        *("pretrained_checkpoint", "hf_model", "teacher_checkpoint", "seed", "loss_types", "global_batch_size"),
        *("on_policy", "max_new_tokens", "rewards", "answer_column", "tools", "environment"),
        *("reward_model", *JudgeConfig.model_fields),
    )

    max_listed: NonNegativeInt = 20
    """Examples to list for each problem."""
    examples: NonNegativeInt = 3
    """Examples to print as the model sees them."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.jobs.check_data import check_data

        check_data(cfg, decoded=self.examples, listed=self.max_listed)


class Report(Command):
    """Plot the metrics of one or several runs, or with --html write a page about runs and evaluations."""

    name, positional = "report", "runs"

    runs: Annotated[list[Path], Field(min_length=1)]
    """A run's --save folder, or its metrics.jsonl. With --html, also the --output folder of eval."""
    html: bool = False
    """Write one page that needs no network: the curves, the options that differ, results by source, skipped examples,
    and each evaluation's worst examples. An --output that ends in .html implies it."""
    output: File | None = None
    """The PNG, SVG, PDF or HTML file to write. By default report.png or report.html in the first run's folder."""

    def run(self, cfg: Config) -> None:
        folder = self.runs[0] if self.runs[0].is_dir() else self.runs[0].parent
        output = self.output or folder / ("report.html" if self.html else "report.png")
        if self.html and output.suffix != ".html":
            raise UserError(f"With --html, --output {output} must end in .html.")
        with locked(output):
            content = _render(self.runs, output)
            try:
                write_atomically(output.resolve(), content)
            except OSError as error:
                raise UserError(f"Writing {output} failed: {error}") from error
        print(f"Wrote {output}")


def _render(runs: Sequence[Path], output: Path) -> bytes:
    if output.suffix == ".html":
        from megatron_mpo.jobs.report.page import render_page

        return render_page(runs)
    if output.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {output} must end in .png, .svg or .pdf, or in .html for a page.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("Plotting needs matplotlib. Install the package's extra: pip install '.[report]'")
    from megatron_mpo.jobs.report.picture import render_picture

    return render_picture(runs, output.suffix[1:])


class Recipes(Command):
    """List the recipes."""

    name = "recipes"

    def run(self, cfg: Config) -> None:
        width = max(map(len, RECIPES))
        for name, recipe in RECIPES.items():
            print(f"{name:<{width}}  {recipe.__doc__}")


class Cache(Command):
    """Show the size of the cache of tokenized examples and reference log-probs, and prune it.
    What a running job uses is never removed. Whatever is removed is computed again when it is next needed."""

    name = "cache"

    data_cache_path: Location | None = None
    """The cache's folder. By default ~/.cache/megatron_mpo."""
    prune: bool = False
    """Remove what the two limits exclude, or with neither, everything."""
    older_than_days: NonNegativeFloat | None = None
    """Prune what has not been used for this many days."""
    max_gb: NonNegativeFloat | None = None
    """Prune the least recently used entries down to this size."""

    def run(self, cfg: Config) -> None:
        from megatron_mpo.data.cache import upkeep

        judge(OptionContext("cache", arguments=dict(self)))
        root = cache_root(self.data_cache_path)
        if self.data_cache_path and not root.is_dir():
            raise UserError(f"--data-cache-path {self.data_cache_path} is not a folder.")
        pruned = upkeep.prune(root, older_than_days=self.older_than_days, max_gb=self.max_gb) if self.prune else {}
        Console(shown=True).facts(upkeep.describe(root) | pruned)
