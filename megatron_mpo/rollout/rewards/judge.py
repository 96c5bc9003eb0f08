"""The judge reward: a model on an OpenAI-compatible server grades each response."""

import collections
import functools
import hashlib
import json
import sys
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from megatron_mpo.config import Config
from megatron_mpo.data.cache import upkeep
from megatron_mpo.data.limits import BadExample
from megatron_mpo.errors import UserError
from megatron_mpo.files import cache_root
from megatron_mpo.parallel.signals import in_thread
from megatron_mpo.records import Sample
from megatron_mpo.rollout.client import SHORT_TIMEOUT, Client, ModelList, RequestFailed, Server, read_answer
from megatron_mpo.rollout.rewards.inputs import Response
from megatron_mpo.rollout.rewards.rubric import Rubric
from megatron_mpo.rollout.server import image_url
from megatron_mpo.rollout.vllm import REPLACED, stored_label

KEY_VARIABLE = "MEGATRON_MPO_JUDGE_API_KEY"
FORMAT_VERSION = 1
LONGEST_SIDE = 2048  # of an image that is sent, in pixels
FEWEST_CALLS, MOST_CALLS = 100, 200  # that --judge-max-failures is a share of


class Verdicts:
    """The values that a judge has given, by the hash of each request.

    If it has a folder, each process appends to a file of its own there.
    """

    def __init__(self, folder: Path | None) -> None:
        self._file, self._lock = folder and folder / f"{uuid.uuid4().hex}.jsonl", threading.Lock()
        self.values: dict[str, float] = {}
        for file in sorted(folder.glob("*.jsonl")) if folder else ():
            try:
                *whole_lines, _ = file.read_bytes().split(b"\n")  # a kill may have cut the last one short
                self.values.update(map(json.loads, whole_lines))
            except (OSError, ValueError, TypeError) as error:
                raise UserError(f"The judge's cache {file} cannot be read. Delete it. ({error})") from None

    def add(self, key: str, value: float) -> None:
        self.values[key] = value
        if not self._file:
            return
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self._file.open("a", encoding="utf-8") as file:
                file.write(f"{json.dumps([key, value])}\n")
        except OSError as error:
            raise UserError(f"Writing the judge's cache failed: {error}") from error


class Judge:
    """Any thread may call it. Nothing is sent until it is called, or asked for its identity."""

    def __init__(self, cfg: Config, *, timeout: float) -> None:
        """`timeout` covers one response's request with all its retries."""
        options, sending = cfg.judge, cfg.generation
        self._options, self._timeout, self._cache = options, timeout, cache_root(cfg.dataset.data_cache_path)
        self._run = Path(cfg.checkpoint.save) if cfg.checkpoint.save else None
        self.rubric = Rubric(options, sending.answer_column)
        server = Server.of_other_model(
            str(options.judge_server), sending, option="--judge-server", key_variable=KEY_VARIABLE
        )
        self._client, self._lock, self._encoding = Client(server), threading.Lock(), threading.Lock()
        self._model, self._root, self._watches_label, self._fatal_error = "", "", False, ""
        self._verdicts: Verdicts | None = None
        self._asking: dict[str, Future[float | None]] = {}
        self._failures = collections.deque[bool](maxlen=MOST_CALLS)
        self._image_url = functools.lru_cache(2 * sending.concurrency)(
            functools.partial(image_url, longest_side=LONGEST_SIDE)
        )

    @property
    def identity(self) -> str:
        """Of its rubric and its model, which it asks the server for."""
        self._connect()
        return " ".join(filter(None, [self._model, self._root, self.rubric.identity]))

    def check(self, row: Mapping[str, Any], prompt: Sample) -> None:
        self.rubric.prompt(Response("", row, prompt=prompt))
        if self._options.judge_images and any(each.kind != "image" for each in prompt.media):
            raise BadExample("unsupported", "the judge takes no video. To judge by the text, pass --no-judge-images")

    def _connect(self) -> Verdicts:
        with self._lock:
            if not self._verdicts:
                self._model, self._root = self._find_model()
                self._watches_label = self._check_label()
                self._verdicts = Verdicts(self._folder())
            return self._verdicts

    def _folder(self) -> Path | None:
        """Jobs share verdicts only if new weights would be noticed. Otherwise a run keeps its own, for a resume."""
        stamps = _stamps(self._root)
        name = hashlib.sha256(json.dumps([self._model, self._root, stamps, self.rubric.identity]).encode()).hexdigest()
        entry = Path(f"verdicts-v{FORMAT_VERSION}", name[:32])
        if not stamps:
            return self._run / entry if self._run else None
        upkeep.hold(self._cache / entry)
        return self._cache / entry

    def close(self) -> None:
        self._give_up("The judge's requests were abandoned.")

    def __call__(self, response: Response) -> float | None:
        """The response's value, or None if the judge has failed to give one. Equal requests are sent once."""
        verdicts, body = self._connect(), self._body(response)
        key = hashlib.sha256(json.dumps(body).encode()).hexdigest()[:32]
        with self._lock:
            if key in verdicts.values:
                self._failures.append(False)  # or a job that repeats some work would count only what failed before
                return verdicts.values[key]
            asking = self._asking.setdefault(key, own := Future[float | None]())
        if asking is own:
            try:
                if (value := self._ask(body, response)) is not None:
                    verdicts.add(key, value)
                own.set_result(value)
            except BaseException as error:  # raised below, also in the threads that wait
                own.set_exception(error)
            with self._lock:
                del self._asking[key]
        return asking.result()

    def _body(self, response: Response) -> dict[str, Any]:
        assert response.prompt
        text, media = self.rubric.prompt(response), response.prompt.media if self._options.judge_images else ()
        try:
            with self._encoding:  # or a group's calls would all miss the cache together
                images = [{"type": "image_url", "image_url": {"url": self._image_url(x.files[0])}} for x in media]
        except BadExample as fault:
            raise UserError(f"An image for the judge cannot be read: {fault.detail}.") from None
        content = [*images, {"type": "text", "text": text}] if images else text
        settings = {"model": self._model, "temperature": 0, "max_tokens": self._options.judge_max_tokens}
        return settings | {"messages": [{"role": "user", "content": content}]}

    def _ask(self, body: dict[str, Any], response: Response) -> float | None:
        client, value, failure = self._client, None, ""
        try:
            limits = {"retries": client.server.retries, "within": self._timeout}
            call = functools.partial(client.call, "chat/completions", body, read=read_answer, **limits)  # type: ignore[arg-type]
            reply = in_thread(call, "judge").result(self._timeout + 1)  # a reply that trickles in never times out
            if self._watches_label:
                self._check_label()
            if reply is None:
                raise ValueError("its reply was cut off. See --judge-max-tokens")
            value = self.rubric.verdict(reply, response)
        except RequestFailed as error:
            if client.closed.is_set() or error.status in (401, 403, 404):
                raise self._give_up(str(error)) from None
            failure = str(error).rstrip(".")
            if error.status == 400 and not isinstance(body["messages"][0]["content"], str):
                failure += ". If the judge reads only text, pass --no-judge-images"
        except TimeoutError:
            failure = "its reply did not end within --reward-timeout"
        except ValueError as error:
            failure = client.without_key(str(error))
        self._count(failure)
        return value

    def _count(self, failure: str) -> None:
        with self._lock:
            is_first = not any(self._failures)
            self._failures.append(bool(failure))
            failed, calls = sum(self._failures), len(self._failures)
            if failure and failed > self._options.judge_max_failures * max(calls, FEWEST_CALLS):
                raise self._give_up(
                    f"The judge has failed on {failed} of its last {calls} responses, which is more than "
                    f"--judge-max-failures allows. The last time, {failure}."
                )
        if failure and is_first:
            print(f"Warning: a response has no reward, because the judge failed: {failure}.", file=sys.stderr)

    def _find_model(self) -> tuple[str, str]:
        """The model's name, and where its weights came from if the server says so."""
        url, wanted = self._client.server.url, self._options.judge_model
        try:
            listed = self._client.call("models", read=ModelList.read, timeout=SHORT_TIMEOUT, retries=2).data
        except RequestFailed as error:
            if error.status in (None, 401):
                raise UserError(f"--judge-server cannot be used: {error}") from None
            listed = []  # some gateways list nothing
        roots = {each.id: each.root or "" for each in listed}
        if not wanted and len(roots) != 1:
            raise UserError(f"Name the judge with --judge-model. {url} lists {', '.join(roots)[:300] or 'no model'}.")
        name = wanted or next(iter(roots))
        return name, roots.get(name, "")

    def _check_label(self) -> bool:
        """Refuse a server whose weights a training run replaces. Returns whether it has a label to tell by."""
        try:
            label = stored_label(self._client, timeout=SHORT_TIMEOUT, retries=2)
        except RequestFailed:
            if self._watches_label:
                raise
            return False  # a gateway may forbid the routes beside /v1
        if label and label.startswith(REPLACED):
            url = self._client.server.url
            raise self._give_up(f"A training run has replaced the weights of {url}. Give the judge its own server.")
        return label is not None

    def _give_up(self, reason: str) -> UserError:
        """Send no more requests. Returns the error that each then raises, which has the first reason given."""
        self._fatal_error = self._fatal_error or reason
        self._client.close()
        return UserError(self._fatal_error)


def _stamps(root: str) -> list[tuple[str, int, int]]:
    """What shows that the weights at a served path have been replaced, if this machine has that path too."""
    try:
        files = sorted(Path(root).glob("*.safetensors")) if Path(root).is_absolute() else ()
        return [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files]
    except PermissionError:  # as for a server in a container, whose path is another user's here
        return []
