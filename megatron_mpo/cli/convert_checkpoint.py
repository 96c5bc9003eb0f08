"""Convert between Hugging Face folders and Megatron checkpoints. It runs on the CPU, in about one shard's memory."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.cli import for_vllm, to_mla
from megatron_mpo.cli.options import Parser, bounded, refuse_several_ranks
from megatron_mpo.errors import UserError

_OWN_PARSERS = {"to-mla": to_mla.run, "for-vllm": for_vllm.run}


def run(arguments: Sequence[str]) -> None:
    if arguments and (own := _OWN_PARSERS.get(arguments[0].replace("_", "-"))):
        own(arguments[1:])
        return
    parser = Parser("convert-checkpoint", __doc__)
    parser.add_argument(
        "action",
        choices=("import", "export", "verify", *_OWN_PARSERS),
        help="import: Hugging Face to Megatron. export: the reverse. verify: compare their tensors, and this package's "
        "log-probs with transformers'. to-mla: convert attention to MLA. for-vllm: copy into the form that vLLM loads. "
        "Those two have a --help of their own.",
    )
    parser.add_argument(
        "--hf-path", metavar="DIR", help="A Hugging Face folder. import and verify also take a Hub name."
    )
    parser.add_argument(
        "--hf-model",
        metavar="DIR",
        help="The config, tokenizer and processor for a native Megatron checkpoint: a Hugging Face folder or Hub name. "
        "By default it is the model that the checkpoint names. For import, it is another name for --hf-path.",
    )
    parser.add_argument(
        "--keys",
        choices=("hf", "megatron"),
        help="The keys that import writes: Hugging Face's, as in a run's checkpoints, or Megatron's own, which "
        "Megatron-LM, Megatron-Bridge and ms-swift load. (default: hf)",
    )
    parser.add_argument(
        "--megatron-path",
        type=Path,
        metavar="DIR",
        help="A run's checkpoint or a native Megatron one, or a folder of them for its latest. Without it, verify "
        "loads --hf-path in both this package and transformers.",
    )
    parser.add_argument(
        "--max-shard-gb",
        type=bounded(float, 1e-9, 1e6),
        metavar="X",
        help="Largest file of tensors that export or import --keys megatron writes, in GB. (default: 2)",
    )
    parser.add_argument(
        "--merge-into",
        metavar="DIR",
        help="The base model to merge an adapter into: a LoRA run's, or a PEFT folder given as --megatron-path. "
        "Without it, export writes a run's adapter alone.",
    )
    parser.add_argument(
        "--merge-in-fp32",
        action="store_true",
        default=None,
        help="With --merge-into, write the merged model in float32. Rounding it to bf16 loses the adapter's smallest "
        "updates.",
    )
    parsed = parser.parse(arguments)
    if parsed.action in _OWN_PARSERS:
        raise UserError(f"Put {parsed.action} before its options.")
    if parsed.action == "import" and parsed.hf_model:
        if parsed.hf_path:
            raise UserError("For import, --hf-model is another name for --hf-path. Give one of them.")
        parsed.hf_path, parsed.hf_model = parsed.hf_model, None
    if not parsed.hf_path:
        raise UserError(f"{parsed.action} needs --hf-path.")
    if parsed.action != "verify" and not parsed.megatron_path:
        raise UserError(f"{parsed.action} needs --megatron-path.")
    refuse_several_ranks("convert-checkpoint")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from megatron_mpo.jobs import convert, verify

    conversion = convert.Conversion(**vars(parsed))
    if parsed.action == "verify":
        print(verify.verify_model(parsed.hf_path, parsed.megatron_path, parsed.hf_model))
    else:
        print(conversion.run())
