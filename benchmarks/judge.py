"""Benchmark `score-rollouts` with a stand-in judge that takes a fixed time for each call.

Run it with `python -m benchmarks.judge`.
"""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness, loopback, workloads
from megatron_mpo.cli import main

PROMPTS, GROUP, CALL_SECONDS = 64, 8, 0.2


class StandIn(loopback.Server):
    """A judge on loopback. `grade` turns a request's text into the reply's text, a status, or a whole choice."""

    def __init__(self, grade: Callable[[str], Any], *, seconds: float = 0.0) -> None:
        super().__init__(_Handler)
        self.grade, self.seconds = grade, seconds
        self.pages: dict[str, Any] = {"/v1/models": {"data": [{"id": "stand-in"}]}}
        self.requests: list[dict[str, Any]] = []  # each body, with its `key`, and the times that it `began` and `ended`


class _Handler(loopback.Handler):
    server: StandIn

    def do_GET(self) -> None:
        self.reply(200 if self.path in self.server.pages else 404, self.server.pages.get(self.path))

    def do_POST(self) -> None:
        began, body = time.monotonic(), json.loads(self.read_body())
        self.server.requests.append(body := body | {"key": self.headers.get("Authorization"), "began": began})
        time.sleep(self.server.seconds)
        content = body["messages"][0]["content"]
        grade = self.server.grade(content if isinstance(content, str) else content[-1]["text"])
        body["ended"] = time.monotonic()
        if isinstance(grade, int):
            self.reply(grade, {"error": f"refused for {body['key']}"})
        else:
            choice = grade if isinstance(grade, dict) else {"finish_reason": "stop", "message": {"content": grade}}
            self.reply(200, {"choices": [choice]})


def run(folder: Path) -> str:
    model = workloads.make_checkpoint(folder / "model", "small", torch.float32)
    data, rows = workloads.make_prompts(folder / "prompts.jsonl", PROMPTS, workloads.Lengths()), []
    rollouts = {"rollouts": [{"text": f"It is number {number}."} for number in range(GROUP)]}
    data.write_text("".join(f"{json.dumps(json.loads(line) | rollouts)}\n" for line in data.read_text().splitlines()))
    for name, flag in (("Text only", "--no-judge-images"), ("With its images", "--judge-images")):
        with StandIn(lambda _: "Score: 5", seconds=CALL_SECONDS) as judge, contextlib.redirect_stdout(io.StringIO()):
            files = ["--pretrained-checkpoint", model, "--data-path", data, "--data-cache-path", folder / "cache"]
            options = ["--rewards", "judge", "--judge-server", judge.url, flag, "--output", folder / f"{name}.jsonl"]
            main(["score-rollouts", *map(str, files + options)])
            seconds = time.monotonic() - min(each["began"] for each in judge.requests)
        rows.append([name, str(len(judge.requests)), f"{seconds:.1f}"])
    title = f"Judging {PROMPTS * GROUP} responses at {CALL_SECONDS} s a call, from the first request to the last line"
    return harness.table(title, ["", "Requests", "Seconds"], rows)


if __name__ == "__main__":
    print(harness.machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
