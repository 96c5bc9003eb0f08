"""Run by vLLM's Python: for each folder given, answer its request.json with its base, and with its adapter on that.

A server spends most of its start on imports, in several processes. This imports once, and forks for each model.
"""

import json
import multiprocessing
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.models import registry


def answer(folder):
    request = json.loads((folder / "request.json").read_text())
    llm = LLM(str(folder / "served"), enable_lora=True, distributed_executor_backend="uni", **request["engine"])
    sampling, answers = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True), {}
    for name, adapter in (("base", None), ("adapter", LoRARequest("adapter", 1, str(folder / "adapter")))):
        (reply,) = llm.chat(request["messages"], sampling, lora_request=adapter, **request["chat"])
        tokens, logprobs = reply.outputs[0].token_ids, reply.outputs[0].logprobs
        found = [each[token].logprob for token, each in zip(tokens, logprobs, strict=True)]
        answers[name] = reply.prompt_token_ids, list(tokens), found
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    registry._run_in_subprocess = lambda inspect: inspect()
    # A CPU has no kernel for LoRA on experts. vLLM still checks the names of an adapter's tensors for them.
    FusedMoEWithLoRA.can_replace_layer = FusedMoE3DWithLoRA.can_replace_layer = lambda **_: False
    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
    for folder in sys.argv[1:]:
        child = multiprocessing.get_context("fork").Process(target=answer, args=(Path(folder),))
        child.start()
        child.join()
