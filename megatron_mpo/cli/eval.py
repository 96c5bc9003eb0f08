"""Score a checkpoint, an export or a LoRA adapter on held-out examples: overall, for each source, and for each example.

Options for the loss and the data that you do not give are those of the run that trained the model.
With --rewards it also generates a response to each prompt. Launch it with torchrun to use several ranks.
"""

from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.cli.options import ConfigParser
from megatron_mpo.config.option_groups import EVAL_OPTIONS
from megatron_mpo.config.schema import SECTION_OF

_HELPS = {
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
    "concurrency": "Maximum number of responses that each rank generates at once.",
}


def run(arguments: Sequence[str]) -> None:
    others = SECTION_OF.keys() - EVAL_OPTIONS
    parser = ConfigParser(
        "eval", __doc__, only=EVAL_OPTIONS, defaults={"temperature": 0}, helps=_HELPS, unlisted=others
    )
    parser.add_argument(
        "--output",
        required=True,
        type=Path,
        metavar="DIR",
        help="Folder for metrics.json and examples.jsonl. If the same job was stopped in it, it resumes.",
    )
    cfg, parsed = parser.parse_config(arguments)
    from megatron_mpo.jobs.evaluation.evaluate import evaluate

    evaluate(cfg, parsed.output, has_recipe=any(each.partition("=")[0] == "--recipe" for each in arguments))
