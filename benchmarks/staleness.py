"""Benchmark --max-staleness against a stand-in for vLLM whose responses have a long tail of lengths.

Run it with `python -m benchmarks.staleness`. The trainer is real, on a tiny model. The stand-in computes nothing: it
has room for one round's responses, and gives each a token every 10 ms unless it is paused.
"""

import contextlib
import io
import itertools
import json
import math
import random
import statistics
import tempfile
import threading
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

import megatron_mpo
from benchmarks import harness, loopback, workloads
from megatron_mpo import recipes
from megatron_mpo.config.overrides import override

PROMPTS, GROUP, STEPS, WARM_UP = 16, 8, 30, 5
TOKEN_SECONDS = 0.01
# Lengths are log-normal, and half of the variance is the prompt's. The limit is eight times the median, as for a model
# that reasons for 4,000 tokens and is cut off at 32,000.
MEDIAN, LONGEST, SIGMA = 32, 256, 0.8


@dataclass
class _Response:
    length: int
    labels: list[str] = field(default_factory=list)  # of the weights, at each token
    is_done: threading.Event = field(default_factory=threading.Event)


class StandIn(loopback.Server):
    def __init__(self, model: Path) -> None:
        super().__init__(_Handler)
        self.label, self.is_paused, self._is_over = "", False, False
        self._queue: list[_Response] = []
        config = {"model_config": {"logprobs_mode": "raw_logprobs"}, "parallel_config": {"worker_cls": ""}}
        self._pages = {"/v1/models": {"data": [{"id": str(model)}]}, "/is_sleeping": {"is_sleeping": False}}
        self._pages["/server_info"] = {"vllm_config": config}
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        threading.Thread(target=self._decode, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        super().__exit__()

    def answer(self, route: str, body: dict[str, Any]) -> Any:
        if "token_ids" in body:
            return self._generate(body["token_ids"], body["sampling_params"]["seed"])
        if "messages" in body:
            prompt = self._tokenizer.apply_chat_template(
                body["messages"], add_generation_prompt=True, return_dict=False
            )
            return self._generate(prompt, body["seed"])
        self.is_paused = {"/pause": True, "/resume": False}.get(route, self.is_paused)
        self.label = body.get("new_version", self.label)
        return self._pages.get(route, {"weight_version": self.label})

    def _generate(self, prompt: list[int], seed: int) -> dict[str, Any]:
        own, of_prompt = random.Random(seed), random.Random(zlib.crc32(repr(prompt).encode()))
        size = MEDIAN * math.exp(SIGMA * (own.gauss() + of_prompt.gauss()) / math.sqrt(2))
        self._queue.append(response := _Response(min(LONGEST, math.ceil(size))))
        response.is_done.wait()
        spans, start = [], 0
        for label, run in itertools.groupby(response.labels):
            spans.append({"version": label, "start": start, "end": (start := start + len(list(run)))})
        choice = {"token_ids": own.choices(range(50, 250), k=response.length), "weight_versions": spans}
        choice |= {"finish_reason": "stop", "logprobs": {"token_logprobs": [-6.0] * response.length}}
        return {"prompt_token_ids": prompt, "choices": [choice]}

    def _decode(self) -> None:
        due = time.monotonic()
        while not self._is_over:
            time.sleep(max(0, (due := due + TOKEN_SECONDS) - time.monotonic()))
            for response in [] if self.is_paused else self._queue[: PROMPTS * GROUP]:
                response.labels.append(self.label)
                if len(response.labels) == response.length:
                    self._queue.remove(response)
                    response.is_done.set()


class _Handler(loopback.Handler):
    server: StandIn

    def do_POST(self) -> None:
        self.reply(200, self.server.answer(self.path.partition("?")[0], json.loads(self.read_body() or "{}")))

    do_GET = do_POST


def _train(options: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    cfg = recipes.grpo_online_config()
    override(cfg, options)
    with contextlib.redirect_stdout(io.StringIO()):
        megatron_mpo.train(cfg)


def measure(model: Path, data: Path, staleness: int) -> list[str]:
    """The last steps are left out too, since the run then draws no further prompts."""
    run = data.with_name(f"staleness-{staleness}")
    options = {"pretrained_checkpoint": model, "data_path": data, "save": run, "tensorboard": False, "beta": 0}
    options |= {"global_batch_size": PROMPTS, "num_generations": GROUP, "train_iters": STEPS + 2 * WARM_UP}
    options |= {"max_new_tokens": LONGEST, "rewards": "benchmarks.workloads:any_reward", "max_logprob_gap": 99}
    with StandIn(model) as server:
        harness.isolated(
            _train, options | {"server": server.url, "concurrency": PROMPTS * GROUP, "max_staleness": staleness}
        )
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))[WARM_UP:-WARM_UP]

    def mean(key: str) -> float:
        return statistics.fmean(line.get(key, 0) for line in lines)

    seconds = ", ".join(f"{mean(f'seconds/{name}'):.2f}" for name in ("transfer", "training", "sampling"))
    dropped, bias = (f"{mean(f'sampling/stale/{name}'):.1%}" for name in ("dropped_ratio", "length_bias"))
    return [str(staleness), f"{3600 / mean('step_seconds'):,.0f}", seconds, dropped, bias]


if __name__ == "__main__":
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = workloads.make_checkpoint(Path(scratch, "model"), "tiny", torch.float32)
        prompts = workloads.make_prompts(Path(scratch, "prompts.jsonl"), 2000, workloads.Lengths(None, (10, 30)))
        columns = ["Staleness", "Steps an hour", "Seconds: transfer, training, sampling", "Dropped", "Length bias"]
        title = f"{STEPS} steps of {PROMPTS} groups of {GROUP}"
        harness.table(title, columns, (measure(checkpoint, prompts, each) for each in (0, 1, 4)))
