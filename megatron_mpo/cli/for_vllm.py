"""Copy into the form that vLLM loads: Qwen3-VL-MoE as transformers 5 saves it, or a draft with no Markov head."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_mpo.cli.options import Parser, refuse_several_ranks


def run(arguments: Sequence[str]) -> None:
    parser = Parser("convert-checkpoint for-vllm", __doc__)
    parser.add_argument(
        "--hf-path", required=True, metavar="DIR", help="A Hugging Face folder or Hub name, or a draft."
    )
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="A new folder for the copy.")
    parsed = parser.parse(arguments)
    refuse_several_ranks("convert-checkpoint")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from megatron_mpo.jobs.for_vllm import copy_for_vllm

    print(copy_for_vllm(parsed.hf_path, parsed.output))
