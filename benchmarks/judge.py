"""Benchmark `score-rollouts` with a stand-in judge that takes a fixed time for each call.

Run it with `python -m benchmarks.judge`.
"""

import contextlib
import http.server
import io
import json
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness, workloads
from megatron_mpo.cli import main

PROMPTS, GROUP, CALL_SECONDS = 64, 8, 0.2


class StandIn(http.server.ThreadingHTTPServer):
    """A judge on loopback. `grade` turns a request's text into the reply's text, a status, or a whole choice."""

    request_queue_size = 256

    def __init__(self, grade: Callable[[str], Any], *, seconds: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.grade, self.seconds, self.url = grade, seconds, f"http://127.0.0.1:{self.server_port}/v1"
        self.pages: dict[str, Any] = {"/v1/models": {"data": [{"id": "stand-in"}]}}
        self.requests: list[dict[str, Any]] = []  # each body, with its `key`, and the times that it `began` and `ended`
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    server: StandIn

    def do_GET(self) -> None:
        self._reply(200 if self.path in self.server.pages else 404, self.server.pages.get(self.path))

    def do_POST(self) -> None:
        began, body = time.monotonic(), json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body := body | {"key": self.headers.get("Authorization"), "began": began})
        time.sleep(self.server.seconds)
        content = body["messages"][0]["content"]
        grade = self.server.grade(content if isinstance(content, str) else content[-1]["text"])
        body["ended"] = time.monotonic()
        if isinstance(grade, int):
            self._reply(grade, {"error": f"refused for {body['key']}"})
        else:
            choice = grade if isinstance(grade, dict) else {"finish_reason": "stop", "message": {"content": grade}}
            self._reply(200, {"choices": [choice]})

    def _reply(self, status: int, content: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the client has given up
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_: Any) -> None:
        pass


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
